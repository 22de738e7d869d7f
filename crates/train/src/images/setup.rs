//! From `--model`, `--init` and `--dataset` to a model that fits its data.

use std::path::Path;

use shardwise_data::images::{Dataset, Preprocessing, Size, Synthetic};
use shardwise_nn::{Architecture, Classifier};

use super::{DataSource, ImageModel, Trained, defaults};
use crate::run::Origin;
use crate::{Error, Monitor, Result, TrainOptions};

/// Colours are measured before the memory is checked, so not on images of any size.
const MAX_SAMPLED_SIDE: usize = 1024;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    Training,
    /// Only shapes matter, and by default they are those that the model was designed for.
    Timing,
}

pub(crate) struct Setup {
    pub model: ImageModel,
    pub origin: Option<Origin>,
    pub source: DataSource,
    pub dataset: Dataset,
}

impl Setup {
    pub fn new(
        options: &TrainOptions,
        purpose: Purpose,
        monitor: &mut dyn Monitor,
    ) -> Result<Self> {
        let source = match (purpose, &options.dataset) {
            (Purpose::Timing, None) => DataSource::Synthetic,
            (_, dataset) => DataSource::named(dataset.as_deref())?,
        };
        let name = options.model.as_deref().unwrap_or(Path::new(Architecture::ConvNet.name()));
        let mut setup = match name.to_string_lossy().parse::<Architecture>() {
            Ok(architecture) => Self::fresh(architecture, source, options, purpose, monitor)?,
            Err(unknown) if name.components().count() < 2 && !name.exists() => {
                return Err(Error::Usage(format!(
                    "{unknown}; or name a folder or a Hugging Face id"
                )));
            }
            Err(_) if options.init.is_some() => {
                let cause = "--model brings weights of its own; with --init, name an architecture";
                return Err(Error::Usage(cause.into()));
            }
            Err(_) => Self::fine_tuned(name, source, options, monitor)?,
        };
        setup.dataset.check_trainable()?;
        setup.dataset.check_channels(&setup.model.preprocessing)?;

        let classifier = &mut setup.model.classifier;
        let usual_dropout = if purpose == Purpose::Timing { 0.0 } else { classifier.dropout };
        classifier.dropout = options.dropout.unwrap_or(usual_dropout);
        setup.model.check().map_err(|cause| Error::Usage(format!("--image-size: {cause}")))?;
        Ok(setup)
    }

    fn fresh(
        architecture: Architecture,
        source: DataSource,
        options: &TrainOptions,
        purpose: Purpose,
        monitor: &mut dyn Monitor,
    ) -> Result<Self> {
        let size = options.image_size.unwrap_or(defaults::designed_size(architecture));
        let classes = match (purpose, architecture) {
            (Purpose::Training, _) | (_, Architecture::ConvNet) => 10,
            (Purpose::Timing, _) => 1000,
        };
        let synthetic = Synthetic::new(size, defaults::channels(architecture, 1), classes);
        let dataset = source.open(options.seed, &synthetic, monitor)?;
        dataset.check_trainable()?;

        let size =
            options.image_size.unwrap_or_else(|| defaults::image_size(architecture, &dataset));
        let channels = defaults::channels(architecture, dataset.channels());
        let preprocessing = match source {
            // Its bytes are spread evenly, which saves making images to find that out.
            DataSource::Synthetic => {
                Preprocessing::new(size, vec![0.5; channels], vec![0.2; channels])
            }
            _ if dataset.native_size() == Some(size) => dataset.preprocessing(size, channels)?,
            _ => {
                let [height, width] = [size.height, size.width].map(|it| it.min(MAX_SAMPLED_SIDE));
                let mut sampled = dataset.preprocessing(Size::new(height, width), channels)?;
                sampled.size = size;
                sampled
            }
        };
        let classifier = Classifier::new(architecture, dataset.classes().len());
        let model = ImageModel { classifier, preprocessing, class_names: dataset.classes().into() };
        let origin = options.init.as_deref().map(|file| origin(file, file, false)).transpose()?;
        Ok(Self { model, origin, source, dataset })
    }

    fn fine_tuned(
        name: &Path,
        source: DataSource,
        options: &TrainOptions,
        monitor: &mut dyn Monitor,
    ) -> Result<Self> {
        let Trained { mut model, weights, .. } = Trained::open(name)?;
        let own_size = model.preprocessing.size;
        model.preprocessing.size = options.image_size.unwrap_or(own_size);
        let mut dataset = source.open(options.seed, &model.synthetic(), monitor)?;

        let same_classes = source == DataSource::Synthetic
            || sorted(dataset.classes()) == sorted(&model.class_names);
        if same_classes {
            dataset = dataset.with_classes(&model.class_names)?;
        } else {
            model.class_names = dataset.classes().into();
            model.classifier.classes = model.class_names.len();
        }
        // Only this head sees the pixels unpooled.
        let head_resized = model.classifier.architecture == Architecture::ConvNet
            && model.preprocessing.size != own_size;
        let origin = origin(name, &weights, !same_classes || head_resized)?;
        Ok(Self { model, origin: Some(origin), source, dataset })
    }
}

fn origin(name: &Path, weights: &Path, new_head: bool) -> Result<Origin> {
    let weights = std::path::absolute(weights).map_err(|cause| Error::file(weights, cause))?;
    Ok(Origin { name: name.display().to_string(), weights, new_head, digest: None })
}

fn sorted(names: &[String]) -> Vec<&String> {
    let mut names: Vec<_> = names.iter().collect();
    names.sort_unstable();
    names
}
