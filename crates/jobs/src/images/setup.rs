//! From an image classifier and the name of a data set to a task.

use shardwise_data::Source;
use shardwise_data::images::{Dataset, Preprocessing, Synthetic};
use shardwise_data::spelling::IMAGE_SIZE;
use shardwise_models::{Architecture, Classifier, imagenet_classes, imagenet_synsets};

use super::{ImageData, ImageModel, KIND, defaults};
use crate::task::{DataSource, Model, Purpose, Reader, Request, Start, Task, TaskData, Trained};
use crate::{Error, Event, Monitor, Result, TrainOptions};

pub(super) fn start(start: Start, request: Request) -> Result<Option<Box<dyn TaskData>>> {
    let data = match start {
        Start::Named(name) => name.parse().ok().map(|it| ImageData::fresh(it, request)),
        Start::Trained(Trained { model: Model::Images(model), .. }) => {
            Some(ImageData::fine_tuned(model.clone(), request))
        }
        Start::Trained(_) => None,
    };
    Ok(data.transpose()?.map(|data| Box::new(data) as _))
}

impl ImageData {
    fn fresh(architecture: Architecture, request: Request) -> Result<Self> {
        request.check_flags(&KIND)?;
        let Request { source, options, purpose, splitter, monitor, .. } = request;
        let size = options.image_size.unwrap_or(defaults::designed_size(architecture));
        let classes = if purpose == Purpose::Timing { architecture.recipe().classes } else { 10 };
        let synthetic = Synthetic::new(size, defaults::channels(architecture, 1), classes);
        let reader = ImageReader { synthetic, classes: None };
        let mut dataset = reader.open(source, monitor)?;
        dataset.check_trainable()?;
        if purpose == Purpose::Training {
            splitter.divide(&reader, &mut dataset, monitor)?;
        }

        let size =
            options.image_size.unwrap_or_else(|| defaults::image_size(architecture, &dataset));
        let channels = defaults::channels(architecture, dataset.channels());
        let preprocessing = match source {
            // Its bytes are spread evenly, which saves making images to find that out.
            DataSource::Synthetic => {
                Preprocessing::new(size, vec![0.5; channels], vec![0.2; channels])
            }
            _ => dataset.preprocessing(size, channels)?,
        };
        let classifier = Classifier::new(architecture, dataset.classes().len());
        let model = ImageModel { classifier, preprocessing, class_names: dataset.classes().into() };
        Self::for_training(model, dataset, options, purpose)
    }

    /// Tells the request's origin whether the head of `model` is replaced.
    fn fine_tuned(mut model: ImageModel, request: Request) -> Result<Self> {
        request.check_flags(&KIND)?;
        let Request { source, options, purpose, parent, origin, splitter, monitor } = request;
        let own_size = model.preprocessing.size;
        model.preprocessing.size = options.image_size.unwrap_or(own_size);
        if model.classifier.architecture.recipe().has_fixed_size
            && model.preprocessing.size != own_size
        {
            return Err(Error::Usage(format!(
                "this model has learnt the positions of patches in images of {own_size}, so it takes no other {IMAGE_SIZE}"
            )));
        }
        let reader = ImageReader { synthetic: model.synthetic(), classes: None };
        let mut dataset = reader.open(source, monitor)?;

        // With all of ImageNet's folders the head stays, and its classes take their names.
        if dataset.classes().len() == model.class_names.len() {
            model.class_names = as_named_in(&dataset, &model.class_names);
        }
        let same_classes = (*source == DataSource::Synthetic && !model.class_names.is_empty())
            || sorted(dataset.classes()) == sorted(&model.class_names);
        if same_classes {
            dataset = dataset.with_classes(&model.class_names)?;
        } else {
            model.class_names = dataset.classes().into();
            model.classifier.classes = model.class_names.len();
        }
        dataset.check_trainable()?;
        if purpose == Purpose::Training {
            splitter.divide(&reader, &mut dataset, monitor)?;
        }
        let head_resized = model.classifier.architecture.recipe().head_depends_on_size
            && model.preprocessing.size != own_size;
        origin.expect("trained weights are an origin").new_head = !same_classes || head_resized;
        let is_new = parent.is_none_or(|it| it.dataset != *source);
        if is_new && let Some(note) = dataset.adapt(&mut model.preprocessing)? {
            monitor.observe(Event::Notice(&format!("{source}: {note}")));
        }
        Self::for_training(model, dataset, options, purpose)
    }

    fn for_training(
        mut model: ImageModel,
        dataset: Dataset,
        options: &TrainOptions,
        purpose: Purpose,
    ) -> Result<Self> {
        dataset.check_trainable()?;
        dataset.check_channels(&model.preprocessing)?;
        let usual_dropout = if purpose == Purpose::Timing { 0.0 } else { model.classifier.dropout };
        model.classifier.dropout = options.dropout.unwrap_or(usual_dropout);
        model.check().map_err(|cause| Error::Usage(format!("{IMAGE_SIZE}: {cause}")))?;
        Ok(Self { model, dataset })
    }
}

pub(super) struct ImageReader<'a> {
    /// The shape of synthetic images.
    synthetic: Synthetic,
    /// The model's, by which the samples are labelled.
    classes: Option<&'a [String]>,
}

impl<'a> ImageReader<'a> {
    pub fn of(model: &'a ImageModel) -> Self {
        Self { synthetic: model.synthetic(), classes: Some(&model.class_names) }
    }

    fn read(
        &self,
        source: &DataSource,
        open: impl FnOnce(Source) -> shardwise_data::Result<Dataset>,
        monitor: &mut dyn Monitor,
    ) -> Result<Dataset> {
        let dataset = match source {
            DataSource::Embedded => Dataset::embedded(),
            DataSource::Synthetic => Dataset::synthetic(&self.synthetic)?,
            own => open(own.to_read()?)?,
        };
        dataset.skipped().iter().for_each(|skipped| monitor.observe(Event::Skipped(skipped)));
        dataset.notes().iter().for_each(|note| monitor.observe(Event::Notice(note)));
        let Some(classes) = self.classes.map(|it| as_named_in(&dataset, it)) else {
            return Ok(dataset);
        };
        Ok(dataset.with_classes(&classes)?)
    }
}

impl Reader for ImageReader<'_> {
    type Data = Dataset;
    const UNIT: &'static str = KIND.unit;

    fn open(&self, source: &DataSource, monitor: &mut dyn Monitor) -> Result<Dataset> {
        // What the seed holds out here is put back when the data is divided.
        self.read(source, |it| Dataset::open(it, 0), monitor)
    }

    fn open_as_version_1(
        &self,
        source: &DataSource,
        seed: u64,
        monitor: &mut dyn Monitor,
    ) -> Result<Dataset> {
        self.read(source, |it| Dataset::open_as_version_1(it, seed), monitor)
    }

    fn lenient(self) -> Self {
        Self { classes: None, ..self }
    }

    fn fingerprint(&self, dataset: &Dataset) -> String {
        dataset.fingerprint()
    }
}

/// A model's `classes`, or their WordNet ids if they are ImageNet's and `dataset` goes by those.
fn as_named_in(dataset: &Dataset, classes: &[String]) -> Vec<String> {
    let has_synsets = || imagenet_synsets().any(|id| dataset.classes().iter().any(|it| it == id));
    match imagenet_classes().eq(classes) && has_synsets() {
        true => imagenet_synsets().map(String::from).collect(),
        false => classes.into(),
    }
}

fn sorted(names: &[String]) -> Vec<&String> {
    let mut names: Vec<_> = names.iter().collect();
    names.sort_unstable();
    names
}
