//! Trains neural networks by compiling the training step once and replaying it.
//!
//! There are three levels, each built on the next:
//!
//! - [`jobs`] does what the commands do, with checkpoints, metrics and a report.
//! - A [`Learner`] trains a model of your own, in a loop of your own. The model is a function of
//!   a [`Net`], written with the layers of [`nn`] and the arithmetic of [`Expr`]. It runs on
//!   one worker, or on a [`team`].
//! - An [`engine::Engine`] compiles and runs any [`Graph`].
//!
//! Tensors are row-major, and images are channels-last: `[n, h, w, c]`.
//! `docs/library.md` and `examples/` show each level at work.

pub use shardwise_graph::{
    AttentionOptions, ConvOptions, CrossEntropyOptions, DType, Expr, Graph, GraphError,
    Interpolation, PoolOptions, Precision, Reduction,
};
pub use shardwise_learner::{
    BatchShape, Error, Learner, LearnerOptions, Pass, Profile, ProfileRow, Result,
};
pub use shardwise_nn::Net;
pub use shardwise_runtime::{Device, Input, Outputs, Upload};
#[doc(inline)]
pub use {shardwise_comm as comm, shardwise_data as data};

#[doc(hidden)]
pub mod cli;
mod crew;
mod launch;
mod progress;

/// Layers, initialisers, optimisers and weight files, with the built-in and pretrained models.
pub mod nn {
    pub use shardwise_models::*;
    pub use shardwise_nn::*;
}

/// Compiles graphs and runs them on named inputs.
pub mod engine {
    pub use shardwise_runtime::{
        CpuError, CudaError, CudaReport, Element, Engine, EngineError, EngineOptions, GpuReport,
        Isa, LibraryReport, Plan, StepProfile, Tuning, cores,
    };
}

/// For a [`Learner`] on several workers: starting them, and splitting a model over them.
///
/// [`LearnerOptions::split`] joins the two. `docs/library.md` has an example.
pub mod team {
    pub use shardwise_learner::strategy::{
        ClusterOptions, Explanation, LayerExplanation, Shard, Strategy, StrategyChoice,
    };
    pub use shardwise_learner::team::{
        agree, broadcast, check_alike, decide, gather_one, run_processes, run_threads,
    };
    pub use shardwise_learner::{Coupling, Parallelism};
    pub use shardwise_runtime::Team;
    pub use shardwise_runtime::cost::{Activity, Interval};
}

/// For a training loop of your own: a run's folder, its report and curves, and workers that fail together.
pub mod run {
    pub use shardwise_learner::{agree, decide};
    pub use shardwise_run::{Chart, Checksum, EventFile, Folder, Report, Scale, Series, Table};
}

/// What the commands do, as functions.
///
/// ```no_run
/// use shardwise::jobs::{self, TrainOptions};
///
/// let mut options = TrainOptions::default();
/// options.model = Some("resnet18".into());
/// options.dataset = Some("photos".into());
/// let summary = jobs::train(&options, &mut ())?;
/// println!("{:?}, in {}", summary.val_accuracy, summary.out.display());
/// # Ok::<(), shardwise::Error>(())
/// ```
pub mod jobs {
    pub use shardwise_data::spelling::Spelling;
    pub use shardwise_jobs::{
        Baseline, Benchmark, Chat, Check, CheckOptions, CheckReport, ClassScore, ClassWeights,
        ClusterOptions, Coefficients, Description, Evaluation, Event, Explanation, Export,
        ExportedAxis, ExportedTensor, GenerateOptions, Generation, Hardware, InferenceOptions,
        Keep, LayerExplanation, LinearFit, Metrics, Monitor, Overview, Prediction, Predictions,
        ResumeOptions, ScheduleKind, StrategyChoice, Summary, SyncInterval, TrainOptions, bench,
        check, describe, evaluate, export, generate, plan, predict, resume, schema_of,
        simulate_threads, train, workers_of,
    };
    pub use shardwise_runtime::Team;

    pub use crate::crew::Crew;
    pub use crate::launch::WorkerOptions;
    pub use crate::progress::ProgressDisplay;
}

/// Runs the manual's examples as tests.
#[cfg(doctest)]
#[doc = include_str!("../docs/library.md")]
struct Manual;

#[cfg(doctest)]
#[doc = include_str!("../docs/communicator.md")]
struct CommunicatorManual;
