//! What the commands do, as functions: [`train`], [`resume`], [`evaluate`], [`predict`],
//! [`generate`], [`export`] and [`bench()`]. They drive a [`Learner`](shardwise_learner::Learner), and a run's files are those of
//! `shardwise-run`.

mod check;
#[doc(hidden)]
pub mod fuzzing;
mod hardware;
mod images;
mod job;
mod memory;
mod monitor;
mod names;
mod options;
mod report;
mod run;
mod sentences;
mod tables;
mod task;
mod text;

pub use check::{Check, CheckOptions, CheckReport, check};
pub use hardware::Hardware;
pub use job::{
    Benchmark, Description, Evaluation, Export, ExportedAxis, ExportedTensor, Generation,
    Prediction, Predictions, Summary, bench, describe, evaluate, export, generate, plan, predict,
    resume, schema_of, simulate_threads, train, workers_of,
};
pub use monitor::{Event, Monitor, Overview};
pub use options::{
    ClassWeights, GenerateOptions, InferenceOptions, Keep, ResumeOptions, ScheduleKind,
    TrainOptions,
};
pub use run::SyncInterval;
pub use shardwise_learner::strategy::{
    ClusterOptions, Explanation, LayerExplanation, StrategyChoice,
};
use shardwise_learner::{Error, LearnerOptions, Profile, Result, files, team, units};
pub use shardwise_run::Metrics;
pub use tables::{Coefficients, LinearFit};
pub use task::{Baseline, ClassScore, model_help};
pub use text::Chat;

/// A batch's samples, and their length where that varies from batch to batch, or else 0.
type Shape = [usize; 2];
type Learner = shardwise_learner::Learner<Shape>;
