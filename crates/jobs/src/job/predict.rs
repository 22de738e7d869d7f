//! What a trained model makes of images, or of the rows of tables.

use std::iter::once_with;
use std::path::{Path, PathBuf};

use serde::Serialize;
use shardwise_data::tables::{self, Table};
use shardwise_data::{AsSource, LoaderOptions, Source, Split};

use super::inference::{load, overflowed};
use super::summary::path_as_text;
use crate::images::{ImageModel, ImageTask};
use crate::memory::Loading;
use crate::tables::TableModel;
use crate::task::Guess;
use crate::task::{Model, Trained};
use crate::{Error, Event, InferenceOptions, Monitor, Result};

/// What a model makes of some files.
#[derive(Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Predictions {
    /// One for each image or row of the files that could be read, in the order given.
    pub predictions: Vec<Prediction>,
    /// One for each file that could not. Each names its file.
    #[serde(skip)]
    pub failures: Vec<Error>,
}

/// The likeliest class of one image or row, or the value of a row's target.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Prediction {
    /// The image or the table, as it was named.
    #[serde(serialize_with = "path_as_text")]
    pub file: PathBuf,
    /// The row's line in the table, from 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub line: Option<u64>,
    /// The image's place in an array, or the row's in a table in memory, from 0.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub index: Option<usize>,
    /// The class's name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub label: Option<String>,
    /// The class's probability.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub probability: Option<f64>,
    /// That of every class, if [`InferenceOptions::all_probabilities`] asks for them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub probabilities: Vec<f32>,
    /// A regression's target, in its own units.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub value: Option<f64>,
}

impl Prediction {
    /// `None` unless the logits are finite.
    fn of_logits(
        file: &Path,
        logits: &[f32],
        classes: &[String],
        options: &InferenceOptions,
    ) -> Option<Self> {
        let Guess { class, probability, .. } = Guess::new(logits);
        let kept = if options.all_probabilities { logits } else { &[] };
        probability.is_finite().then(|| Self {
            file: file.into(),
            label: Some(classes[class].clone()),
            probability: Some(probability),
            probabilities: kept
                .iter()
                .map(|it| (it - logits[class]).exp() * probability as f32)
                .collect(),
            ..Self::default()
        })
    }

    fn of_value(file: &Path, value: f64) -> Option<Self> {
        value.is_finite().then(|| Self { file: file.into(), value: Some(value), ..Self::default() })
    }
}

/// Classifies image files and `.npy` arrays of images, or predicts the rows of tables, with `run`, a
/// run's folder or a Hugging Face id. A file that cannot be read does not stop the others.
///
/// [Images or a table in memory](shardwise_data::InMemory) can stand in for the files: `&[&data]`.
pub fn predict(
    run: impl AsRef<Path>,
    files: &[impl AsSource],
    options: &InferenceOptions,
    monitor: &mut dyn Monitor,
) -> Result<Predictions> {
    options.check()?;
    let trained = Trained::open(run.as_ref())?;
    let files: Vec<_> = files.iter().map(AsSource::as_source).collect();
    match &trained.model {
        Model::Images(model) => predict_images(&trained, model, &files, options, monitor),
        Model::Table(model) => predict_rows(&trained, model, &files, options, monitor),
        Model::Text(_) => {
            Err(Error::file(run.as_ref(), "it is a model of text; use `generate` with it"))
        }
    }
}

