//! An image classifier with all that using it takes, and where trained ones are found.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use shardwise_data::images::{Batch, Preprocessing, Size, Synthetic};
use shardwise_graph::{Expr, Reduction};
use shardwise_nn::{Classifier, Net, Pretrained};
use shardwise_runtime::Input;

use super::Guess;
use crate::run::{Config, RunFolder, Tally};
use crate::{Error, Learner, LearnerOptions, Result};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct ImageModel {
    #[serde(flatten)]
    pub classifier: Classifier,
    pub preprocessing: Preprocessing,
    pub class_names: Vec<String>,
}

impl ImageModel {
    /// A learner for this model that has no weights yet. Its shape is the batch size.
    pub fn learner(&self, options: LearnerOptions) -> Result<Learner> {
        let (classifier, channels) = (self.classifier, self.preprocessing.channels);
        let Size { height, width } = self.preprocessing.size;
        let forward = move |net: &Net, batch: usize| {
            let images = net.graph().input("images", [batch, height, width, channels]);
            let logits = classifier.forward(net, &images);
            net.graph().output("logits", &logits);
            (logits, batch)
        };
        let loss = |net: &Net, (logits, batch): (Expr, usize)| {
            let labels = net.graph().integer_input("labels", [batch]);
            net.layer("loss", |_| logits.cross_entropy(&labels, Reduction::Mean))
        };
        Learner::unallocated(forward, loss, 1, options)
    }

    /// Takes one training step on a batch that is not empty.
    pub fn step(&self, learner: &mut Learner, batch: &Batch) -> Result<Tally> {
        let inputs = [("images", Input::F32(&batch.images)), ("labels", Input::I32(&batch.labels))];
        let outputs = learner.step(batch.len(), &inputs)?;
        let rows = outputs.get("logits")?.chunks_exact(self.classifier.classes).zip(&batch.labels);
        let correct = rows.filter(|&(row, &label)| Guess::class_of(row) == label as usize).count();
        let loss_sum = f64::from(outputs.get("loss")?[0]) * batch.len() as f64;
        Ok(Tally { samples: batch.len() as u64, correct: correct as u64, loss_sum })
    }

    /// The logits of each of `images`, of which there is at least one.
    pub fn logits<'a>(
        &self,
        learner: &'a mut Learner,
        images: &[f32],
    ) -> Result<std::slice::ChunksExact<'a, f32>> {
        let count = images.len() / self.preprocessing.image_len();
        let outputs = learner.infer(count, &[("images", Input::F32(images))])?;
        Ok(outputs.get("logits")?.chunks_exact(self.classifier.classes))
    }

    /// The memory of one batch of images outside the engine.
    pub fn batch_bytes(&self, batch_size: usize) -> u64 {
        (batch_size as u64)
            .saturating_mul((self.preprocessing.image_len() * size_of::<f32>()) as u64)
    }

    /// Synthetic data that suits this model.
    pub fn synthetic(&self) -> Synthetic {
        Synthetic::new(
            self.preprocessing.size,
            self.preprocessing.channels,
            self.classifier.classes,
        )
    }

    /// Refuses a model from a file whose parts disagree.
    pub fn check(&self) -> Result<()> {
        let (names, classes) = (self.class_names.len(), self.classifier.classes);
        if names != classes {
            return Err(Error::Usage(format!("it names {names} of {classes} classes")));
        }
        let Size { height, width } = self.preprocessing.size;
        self.classifier.parameters(self.preprocessing.channels, [height, width])?;
        Ok(())
    }
}

/// A model with weights on disk.
pub(crate) struct Trained {
    pub model: ImageModel,
    pub weights: PathBuf,
    /// Present for a run, and absent for a checkpoint from elsewhere.
    pub config: Option<Config>,
}

impl Trained {
    /// Opens a run's folder, a timm checkpoint's folder or a Hugging Face id.
    pub fn open(name: &Path) -> Result<Self> {
        let run = RunFolder(name.into());
        if let Some(config) = Config::read(&run)? {
            if !run.weights().exists() && !run.summary().exists() {
                return Err(Error::file(
                    name,
                    "the run has saved no weights yet; go on with --resume",
                ));
            }
            return Ok(Self {
                model: config.model.clone(),
                weights: run.weights(),
                config: Some(config),
            });
        }
        let Pretrained { classifier, class_names, preprocessing: theirs, weights, .. } =
            Pretrained::open(name)?;
        let [height, width] = theirs.image_size;
        let mut preprocessing =
            Preprocessing::new(Size::new(height, width), theirs.mean, theirs.std);
        preprocessing.crop_fraction = theirs.crop_fraction;
        preprocessing.interpolation =
            theirs.interpolation.parse().map_err(|cause| Error::file(name, cause))?;
        let model = ImageModel { classifier, preprocessing, class_names };
        model.check().map_err(|cause| Error::file(name, cause))?;
        Ok(Self { model, weights, config: None })
    }
}
