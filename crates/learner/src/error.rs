use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};

use shardwise_data::spelling::Spelling;
use shardwise_data::spelling::{BATCH_SIZE, LOADERS, SEQ_LEN};
use shardwise_graph::GraphError;
use shardwise_models::PretrainedError;
use shardwise_nn::WeightError;
use shardwise_runtime::EngineError;

use crate::units;

/// The result of a job or of a call to a [`Learner`](crate::Learner).
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a job or a call failed. The message names the cause and the way out.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An option is out of range, or contradicts another.
    #[error("{0}")]
    Usage(String),
    /// A model has a mistake in it.
    #[error(transparent)]
    Graph(#[from] GraphError),
    /// The engine refused an input or a setting.
    #[error(transparent)]
    Engine(EngineError),
    /// Another worker has died or hangs, or the workers cannot reach each other.
    #[error(transparent)]
    Comm(#[from] shardwise_comm::Error),
    /// The workers were given different data or settings.
    #[error("{0}")]
    Unlike(String),
    /// The job has failed on this worker of the team, and ends on all. Worker 0 gets its own errors
    /// as they are, and should be the one to report.
    #[error("worker {rank}: {cause}")]
    #[non_exhaustive]
    Worker {
        /// The first that failed.
        rank: usize,
        /// Its message.
        cause: String,
        /// Whether it came between two steps, and so spoilt nothing.
        between_steps: bool,
    },
    /// A data set or an image cannot be used.
    #[error(transparent)]
    Data(#[from] shardwise_data::Error),
    /// A weight file cannot be used.
    #[error(transparent)]
    Weights(#[from] WeightError),
    /// A pretrained model cannot be found or used.
    #[error(transparent)]
    Pretrained(#[from] PretrainedError),
    /// A run, or a file of one, cannot be used.
    #[error("{}: {cause}", path.display())]
    #[non_exhaustive]
    File {
        /// The file or folder.
        path: PathBuf,
        /// What is wrong with it.
        cause: String,
    },
    /// A file cannot be written. If an earlier version existed, it is whole.
    #[error("cannot write {}: {cause}", path.display())]
    #[non_exhaustive]
    Write {
        /// The file or folder.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// The job was refused before it began, as it would not fit in memory.
    #[error(
        "a batch of {batch_size} would take {} of {}, and no way of saving fits it in the {} available; {}",
        units::bytes(*needed), memory_name(*on_gpu), units::bytes(*available), smaller_batch(*fits)
    )]
    #[non_exhaustive]
    OutOfMemory {
        /// The batch size that was asked for.
        batch_size: usize,
        /// The bytes that it takes.
        needed: u64,
        /// The bytes that are free.
        available: u64,
        /// The largest batch size that fits, if any does.
        fits: Option<usize>,
        /// Whether it is a GPU's memory that is short.
        on_gpu: bool,
    },
    /// The loss or a weight is no longer a finite number.
    #[error("training diverged at step {step}: {advice}")]
    #[non_exhaustive]
    Diverged {
        /// The step at which it was noticed, from 1.
        step: u64,
        /// What was seen, what is kept, and what to try.
        advice: String,
    },
    /// The `Monitor` asked a job that keeps nothing to stop.
    #[error("interrupted")]
    Interrupted,
    /// A run ended early, and `jobs::resume` can go on with it.
    #[error(
        "{cause}\nThe run is kept as of step {step}. {} go on with:\n  {}",
        if matches!(**cause, Error::Interrupted) { "You can" } else { "Once that is put right," },
        resuming(run)
    )]
    #[non_exhaustive]
    Stopped {
        /// The run's folder.
        run: PathBuf,
        /// The step of its last checkpoint, or 0 where there is none.
        step: u64,
        /// [`Interrupted`](Self::Interrupted), or what went wrong.
        cause: Box<Error>,
    },
    /// Any other failure, such as one of your own that workers must [`agree`](crate::agree) on.
    #[error("{0}")]
    Failed(String),
}

impl From<EngineError> for Error {
    fn from(error: EngineError) -> Self {
        if let EngineError::Comm(cause) = error { Self::Comm(cause) } else { Self::Engine(error) }
    }
}

impl Error {
    /// Whether it comes between steps, so that all the work so far can be kept.
    pub fn is_between_steps(&self) -> bool {
        matches!(
            self,
            Self::Interrupted
                | Self::Data(_)
                | Self::File { .. }
                | Self::Worker { between_steps: true, .. }
        )
    }

    /// An [`Error::File`], for a file of a loop of your own.
    pub fn file(path: &Path, cause: impl Display) -> Self {
        Self::File { path: path.into(), cause: cause.to_string() }
    }

    /// An [`Error::Diverged`], for a loop of your own.
    pub fn diverged(step: u64, advice: impl Display) -> Self {
        Self::Diverged { step, advice: advice.to_string() }
    }

    /// An [`Error::Stopped`] with this error as its cause.
    pub fn stopped(self, run: PathBuf, step: u64) -> Self {
        Self::Stopped { run, step, cause: self.into() }
    }

    /// An [`Error::Write`], for a file of a loop of your own.
    pub fn write(path: &Path, cause: io::Error) -> Self {
        Self::Write { path: path.into(), cause }
    }
}

/// What messages call the memory that is short.
pub fn memory_name(on_gpu: bool) -> &'static str {
    if on_gpu { "the GPU's memory" } else { "memory" }
}

/// The call that goes on with `run`.
fn resuming(run: &Path) -> String {
    match Spelling::current() {
        Spelling::Keywords => format!("shardwise.train(resume={run:?})"),
        _ => format!("shardwise train --resume {}", units::shell_word(run)),
    }
}

fn smaller_batch(fits: Option<usize>) -> String {
    match fits {
        Some(size) => format!("{BATCH_SIZE:#}{size} fits"),
        None => format!(
            "no batch size was found that fits: give it more memory or workers, or choose a smaller model, data set, \
             image size or {SEQ_LEN}, or fewer {LOADERS}"
        ),
    }
}
