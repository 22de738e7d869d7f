//! What a trained model makes of some files.

use std::path::{Path, PathBuf};

use serde::Serialize;
use shardwise_data::{AsSource, Source};

use super::prediction_table::{PredictionTable, check_out};
use super::summary::{any_path_as_text, path_as_text};
use crate::task::{Guess, Trained};
use crate::{Error, InferenceOptions, Monitor, Result};

/// What a model makes of some files.
#[derive(Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Predictions {
    /// One for each image or row of the files that could be read, in the order given. There is none
    /// if they went to [`out`](Self::out).
    pub predictions: Vec<Prediction>,
    /// One for each file that could not. Each names its file.
    #[serde(skip)]
    pub failures: Vec<Error>,
    /// The number of files, with those in folders and those that could not be read.
    #[serde(skip)]
    pub files: usize,
    /// The number of predictions, wherever they went.
    pub count: usize,
    /// The table's column that each [`Prediction::id`] is from.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id_column: Option<String>,
    /// The file that they were written to, if [`InferenceOptions::out`] asked for one.
    #[serde(skip_serializing_if = "Option::is_none", serialize_with = "any_path_as_text")]
    pub out: Option<PathBuf>,
}

/// The likeliest class of one image or row, or the value of a row's target.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Prediction {
    /// The row's cell in the table's [column of ids](Predictions::id_column).
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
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
    pub(crate) fn of_logits(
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

    pub(crate) fn of_value(file: &Path, value: f64) -> Option<Self> {
        value.is_finite().then(|| Self { file: file.into(), value: Some(value), ..Self::default() })
    }
}

/// Takes a task's predictions in their order, and either holds or writes them.
pub(crate) struct Sink {
    result: Predictions,
    table: Option<PredictionTable>,
}

impl Sink {
    /// For the predictions of `files`. `opened` has the failures and the column of ids.
    pub fn new(
        opened: Predictions,
        trained: &Trained,
        files: &[Source],
        options: &InferenceOptions,
    ) -> Result<Self> {
        let ids = opened.id_column.as_deref();
        let create = |out| PredictionTable::new(out, &trained.model, files, ids, options);
        Ok(Self { table: options.out.as_deref().map(create).transpose()?, result: opened })
    }

    pub fn push(&mut self, prediction: Prediction) -> Result<()> {
        match &mut self.table {
            Some(table) => table.add(&prediction)?,
            None => self.result.predictions.push(prediction),
        }
        self.result.count += 1;
        Ok(())
    }

    pub fn leave_out(&mut self, failure: impl Into<Error>) {
        self.result.failures.push(failure.into());
    }

    pub fn count(&self) -> usize {
        self.result.count
    }

    pub fn finish(self) -> Result<Predictions> {
        // A mistyped input must not cost the predictions of an earlier call.
        let table = self.table.filter(|_| self.result.count > 0);
        Ok(Predictions { out: table.map(PredictionTable::commit).transpose()?, ..self.result })
    }
}

/// Classifies image files and `.npy` arrays of images, or predicts the rows of tables, with `run`, a
/// run's folder or a Hugging Face id. A folder stands for those at any depth in it, in the order of
/// their paths. A file that cannot be read does not stop the others.
///
/// [Images or a table in memory](shardwise_data::InMemory) can stand in for the files: `&[&data]`.
pub fn predict(
    run: impl AsRef<Path>,
    files: &[impl AsSource],
    options: &InferenceOptions,
    monitor: &mut dyn Monitor,
) -> Result<Predictions> {
    options.check()?;
    let given: Vec<_> = files.iter().map(AsSource::as_source).collect();
    options.out.iter().try_for_each(|out| check_out(out, &given))?;
    let trained = Trained::open(run.as_ref())?;
    trained.check_flags(options)?;

    let mut failures = Vec::new();
    let within = |source: &Source| match (source, trained.model.inputs()) {
        (Source::Path(folder), Some(inputs)) if folder.is_dir() => {
            let (files, errors) = inputs.find(folder).unwrap_or_else(|it| (Vec::new(), vec![it]));
            failures.extend(errors.into_iter().map(Error::from));
            Some(files)
        }
        _ => None,
    };
    let (found, mut files) = (Vec::from_iter(given.iter().map(within)), Vec::new());
    for (&source, found) in given.iter().zip(&found) {
        match found {
            Some(paths) => files.extend(paths.iter().map(|path| Source::Path(path))),
            None => files.push(source),
        }
    }
    options.out.iter().try_for_each(|out| check_out(out, &files))?;

    let mut result = trained.model.predict(&trained, &files, options, monitor)?;
    result.files = files.len() + failures.len();
    result.failures.splice(..0, failures);
    Ok(result)
}
