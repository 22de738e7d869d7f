//! An image classifier with all that using it takes.

use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use shardwise_data::Source;
use shardwise_data::images::{Preprocessing, Size, Synthetic};
use shardwise_data::inputs::Inputs;
use shardwise_data::unseen::Ledger;
use shardwise_graph::Expr;
use shardwise_models::{Classifier, Pretrained, PretrainedModel};
use shardwise_nn::Net;

use super::export::export;
use super::predict::predict;
use super::setup::ImageReader;
use super::{ImageData, defaults};
use crate::run::{Config, RunFolder};
use crate::task::{
    DataSource, Exporter, INPUTS, Model, TARGETS, Target, Task, TaskData, TensorSpec, Trained,
    history, split,
};
use crate::{Error, Event, InferenceOptions, Monitor, Predictions, Result};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct ImageModel {
    #[serde(flatten)]
    pub classifier: Classifier,
    pub preprocessing: Preprocessing,
    pub class_names: Vec<String>,
}

pub(super) fn of_checkpoint(checkpoint: &PretrainedModel, name: &Path) -> Result<Option<Model>> {
    let PretrainedModel::Classifier(checkpoint) = checkpoint else { return Ok(None) };
    let Pretrained { classifier, class_names, preprocessing: theirs, .. } = checkpoint.clone();
    let [height, width] = theirs.image_size;
    let mut preprocessing = Preprocessing::new(Size::new(height, width), theirs.mean, theirs.std);
    preprocessing.crop_fraction = theirs.crop_fraction;
    let refuse = |cause| Error::file(name, format!("in its config.json, {cause}"));
    preprocessing.crop_mode = theirs.crop_mode.parse().map_err(refuse)?;
    preprocessing.interpolation = theirs.interpolation.parse().map_err(refuse)?;
    Ok(Some(Model::Images(ImageModel { classifier, preprocessing, class_names })))
}

impl ImageModel {
    /// Synthetic data that suits this model.
    pub fn synthetic(&self) -> Synthetic {
        Synthetic::new(
            self.preprocessing.size,
            self.preprocessing.channels,
            self.classifier.classes,
        )
    }
}

impl Task for ImageModel {
    fn name(&self) -> &'static str {
        self.classifier.architecture.name()
    }

    fn tensors(&self) -> Vec<TensorSpec> {
        let Preprocessing { size, channels, .. } = self.preprocessing;
        vec![
            TensorSpec::reals(INPUTS, &[size.height, size.width, channels]),
            TensorSpec::indices(TARGETS, &[], self.classifier.classes),
        ]
    }

    fn target(&self) -> Target<'_> {
        Target::Class(&self.class_names)
    }

    fn forward(&self, net: &Net, tensor: &dyn Fn(&str) -> Expr) -> Expr {
        self.classifier.forward(net, &tensor(INPUTS))
    }

    fn head(&self) -> Vec<&'static str> {
        vec![self.classifier.architecture.head()]
    }

    fn dropout(&self) -> f32 {
        self.classifier.dropout
    }

    fn describe_samples(&self) -> String {
        let Preprocessing { size, channels, .. } = self.preprocessing;
        format!("{size}x{channels}, {} classes", self.classifier.classes)
    }

    fn usual_batch_size(&self, _: usize) -> usize {
        defaults::batch_size(self.preprocessing.size, usize::MAX)
    }

    fn foreign_config(&self) -> Option<Value> {
        let Preprocessing {
            size,
            channels,
            mean,
            std,
            crop_fraction,
            crop_mode,
            interpolation,
            ..
        } = &self.preprocessing;
        let steps = json!({
            "mean": mean, "std": std, "crop_pct": crop_fraction, "crop_mode": crop_mode, "interpolation": interpolation,
        });
        self.classifier.timm_config([*channels, size.height, size.width], steps, &self.class_names)
    }

    fn check(&self) -> Result<()> {
        let (names, classes) = (self.class_names.len(), self.classifier.classes);
        // A checkpoint may have no head.
        if names != classes && names > 0 {
            return Err(Error::Usage(format!("it names {names} of {classes} classes")));
        }
        let Size { height, width } = self.preprocessing.size;
        self.classifier.parameters(self.preprocessing.channels, [height, width])?;
        Ok(())
    }

    fn reopen(
        &self,
        run: &RunFolder,
        config: &Config,
        monitor: &mut dyn Monitor,
    ) -> Result<Option<Box<dyn TaskData>>> {
        let dataset = split::reopen(&ImageReader::of(self), run, config, monitor)?;
        Ok(dataset.map(|dataset| Box::new(ImageData { model: self.clone(), dataset }) as _))
    }

    fn open_for_scoring(
        &self,
        trained: &Trained,
        source: &DataSource,
        options: &InferenceOptions,
        monitor: &mut dyn Monitor,
    ) -> Result<Box<dyn TaskData>> {
        trained.check_has_classes("images")?;
        let reader = ImageReader::of(self);
        let dataset = split::for_scoring(&reader, trained, source, options.all, monitor)?;
        let is_own = trained.config.iter().any(|it| it.data_fingerprint == dataset.fingerprint());
        if !is_own {
            dataset.check_scale(&self.preprocessing)?;
            if let Some(note) = dataset.note_on_scale(&self.preprocessing) {
                monitor.observe(Event::Notice(&format!("{source}: {note}")));
            }
        }
        Ok(Box::new(ImageData { model: self.clone(), dataset }))
    }

    fn rebuild_record(
        &self,
        _: &Path,
        config: &Config,
        nearby: &DataSource,
        ledger: &mut Ledger,
    ) -> Result<history::Found> {
        history::rebuild(ImageReader::of(self), config, nearby, ledger)
    }

    fn export(&self, file: &mut Exporter, _: &mut dyn Monitor) -> Result<()> {
        export(self, file)
    }

    fn inputs(&self) -> Option<Inputs> {
        Some(Inputs::Images)
    }

    fn predict(
        &self,
        trained: &Trained,
        files: &[Source],
        options: &InferenceOptions,
        monitor: &mut dyn Monitor,
    ) -> Result<Predictions> {
        trained.check_has_classes("images")?;
        predict(trained, self, files, options, monitor)
    }
}
