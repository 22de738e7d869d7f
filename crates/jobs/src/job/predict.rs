//! What a trained model makes of some files.

use std::path::{Path, PathBuf};

use serde::Serialize;
use shardwise_data::AsSource;

use super::summary::path_as_text;
use crate::task::{Guess, Trained};
use crate::{Error, InferenceOptions, Monitor, Result};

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
    trained.check_flags(options)?;
    trained.model.predict(&trained, &files, options, monitor)
}
