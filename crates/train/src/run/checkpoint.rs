//! Checkpoints. One is the tensors in `step-N.safetensors`, and a `progress.json` that names the
//! step. Replacing that small file commits it, so a crash leaves the old or the new one whole.
//!
//! What differs between workers is in a `step-N.worker-R.safetensors` for each.
//!
//! Finite weights may still give a loss that is not. So a checkpoint is on trial until a step from
//! it has had a finite loss, and meanwhile the last one that passed is kept to fall back on.

use std::path::PathBuf;
use std::{fs, io};

use serde::{Deserialize, Serialize};
use shardwise_nn::{Parameter, WeightFile, stream_weights};
use shardwise_runtime::Tuning;

use super::{Metrics, RunFolder, WritableRun};
use crate::units::shell_word;
use crate::{Error, Learner, Result, files};

const FORMAT: u64 = 1;
/// Far above any team, and few enough to list.
const MOST_PRIVATE_FILES: usize = 1 << 20;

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
    pub seconds: f64,
    /// What worker 0 has sent, and how long it has waited for the others.
    pub bytes_sent: u64,
    pub seconds_waiting: f64,
    /// Each worker's samples since the weights were last averaged.
    pub unaveraged: Vec<u64>,
    /// The number of workers that have a file of their own.
    private_files: usize,
    /// The choices that a GPU has made by timing, which decide its rounding.
    #[serde(default)]
    pub tuning: Tuning,
    /// The checkpoint to fall back on. Its tensors are removed once this one has passed its trial.
    fallback: Option<Box<Progress>>,
}

/// Running sums over samples.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Tally {
    pub samples: u64,
    /// Absent where samples have no class.
    pub correct: Option<u64>,
    pub loss_sum: f64,
}

impl Tally {
    pub fn add(&mut self, other: Self) {
        self.samples += other.samples;
        self.correct = self.correct.into_iter().chain(other.correct).reduce(|a, b| a + b);
        self.loss_sum += other.loss_sum;
    }

    /// As it travels between workers.
    pub fn to_numbers(self) -> [f64; 3] {
        [self.samples as f64, self.correct.map_or(-1.0, |it| it as f64), self.loss_sum]
    }

    pub fn from_numbers([samples, correct, loss_sum]: [f64; 3]) -> Self {
        Self {
            samples: samples as u64,
            correct: (correct >= 0.0).then_some(correct as u64),
            loss_sum,
        }
    }

    pub fn loss(&self) -> Option<f64> {
        (self.samples > 0).then(|| self.loss_sum / self.samples as f64)
    }

    pub fn accuracy(&self) -> Option<f64> {
        self.correct
            .filter(|_| self.samples > 0)
            .map(|correct| correct as f64 / self.samples as f64)
    }
}

impl RunFolder {
    fn progress(&self) -> PathBuf {
        self.checkpoint().join("progress.json")
    }

    fn tensors(&self, step: u64) -> PathBuf {
        self.checkpoint().join(format!("step-{step}.safetensors"))
    }

    fn private_tensors(&self, progress: &Progress) -> Vec<PathBuf> {
        let name = |worker| format!("step-{}.worker-{worker}.safetensors", progress.step);
        (0..progress.private_files).map(|worker| self.checkpoint().join(name(worker))).collect()
    }

    /// Marks weights as those of a run that was ending before it had any checkpoint.
    fn ending(&self) -> PathBuf {
        self.checkpoint().join("ending")
    }

    /// Refuses a run that could only start over, and would overwrite its weights in doing so.
    pub fn check_resumable(&self) -> Result<()> {
        if !self.weights().exists() || self.progress().exists() || self.ending().exists() {
            return Ok(());
        }
        let cause = format!(
            "it has weights but no checkpoint to go on from; to train them further, start a new \
             run with --model {}",
            shell_word(&self.0)
        );
        Err(Error::file(&self.0, cause))
    }

    /// A finished run needs none. A failure here loses nothing.
    pub fn remove_checkpoint(&self) {
        let _ = fs::remove_dir_all(self.checkpoint());
    }
}

/// The checkpoints that a run has on disk.
#[derive(Default)]
pub(crate) struct Checkpoints {
    /// The newest, unless it has passed its trial.
    on_trial: Option<Progress>,
    passed: Option<Progress>,
}