fn predict_images(
    trained: &Trained,
    model: &ImageModel,
    files: &[Source],
    options: &InferenceOptions,
    monitor: &mut dyn Monitor,
) -> Result<Predictions> {
    ImageTask::check_flags(options.seq_len)?;
    type Images<'a> = Box<dyn ExactSizeIterator<Item = shardwise_data::Result<Vec<f32>>> + 'a>;
    let (mut result, mut sources) = (Predictions::default(), Vec::<(Source, Images<'_>)>::new());
    let is_array = |source| match source {
        Source::Path(file) => file.extension().is_some_and(|it| it.eq_ignore_ascii_case("npy")),
        Source::Memory(..) => true,
    };
    for &source in files {
        let file = source.name();
        match is_array(source).then(|| model.preprocessing.load_array(source)) {
            Some(Ok(images)) => {
                if let Some(note) = images.note_on_scale() {
                    monitor.observe(Event::Notice(&format!("{}: {note}", file.display())));
                }
                sources.push((source, Box::new(images.map(Ok))));
            }
            Some(Err(failure)) => result.failures.push(failure.into()),
            None => {
                sources.push((source, Box::new(once_with(move || model.preprocessing.load(file)))))
            }
        }
    }
    let total = sources.iter().map(|(_, images)| images.len()).sum();
    let decoding_bytes = files.iter().map(|it| model.preprocessing.loading_bytes(it.name())).max();
    // A batch may be copied as it grows.
    let loading = |_| Loading { threads: 1, decoding_bytes: decoding_bytes.unwrap_or(0) };
    let (mut learner, batch_size) =
        load(trained, &trained.model, total, loading, options, monitor)?;
    let mut all = sources.into_iter().flat_map(|(source, images)| {
        let (file, is_array) = (source.name(), is_array(source));
        images.enumerate().map(move |(index, image)| (file, is_array.then_some(index), image))
    });
    for first in (0..total).step_by(batch_size) {
        if monitor.should_stop() {
            return Err(Error::Interrupted);
        }
        let (mut images, mut readable) = (Vec::new(), Vec::new());
        for (file, index, image) in all.by_ref().take(batch_size) {
            match image {
                Ok(image) => {
                    images.extend(image);
                    readable.push((file, index));
                }
                Err(failure) => result.failures.push(failure.into()),
            }
        }
        if !readable.is_empty() {
            for (logits, (file, index)) in model.logits(&mut learner, &images)?.zip(readable) {
                let prediction = Prediction::of_logits(file, logits, &model.class_names, options);
                result
                    .predictions
                    .push(Prediction { index, ..prediction.ok_or_else(|| overflowed(trained))? });
            }
        }
        monitor.observe(Event::Scored { done: total.min(first + batch_size), total });
    }
    Ok(result)
}

fn predict_rows(
    trained: &Trained,
    model: &TableModel,
    files: &[Source],
    options: &InferenceOptions,
    monitor: &mut dyn Monitor,
) -> Result<Predictions> {
    ImageTask::check_flags(options.seq_len)?;
    let (mut result, mut readable) = (Predictions::default(), Vec::new());
    for &file in files {
        match Table::open_inputs(file, &model.schema) {
            Ok(table) => readable.push((file, table)),
            Err(failure) => result.failures.push(failure.into()),
        }
    }
    let total = readable.iter().map(|(_, table)| table.rows(Split::Validation).len()).sum();
    let (mut learner, batch_size) =
        load(trained, &trained.model, total, |_| Loading::default(), options, monitor)?;
    let mut loading = LoaderOptions::validation(batch_size);
    loading.threads = 0;
    for (source, table) in readable {
        let (file, is_file) = (source.name(), matches!(source, Source::Path(_)));
        for note in table.notes() {
            monitor.observe(Event::Notice(&format!("{}: {note}", file.display())));
        }
        let mut loader =
            tables::Loader::new(&tables::Dataset::new(&table, &model.scaling), &loading)?;
        let mut lines = table.rows(Split::Validation).iter().map(|&row| table.line(row));
        while let Some(batch) = loader.next_batch() {
            if monitor.should_stop() {
                return Err(Error::Interrupted);
            }
            for (outputs, line) in model.infer(&mut learner, batch)?.zip(&mut lines) {
                let prediction = match model.scaling.target() {
                    Some(scale) => Prediction::of_value(file, scale.undo(outputs[0].into())),
                    None => Prediction::of_logits(file, outputs, &model.schema.classes, options),
                };
                let prediction = prediction.ok_or_else(|| {
                    let unit = if is_file { "line" } else { "row" };
                    Error::file(
                        file,
                        format!("{unit} {line} is too far from the training rows to predict"),
                    )
                })?;
                let (line, index) = (is_file.then_some(line), (!is_file).then_some(line as usize));
                result.predictions.push(Prediction { line, index, ..prediction });
            }
            monitor.observe(Event::Scored { done: result.predictions.len(), total });
        }
    }
    Ok(result)
}
