//! Labelled images: folders of classes, tables of file names, IDX files, CIFAR's files, `.npz`
//! files, and two sets that need no file.
//!
//! ```
//! use shardwise_data::LoaderOptions;
//! use shardwise_data::images::{Augmentation, Dataset, Loader};
//!
//! let data = Dataset::embedded();
//! let preprocessing = data.preprocessing(data.suggested_size(), data.channels())?;
//! let mut options = LoaderOptions::train(64, 7);
//! options.epochs = Some(1);
//!
//! let mut loader = Loader::new(&data, &preprocessing, Augmentation::Flip, &options)?;
//! let mut seen = 0;
//! while let Some(batch) = loader.next_batch()? {
//!     assert_eq!(batch.images.len(), batch.len() * 28 * 28);
//!     seen += batch.len();
//! }
//! assert_eq!(seen, 6000);
//! # Ok::<(), shardwise_data::Error>(())
//! ```

mod array;
mod augment;
mod cifar;
mod composite;
mod dataset;
mod decode;
mod division;
mod embedded;
mod folder;
mod identity;
mod idx;
mod label_column;
mod layout;
mod listing;
mod loader;
mod lookup;
mod memory;
mod names;
mod npy;
mod npz;
mod picture;
mod places;
mod preprocess;
mod resize;
mod scale;
mod source;
mod statistics;
mod synthetic;
mod thumbnail;
mod tiff;
mod transform;
mod unlabelled;
mod version_1;
mod walk;

pub use augment::Augmentation;
#[doc(hidden)]
pub use cifar::is_cifar;
pub use dataset::Dataset;
pub use loader::{Batch, Loader};
pub use picture::Size;
pub use preprocess::{CropMode, Interpolation, Preprocessing};
pub use synthetic::Synthetic;
pub use unlabelled::ArrayImages;
pub(crate) use walk::is_image;
