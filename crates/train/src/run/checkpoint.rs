//! Checkpoints. One is a few files of tensors, and a manifest that lists their checksums. Writing
//! the manifest commits it. No two share a file, so that damage to one leaves the other whole.
//!
//! Finite weights may still give a loss that is not. So a checkpoint is on trial until a step from
//! it has had a finite loss. The newest one that has passed is kept beside the newest of all.

use std::collections::BTreeMap;
use std::io::{self, Write};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use shardwise_nn::{Parameter, stream_weights};

use super::folder::{CHECKPOINT, CONFIG, WEIGHTS};
use super::{Checksum, Config, Folder, Progress, RunFolder, migration};
use crate::units::shell_word;
use crate::{Error, Event, Learner, Monitor, Result};

const FORMAT: u64 = 2;
/// The best weights, from their validation until the next checkpoint takes them.
const BEST: &str = "checkpoint/best.safetensors";
/// Marks weights as those of a run that was ending before it had any checkpoint.
const ENDING: &str = "checkpoint/ending";

/// What a manifest holds.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Checkpoint {
    pub progress: Progress,
    /// The number of workers that have a file of their own, for what differs between them.
    pub(super) private_files: usize,
    pub(super) files: BTreeMap<String, Checksum>,
    /// What the config said of all that decides the result.
    pub(super) config: Value,
    /// The text of `metrics.jsonl`.
    pub metrics: String,
}

pub(super) fn name(step: u64, ending: &str) -> String {
    format!("{CHECKPOINT}/step-{step}.{ending}")
}

impl Checkpoint {
    fn manifest(&self) -> String {
        name(self.progress.step, "json")
    }

    pub(super) fn tensors(&self) -> String {
        name(self.progress.step, "safetensors")
    }

    pub(super) fn private_tensors(&self) -> impl Iterator<Item = String> + use<> {
        let step = self.progress.step;
        (0..self.private_files).map(move |it| name(step, &format!("worker-{it}.safetensors")))
    }

    fn best_weights(&self) -> String {
        name(self.progress.step, "best.safetensors")
    }

    /// Gives `learner` its tensors. Any worker can call this.
    pub fn load(&self, run: &RunFolder, learner: &mut Learner) -> Result<()> {
        learner.load_state(run.0.join(self.tensors()), self.progress.step)?;
        learner.load_private(&self.private_tensors().map(|it| run.0.join(it)).collect::<Vec<_>>())
    }

    /// The inner error says what is damaged.
    fn read(run: &Folder, step: u64) -> Result<Result<Self>> {
        Ok(run.read_sealed(name(step, "json"), FORMAT)?.and_then(|found: Self| {
            found.files.iter().try_for_each(|(name, &written)| run.verify(name, written))?;
            Ok(found)
        }))
    }

    fn commit(&self, run: &Folder) -> Result<()> {
        run.write_sealed(self.manifest(), FORMAT, self)
    }
}

/// The checkpoints that a run has on disk.
#[derive(Default)]
pub(crate) struct Checkpoints {
    /// The newest, and whether it has passed its trial.
    newest: Option<(Checkpoint, bool)>,
    /// One that has passed.
    older: Option<Checkpoint>,
    /// The file that holds the best weights so far.
    best: Option<(String, Checksum)>,
}

impl Checkpoints {
    /// Finds those of `run` that are whole. It changes nothing.
    pub fn find(run: &Folder, config: &Config, monitor: &mut dyn Monitor) -> Result<Self> {
        let step_of = |it: &String| it.strip_prefix("step-")?.strip_suffix(".json")?.parse().ok();
        let mut steps: Vec<u64> = run.list(CHECKPOINT)?.iter().filter_map(step_of).collect();
        steps.sort_unstable();
        let found = match migration::checkpoints(run, config)? {
            Some(found) => found,
            None => {
                steps.iter().rev().map(|&it| Checkpoint::read(run, it)).collect::<Result<_>>()?
            }
        };
        let mut found = found.into_iter().peekable();
        let faults: Vec<_> = std::iter::from_fn(|| found.next_if(Result::is_err)?.err()).collect();
        let said = faults.iter().map(Error::to_string).collect::<Vec<_>>().join("; ");
        let mut whole = found.flatten();
        let further = || {
            let run = shell_word(run.path());
            format!("to train its weights further, start a new run with --model {run}")
        };
        let Some(newest) = whole.next() else {
            // Starting over would overwrite the weights.
            let cause = if !faults.is_empty() {
                format!("none of its checkpoints is whole: {said}. Restore one, or, {}", further())
            } else if run.has(WEIGHTS) && !run.has(ENDING) {
                format!("it has weights but no checkpoint to go on from; {}", further())
            } else {
                return Ok(Self::default());
            };
            return Err(Error::file(run.path(), cause));
        };
        config
            .check_is_still(&newest.config)
            .map_err(|it| Error::file(&run.path().join(CONFIG), it))?;
        if !faults.is_empty() {
            monitor.observe(Event::Notice(&format!(
                "{said}. The run falls back to the checkpoint before, of step {}",
                newest.progress.step
            )));
        }
        let best = newest.files.get(&newest.best_weights()).map(|&it| (newest.best_weights(), it));
        Ok(Self { newest: Some((newest, !faults.is_empty())), older: whole.next(), best })
    }

    /// Makes what [`find`](Self::find) gave the only checkpoints on disk, in today's format.
    pub fn adopt(&self, run: &Folder) -> Result<()> {
        if run.has(migration::PROGRESS) {
            self.all().try_for_each(|it| it.commit(run))?;
            run.remove(migration::PROGRESS)?;
        }
        self.sweep(run);
        Ok(())
    }

