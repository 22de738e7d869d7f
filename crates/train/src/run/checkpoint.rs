//! Checkpoints. One is the tensors in `step-N.safetensors`, and a `progress.json` that names the
//! step. Replacing that small file commits it, so a crash leaves the old or the new one whole.

use std::fs;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::{Metrics, RunFolder, WritableRun};
use crate::{Error, Learner, Result, files};

const FORMAT: u64 = 1;

/// Where a run stands: with the learner's tensors, all that it takes to go on exactly.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Progress {
    format: u64,
    pub step: u64,
    /// The samples since the last row of metrics.
    pub window: Tally,
    /// The samples since the last validation.
    pub epoch: Tally,
    /// The row of the last validation.
    pub validated: Option<Metrics>,
    pub metrics_bytes: u64,
    pub timing_bytes: u64,
    pub seconds: f64,
}

/// Running sums over samples.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Tally {
    pub samples: u64,
    pub correct: u64,
    pub loss_sum: f64,
}

impl Tally {
    pub fn add(&mut self, other: Self) {
        self.samples += other.samples;
        self.correct += other.correct;
        self.loss_sum += other.loss_sum;
    }

    pub fn loss(&self) -> Option<f64> {
        (self.samples > 0).then(|| self.loss_sum / self.samples as f64)
    }

    pub fn accuracy(&self) -> Option<f64> {
        (self.samples > 0).then(|| self.correct as f64 / self.samples as f64)
    }
}

impl RunFolder {
    fn progress(&self) -> PathBuf {
        self.checkpoint().join("progress.json")
    }

    fn tensors(&self, step: u64) -> PathBuf {
        self.checkpoint().join(format!("step-{step}.safetensors"))
    }

    /// A finished run needs none. A failure here loses nothing.
    pub fn remove_checkpoint(&self) {
        let _ = fs::remove_dir_all(self.checkpoint());
    }
}

impl WritableRun {
    /// The logs must be durable up to the lengths in `progress`.
    pub fn save_checkpoint(&self, learner: &Learner, progress: &Progress) -> Result<()> {
        let folder = self.checkpoint();
        let made = fs::create_dir_all(&folder).and_then(|()| files::sync_folder_of(&folder));
        made.map_err(|cause| Error::write(&folder, cause))?;
        learner.save_state(self.tensors(progress.step))?;
        files::write_json(&self.progress(), &Progress { format: FORMAT, ..progress.clone() })?;
        self.sweep_checkpoints(progress.step);
        Ok(())
    }

    /// Loads the last checkpoint into `learner`, if there is one.
    pub fn load_checkpoint(&self, learner: &mut Learner) -> Result<Option<Progress>> {
        let path = self.progress();
        if !path.try_exists().map_err(|cause| Error::file(&path, cause))? {
            self.remove_checkpoint();
            return Ok(None);
        }
        let progress: Progress = files::read_json(&path)?;
        if progress.format != FORMAT {
            let found = progress.format;
            let cause = format!(
                "it has format {found}, and this shardwise reads {FORMAT}; update shardwise"
            );
            return Err(Error::file(&path, cause));
        }
        learner.load_state(self.tensors(progress.step), progress.step)?;
        self.sweep_checkpoints(progress.step);
        Ok(Some(progress))
    }

    /// Frees the space of older tensors, and of newer ones that were never committed.
    fn sweep_checkpoints(&self, step: u64) {
        for entry in fs::read_dir(self.checkpoint()).into_iter().flatten().flatten() {
            let is_tensors = entry.file_name().as_encoded_bytes().starts_with(b"step-");
            if is_tensors && entry.path() != self.tensors(step) {
                // What stays is swept the next time.
                let _ = fs::remove_file(entry.path());
            }
        }
    }
}
