//! Where a run stands, and which of its weights it will keep.

use serde::{Deserialize, Serialize};
use shardwise_run::LoopState;
use shardwise_runtime::Tuning;

use super::Metrics;
use crate::Keep;
use crate::task::Score;

/// A classifier's loss starts to rise while its accuracy still does, as it grows sure of its few
/// mistakes. Up to this multiple of the lowest loss, more accuracy makes up for that.
const MOST_LOSS_FOR_ACCURACY: f64 = 1.25;

/// With the learner's tensors, all that it takes to go on exactly.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Progress {
    pub step: u64,
    /// The samples since the last row of metrics.
    pub window: Tally,
    /// The samples of this epoch.
    pub epoch: Tally,
    /// The validation loss of the weights that a fine-tuning began with.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub start_val_loss: Option<f64>,
    /// The last validation.
    pub validated: Option<Validation>,
    /// The first of those with the lowest loss.
    pub best: Option<Validation>,
    /// The number of validations since that one.
    #[serde(default)]
    pub since_best: u64,
    pub seconds: f64,
    /// What worker 0 has sent, and how long it has waited for the others.
    pub bytes_sent: u64,
    pub seconds_waiting: f64,
    /// Each worker's samples since the weights were last averaged.
    pub unaveraged: Vec<u64>,
    /// The choices that a GPU has made by timing, which decide its rounding.
    #[serde(default)]
    pub tuning: Tuning,
}

/// How the weights of one step did.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Validation {
    #[serde(flatten)]
    pub row: Metrics,
    /// Absent where there is nothing to validate on.
    pub score: Option<Score>,
}

impl LoopState for Progress {
    fn step(&self) -> u64 {
        self.step
    }
}

impl Progress {
    /// Takes note of `validation`, and returns whether it is the best so far.
    pub fn record(&mut self, validation: Validation) -> bool {
        let lowest = self.best.as_ref().and_then(|best| best.row.val_loss);
        let gains = validation.row.val_loss.is_some_and(|it| it < lowest.unwrap_or(f64::INFINITY));
        if gains {
            (self.best, self.since_best) = (Some(validation.clone()), 0);
        } else if lowest.is_some() {
            self.since_best += 1;
        }
        self.validated = Some(validation);
        gains
    }

    /// The validation of the weights that the run would keep if it ended at its last one.
    pub fn kept(&self, keep: Keep) -> Option<&Validation> {
        let last = self.validated.as_ref()?;
        let Some(best) = self.best.as_ref().filter(|_| keep == Keep::Best) else {
            return Some(last);
        };
        let last_is_better = last.row.val_accuracy > best.row.val_accuracy
            && last.row.val_loss <= best.row.val_loss.map(|it| it * MOST_LOSS_FOR_ACCURACY);
        Some(if last_is_better { last } else { best })
    }
}

/// Running sums over samples.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Tally {
    pub samples: u64,
    /// Absent where samples have no class.
    pub correct: Option<u64>,
    pub loss_sum: f64,
    /// What the mean loss divides by, unless that is the samples: their scored tokens, or their classes' weights.
    pub divisor: Option<f64>,
}

impl Tally {
    /// Of `samples` that have no class, whose mean `loss` was taken with this `divisor`.
    pub fn of_mean(samples: u64, loss: f64, divisor: Option<f64>) -> Self {
        Self { samples, correct: None, loss_sum: loss * divisor.unwrap_or(samples as f64), divisor }
    }

    pub fn add(&mut self, other: Self) {
        self.divisor = self.divisor.into_iter().chain(other.divisor).reduce(|a, b| a + b);
        self.samples += other.samples;
        self.correct = self.correct.into_iter().chain(other.correct).reduce(|a, b| a + b);
        self.loss_sum += other.loss_sum;
    }

    /// As it travels between workers.
    pub fn to_numbers(self) -> [f64; 4] {
        let correct = self.correct.map_or(-1.0, |it| it as f64);
        [self.samples as f64, correct, self.loss_sum, self.divisor.unwrap_or(-1.0)]
    }

    pub fn from_numbers([samples, correct, loss_sum, divisor]: [f64; 4]) -> Self {
        Self {
            samples: samples as u64,
            correct: (correct >= 0.0).then_some(correct as u64),
            loss_sum,
            divisor: (divisor >= 0.0).then_some(divisor),
        }
    }

    pub fn loss(&self) -> Option<f64> {
        (self.samples > 0).then(|| self.loss_sum / self.divisor.unwrap_or(self.samples as f64))
    }

    pub fn accuracy(&self) -> Option<f64> {
        self.correct
            .filter(|_| self.samples > 0)
            .map(|correct| correct as f64 / self.samples as f64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The step that is kept after validations with these losses and accuracies, and the count of
    /// those since the best.
    fn kept(figures: &[(f64, Option<f64>)], keep: Keep) -> (u64, u64) {
        let mut progress = Progress::default();
        for (&(loss, val_accuracy), step) in figures.iter().zip(1..) {
            let mut row = Metrics::default();
            (row.step, row.val_loss, row.val_accuracy) = (step, Some(loss), val_accuracy);
            progress.record(Validation { row, score: None });
        }
        (progress.kept(keep).unwrap().row.step, progress.since_best)
    }

    #[test]
    fn the_first_lowest_loss_is_kept_unless_the_end_is_more_accurate_at_little_cost() {
        let regression = [(3.0, None), (1.0, None), (1.0, None), (1.1, None)];
        assert_eq!(kept(&regression, Keep::Best), (2, 2));
        assert_eq!(kept(&regression, Keep::Last), (4, 2));
        assert_eq!(kept(&[(1.0, Some(0.8)), (1.1, Some(0.9))], Keep::Best), (2, 1));
        assert_eq!(kept(&[(1.0, Some(0.8)), (1.1, Some(0.8))], Keep::Best), (1, 1));
        assert_eq!(kept(&[(1.0, Some(0.8)), (2.0, Some(0.9))], Keep::Best), (1, 1));
    }
}