    fn all(&self) -> impl Iterator<Item = &Checkpoint> {
        self.newest().into_iter().chain(&self.older)
    }

    /// The one that resuming would go on from.
    pub fn newest(&self) -> Option<&Checkpoint> {
        self.newest.as_ref().map(|it| &it.0)
    }

    /// Its step, or 0 where there is none.
    pub fn step(&self) -> u64 {
        self.newest().map_or(0, |it| it.progress.step)
    }

    pub fn save(
        &mut self,
        run: &Folder,
        learner: &Learner,
        (config, progress): (&Config, &Progress),
        metrics: &str,
    ) -> Result<()> {
        // Overwriting a checkpoint would leave it in pieces for a while.
        if self.newest().is_some_and(|it| it.progress.step == progress.step) {
            return Ok(());
        }
        run.make_folder(CHECKPOINT)?;
        let has_private = !learner.private_states().is_empty();
        let mut new = Checkpoint {
            progress: Progress { tuning: learner.engine().tuning(), ..progress.clone() },
            private_files: if has_private { learner.team().size() } else { 0 },
            files: BTreeMap::new(),
            config: config.decisive(),
            metrics: metrics.into(),
        };
        let checksum = run.write_summed(new.tensors(), |writer| learner.write_state(writer))?;
        new.files.insert(new.tensors(), checksum);
        for (worker, name) in new.private_tensors().enumerate() {
            let checksum = run.write_summed(&name, |it| learner.write_private(it, worker))?;
            new.files.insert(name, checksum);
        }
        if let Some((name, checksum)) = self.best.clone() {
            if name == BEST {
                run.rename(BEST, &new.best_weights())?;
            } else {
                run.write(new.best_weights(), |writer| self.copy_best(run, writer))?;
            }
            new.files.insert(new.best_weights(), checksum);
            self.best = Some((new.best_weights(), checksum));
        }
        new.commit(run)?;
        if let Some((passed, true)) = self.newest.replace((new, false)) {
            self.older = Some(passed);
        }
        self.sweep(run);
        Ok(())
    }

    /// Sets the learner's weights aside as the best so far. A crash before the next checkpoint
    /// may lose them, and the resumed run then finds them again.
    pub fn set_best(&mut self, run: &Folder, learner: &Learner) -> Result<()> {
        run.make_folder(CHECKPOINT)?;
        let draft = run.draft(BEST.as_ref(), |writer| learner.write_weights(writer))?;
        self.best = Some((BEST.into(), draft.commit_lazily()?));
        Ok(())
    }

    /// Writes the weights that were last set aside.
    pub fn copy_best(&self, run: &Folder, writer: &mut dyn Write) -> io::Result<()> {
        let open = || {
            let absent = || Error::file(run.path(), "its checkpoint lacks the best weights");
            let (name, checksum) = self.best.as_ref().ok_or_else(absent)?;
            run.verify(name, *checksum)?;
            run.file(name.as_ref())
        };
        io::copy(&mut open().map_err(io::Error::other)?, writer).map(drop)
    }

    /// To be called after each step with a finite loss.
    pub fn pass_trial(&mut self) {
        self.newest.iter_mut().for_each(|(_, has_passed)| *has_passed = true);
    }

    /// Drops a checkpoint that is on trial, and puts the run's weights back as they were before it.
    pub fn fall_back(&mut self, run: &Folder, parameters: &[Parameter]) -> Result<()> {
        let Some((failed, false)) = &self.newest else { return Ok(()) };
        match &self.older {
            Some(older) => {
                let file = run.weights(&older.tensors())?;
                run.write_model(|writer| {
                    stream_weights(writer, parameters, |tensor, range| {
                        Ok(file.read_runs(tensor, &[range]).map_err(io::Error::other)?.into())
                    })
                })?;
            }
            None => run.remove(WEIGHTS)?,
        }
        run.remove(failed.manifest())?;
        (self.newest, self.best) = (self.older.take().map(|it| (it, true)), None);
        self.sweep(run);
        Ok(())
    }

    /// Keeps the run resumable between the writing of its last weights and of its summary.
    pub fn prepare_ending(&self, run: &Folder) -> Result<()> {
        if self.newest().is_some() {
            return Ok(());
        }
        run.make_folder(CHECKPOINT)?;
        run.write(ENDING, |_| Ok(()))
    }

    /// A finished run needs none. A failure here loses nothing.
    pub fn remove_all(run: &Folder) {
        Self::default().sweep(run);
        let _ = run.remove(ENDING).and_then(|()| run.remove(CHECKPOINT));
    }

    /// Frees the space of older checkpoints, of damaged ones, and of any that was never committed.
    fn sweep(&self, run: &Folder) {
        let names = run.list(CHECKPOINT).unwrap_or_default();
        let mut names: Vec<_> = names.iter().map(|name| format!("{CHECKPOINT}/{name}")).collect();
        names.retain(|name| {
            let is_part = |it: &Checkpoint| *name == it.manifest() || it.files.contains_key(name);
            let is_own = name.starts_with(BEST) || name[CHECKPOINT.len()..].starts_with("/step-");
            is_own && !self.all().any(is_part)
        });
        // Manifests go first, so that none outlives its files.
        names.sort_by_key(|name| !name.ends_with(".json"));
        for name in names {
            // What stays is swept the next time.
            let _ = run.remove(name);
        }
    }
}
