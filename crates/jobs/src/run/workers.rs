//! The settings of a run that concern its workers.

use std::fmt;
use std::num::NonZero;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use shardwise_comm::Compression;
use shardwise_data::spelling::{LOCAL_BATCH_NORM, SYNC_EVERY};
use shardwise_learner::strategy::Strategy;
use shardwise_learner::{Coupling, Fit, Parallelism};
use shardwise_runtime::{Device, Team};

use crate::task::{Model, Parts};
use crate::{Error, Event, Learner, Monitor, Result, StrategyChoice, TrainOptions, units};

/// How often workers average their weights, when they do not sum their gradients in every step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum SyncInterval {
    /// After so many steps, and at the end of each epoch.
    Steps(NonZero<u64>),
    /// At the end of each epoch.
    Epoch,
}

impl SyncInterval {
    pub(crate) fn ends_at(self, step: u64) -> bool {
        matches!(self, Self::Steps(steps) if step.is_multiple_of(steps.get()))
    }
}

/// Reads a number of steps, or `epoch`.
impl FromStr for SyncInterval {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "epoch" => Ok(Self::Epoch),
            _ => text
                .parse()
                .map(Self::Steps)
                .map_err(|_| "write a number of steps from 1, or `epoch`".into()),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct WorkerSettings {
    /// The number that the run last ran on.
    pub workers: usize,
    pub transport: String,
    pub is_on_one_machine: bool,
    #[serde(with = "super::config::by_name")]
    pub compress: Compression,
    pub sync_every: Option<SyncInterval>,
    pub local_batch_norm: bool,
    pub strategy: Strategy,
    /// Whether a search chose it, and so would again for other workers.
    pub is_searched: bool,
    /// The gigabytes that each may take, if they were given.
    #[serde(default)]
    pub memory: Option<f64>,
}

impl WorkerSettings {
    pub fn new(options: &TrainOptions) -> Self {
        Self {
            workers: options.team.size(),
            transport: options.team.transport(options.device).into(),
            is_on_one_machine: options.team.on_machine() == options.team.size(),
            compress: options.compress,
            sync_every: options.sync_every,
            local_batch_norm: options.local_batch_norm,
            strategy: Strategy::default(),
            is_searched: false,
            memory: options.memory,
        }
    }

    pub fn move_to(&mut self, team: &Team, device: Device) {
        (self.workers, self.transport) = (team.size(), team.transport(device).into());
        self.is_on_one_machine = team.on_machine() == team.size();
    }

    /// The number of groups of workers that each have batch statistics of their own.
    pub fn normalising_groups(&self) -> usize {
        if self.is_exact() { 1 } else { self.workers }
    }

    /// Whether the workers compute one graph between them.
    pub fn is_exact(&self) -> bool {
        self.sync_every.is_none() && !self.local_batch_norm
    }

    /// How the workers share the steps of `model`, which come in `parts`.
    pub fn parallelism(&self, model: &Model, parts: Parts, choice: StrategyChoice) -> Parallelism {
        let mut per_sample: Vec<_> = model.tensors().iter().map(|it| it.name).collect();
        per_sample.extend((!model.scores_with_loss()).then_some("logits"));
        let mut parallelism = Parallelism::new(&per_sample, choice);
        (parallelism.compression, parallelism.accumulated) = (self.compress, parts.count());
        parallelism.coupling = match (self.sync_every, self.local_batch_norm) {
            (Some(_), _) => Coupling::Weights,
            (None, true) => Coupling::Gradients,
            (None, false) => Coupling::Exact,
        };
        parallelism
    }

    /// Splits `learner`, which has no weights yet: by `choice`, or else by the strategy so far. Its plans get so
    /// much `memory`.
    pub fn split(
        &mut self,
        learner: &mut Learner,
        (model, parts): (&Model, Parts),
        choice: Option<&StrategyChoice>,
        memory: u64,
        monitor: &mut dyn Monitor,
    ) -> Result<()> {
        if matches!(choice, Some(StrategyChoice::File(_))) && !self.is_exact() {
            let cause = format!(
                "{SYNC_EVERY} and {LOCAL_BATCH_NORM} give each worker the whole model, so they take no strategy file"
            );
            return Err(Error::Usage(cause));
        }
        self.is_searched = choice.map_or(self.is_searched, |it| *it == StrategyChoice::Auto);
        let is_kept = choice.is_none();
        let choice = choice.cloned().unwrap_or(StrategyChoice::Given(self.strategy.clone()));
        let (shape, usual) = (model.shape(parts.size()), Strategy::default());
        learner.set_memory(memory);
        let kept = match &choice {
            StrategyChoice::Data | StrategyChoice::Auto => Some(&usual),
            StrategyChoice::Given(same) => Some(same).filter(|it| it.micro_batches == 1),
            _ => None,
        };
        // A batch that leaves no memory may be too large even to plan, and is about to be refused.
        if let Some(kept) = kept.filter(|_| self.workers == 1)
            && (memory == 0 || learner.fits(shape, parts.count())? == Fit::AsItIs)
        {
            self.strategy = kept.clone();
            return Ok(());
        }
        learner.split(shape, self.parallelism(model, parts, choice))?;
        if is_kept && self.strategy != *learner.strategy() {
            monitor.observe(Event::Notice("the run's strategy no longer fits in memory; it goes on with another, which rounds differently"));
        }
        self.strategy = learner.strategy().clone();
        if let Some(found) = learner.explanation() {
            let [chosen, plain] =
                [found.step_seconds, found.data_parallel_step_seconds].map(units::milliseconds);
            monitor.observe(Event::Notice(&match found.chosen.is_data_parallel() {
                false => format!("the strategy that was found is predicted to take {chosen} a step, and data parallelism {plain}"),
                true => format!("no strategy is clearly faster than data parallelism, at a predicted {plain} a step"),
            }));
        }
        Ok(())
    }

    /// Early gradients change too fast to be sent late, so top-k warms up: it sends everything for
    /// the first fortieth of the run, and then four times its fraction for a twentieth. See Lin et
    /// al., "Deep Gradient Compression" (2018).
    pub fn compression_at(&self, step: u64, steps: u64) -> Compression {
        let Compression::TopK(fraction) = self.compress else { return self.compress };
        match step * 40 / steps {
            // Compressed averaging must know each mean, so it cannot turn compression off.
            0 if steps >= 40 => {
                self.sync_every.map_or(Compression::None, |_| Compression::TopK(1.0))
            }
            1 | 2 if steps >= 40 => Compression::TopK((4.0 * fraction).min(1.0)),
            _ => self.compress,
        }
    }
}

impl fmt::Display for WorkerSettings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} over {}", self.workers, self.transport)?;
        match self.sync_every {
            Some(SyncInterval::Steps(steps)) => write!(f, ", averaging every {steps} steps")?,
            Some(SyncInterval::Epoch) => f.write_str(", averaging each epoch")?,
            None if self.local_batch_norm => f.write_str(", local batch norm")?,
            None if self.strategy.is_data_parallel() || self.strategy.stages() > 1 => {}
            None => write!(f, ", {} layers split in their own way", self.strategy.layers().len())?,
        }
        if self.compress != Compression::None {
            write!(f, ", compressed by {}", self.compress)?;
        }
        Ok(())
    }
}
