use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize, Serializer};

use crate::run::{Config, Progress, Validation};
use crate::{Baseline, ClassScore, LinearFit, Profile};

/// The result of a finished run.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Summary {
    /// The steps taken.
    pub steps: u64,
    /// The step whose weights the run holds. The losses and scores below are of those.
    #[serde(default)]
    pub best_step: u64,
    /// The time spent training, validating and saving, before and after each resumption.
    pub seconds: f64,
    /// The mean loss over the epoch up to that step.
    pub train_loss: f64,
    /// The loss of the saved weights on the validation part, unless that is empty.
    pub val_loss: Option<f64>,
    /// Their accuracy there, as a fraction.
    pub val_accuracy: Option<f64>,
    /// The root of a regression's mean squared error there, in the target's units.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub val_rmse: Option<f64>,
    /// The mean of the classes' recalls there.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub balanced_accuracy: Option<f64>,
    /// How each class did there.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub per_class: Vec<ClassScore>,
    /// What an answer that ignores the inputs scores there.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub baseline: Option<Baseline>,
    /// The loss there before the first step, if the run began from a whole trained model.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub start_val_loss: Option<f64>,
    /// What `linear` has learnt.
    #[serde(flatten)]
    pub fit: Option<LinearFit>,
    /// The size of the data set's training part.
    pub train_samples: usize,
    /// The size of its validation part.
    pub val_samples: usize,
    /// The number of workers.
    pub workers: usize,
    /// The kind of device.
    pub device: String,
    /// The bytes that the first worker sent to the others.
    pub bytes_sent: u64,
    /// The time for which it waited for them.
    pub seconds_waiting: f64,
    /// The run's folder.
    #[serde(serialize_with = "path_as_text")]
    pub out: PathBuf,
    /// The time of each layer, if it was asked for.
    #[serde(skip_serializing_if = "Option::is_none", skip_deserializing)]
    pub profile: Option<Profile>,
}

impl Summary {
    pub(super) fn new(
        config: &Config,
        progress: &Progress,
        Validation { row, score }: &Validation,
        [train_samples, val_samples]: [usize; 2],
        out: PathBuf,
    ) -> Self {
        let Config { model, settings, .. } = config;
        Self {
            steps: progress.step,
            best_step: row.step,
            seconds: progress.seconds,
            train_loss: row.train_loss,
            val_loss: row.val_loss,
            val_accuracy: row.val_accuracy,
            val_rmse: row.val_loss.and_then(|loss| model.rmse(loss)),
            balanced_accuracy: score.as_ref().and_then(|it| it.balanced_accuracy()),
            per_class: score.as_ref().map(|it| it.per_class(model)).unwrap_or_default(),
            baseline: score.as_ref().map(|it| it.baseline(model)),
            start_val_loss: progress.start_val_loss,
            fit: None,
            train_samples,
            val_samples,
            workers: settings.teamwork.workers,
            device: settings.device.to_string(),
            bytes_sent: progress.bytes_sent,
            seconds_waiting: progress.seconds_waiting,
            out,
            profile: None,
        }
    }
}

/// A file's name need not be UTF-8, but JSON must.
pub(super) fn path_as_text<S: Serializer>(path: &Path, to: S) -> Result<S::Ok, S::Error> {
    to.collect_str(&path.display())
}

/// As [`path_as_text`], for a path that may be absent.
pub(super) fn any_path_as_text<S: Serializer>(
    path: &Option<PathBuf>,
    to: S,
) -> Result<S::Ok, S::Error> {
    path.as_deref().map(Path::to_string_lossy).serialize(to)
}
