//! Using a trained model: scoring it on a data set, and classifying files.

use std::path::{Path, PathBuf};

use serde::Serialize;
use shardwise_data::Split;
use shardwise_data::images::Dataset;
use shardwise_nn::Optimizer;

use super::overview::note_slow_bf16;
use super::summary::path_as_text;
use crate::images::{DataSource, Guess, Score, Trained, defaults};
use crate::{Error, Event, InferenceOptions, Learner, LearnerOptions, Monitor, Result, memory};

/// A model's score on a data set.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Evaluation {
    /// The mean cross-entropy.
    pub loss: f64,
    /// The share of samples that were classified correctly.
    pub accuracy: Option<f64>,
    /// The number of samples that were scored.
    pub samples: u64,
}

/// What a model makes of some files.
#[derive(Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Predictions {
    /// One for each file that could be read, in the order given.
    pub predictions: Vec<Prediction>,
    /// One for each file that could not. Each names its file.
    #[serde(skip)]
    pub failures: Vec<Error>,
}

/// The likeliest class of one image.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Prediction {
    /// The image, as it was named.
    #[serde(serialize_with = "path_as_text")]
    pub file: PathBuf,
    /// The class's name.
    pub label: String,
    /// The class's probability.
    pub probability: f64,
}

/// Scores `run`, a run's folder or a Hugging Face id, on the validation part of `dataset`.
///
/// With no `dataset`, that is the run's own. Other data that has no validation part is scored
/// whole, as the model has seen none of it.
pub fn evaluate(
    run: impl AsRef<Path>,
    dataset: Option<&Path>,
    options: &InferenceOptions,
    monitor: &mut dyn Monitor,
) -> Result<Evaluation> {
    options.check()?;
    let trained = Trained::open(run.as_ref())?;
    let source = match (dataset, &trained.config) {
        (Some(_), _) => DataSource::named(dataset)?,
        (None, Some(config)) => config.dataset.clone(),
        (None, None) => {
            return Err(Error::Usage(
                "this model is not a run with data of its own; add --dataset".into(),
            ));
        }
    };
    let dataset = validation_data(&trained, &source, monitor)?;
    let (mut learner, batch_size) =
        load(&trained, dataset.len(Split::Validation), options, monitor)?;
    let loaders = defaults::loaders(&dataset, learner.engine().threads());
    let Score { tally, .. } =
        Score::measure(&trained.model, &mut learner, &dataset, (batch_size, loaders), monitor)?;
    match tally.loss() {
        Some(loss) if loss.is_finite() => {
            Ok(Evaluation { loss, accuracy: tally.accuracy(), samples: tally.samples })
        }
        Some(_) => Err(overflowed(&trained)),
        None => Err(Error::file(
            Path::new(&source.to_string()),
            "it has no validation image that can be read",
        )),
    }
}

/// Classifies image files with `run`, a run's folder or a Hugging Face id. A file that cannot be
/// read does not stop the others.
pub fn predict(
    run: impl AsRef<Path>,
    files: &[impl AsRef<Path>],
    options: &InferenceOptions,
    monitor: &mut dyn Monitor,
) -> Result<Predictions> {
    options.check()?;
    let trained = Trained::open(run.as_ref())?;
    let model = &trained.model;
    let (mut learner, batch_size) = load(&trained, files.len(), options, monitor)?;
    let (mut result, mut done) = (Predictions::default(), 0);
    for batch in files.chunks(batch_size) {
        if monitor.should_stop() {
            return Err(Error::Interrupted);
        }
        let (mut images, mut readable) = (Vec::new(), Vec::new());
        for file in batch.iter().map(AsRef::as_ref) {
            match model.preprocessing.load(file) {
                Ok(image) => {
                    images.extend(image);
                    readable.push(file);
                }
                Err(failure) => result.failures.push(failure.into()),
            }
        }
        if !readable.is_empty() {
            for (logits, file) in model.logits(&mut learner, &images)?.zip(readable) {
                let Guess { class, probability, .. } = Guess::new(logits);
                if probability.is_nan() {
                    return Err(overflowed(&trained));
                }
                let label = model.class_names[class].clone();
                result.predictions.push(Prediction { file: file.into(), label, probability });
            }
        }
        done += batch.len();
        monitor.observe(Event::Scored { done, total: files.len() });
    }
    Ok(result)
}

fn validation_data(
    trained: &Trained,
    source: &DataSource,
    monitor: &mut dyn Monitor,
) -> Result<Dataset> {
    let Trained { model, config, .. } = trained;
    let seed = config.as_ref().map_or(0, |config| config.settings.seed);
    let dataset =
        source.open(seed, &model.synthetic(), monitor)?.with_classes(&model.class_names)?;
    match config {
        _ if !dataset.is_held_out() => Ok(dataset),
        Some(config) if config.data_fingerprint == dataset.fingerprint() => Ok(dataset),
        Some(config) if config.dataset == *source => {
            monitor.observe(Event::Notice(
                "the data has changed since the run, so its held-out tenth may hold images that were trained on",
            ));
            Ok(dataset)
        }
        _ => {
            monitor
                .observe(Event::Notice("the data has no validation part, so all of it is scored"));
            Ok(dataset.all_for_validation())
        }
    }
}

/// The model with its weights, and a batch size for `samples` samples that fits in memory.
fn load(
    trained: &Trained,
    samples: usize,
    options: &InferenceOptions,
    monitor: &mut dyn Monitor,
) -> Result<(Learner, usize)> {
    let Trained { model, weights, config } = trained;
    // The run's own settings give the run's own figures.
    let own = config.as_ref().map(|config| &config.settings);
    let batch_size = options.batch_size.or(own.map(|settings| settings.batch_size));
    let batch_size =
        batch_size.unwrap_or(defaults::batch_size(model.preprocessing.size, usize::MAX));
    let batch_size = batch_size.min(samples).max(1);
    let mut setting = LearnerOptions::new(Optimizer::sgd(0.0), 0);
    setting.precision =
        options.precision.or(own.map(|settings| settings.precision)).unwrap_or_default();
    setting.engine.threads = options.threads;

    let mut learner = model.learner(setting)?;
    memory::check_batch(batch_size, memory::available_bytes(), |size| {
        let plan = learner.inference_plan(size)?;
        Ok(2 * model.batch_bytes(size) + plan.memory_bytes() as u64)
    })?;
    learner.load_weights(weights, None)?;
    note_slow_bf16(&learner, monitor);
    Ok((learner, batch_size))
}

fn overflowed(trained: &Trained) -> Error {
    Error::file(
        &trained.weights,
        "these weights give results that are not finite; train again with a lower --lr",
    )
}