impl Checkpoints {
    /// Finds the checkpoints of `run`.
    pub fn find(run: &RunFolder) -> Result<Self> {
        #[derive(Deserialize)]
        struct Header {
            format: u64,
        }
        let (path, mut found) = (run.progress(), Self::default());
        if path.try_exists().map_err(|cause| Error::file(&path, cause))? {
            files::check_format(&path, files::read_json::<Header>(&path)?.format, FORMAT)?;
            let mut progress: Progress = files::read_json(&path)?;
            let of_fallback = progress.fallback.as_ref().map_or(0, |it| it.private_files);
            let claimed = progress.private_files.max(of_fallback);
            if claimed > MOST_PRIVATE_FILES {
                let cause = format!("it is damaged: no run has had {claimed} workers");
                return Err(Error::file(&path, cause));
            }
            found = match progress.fallback.take() {
                Some(older) if !run.tensors(older.step).exists() => {
                    Self { on_trial: None, passed: Some(progress) }
                }
                older => Self { on_trial: Some(progress), passed: older.map(|it| *it) },
            };
        }
        Ok(found)
    }

    /// Loads the newest into `learner`, if there is one.
    pub fn load(&self, run: &RunFolder, learner: &mut Learner) -> Result<()> {
        let Some(progress) = self.newest() else { return Ok(()) };
        learner.load_state(run.tensors(progress.step), progress.step)?;
        learner.load_private(&run.private_tensors(progress))
    }

    /// The one that resuming would go on from.
    pub fn newest(&self) -> Option<&Progress> {
        self.on_trial.as_ref().or(self.passed.as_ref())
    }

    /// Its step, or 0 where there is none.
    pub fn step(&self) -> u64 {
        self.newest().map_or(0, |progress| progress.step)
    }

    /// The logs must be durable up to `progress`.
    pub fn save(
        &mut self,
        run: &WritableRun,
        learner: &Learner,
        progress: &Progress,
    ) -> Result<()> {
        make_folder(run)?;
        learner.save_state(run.tensors(progress.step))?;
        let private_files =
            if learner.private_states().is_empty() { 0 } else { learner.team().size() };
        let tuning = learner.engine().tuning();
        let progress = Progress { format: FORMAT, tuning, private_files, ..progress.clone() };
        for (worker, path) in run.private_tensors(&progress).iter().enumerate() {
            learner.save_private(path, worker)?;
        }
        let fallback = self.passed.clone().map(Box::new);
        files::write_json(&run.progress(), &Progress { fallback, ..progress.clone() })?;
        self.on_trial = Some(progress);
        self.sweep(run);
        Ok(())
    }

    /// To be called after each step with a finite loss.
    pub fn pass_trial(&mut self, run: &WritableRun) {
        if let Some(progress) = self.on_trial.take() {
            self.passed = Some(progress);
            self.sweep(run);
        }
    }

    /// Drops a checkpoint that is on trial, and puts the run's weights back as they were before it.
    pub fn fall_back(&mut self, run: &WritableRun, parameters: &[Parameter]) -> Result<()> {
        if self.on_trial.is_none() {
            return Ok(());
        }
        if let Some(passed) = &self.passed {
            let file = WeightFile::open(run.tensors(passed.step))?;
            files::replace(&run.weights(), |writer| {
                stream_weights(writer, parameters, |tensor, range| {
                    Ok(file.read_runs(tensor, &[range]).map_err(io::Error::other)?.into())
                })
            })?;
            files::write_json(&run.progress(), passed)?;
        } else {
            for path in [run.weights(), run.progress()].iter().filter(|path| path.exists()) {
                fs::remove_file(path).map_err(|cause| Error::write(path, cause))?;
            }
        }
        self.on_trial = None;
        self.sweep(run);
        Ok(())
    }

    /// Keeps the run resumable between the writing of its last weights and of its summary.
    pub fn prepare_ending(&self, run: &WritableRun) -> Result<()> {
        if self.newest().is_some() {
            return Ok(());
        }
        make_folder(run)?;
        files::replace(&run.ending(), |_| Ok(()))
    }

    /// Frees the space of older tensors, and of newer ones that were never committed.
    pub fn sweep(&self, run: &WritableRun) {
        let files = |it: &Progress| [vec![run.tensors(it.step)], run.private_tensors(it)].concat();
        let kept: Vec<_> = self.on_trial.iter().chain(&self.passed).flat_map(files).collect();
        for entry in fs::read_dir(run.checkpoint()).into_iter().flatten().flatten() {
            let is_tensors = entry.file_name().as_encoded_bytes().starts_with(b"step-");
            if is_tensors && !kept.contains(&entry.path()) {
                // What stays is swept the next time.
                let _ = fs::remove_file(entry.path());
            }
        }
    }
}

fn make_folder(run: &WritableRun) -> Result<()> {
    let folder = run.checkpoint();
    let made = fs::create_dir_all(&folder).and_then(|()| files::sync_folder_of(&folder));
    made.map_err(|cause| Error::write(&folder, cause))
}
