//! From an image classifier and the name of a data set to a task.

use shardwise_data::Source;
use shardwise_data::images::{Dataset, Preprocessing, Synthetic};
use shardwise_data::spelling::{IMAGE_SIZE, MODEL, SEQ_LEN};
use shardwise_models::{Architecture, Classifier};

use super::{ImageModel, ImageTask, defaults};
use crate::run::{Config, Origin, RunFolder};
use crate::task::{DataSource, Purpose, Reader, Request, Trained, split};
use crate::{Error, Event, InferenceOptions, Monitor, Result, TrainOptions};

impl ImageTask {
    pub fn fresh(architecture: Architecture, request: Request) -> Result<Self> {
        let Request { source, options, purpose, splitter, monitor, .. } = request;
        Self::check_flags(options.seq_len)?;
        let size = options.image_size.unwrap_or(defaults::designed_size(architecture));
        let classes = match (purpose, architecture) {
            (Purpose::Training, _) | (_, Architecture::ConvNet) => 10,
            (Purpose::Timing, _) => 1000,
        };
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

    /// Tells `origin`, where `model` comes from, whether its head is replaced.
    pub fn fine_tuned(
        mut model: ImageModel,
        origin: &mut Origin,
        request: Request,
    ) -> Result<Self> {
        let Request { source, options, purpose, parent, splitter, monitor } = request;
        Self::check_flags(options.seq_len)?;
        let own_size = model.preprocessing.size;
        model.preprocessing.size = options.image_size.unwrap_or(own_size);
        let reader = ImageReader { synthetic: model.synthetic(), classes: None };
        let mut dataset = reader.open(source, monitor)?;

        let same_classes = *source == DataSource::Synthetic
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
        // Only this head sees the pixels unpooled.
        let head_resized = model.classifier.architecture == Architecture::ConvNet
            && model.preprocessing.size != own_size;
        origin.new_head = !same_classes || head_resized;
        let is_new = parent.is_none_or(|it| it.dataset != *source);
        if is_new && let Some(note) = dataset.adapt(&mut model.preprocessing)? {
            monitor.observe(Event::Notice(&format!("{source}: {note}")));
        }
        Self::for_training(model, dataset, options, purpose)
    }

    /// The task of a run that has begun. `None` if its data has changed.
    pub fn reopen(
        model: ImageModel,
        run: &RunFolder,
        config: &Config,
        monitor: &mut dyn Monitor,
    ) -> Result<Option<Self>> {
        let dataset = split::reopen(&ImageReader::of(&model), run, config, monitor)?;
        Ok(dataset.map(|dataset| Self { model, dataset }))
    }

    pub fn scoring(
        model: ImageModel,
        trained: &Trained,
        source: &DataSource,
        options: &InferenceOptions,
        monitor: &mut dyn Monitor,
    ) -> Result<Self> {
        Self::check_flags(options.seq_len)?;
        let reader = ImageReader::of(&model);
        let dataset = split::for_scoring(&reader, trained, source, options.all, monitor)?;
        let is_own = trained.config.iter().any(|it| it.data_fingerprint == dataset.fingerprint());
        if !is_own {
            dataset.check_scale(&model.preprocessing)?;
            if let Some(note) = dataset.note_on_scale(&model.preprocessing) {
                monitor.observe(Event::Notice(&format!("{source}: {note}")));
            }
        }
        Ok(Self { model, dataset })
    }

    pub fn check_flags(seq_len: Option<usize>) -> Result<()> {
        let mistake = format!("{SEQ_LEN} belongs to models of text, such as {MODEL:#}gpt2-tiny");
        seq_len.map_or(Ok(()), |_| Err(Error::Usage(mistake)))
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

pub(crate) struct ImageReader<'a> {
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
        Ok(if let Some(classes) = self.classes { dataset.with_classes(classes)? } else { dataset })
    }
}

impl Reader for ImageReader<'_> {
    type Data = Dataset;
    const UNIT: &'static str = "images";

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

fn sorted(names: &[String]) -> Vec<&String> {
    let mut names: Vec<_> = names.iter().collect();
    names.sort_unstable();
    names
}
