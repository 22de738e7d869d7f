//! Checkpoints. One is a few files of tensors, and a manifest that lists their checksums. Writing
//! the manifest commits it. No two share a file, so that damage to one leaves the other whole.
//!
//! Finite weights may still give a loss that is not. So a checkpoint is on trial until a step from
//! it has had a finite loss. The newest one that has passed is kept beside the newest of all.

use std::collections::BTreeMap;
use std::io::{self, Write};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use shardwise_data::spelling::MODEL;
use shardwise_nn::WeightFile;

use crate::paths::{CHECKPOINT, CONFIG, WEIGHTS};
use crate::units::shell_word;
use crate::{Checksum, Folder, RunFolder, migration};
use crate::{Error, Learner, Result};

const FORMAT: u64 = 2;
/// The best weights, from their validation until the next checkpoint takes them.
const BEST: &str = "checkpoint/best.safetensors";
/// Marks weights as those of a run that was ending before it had any checkpoint.
const ENDING: &str = "checkpoint/ending";

/// What a loop keeps in a checkpoint beside its learner's tensors, to go on exactly.
pub trait LoopState: Clone + Serialize + DeserializeOwned {
    /// The steps that it has taken, which name the checkpoint.
    fn step(&self) -> u64;
}

/// What a manifest holds.
#[derive(Clone, Serialize, Deserialize)]
pub struct Checkpoint<P> {
    /// Where the loop stood.
    pub progress: P,
    /// The number of workers that have a file of their own, for what differs between them.
    pub(crate) private_files: usize,
    pub(crate) files: BTreeMap<String, Checksum>,
    /// What the config said of all that decides the result.
    pub(crate) config: Value,
    /// The text of `metrics.jsonl`.
    pub metrics: String,
}

pub(crate) fn name(step: u64, ending: &str) -> String {
    format!("{CHECKPOINT}/step-{step}.{ending}")
}

impl<P: LoopState> Checkpoint<P> {
    fn manifest(&self) -> String {
        name(self.progress.step(), "json")
    }

    pub(crate) fn tensors(&self) -> String {
        name(self.progress.step(), "safetensors")
    }

    pub(crate) fn private_tensors(&self) -> impl Iterator<Item = String> + use<P> {
        let step = self.progress.step();
        (0..self.private_files).map(move |it| name(step, &format!("worker-{it}.safetensors")))
    }

    fn best_weights(&self) -> String {
        name(self.progress.step(), "best.safetensors")
    }

