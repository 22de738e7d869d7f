//! A run's folder, and everything in it but the weights' format and the report.

mod checkpoint;
mod checksum;
mod config;
pub(crate) mod folder;
mod locked;
mod log;
mod migration;
mod progress;
mod teamwork;
mod weights;

pub(crate) use checkpoint::{Checkpoint, Checkpoints};
pub use checksum::Checksum;
pub(crate) use checksum::Summing;
pub(crate) use config::{Config, Origin, Settings, precision_name};
pub(crate) use folder::RunFolder;
pub use locked::{Folder, whereabouts};
pub use log::Metrics;
pub(crate) use log::{Log, Timing};
pub(crate) use progress::{Progress, Tally, Validation};
pub use teamwork::SyncInterval;
pub(crate) use teamwork::Teamwork;
