//! A run's folder, and everything in it but the weights' format and the report.

mod checkpoint;
mod config;
mod folder;
mod log;
mod teamwork;

pub(crate) use checkpoint::{Checkpoints, Progress, Tally};
pub(crate) use config::{Config, Origin, Settings, precision_name};
pub use folder::Folder;
pub(crate) use folder::{RunFolder, WritableRun};
pub use log::Metrics;
pub(crate) use log::{Log, Timing};
pub use teamwork::SyncInterval;
pub(crate) use teamwork::Teamwork;
