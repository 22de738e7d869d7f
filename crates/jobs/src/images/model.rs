//! An image classifier with all that using it takes.

use std::path::Path;

use serde::{Deserialize, Serialize};
use shardwise_data::images::{Batch, Preprocessing, Size, Synthetic};
use shardwise_graph::{Expr, Reduction};
use shardwise_models::{Classifier, Pretrained};
use shardwise_nn::{Generator, Net};
use shardwise_runtime::Input;

use crate::task::{INPUTS, TARGETS};
use crate::{Error, Learner, LearnerOptions, Result};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct ImageModel {
    #[serde(flatten)]
    pub classifier: Classifier,
    pub preprocessing: Preprocessing,
    pub class_names: Vec<String>,
}

impl ImageModel {
    /// The model of `checkpoint`, which the user calls `name`.
    pub fn of_checkpoint(checkpoint: &Pretrained, name: &Path) -> Result<Self> {
        let Pretrained { classifier, class_names, preprocessing: theirs, .. } = checkpoint.clone();
        let [height, width] = theirs.image_size;
        let mut preprocessing =
            Preprocessing::new(Size::new(height, width), theirs.mean, theirs.std);
        preprocessing.crop_fraction = theirs.crop_fraction;
        let refuse = |cause| Error::file(name, format!("in its config.json, {cause}"));
        preprocessing.crop_mode = theirs.crop_mode.parse().map_err(refuse)?;
        preprocessing.interpolation = theirs.interpolation.parse().map_err(refuse)?;
        Ok(Self { classifier, preprocessing, class_names })
    }

    /// A learner for this model that has no weights yet. Its shape is the batch size.
    pub fn learner(&self, options: LearnerOptions) -> Result<Learner> {
        let (classifier, channels) = (self.classifier, self.preprocessing.channels);
        let Size { height, width } = self.preprocessing.size;
        let forward = move |net: &Net, batch: usize| {
            let images = net.graph().input(INPUTS, [batch, height, width, channels]);
            let logits = classifier.forward(net, &images);
            net.graph().output("logits", &logits);
            (logits, batch)
        };
        let loss = |net: &Net, (logits, batch): (Expr, usize)| {
            let labels = net.graph().integer_input(TARGETS, [batch]);
            net.layer("loss", |_| logits.cross_entropy(&labels, Reduction::Mean))
        };
        // Batch norm may refuse one sample.
        Learner::unallocated(forward, loss, 2, options)
    }

    /// The logits of each of `images`, of which there is at least one.
    pub fn logits<'a>(
        &self,
        learner: &'a mut Learner,
        images: &[f32],
    ) -> Result<std::slice::ChunksExact<'a, f32>> {
        let count = learner.scoring_shape(images.len() / self.preprocessing.image_len())?;
        let outputs = learner.infer(count, &[(INPUTS, Input::F32(images))])?;
        Ok(outputs.get("logits")?.chunks_exact(self.classifier.classes))
    }

    pub fn random_batch(&self, len: usize, seed: u64) -> Batch {
        let (mut batch, mut random) = (Batch::default(), Generator::new(seed));
        let classes = self.classifier.classes;
        batch.images = random.uniform(len * self.preprocessing.image_len(), -1.7, 1.7);
        let draws = random.uniform(len, 0.0, classes as f32);
        batch.labels = draws.iter().map(|&it| (it as usize % classes) as i32).collect();
        batch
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
