//! Classifying images, as the jobs see it.

use shardwise_data::images::{self, Augmentation, Dataset, Loader};
use shardwise_data::{LoaderOptions, Skipped, Split};
use shardwise_nn::Optimizer;
use shardwise_runtime::Input;

use super::{ImageModel, defaults};
use crate::report::Findings;
use crate::run::Origin;
use crate::task::{Batch, Batches, Defaults, Model, Score, Scorer, Task};
use crate::{Keep, Learner, Result, TrainOptions, units};

pub(crate) struct ImageTask {
    pub(super) model: ImageModel,
    pub(super) dataset: Dataset,
}

impl Task for ImageTask {
    fn model(&self) -> Model {
        Model::Images(self.model.clone())
    }

    fn len(&self, split: Split) -> usize {
        self.dataset.len(split)
    }

    fn fingerprint(&self) -> String {
        self.dataset.fingerprint()
    }

    fn describe_parts(&self) -> String {
        let [train, validation] =
            [Split::Train, Split::Validation].map(|split| units::count(self.len(split) as u64));
        let kind = if self.dataset.is_held_out() { "held-out" } else { "validation" };
        format!("{train} training and {validation} {kind} images")
    }

    fn defaults(&self, _: Option<&Origin>, _: Option<u64>, threads: usize) -> Defaults {
        Defaults {
            batch_size: defaults::batch_size(self.model.preprocessing.size, self.len(Split::Train)),
            epochs: defaults::EPOCHS,
            loaders: defaults::loaders(&self.dataset, threads),
            augment: self.dataset.suggested_augmentation(),
            keep: Keep::Best,
        }
    }

    fn optimizer(
        &self,
        options: &TrainOptions,
        origin: Option<&Origin>,
        steps: u64,
    ) -> Result<Optimizer> {
        let scale =
            origin.map(|it| defaults::weight_scale(&self.model, &it.weights)).transpose()?;
        Ok(defaults::optimizer(options, self.model.classifier.architecture, scale, steps))
    }

    fn decoding_bytes(&self) -> u64 {
        self.dataset.loading_bytes(&self.model.preprocessing)
    }

    fn batches(&self, options: &LoaderOptions, augment: Augmentation) -> Result<Box<dyn Batches>> {
        Ok(Box::new(Loader::new(&self.dataset, &self.model.preprocessing, augment, options)?))
    }

    fn score(
        &self,
        learner: &mut Learner,
        options: &LoaderOptions,
        score: &mut Scorer,
        after_batch: &mut dyn FnMut(&[Skipped]) -> Result<()>,
    ) -> Result<()> {
        let Self { model, dataset, .. } = self;
        let mut loader = Loader::new(dataset, &model.preprocessing, Augmentation::None, options)?;
        while let Some(batch) = loader.next_batch()? {
            score.start_batch();
            if !batch.is_empty() {
                let samples = batch.indices.iter().zip(&batch.labels);
                for (logits, (&sample, &label)) in
                    model.logits(learner, &batch.images)?.zip(samples)
                {
                    score.classify(sample, label as usize, logits);
                }
            }
            after_batch(&batch.skipped)?;
        }
        Ok(())
    }

    fn findings(&self, score: Option<&Score>) -> Findings<'_> {
        Findings::of_images(&self.model, &self.dataset, score)
    }
}

impl Batches for Loader {
    fn advance(&mut self) -> Result<()> {
        self.next_batch()?.expect("the training loader has no last epoch");
        Ok(())
    }

    fn current(&self) -> Batch<'_> {
        self.batch().current()
    }
}

/// One batch, again and again.
impl Batches for images::Batch {
    fn advance(&mut self) -> Result<()> {
        Ok(())
    }

    fn current(&self) -> Batch<'_> {
        let inputs = Input::F32(&self.images);
        Batch { len: self.len(), inputs, targets: Input::I32(&self.labels), skipped: &self.skipped }
    }
}