    /// Gives `learner` its tensors. Any worker can call this.
    pub fn load<S: Copy + PartialEq>(
        &self,
        run: &RunFolder,
        learner: &mut Learner<S>,
    ) -> Result<()> {
        learner.load_state(run.0.join(self.tensors()), self.progress.step())?;
        learner.load_private_states(
            &self.private_tensors().map(|it| run.0.join(it)).collect::<Vec<_>>(),
        )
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
pub struct Checkpoints<P> {
    /// The newest, and whether it has passed its trial.
    newest: Option<(Checkpoint<P>, bool)>,
    /// One that has passed.
    older: Option<Checkpoint<P>>,
    /// The file that holds the best weights so far.
    best: Option<(String, Checksum)>,
}

impl<P> Default for Checkpoints<P> {
    fn default() -> Self {
        Self { newest: None, older: None, best: None }
    }
}

impl<P: LoopState> Checkpoints<P> {
    /// Finds those of `run` that are whole. It changes nothing. `config` must still be what they
    /// were [saved](Self::save) with, and `warn` hears of any damaged ones that are passed over.
    pub fn find(run: &Folder, config: &Value, warn: impl FnOnce(&str)) -> Result<Self> {
        let step_of = |it: &String| it.strip_prefix("step-")?.strip_suffix(".json")?.parse().ok();
        let mut steps: Vec<u64> = run.list(CHECKPOINT)?.iter().filter_map(step_of).collect();
        steps.sort_unstable();
        let found = match migration::checkpoints::<P>(run, config)? {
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
            format!("to train its weights further, start a new run with {MODEL:#}{run}")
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
        check_unchanged("config", &newest.config, config)
            .map_err(|it| Error::file(&run.path().join(CONFIG), it))?;
        if !faults.is_empty() {
            warn(&format!(
                "{said}. The run falls back to the checkpoint before, of step {}",
                newest.progress.step()
            ));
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
        self.remove_stale(run);
        Ok(())
    }

    fn all(&self) -> impl Iterator<Item = &Checkpoint<P>> {
        self.newest().into_iter().chain(&self.older)
    }

    /// The one that resuming would go on from.
    pub fn newest(&self) -> Option<&Checkpoint<P>> {
        self.newest.as_ref().map(|it| &it.0)
    }

    /// Its step, or 0 where there is none.
    pub fn step(&self) -> u64 {
        self.newest().map_or(0, |it| it.progress.step())
    }

    /// Adds one, and removes those that are no longer needed. `config` is all that decides the run's
    /// result, and `metrics` the text of its log.
    pub fn save<S: Copy + PartialEq>(
        &mut self,
        run: &Folder,
        learner: &Learner<S>,
        config: Value,
        progress: P,
        metrics: &str,
    ) -> Result<()> {
        // Overwriting a checkpoint would leave it in pieces for a while.
        if self.newest().is_some_and(|it| it.progress.step() == progress.step()) {
            return Ok(());
        }
        run.make_folder(CHECKPOINT)?;
        let mut new = Checkpoint {
            progress,
            private_files: if learner.has_private_state() { learner.team().size() } else { 0 },
            files: BTreeMap::new(),
            config,
            metrics: metrics.into(),
        };
        let checksum = run.write_summed(new.tensors(), |writer| learner.write_state(writer))?;
        new.files.insert(new.tensors(), checksum);
        for (worker, name) in new.private_tensors().enumerate() {
            let checksum = run.write_summed(&name, |it| learner.write_private_state(it, worker))?;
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
        self.remove_stale(run);
        Ok(())
    }

    /// Sets what the learner has trained aside as the best so far. A crash before the next checkpoint
    /// may lose them, and the resumed run then finds them again.
    pub fn set_best<S: Copy + PartialEq>(
        &mut self,
        run: &Folder,
        learner: &Learner<S>,
    ) -> Result<()> {
        run.make_folder(CHECKPOINT)?;
        let (draft, checksum) = run.draft(BEST.as_ref(), |writer| learner.write_trained(writer))?;
        draft.commit_lazily()?;
        self.best = Some((BEST.into(), checksum));
        Ok(())
    }

    /// What was last set aside.
    pub fn best(&self, run: &Folder) -> Result<WeightFile> {
        run.weights(self.verified_best(run)?)
    }

    fn verified_best(&self, run: &Folder) -> Result<&str> {
        let absent = || Error::file(run.path(), "its checkpoint lacks the best weights");
        let (name, checksum) = self.best.as_ref().ok_or_else(absent)?;
        run.verify(name, *checksum).map(|()| &name[..])
    }

    fn copy_best(&self, run: &Folder, writer: &mut dyn Write) -> io::Result<()> {
        let file = self.verified_best(run).and_then(|name| run.file(name.as_ref()));
        io::copy(&mut file.map_err(io::Error::other)?, writer).map(drop)
    }

    /// To be called after each step with a finite loss.
    pub fn pass_trial(&mut self) {
        self.newest.iter_mut().for_each(|(_, has_passed)| *has_passed = true);
    }

    /// Drops a checkpoint that is on trial. `restore` puts the run's weights back to those of the one before.
    pub fn fall_back(
        &mut self,
        run: &Folder,
        restore: impl FnOnce(&WeightFile) -> Result<()>,
    ) -> Result<()> {
        let Some((failed, false)) = &self.newest else { return Ok(()) };
        match &self.older {
            Some(older) => restore(&run.weights(&older.tensors())?)?,
            None => run.remove(WEIGHTS)?,
        }
        run.remove(failed.manifest())?;
        (self.newest, self.best) = (self.older.take().map(|it| (it, true)), None);
        self.remove_stale(run);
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
        Self::default().remove_stale(run);
        let _ = run.remove(ENDING).and_then(|()| run.remove(CHECKPOINT));
    }

    /// Frees the space of older checkpoints, of damaged ones, and of any that was never committed.
    fn remove_stale(&self, run: &Folder) {
        let names = run.list(CHECKPOINT).unwrap_or_default();
        let mut names: Vec<_> = names.iter().map(|name| format!("{CHECKPOINT}/{name}")).collect();
        names.retain(|name| {
            let is_part =
                |it: &Checkpoint<P>| *name == it.manifest() || it.files.contains_key(name);
            let is_own = name.starts_with(BEST) || name[CHECKPOINT.len()..].starts_with("/step-");
            is_own && !self.all().any(is_part)
        });
        // Manifests go first, so that none outlives its files.
        names.sort_by_key(|name| !name.ends_with(".json"));
        for name in names {
            // What stays is removed the next time.
            let _ = run.remove(name);
        }
    }
}

/// Names the first value within `name` that is no longer what it was.
fn check_unchanged(name: &str, then: &Value, now: &Value) -> Result<(), String> {
    match (then, now) {
        (Value::Object(then), _) => {
            then.iter().try_for_each(|(key, then)| check_unchanged(key, then, &now[key]))
        }
        (Value::Array(then), Value::Array(now)) if then.len() == now.len() => {
            then.iter().zip(now).try_for_each(|(then, now)| check_unchanged(name, then, now))
        }
        _ if then == now => Ok(()),
        _ => Err(format!(
            "it has changed since the last checkpoint: `{name}` was {then}, and is {now}. \
                     Put that back, or start a new run with this one as its {MODEL}"
        )),
    }
}
