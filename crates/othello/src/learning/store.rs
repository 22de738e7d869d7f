//! A run's folder. Resuming reads a checkpoint and the replay files. The files at the top are copies
//! for users, which it writes anew.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::checkpoint::{self, BEST, Checkpoint, LEARNER, last_round};
use super::config::Config;
use super::curves::Curves;
use super::ladder::Ladder;
use super::recipe::Recipe;
use super::replay;
use super::settings::{Goal, Round};
use super::trainer::Trainer;
use crate::library::{Checksum, Folder, Learner};
use crate::model::Model;
use crate::{Error, Result};

const METRICS: &str = "metrics.jsonl";
const REPLAY: &str = "replay";
const NETS: &str = "nets";

/// The files of the nets that a [`Ladder`] has saved, by their rounds.
pub(super) type SavedNets = BTreeMap<u64, Vec<u8>>;

/// What a run goes on with.
#[derive(Default)]
pub(super) struct Loaded {
    /// The best net's file.
    pub best: Vec<u8>,
    pub saved: SavedNets,
    pub samples: Vec<u8>,
}

/// Where a run stands.
#[derive(Serialize, Deserialize)]
pub(super) struct RunState {
    pub config: Config,
    pub rounds: Vec<Round>,
    /// Why the newest checkpoint was passed over, if it was.
    pub damage: Option<String>,
    /// The goal that was last set. After damage it may be newer than that of `config`.
    pub last_goal: Goal,
}

impl RunState {
    fn new(config: Config, rounds: Vec<Round>) -> Self {
        Self { last_goal: config.goal, config, rounds, damage: None }
    }
}

pub(super) struct Store {
    folder: Folder,
    /// The newest sound one. A run that is new or of version 1 has none until it is loaded.
    checkpoint: Option<Checkpoint>,
    /// Started by the first [`publish`](Self::publish), as opening changes nothing.
    curves: Option<Curves>,
}

impl Store {
    pub fn create(out: Option<&Path>, config: Config) -> Result<(Self, RunState)> {
        let store =
            Self { folder: Folder::create(out, "othello")?, checkpoint: None, curves: None };
        store.write_config(&config)?;
        Ok((store, RunState::new(config, Vec::new())))
    }

    /// Locks a run, and finds its newest sound checkpoint. It changes nothing.
    pub fn open(run: &Path) -> Result<(Self, RunState)> {
        // A folder that is no run must not get a lock file.
        let mut entries =
            fs::read_dir(run.join(checkpoint::FOLDER)).into_iter().flatten().flatten();
        let has_checkpoint = entries
            .any(|it| checkpoint::round_of_manifest(&it.file_name().to_string_lossy()).is_some());
        if !has_checkpoint {
            Config::read(run)??;
        }
        let mut store = Self { folder: Folder::open(run)?, checkpoint: None, curves: None };
        let state = match Config::read(&store.path())? {
            Ok(config) if config.othello_version == 1 => {
                let rounds = store.rounds_of_version_1()?;
                RunState::new(Config::new(config.settings, config.goal), rounds)
            }
            config => store.find_checkpoint(config)?,
        };
        Ok((store, state))
    }

    fn find_checkpoint(&mut self, stated: Result<Config>) -> Result<RunState> {
        let mut faults = Vec::new();
        for round in Checkpoint::list(&self.folder)? {
            let checked = Checkpoint::read(&self.folder, round)?
                .and_then(|it| self.read_samples(&it.config, &it.rounds, |_| ()).map(|()| it))
                .and_then(|it| self.saved_nets(&it).map(|_| it));
            match checked {
                Ok(checkpoint) => {
                    let mut state =
                        RunState::new(checkpoint.config.clone(), checkpoint.rounds.clone());
                    if let Some(fault) = faults.first() {
                        state.damage = Some(format!(
                            "{fault}\nGoing on from the checkpoint of round {round}."
                        ));
                        state.last_goal = stated.map_or(state.last_goal, |it| it.goal);
                    }
                    self.checkpoint = Some(checkpoint);
                    return Ok(state);
                }
                Err(fault) => faults.push(fault.to_string()),
            }
        }
        faults.dedup();
        let cause = match faults[..] {
            [] if !self.folder.has(Model::FILE) => return Ok(RunState::new(stated?, Vec::new())),
            [] => "it has a net but no checkpoint to go on from".into(),
            _ => {
                format!("it has no sound checkpoint, and is left as it is:\n{}", faults.join("\n"))
            }
        };
        Err(Error::file(self.folder.path(), cause))
    }

    fn rounds_of_version_1(&self) -> Result<Vec<Round>> {
        if !self.folder.has(METRICS) && !self.folder.has(Model::FILE) {
            return Ok(Vec::new());
        }
        let bytes = self.folder.read(METRICS)?;
        let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
        let rows = serde_json::Deserializer::from_slice(text).into_iter();
        let rows = rows.collect::<Result<_, _>>();
        rows.map_err(|cause| Error::file(&self.folder.path().join(METRICS), cause))
    }

    /// Where it is now.
    pub fn path(&self) -> PathBuf {
        self.folder.current_path()
    }

