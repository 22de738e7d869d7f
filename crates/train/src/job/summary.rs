use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize, Serializer};

use crate::{LinearFit, Profile};

/// The result of a finished run.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Summary {
    /// The steps taken.
    pub steps: u64,
    /// The time spent training, validating and saving, over all sittings.
    pub seconds: f64,
    /// The mean loss over the last epoch.
    pub train_loss: f64,
    /// The loss of the saved weights on the validation part, unless that is empty.
    pub val_loss: Option<f64>,
    /// Their accuracy there, as a fraction.
    pub val_accuracy: Option<f64>,
    /// The root of a regression's mean squared error there, in the target's units.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub val_rmse: Option<f64>,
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

/// A file's name need not be UTF-8, but JSON must.
pub(super) fn path_as_text<S: Serializer>(path: &Path, to: S) -> Result<S::Ok, S::Error> {
    to.collect_str(&path.display())
}
