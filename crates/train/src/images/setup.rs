//! From an image classifier and the name of a data set to a task.

use shardwise_data::images::{Dataset, Preprocessing, Synthetic};
use shardwise_nn::{Architecture, Classifier};

use super::{ImageModel, ImageTask, defaults};
use crate::run::{Config, Origin};
use crate::task::{DataSource, Purpose};
use crate::{Error, Event, Monitor, Result, TrainOptions};

impl ImageTask {
    pub fn fresh(
        architecture: Architecture,
        source: &DataSource,
        options: &TrainOptions,
        purpose: Purpose,
        monitor: &mut dyn Monitor,
    ) -> Result<Self> {
        Self::check_flags(options.seq_len)?;
        let size = options.image_size.unwrap_or(defaults::designed_size(architecture));
        let classes = match (purpose, architecture) {
            (Purpose::Training, _) | (_, Architecture::ConvNet) => 10,
            (Purpose::Timing, _) => 1000,
        };
        let synthetic = Synthetic::new(size, defaults::channels(architecture, 1), classes);
        let dataset = open(source, options.seed, &synthetic, monitor)?;
        dataset.check_trainable()?;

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
        source: &DataSource,
        options: &TrainOptions,
        purpose: Purpose,
        monitor: &mut dyn Monitor,
    ) -> Result<Self> {
        Self::check_flags(options.seq_len)?;
        let own_size = model.preprocessing.size;
        model.preprocessing.size = options.image_size.unwrap_or(own_size);
        let mut dataset = open(source, options.seed, &model.synthetic(), monitor)?;

        let same_classes = *source == DataSource::Synthetic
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
        origin.new_head = !same_classes || head_resized;
        if let Some(note) = dataset.adapt(&mut model.preprocessing)? {
            monitor.observe(Event::Notice(&format!("{source}: {note}")));
        }
        Self::for_training(model, dataset, options, purpose)
    }

    /// The task of a run that has begun. `None` if the data has other classes now.
    pub fn reopen(
        model: ImageModel,
        source: &DataSource,
        seed: u64,
        monitor: &mut dyn Monitor,
    ) -> Result<Option<Self>> {
        let dataset = match source {
            DataSource::Path(path) if model.preprocessing.is_version_1() => {
                announce(Dataset::open_as_version_1(path, seed)?, monitor)
            }
            _ => open(source, seed, &model.synthetic(), monitor)?,
        };
        let dataset = dataset.with_classes(&model.class_names);
        Ok(dataset.ok().map(|dataset| Self { model, dataset }))
    }

    /// Data that has no validation part is scored whole, unless the run of `config` trained on it.
    pub fn scoring(
        model: ImageModel,
        config: Option<&Config>,
        source: &DataSource,
        monitor: &mut dyn Monitor,
    ) -> Result<Self> {
        let seed = config.map_or(0, |config| config.settings.seed);
        let dataset = match config.and_then(|it| own_data_of_version_1(&model, it, source)) {
            Some(dataset) => announce(dataset, monitor),
            None => {
                open(source, seed, &model.synthetic(), monitor)?.with_classes(&model.class_names)?
            }
        };
        let is_own = config.is_some_and(|it| it.data_fingerprint == dataset.fingerprint());
        if let Some(note) = dataset.note_on_scale(&model.preprocessing).filter(|_| !is_own) {
            monitor.observe(Event::Notice(&format!("{source}: {note}")));
        }
        let dataset = match config {
            _ if is_own || !dataset.is_held_out() => dataset,
            Some(config) if config.dataset == *source => {
                monitor.observe(Event::Notice(
                    "the data has changed since the run, so its held-out tenth may hold images that were trained on",
                ));
                dataset
            }
            _ => {
                let note = "the data has no validation part, so all of it is scored";
                monitor.observe(Event::Notice(note));
                dataset.all_for_validation()
            }
        };
        Ok(Self { model, dataset })
    }

    pub fn check_flags(seq_len: Option<usize>) -> Result<()> {
        let mistake = "--seq-len belongs to models of text, such as --model gpt2-tiny";
        seq_len.map_or(Ok(()), |_| Err(Error::Usage(mistake.into())))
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
        model.check().map_err(|cause| Error::Usage(format!("--image-size: {cause}")))?;
        Ok(Self { model, dataset })
    }
}

/// `seed` chooses a held-out part, and `shape` is that of synthetic images.
fn open(
    source: &DataSource,
    seed: u64,
    shape: &Synthetic,
    monitor: &mut dyn Monitor,
) -> Result<Dataset> {
    let dataset = match source {
        DataSource::Embedded => Dataset::embedded(),
        DataSource::Synthetic => Dataset::synthetic(shape)?,
        DataSource::Path(path) => Dataset::open(path, seed)?,
    };
    Ok(announce(dataset, monitor))
}

/// The data as a run of version 1 read it, if `source` is that run's own.
fn own_data_of_version_1(
    model: &ImageModel,
    config: &Config,
    source: &DataSource,
) -> Option<Dataset> {
    let (DataSource::Path(path), true) = (source, model.preprocessing.is_version_1()) else {
        return None;
    };
    let dataset = Dataset::open_as_version_1(path, config.settings.seed).ok()?;
    dataset
        .with_classes(&model.class_names)
        .ok()
        .filter(|it| it.fingerprint() == config.data_fingerprint)
}

fn announce(dataset: Dataset, monitor: &mut dyn Monitor) -> Dataset {
    dataset.skipped().iter().for_each(|skipped| monitor.observe(Event::Skipped(skipped)));
    dataset.notes().iter().for_each(|note| monitor.observe(Event::Notice(note)));
    dataset
}

fn sorted(names: &[String]) -> Vec<&String> {
    let mut names: Vec<_> = names.iter().collect();
    names.sort_unstable();
    names
}
