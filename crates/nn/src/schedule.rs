//! Schedules of the learning rate. The cosine is from Loshchilov and Hutter, "SGDR: stochastic
//! gradient descent with warm restarts" (2016), and one cycle from Smith and Topin,
//! "Super-convergence" (2017).

use std::f64::consts::PI;

use serde::{Deserialize, Serialize};

/// How the learning rate changes over a run. It is a pure function of the step, so a resumed
/// run needs no state for it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Schedule {
    /// It stays at its peak.
    #[default]
    Constant,
    /// It rises linearly to its peak, then falls towards zero as in `CosineAnnealingLR`.
    #[non_exhaustive]
    Cosine {
        /// The length of the rise, which may be 0.
        warmup_steps: u64,
    },
    /// As `OneCycleLR` with its defaults: up from 1/25 of the peak for 30% of the run, then down
    /// to 1/250,000 of it. The momentum goes from 0.95 to 0.85 and back.
    OneCycle,
}

impl Schedule {
    /// A [`Cosine`](Self::Cosine) after so many steps of warm-up.
    pub const fn cosine(warmup_steps: u64) -> Self {
        Self::Cosine { warmup_steps }
    }

    /// The learning rate at `step` (from 0) of `total` steps, as a fraction of its peak. Steps
    /// past the end repeat the last.
    pub fn rate(self, step: u64, total: u64) -> f64 {
        let step = step.min(total.saturating_sub(1));
        match self {
            Self::Constant => 1.0,
            Self::Cosine { warmup_steps } if step < warmup_steps => {
                (step + 1) as f64 / warmup_steps as f64
            }
            Self::Cosine { warmup_steps } => {
                ease(1.0, 0.0, (step - warmup_steps) as f64 / (total - warmup_steps).max(1) as f64)
            }
            Self::OneCycle => one_cycle([1.0 / 25.0, 1.0, 1.0 / 25e4], step, total),
        }
    }

    /// The momentum (or Adam's first beta) at `step`, if this schedule sets it.
    pub fn momentum(self, step: u64, total: u64) -> Option<f64> {
        (self == Self::OneCycle).then(|| one_cycle([0.95, 0.85, 0.95], step, total))
    }
}

fn one_cycle([start, middle, end]: [f64; 3], step: u64, total: u64) -> f64 {
    let total = total.max(1) as f64;
    // The turn is never 0, as no whole number of steps has 30% equal to 1.
    let (turn, last) = (0.3 * total - 1.0, total - 1.0);
    let step = last.min(step as f64);
    if step <= turn {
        ease(start, middle, step / turn)
    } else {
        ease(middle, end, (step - turn) / (last - turn))
    }
}

/// Half a cosine wave from `start` to `end`.
fn ease(start: f64, end: f64, progress: f64) -> f64 {
    end + (start - end) * (1.0 + (PI * progress).cos()) / 2.0
}
