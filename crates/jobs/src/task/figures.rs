//! What a score says beyond its loss and accuracy: its baselines, and how each class did.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Model, Score};

/// How a classifier did on one class. As in scikit-learn, a ratio of nothing is 0.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ClassScore {
    /// The class's name.
    pub label: String,
    /// The samples that belong to it.
    pub samples: usize,
    /// Of those that were given this class, the share that belong to it.
    pub precision: f64,
    /// Of those that belong to it, the share that were given it.
    pub recall: f64,
    /// The harmonic mean of the two.
    pub f1: f64,
}

/// What the best answer that ignores the inputs scores on the same samples. A model that does no
/// better has learnt nothing.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Baseline {
    /// The loss of the targets' mean, or of the classes' or tokens' frequencies.
    pub loss: f64,
    /// The share of the commonest class.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub accuracy: Option<f64>,
    /// One in the number of classes that have samples.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub balanced_accuracy: Option<f64>,
    /// The error of the targets' mean, in their units.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rmse: Option<f64>,
    /// The exponential of the loss, for a model of text.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub perplexity: Option<f64>,
}

#[derive(Clone, Copy, Default)]
struct Counts {
    samples: usize,
    predicted: usize,
    correct: usize,
}

impl Score {
    /// Of the classes that have samples or were predicted.
    fn counts(&self) -> BTreeMap<usize, Counts> {
        let mut counts = BTreeMap::<_, Counts>::new();
        for (&(truth, predicted), &count) in &self.confusion {
            counts.entry(predicted).or_default().predicted += count;
            let own = counts.entry(truth).or_default();
            own.samples += count;
            own.correct += if truth == predicted { count } else { 0 };
        }
        counts
    }

    fn present(&self) -> Vec<Counts> {
        self.counts().into_values().filter(|it| it.samples > 0).collect()
    }

    /// The mean recall of the classes that have samples.
    pub fn balanced_accuracy(&self) -> Option<f64> {
        let classes = self.present();
        let recalls: f64 = classes.iter().map(|it| ratio(it.correct, it.samples)).sum();
        (!classes.is_empty()).then(|| recalls / classes.len() as f64)
    }

    pub fn per_class(&self, model: &Model) -> Vec<ClassScore> {
        let score = |(class, Counts { samples, predicted, correct })| ClassScore {
            label: model.class_names().get::<usize>(class).cloned().unwrap_or_default(),
            samples,
            precision: ratio(correct, predicted),
            recall: ratio(correct, samples),
            f1: ratio(2 * correct, samples + predicted),
        };
        self.counts().into_iter().map(score).collect()
    }

    pub fn baseline(&self, model: &Model) -> Baseline {
        let (classes, loss) = (self.present(), self.baseline_loss);
        let commonest = classes.iter().map(|it| it.samples).max();
        Baseline {
            loss,
            accuracy: commonest.map(|it| ratio(it, self.tally.samples as usize)),
            balanced_accuracy: commonest.map(|_| ratio(1, classes.len())),
            rmse: model.rmse(loss),
            perplexity: model.tokens_per_sample().map(|_| loss.exp()),
        }
    }
}

fn ratio(part: usize, whole: usize) -> f64 {
    part as f64 / whole.max(1) as f64
}
