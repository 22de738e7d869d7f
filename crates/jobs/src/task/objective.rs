//! How the training loss differs from the plain one by which a model is scored.

use serde::{Deserialize, Serialize};
use shardwise_data::Split;
use shardwise_data::spelling::{CLASS_WEIGHTS, LABEL_SMOOTHING};
use shardwise_graph::CrossEntropyOptions;
use shardwise_nn::{Mode, Net};

use super::{Model, Target, TaskData};
use crate::{ClassWeights, Error, Result, TrainOptions};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Objective {
    #[serde(default)]
    pub label_smoothing: f32,
    /// One for each class.
    pub class_weights: Option<Vec<f32>>,
}

impl Objective {
    pub fn new(options: &TrainOptions, task: &dyn TaskData) -> Result<Self> {
        let (model, is_balanced) = (task.model(), options.class_weights == ClassWeights::Balanced);
        if is_balanced && model.classes().is_none() {
            return Err(Error::Usage(format!("{CLASS_WEIGHTS} needs a model that classifies")));
        } else if options.label_smoothing > 0.0 && matches!(model.target(), Target::Number { .. }) {
            return Err(Error::Usage(format!(
                "{LABEL_SMOOTHING} needs classes, and the target is a number"
            )));
        }
        let class_weights = model
            .classes()
            .filter(|_| is_balanced)
            .map(|it| balanced(it, &task.labels(Split::Train)));
        Ok(Self { label_smoothing: options.label_smoothing, class_weights })
    }

    /// Refuses one from a file that does not fit `model`.
    pub fn check(&self, model: &Model) -> Result<()> {
        let fits = |weights: &Vec<f32>| {
            Some(weights.len()) == model.classes() && weights.iter().all(|&it| it > 0.0)
        };
        let cause = "its weights of classes do not fit its model";
        if self.class_weights.iter().all(fits) { Ok(()) } else { Err(Error::Usage(cause.into())) }
    }

    /// Those of the loss that `net` records.
    pub fn cross_entropy(&self, net: &Net) -> CrossEntropyOptions {
        let plain = CrossEntropyOptions::default().ignore(None);
        if net.mode() != Mode::Training {
            return plain;
        }
        let weights = self.class_weights.iter().map(|it| net.graph().constant([it.len()], it));
        weights
            .fold(plain.smoothing(self.label_smoothing), |options, it| options.class_weights(&it))
    }

    /// What the mean loss of samples with these `labels` divides by, unless that is the number of samples.
    pub fn divisor(&self, model: &Model, labels: &[i32]) -> Option<f64> {
        match (&self.class_weights, model.target()) {
            (Some(weights), _) => {
                Some(labels.iter().map(|&it| f64::from(weights[it as usize])).sum())
            }
            (_, Target::NextToken { is_packed: true, .. }) => {
                Some(labels.iter().filter(|&&it| it >= 0).count() as f64)
            }
            _ => None,
        }
    }
}

/// As scikit-learn's `compute_class_weight`. A class that has no samples counts as an average one.
fn balanced(classes: usize, labels: &[i32]) -> Vec<f32> {
    let mut counts = vec![0usize; classes];
    labels.iter().for_each(|&label| counts[label as usize] += 1);
    let mean = labels.len() as f64 / counts.iter().filter(|&&it| it > 0).count() as f64;
    counts
        .into_iter()
        .map(|count| if count > 0 { (mean / count as f64) as f32 } else { 1.0 })
        .collect()
}
