//! The numbers in which the two kinds of net learn differently.

use super::{nnue, resnet};
use crate::model::Architecture;

const WARM_UP_STEPS: f64 = 30.0;

pub struct Recipe {
    pub sample_bytes: usize,
    /// Samples in a step, over all workers, unless that leaves each fewer than `least_share`.
    pub batch: usize,
    pub least_share: usize,
    /// How often a sample is drawn, on average.
    pub reuse: usize,
    pub peak_rate: f64,
    /// The steps after which the learning rate has fallen by √2.
    pub rate_steps: f64,
    pub weight_decay: f64,
    /// How many samples are kept of those seen. Early games are soon outdated, and later ones are not.
    pub window: fn(f64) -> f64,
    /// The most random moves that a game of practice starts with, on the 8×8 board.
    pub longest_opening: usize,
    /// A thread's games in a round of a minute or so.
    pub games_per_thread: usize,
}

impl Recipe {
    pub fn of(architecture: Architecture) -> &'static Self {
        match architecture {
            Architecture::Nnue => &nnue::RECIPE,
            Architecture::Resnet(_) => &resnet::RECIPE,
        }
    }

    pub fn kept(&self, seen: u64) -> usize {
        (self.window)(seen as f64) as usize
    }

    /// It falls with the steps, however long the run, and once more towards the run's end.
    pub fn learning_rate(&self, steps: u64, progress: f64) -> f64 {
        let warmth = ((steps + 1) as f64 / WARM_UP_STEPS).min(1.0);
        let ending = ((1.0 - progress) / 0.3).clamp(0.15, 1.0);
        self.peak_rate * warmth * ending / (1.0 + steps as f64 / self.rate_steps).sqrt()
    }
}
