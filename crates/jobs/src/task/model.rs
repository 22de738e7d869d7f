//! A model of any kind, as a run's config holds it.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use shardwise_runtime::Plan;

use super::Batches;
use crate::images::ImageModel;
use crate::tables::TableModel;
use crate::text::TextModel;
use crate::{Learner, LearnerOptions, Result};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub(crate) enum Model {
    Images(ImageModel),
    Text(TextModel),
    Table(TableModel),
}

impl Model {
    /// The architecture's name.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Images(model) => model.classifier.architecture.name(),
            Self::Text(model) => model.name(),
            Self::Table(model) => model.architecture.name(),
        }
    }

    /// A learner that has no weights yet. Its shape is the batch size, and its inputs are
    /// [`INPUTS`](super::INPUTS) and [`TARGETS`](super::TARGETS).
    pub fn learner(&self, options: LearnerOptions) -> Result<Learner> {
        match self {
            Self::Images(model) => model.learner(options),
            Self::Text(model) => model.learner(options),
            Self::Table(model) => model.learner(options),
        }
    }

    /// Whether scoring takes the loss from the graph, as the logits would be too large.
    pub fn scores_with_loss(&self) -> bool {
        matches!(self, Self::Text(_))
    }

    /// The plan that scores a batch, for its sizes.
    pub fn scoring_plan<'a>(&self, learner: &'a mut Learner, batch: usize) -> Result<&'a Plan> {
        if self.scores_with_loss() {
            learner.evaluation_plan(batch)
        } else {
            learner.inference_plan(batch)
        }
    }

    /// The layer that fine-tuning may replace.
    pub fn head(&self) -> Option<&'static str> {
        match self {
            Self::Images(model) => Some(model.classifier.architecture.head()),
            Self::Text(_) | Self::Table(_) => None,
        }
    }

    /// The width of a classifier's output `logits`.
    pub fn classes(&self) -> Option<usize> {
        match self {
            Self::Images(model) => Some(model.classifier.classes),
            Self::Text(_) => None,
            Self::Table(model) => model.classes(),
        }
    }

    /// A classifier's classes, in the order of its outputs.
    pub fn class_names(&self) -> &[String] {
        match self {
            Self::Images(model) => &model.class_names,
            Self::Text(_) => &[],
            Self::Table(model) => &model.schema.classes,
        }
    }

    /// The model, if it is one of a table.
    pub fn table(&self) -> Option<&TableModel> {
        if let Self::Table(model) = self { Some(model) } else { None }
    }

    pub fn dropout(&self) -> f32 {
        match self {
            Self::Images(model) => model.classifier.dropout,
            Self::Text(model) => model.gpt2.dropout,
            Self::Table(model) => model.dropout,
        }
    }

    pub fn tokens_per_sample(&self) -> Option<usize> {
        match self {
            Self::Images(_) | Self::Table(_) => None,
            Self::Text(model) => Some(model.seq_len),
        }
    }

    /// What a sample is like, in words.
    pub fn describe_samples(&self) -> String {
        match self {
            Self::Images(ImageModel { preprocessing: input, classifier, .. }) => {
                format!("{}x{}, {} classes", input.size, input.channels, classifier.classes)
            }
            Self::Text(TextModel { seq_len, gpt2, .. }) => {
                format!("windows of {seq_len}, a vocabulary of {}", gpt2.vocabulary)
            }
            Self::Table(model @ TableModel { schema, .. }) => {
                let kind = model.classes().map_or("a number".into(), |it| format!("{it} classes"));
                let (target, inputs) = (&schema.target, schema.inputs.len());
                format!("column `{target}` ({kind}) from {inputs} more")
            }
        }
    }

    /// The memory of one batch outside the engine.
    pub fn batch_bytes(&self, batch_size: usize) -> u64 {
        let sample = match self {
            Self::Images(model) => model.preprocessing.image_len() * size_of::<f32>(),
            Self::Text(model) => 2 * model.seq_len * size_of::<i32>(),
            Self::Table(model) => (model.schema.inputs.len() + 1) * size_of::<f32>(),
        };
        (batch_size as u64).saturating_mul(sample as u64)
    }

    /// One batch of random samples, again and again.
    pub fn random_batches(&self, batch_size: usize, seed: u64) -> Box<dyn Batches> {
        match self {
            Self::Images(model) => Box::new(model.random_batch(batch_size, seed)),
            Self::Text(model) => Box::new(model.random_batch(batch_size, seed)),
            Self::Table(model) => Box::new(model.random_batch(batch_size, seed)),
        }
    }

    /// What other programs look for at the top of `config.json`.
    pub fn foreign_config(&self) -> Option<Value> {
        match self {
            Self::Images(_) | Self::Table(_) => None,
            Self::Text(model) => Some(model.gpt2.transformers_config()),
        }
    }

    /// Refuses a model from a file whose parts disagree.
    pub fn check(&self) -> Result<()> {
        match self {
            Self::Images(model) => model.check(),
            Self::Text(model) => model.check(),
            Self::Table(model) => model.check(),
        }
    }
}