    /// Brings `trainer` to where the run stands. A run that has no checkpoint gets its first.
    pub fn load(
        &mut self,
        RunState { config, rounds, .. }: &RunState,
        trainer: &mut Trainer,
    ) -> Result<Loaded> {
        let (path, done) = (self.path(), rounds.last().cloned().unwrap_or_default());
        let [learner, best] = match self.checkpoint {
            Some(_) => [LEARNER, BEST].map(|it| path.join(checkpoint::file(done.round, it))),
            None => [LEARNER, Model::FILE].map(|it| path.join(it)),
        };
        if !rounds.is_empty() {
            trainer.learner.load_state(learner, done.steps)?;
        }
        let is_new = rounds.is_empty() && !best.exists();
        let model = if is_new { trainer.model()? } else { Model::open(&best)? };
        if model.architecture() != config.settings.net {
            return Err(Error::file(&best, "it is not the net that config.json gives"));
        }
        let (best, mut samples) = (model.to_bytes(), Vec::new());
        self.read_samples(config, rounds, |it| samples.extend(it))?;
        let mut saved =
            self.checkpoint.as_ref().map_or(Ok(SavedNets::new()), |it| self.saved_nets(it))?;
        let ladder = Ladder::after(rounds);
        if ladder.saves_the_best() {
            saved.insert(ladder.best, best.clone());
        }
        if self.checkpoint.is_none() {
            self.save_checkpoint(config, rounds, &trainer.learner, &model, &saved)?;
            self.write_config(config)?;
            self.folder.remove(LEARNER)?;
        }
        Ok(Loaded { best, saved, samples })
    }

    /// Has `take` the samples that the replay buffer held after `rounds`, or a few more. A user may
    /// have deleted some files for their space.
    fn read_samples(
        &self,
        config: &Config,
        rounds: &[Round],
        mut take: impl FnMut(&[u8]),
    ) -> Result<()> {
        let names = rounds[outdated(config, rounds)..].iter().map(|it| replay_name(it.round));
        for name in names.filter(|name| self.folder.has(name)) {
            let (bytes, path) = (self.folder.read(&name)?, self.folder.path().join(name));
            take(replay::parse(&bytes, Recipe::of(config.settings.net), &path)?);
        }
        Ok(())
    }

    /// Those that a user has not deleted.
    fn saved_nets(&self, checkpoint: &Checkpoint) -> Result<SavedNets> {
        let read = |(&round, &sum): (&u64, &Checksum)| {
            let advise = |fault| Error::Failed(format!("{fault}; delete it to go on without it"));
            self.folder.verify(net_name(round), sum).map_err(advise)?;
            Ok((round, self.folder.read(net_name(round))?))
        };
        checkpoint.nets.iter().filter(|it| self.folder.has(net_name(*it.0))).map(read).collect()
    }

    pub fn set_goal(&mut self, goal: Goal) -> Result<()> {
        let checkpoint = self.checkpoint.as_mut().expect("the run is loaded");
        if std::mem::replace(&mut checkpoint.config.goal, goal) != goal {
            checkpoint.commit(&self.folder)?;
        }
        Ok(())
    }

    /// Saves the last of `rounds`, in which `samples` were played.
    pub fn save_round(
        &mut self,
        config: &Config,
        rounds: &[Round],
        samples: &[u8],
        learner: &Learner,
        best: &Model,
        saved: &SavedNets,
    ) -> Result<()> {
        let (folder, round) = (&self.folder, last_round(rounds));
        Checkpoint::withdraw(folder, round)?;
        folder.make_folder(REPLAY)?;
        folder.write(replay_name(round), |writer| replay::write(samples, writer))?;
        // An earlier try at this round may have left one.
        folder.remove(net_name(round))?;
        self.save_checkpoint(config, rounds, learner, best, saved)?;
        // The checkpoint before needs its samples too.
        for round in &rounds[..outdated(config, &rounds[..rounds.len() - 1])] {
            // Most are gone already, and one that stays only takes space.
            let _ = self.folder.remove(replay_name(round.round));
        }
        Ok(())
    }

    fn save_checkpoint(
        &mut self,
        config: &Config,
        rounds: &[Round],
        learner: &Learner,
        best: &Model,
        saved: &SavedNets,
    ) -> Result<()> {
        let mut sums = self.checkpoint.as_ref().map(|it| it.nets.clone()).unwrap_or_default();
        self.folder.make_folder(NETS)?;
        for (&round, bytes) in saved {
            if let Entry::Vacant(sum) = sums.entry(round) {
                sum.insert(self.folder.write_summed(net_name(round), |it| it.write_all(bytes))?);
            }
        }
        self.checkpoint =
            Some(Checkpoint::save(&self.folder, config, rounds, learner, best, sums)?);
        Ok(())
    }

    /// Writes the files that users read, as of the newest checkpoint.
    pub fn publish(&mut self, best: &Model, report: &str) -> Result<()> {
        let Checkpoint { config, rounds, .. } =
            self.checkpoint.as_ref().expect("the run is loaded");
        self.write_config(config)?;
        self.folder.write_model(|writer| best.write(writer))?;
        self.folder.write(METRICS, |writer| {
            rounds.iter().try_for_each(|it| writeln!(writer, "{}", serde_json::to_string(it)?))
        })?;
        let curves = self.curves.take().map_or_else(|| Curves::new(&self.folder), Ok)?;
        self.curves.insert(curves).catch_up(rounds)?;
        self.folder.write("report.html", |writer| writer.write_all(report.as_bytes()))
    }

    fn write_config(&self, config: &Config) -> Result<()> {
        self.folder.write(Config::FILE, |writer| {
            serde_json::to_writer_pretty(&mut *writer, config)?;
            writeln!(writer)
        })
    }
}

fn net_name(round: u64) -> String {
    format!("{NETS}/round-{round}.safetensors")
}

fn replay_name(round: u64) -> String {
    format!("{REPLAY}/round-{round}.bin")
}

/// How many of the first `rounds` have no sample left in the replay buffer.
fn outdated(config: &Config, rounds: &[Round]) -> usize {
    let seen = rounds.last().map_or(0, |it| it.samples);
    rounds
        .iter()
        .take_while(|it| {
            it.samples.saturating_add(Recipe::of(config.settings.net).kept(seen) as u64) <= seen
        })
        .count()
}
