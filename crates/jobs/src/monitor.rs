//! How a job tells its caller what it is doing, and learns that it should stop.

use std::fmt;
use std::path::Path;

use shardwise_data::Skipped;

use crate::{Metrics, units};

/// Watches a job. `()` is a monitor that ignores everything.
pub trait Monitor {
    /// Called on the job's thread as things happen.
    fn observe(&mut self, _event: Event<'_>) {}

    /// Asked before each batch or token. Once it is true, a run saves a checkpoint and returns
    /// [`Error::Stopped`](crate::Error::Stopped), and any other job returns
    /// [`Error::Interrupted`](crate::Error::Interrupted).
    fn should_stop(&mut self) -> bool {
        false
    }
}

impl Monitor for () {}

/// Something that happened in a job.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// Something that the user should know.
    Notice(&'a str),
    /// A file cannot be read, and is left out.
    Skipped(&'a Skipped),
    /// Training or timing is about to begin.
    Planned(&'a Overview),
    /// Worker 0 has claimed this folder for the run.
    Claimed(&'a Path),
    /// A run has its folder, and takes its next step.
    #[non_exhaustive]
    Started {
        /// The folder.
        run: &'a Path,
        /// The steps taken earlier: 0 unless the run is resumed.
        step: u64,
        /// The steps of the whole run.
        steps: u64,
        /// Its epochs, the last of which may be partial.
        epochs: u64,
        /// The steps of a whole epoch.
        steps_per_epoch: u64,
    },
    /// A run that starts from a trained model has validated it, before the first step.
    #[non_exhaustive]
    StartValidated {
        /// Its validation loss.
        loss: f64,
    },
    /// A training step has ended.
    #[non_exhaustive]
    Step {
        /// Its number, from 1.
        step: u64,
        /// Its epoch, from 1.
        epoch: u64,
        /// The epoch's mean loss so far.
        loss: f64,
        /// The speed of the latest steps.
        samples_per_second: f64,
    },
    /// A row was added to `metrics.jsonl`.
    Metrics(&'a Metrics),
    /// A batch has been validated or classified.
    #[non_exhaustive]
    Scored {
        /// The samples so far.
        done: usize,
        /// All samples of this pass.
        total: usize,
    },
    /// A model has written these characters.
    Text(&'a str),
    /// A checkpoint is safely on disk.
    #[non_exhaustive]
    Saved {
        /// The steps that it holds.
        step: u64,
    },
}

/// What is about to be trained, and what it takes. It prints as a few lines.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Overview {
    /// The number of trainable values.
    pub parameters: u64,
    /// The number of those that are frozen.
    pub frozen_parameters: u64,
    /// The memory of weights and optimiser state.
    pub state_bytes: u64,
    /// The memory of activations and gradients.
    pub activation_bytes: u64,
    /// The host's memory for batches, and for the samples that are being decoded.
    pub loader_bytes: u64,
    /// The most memory that a worker takes on its device, apart from files that it maps.
    pub memory_bytes: u64,
    /// The tokens in a sample, for a model of text. Those of a packed row are the mean, without padding.
    pub tokens_per_sample: Option<usize>,
    pub(crate) model: String,
    /// Whether it starts from no checkpoint, as users of other libraries may not expect of a name like `gpt2`.
    pub(crate) is_untrained: bool,
    pub(crate) data: String,
    /// How a table's columns are taken, each line with its label.
    pub(crate) columns: Vec<(&'static str, String)>,
    pub(crate) training: String,
    /// The pipeline and the ways of saving memory, if there are any.
    pub(crate) method: String,
    pub(crate) device: String,
    /// Absent for one.
    pub(crate) workers: Option<String>,
}

impl fmt::Display for Overview {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [states, activations, loaders, memory] =
            [self.state_bytes, self.activation_bytes, self.loader_bytes, self.memory_bytes]
                .map(units::fine_bytes);
        let frozen = match self.frozen_parameters {
            0 => String::new(),
            count => format!(" train, and {} are frozen", units::count(count)),
        };
        let start = if self.is_untrained { ", from scratch" } else { "" };
        writeln!(
            f,
            "model     {}: {} parameters{frozen}{start}",
            self.model,
            units::count(self.parameters)
        )?;
        writeln!(f, "data      {}", self.data)?;
        self.columns
            .iter()
            .try_for_each(|(kind, names)| writeln!(f, "          {kind}: {names}"))?;
        writeln!(f, "training  {}", self.training)?;
        self.workers.iter().try_for_each(|workers| writeln!(f, "workers   {workers}"))?;
        let each = if self.workers.is_some() { " each" } else { "" };
        writeln!(
            f,
            "memory    about {memory}{each}: activations {activations}, weights and optimiser {states}, \
             loaders {loaders}"
        )?;
        if !self.method.is_empty() {
            writeln!(f, "method    {}", self.method)?;
        }
        write!(f, "device    {}", self.device)
    }
}
