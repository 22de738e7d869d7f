//! A run on disk: its folder, its checkpoints, its logs and its report.
//!
//! Nothing here knows what is trained. A loop gives its settings and its progress as serialisable
//! values, and its tensors as a [`Learner`].

mod checkpoint;
mod checksum;
mod events;
mod folder;
mod log;
mod migration;
pub mod paths;
pub mod report;
mod weights;

pub use checkpoint::{Checkpoint, Checkpoints, LoopState};
pub use checksum::Checksum;
pub use events::EventFile;
pub use folder::{Folder, locate};
pub use log::{Log, Metrics, Timing};
pub use paths::RunFolder;
pub use report::{Chart, Report, Scale, Series, Table};
use shardwise_learner::{Error, Learner, Result, files, units};
pub use weights::digest;
