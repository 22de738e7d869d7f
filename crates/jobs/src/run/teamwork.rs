//! The settings of a run that concern its workers.

use std::fmt;
use std::num::NonZero;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use shardwise_comm::Compression;
use shardwise_runtime::{Device, Team};

use crate::strategy::Stored;
use crate::task::{BY_SAMPLE, Parts};
use crate::{Learner, Result, TrainOptions};
use shardwise_learner::Coupling;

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
pub(crate) struct Teamwork {
    /// Those of the last sitting.
    pub workers: usize,
    pub transport: String,
    pub is_on_one_machine: bool,
    #[serde(with = "super::config::by_name")]
    pub compress: Compression,
    pub sync_every: Option<SyncInterval>,
    pub local_batch_norm: bool,
    pub strategy: Stored,
    /// Whether a search chose it, and so would again for other workers.
    pub is_searched: bool,
}

impl Teamwork {
    pub fn new(options: &TrainOptions) -> Self {
        Self {
            workers: options.team.size(),
            transport: options.team.transport(options.device).into(),
            is_on_one_machine: options.team.on_machine() == options.team.size(),
            compress: options.compress,
            sync_every: options.sync_every,
            local_batch_norm: options.local_batch_norm,
            strategy: Stored::default(),
            is_searched: false,
        }
    }

    pub fn move_to(&mut self, team: &Team, device: Device) {
        (self.workers, self.transport) = (team.size(), team.transport(device).into());
        self.is_on_one_machine = team.on_machine() == team.size();
    }

    /// The number of groups of workers that each have batch statistics of their own.
    pub fn normalising_groups(&self) -> usize {
        if self.sync_every.is_some() || self.local_batch_norm { self.workers } else { 1 }
    }

    /// Makes `learner` one of the team, before it has weights.
    pub fn enlist(&self, learner: &mut Learner, parts: Parts) -> Result<()> {
        let coupling = match (self.sync_every, self.local_batch_norm) {
            (Some(_), _) => Coupling::Weights,
            (None, true) => Coupling::Gradients,
            (None, false) => Coupling::Exact,
        };
        learner.join_team(coupling, self.strategy.0.clone(), &BY_SAMPLE, parts.size())
    }

    /// Early gradients change too fast to be sent late, so top-k warms up: it sends everything for
    /// the first fortieth of the run, and then four times its fraction for a twentieth.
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

impl fmt::Display for Teamwork {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} over {}", self.workers, self.transport)?;
        match self.sync_every {
            Some(SyncInterval::Steps(steps)) => write!(f, ", averaging every {steps} steps")?,
            Some(SyncInterval::Epoch) => f.write_str(", averaging each epoch")?,
            None if self.local_batch_norm => f.write_str(", local batch norm")?,
            None if self.strategy.0.is_empty() => {}
            None => write!(f, ", {} layers split in their own way", self.strategy.0.len())?,
        }
        if self.compress != Compression::None {
            write!(f, ", compressed by {}", self.compress)?;
        }
        Ok(())
    }
}
