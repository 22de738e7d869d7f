//! What a job keeps in its run's folder: its settings, and where it stands.

mod config;
mod curves;
mod progress;
mod workers;

pub(crate) use config::{Config, Origin, Settings, precision_name};
pub(crate) use curves::Curves;
pub(crate) use progress::{Progress, Tally, Validation};
pub(crate) use shardwise_run::{Folder, Log, Metrics, RunFolder, Timing, paths as folder};
pub use workers::SyncInterval;
pub(crate) use workers::WorkerSettings;

pub(crate) type Checkpoint = shardwise_run::Checkpoint<Progress>;
pub(crate) type Checkpoints = shardwise_run::Checkpoints<Progress>;
