//! A data set of images, as the jobs see it.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use shardwise_data::images::{Augmentation, Dataset, Loader};
use shardwise_data::{LoaderOptions, Split};
use shardwise_nn::Optimizer;
use shardwise_runtime::Input;

use super::{ImageModel, defaults};
use crate::report::{Confusion, Findings, Picture};
use crate::run::Origin;
use crate::task::{Batch, Batches, Defaults, INPUTS, Model, Score, TARGETS, TaskData};
use crate::{Keep, Result, TrainOptions, units};

const THUMBNAIL_SIDE: usize = 128;

pub(super) struct ImageData {
    pub(super) model: ImageModel,
    pub(super) dataset: Dataset,
}

impl TaskData for ImageData {
    fn model(&self) -> Model {
        Model::Images(self.model.clone())
    }

    fn len(&self, split: Split) -> usize {
        self.dataset.len(split)
    }

    fn labels(&self, split: Split) -> Vec<i32> {
        (0..self.len(split)).map(|index| self.dataset.label(split, index)).collect()
    }

    fn fingerprint(&self) -> String {
        self.dataset.fingerprint()
    }

    fn is_held_out(&self) -> bool {
        self.dataset.is_held_out()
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

    fn findings(&self, score: Option<&Score>) -> Findings<'_> {
        let Self { model, dataset } = self;
        let (names, input, size) =
            (&model.class_names, &model.preprocessing, dataset.suggested_size());
        let mistakes = score.iter().flat_map(|score| &score.mistakes).filter_map(|mistake| {
            // A file that has vanished since it was scored is no reason to lose the report.
            let png = dataset.thumbnail(Split::Validation, mistake.sample, THUMBNAIL_SIDE).ok()?;
            Some(Picture {
                base64: BASE64_STANDARD.encode(png),
                coarse: size.height.max(size.width) <= THUMBNAIL_SIDE / 2,
                source: dataset.sample_name(Split::Validation, mistake.sample),
                truth: &names[mistake.truth],
                predicted: &names[mistake.class],
                probability: mistake.probability,
            })
        });
        Findings {
            facts: vec![
                ("Input", format!("{}x{}", input.size, input.channels)),
                ("Classes", units::count(names.len() as u64)),
                ("Training images", self.count(Split::Train)),
                ("Validation images", self.count(Split::Validation)),
            ],
            confusion: score.map(|score| Confusion::new(&score.confusion, names)),
            mistakes: mistakes.collect(),
            ..Findings::default()
        }
    }
}

impl Batches for Loader {
    fn advance(&mut self) -> Result<bool> {
        Ok(self.next_batch()?.is_some())
    }

    fn current(&self) -> Batch<'_> {
        let batch = self.batch();
        let tensors = [(INPUTS, Input::F32(&batch.images)), (TARGETS, Input::I32(&batch.labels))];
        let mut current = Batch::new(batch.len(), tensors);
        (current.indices, current.skipped) = (&batch.indices, &batch.skipped);
        current
    }
}
