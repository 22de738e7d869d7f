//! Tables of numbers, categories and dates, as people and programs save them, with one column to predict.
//!
//! ```
//! use shardwise_data::LoaderOptions;
//! use shardwise_data::tables::{Dataset, Loader, Scaling, Table};
//!
//! let table = Table::synthetic().hold_out(7);
//! let dataset = Dataset::new(&table, &Scaling::standardising(&table));
//! let mut loader = Loader::new(&dataset, &LoaderOptions::train(8, 7))?;
//! let batch = loader.next_batch().expect("training has no last epoch");
//! assert_eq!(batch.inputs.len(), 8 * table.schema().inputs.len());
//! # Ok::<(), shardwise_data::Error>(())
//! ```

mod cells;
mod choices;
mod dates;
mod division;
mod features;
pub(crate) mod files;
mod frame;
mod giveaways;
mod grid;
mod header;
mod identity;
mod ids;
mod limits;
mod loader;
mod names;
pub(crate) mod number;
mod reading;
pub(crate) mod record;
mod scaling;
mod schema;
mod sheet;
mod survey;
mod table;
mod target;
mod values;

pub use choices::{Choices, TaskKind};
pub use features::{Features, Term};
pub use frame::{Frame, Series};
pub use loader::{Batch, Dataset, Loader};
pub(crate) use names::Name;
pub use scaling::{Scale, Scaling};
pub use schema::{Format, Schema, Unfit};
pub use table::{Ids, Table};
pub(crate) use target::note_lookalikes;
