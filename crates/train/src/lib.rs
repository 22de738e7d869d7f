//! Training with shardwise, at two levels.
//!
//! A [`Learner`] holds a model, its parameters and its optimiser, for a loop of your own. The jobs
//! [`train`], [`resume`], [`evaluate`], [`predict`], [`generate`] and [`bench()`] are built on it,
//! and do what the commands of those names do.

mod check;
mod error;
mod files;
#[doc(hidden)]
pub mod fuzzing;
mod hardware;
mod images;
mod job;
mod learner;
mod memory;
mod monitor;
mod options;
mod profile;
mod report;
mod run;
mod strategy;
mod tables;
mod task;
mod team;
mod text;
pub mod units;

pub use check::{Check, CheckOptions, CheckReport, check};
pub use error::{Error, Result};
pub use hardware::Hardware;
pub use job::{
    Benchmark, Description, Evaluation, Generation, Prediction, Predictions, Summary, bench,
    describe, evaluate, generate, plan, predict, resume, train, workers_of,
};
pub use learner::{Learner, LearnerOptions};
pub use monitor::{Event, Monitor, Overview};
pub use options::{
    GenerateOptions, InferenceOptions, Keep, ResumeOptions, ScheduleKind, TrainOptions,
};
pub use profile::{Profile, ProfileRow};
pub use report::{Chart, Report, Scale, Series, Table};
#[doc(hidden)]
pub use run::whereabouts;
pub use run::{Checksum, Folder, Metrics, SyncInterval};
pub use strategy::{ClusterOptions, Explanation, LayerExplanation, StrategyChoice};
pub use tables::{Coefficients, LinearFit};
pub use task::{Baseline, ClassScore};
pub use team::{agree, decide};
