//! A run's files. A round counts once its row is in `metrics.jsonl`, which is written after the rest.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::replay::{self, Replay};
use super::sample::Sample;
use super::settings::{Goal, Round, Settings};
use crate::library::{Folder, Learner};
use crate::net::Model;
use crate::{Error, Result};

const VERSION: u32 = 1;
const CONFIG: &str = "config.json";
const METRICS: &str = "metrics.jsonl";
const LEARNER: &str = "learner.safetensors";
const REPLAY: &str = "replay";

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Config {
    /// The version of the whole folder's format. Other kinds of run lack this key.
    othello_version: u32,
    pub settings: Settings,
    pub goal: Goal,
}

impl Config {
    pub fn new(settings: Settings, goal: Goal) -> Self {
        Self { othello_version: VERSION, settings, goal }
    }

    pub fn read(run: &Path) -> Result<Self> {
        let path = run.join(CONFIG);
        let not_a_run =
            || Error::file(run, "it is not the folder of a run of `shardwise othello train`");
        let text = match fs::read_to_string(&path) {
            Err(cause)
                if matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) =>
            {
                return Err(not_a_run());
            }
            text => text.map_err(|cause| Error::file(&path, cause))?,
        };
        let text = text.trim_start_matches('\u{feff}');
        let any: serde_json::Value =
            serde_json::from_str(text).map_err(|it| Error::file(&path, it))?;
        let version = any["othello_version"].as_u64().ok_or_else(not_a_run)?;
        check_version(&path, version.try_into().unwrap_or(u32::MAX), VERSION)?;
        let config: Self = serde_json::from_str(text).map_err(|cause| Error::file(&path, cause))?;
        config.settings.check().map_err(|cause| Error::file(&path, cause))?;
        Ok(config)
    }
}

pub(super) fn check_version(path: &Path, found: u32, known: u32) -> Result<()> {
    if found <= known {
        return Ok(());
    }
    let cause = format!(
        "it has format version {found}, and this shardwise reads up to {known}; update shardwise"
    );
    Err(Error::file(path, cause))
}

pub(super) struct Store(pub Folder);

impl Store {
    pub fn write_config(&self, config: &Config) -> Result<()> {
        self.0.write(CONFIG, |writer| {
            serde_json::to_writer_pretty(&mut *writer, config)?;
            writeln!(writer)
        })
    }

    pub fn rounds(&self) -> Result<Vec<Round>> {
        let path = self.0.path().join(METRICS);
        let text = match fs::read_to_string(&path) {
            Err(cause) if cause.kind() == ErrorKind::NotFound && !self.has_model() => {
                return Ok(Vec::new());
            }
            text => text.map_err(|cause| Error::file(&path, cause))?,
        };
        let rows =
            serde_json::Deserializer::from_str(text.trim_start_matches('\u{feff}')).into_iter();
        rows.collect::<Result<_, _>>().map_err(|cause| Error::file(&path, cause))
    }

    /// The samples that the replay buffer held after `rounds`, or a few more. A user may have deleted
    /// some files for their space.
    pub fn samples(&self, rounds: &[Round]) -> Result<Vec<Sample>> {
        let paths = rounds[outdated(rounds)..].iter().map(|it| self.replay_file(it.round));
        let parts = paths.filter(|path| path.exists()).map(|path| replay::read(&path));
        Ok(parts.collect::<Result<Vec<_>>>()?.concat())
    }

    pub fn load_learner(&self, learner: &mut Learner, steps: u64) -> Result<()> {
        learner.load_state(self.0.path().join(LEARNER), steps)
    }

    /// Gives a run with no rounds the `untrained` net, unless it has one.
    pub fn begin(&self, untrained: &Model) -> Result<()> {
        self.0.write(METRICS, |_| Ok(()))?;
        if self.has_model() { Ok(()) } else { self.write_model(untrained) }
    }

    fn has_model(&self) -> bool {
        self.0.path().join(Model::FILE).exists()
    }

    fn write_model(&self, best: &Model) -> Result<()> {
        self.0.write(Model::FILE, |writer| best.write(writer))
    }

    /// Saves the last of `rounds`, in which `samples` were played.
    pub fn write_round(
        &self,
        rounds: &[Round],
        samples: &[Sample],
        learner: &Learner,
        best: &Model,
    ) -> Result<()> {
        let (last, folder) =
            (rounds.last().expect("there is a round to save"), self.0.path().join(REPLAY));
        fs::create_dir_all(&folder).map_err(|cause| Error::file(&folder, cause))?;
        self.0.write(replay_name(last.round), |writer| replay::write(samples, writer))?;
        learner.save_state(self.0.path().join(LEARNER))?;
        self.write_model(best)?;
        self.0.write(METRICS, |writer| {
            rounds.iter().try_for_each(|it| writeln!(writer, "{}", serde_json::to_string(it)?))
        })?;
        for round in &rounds[..outdated(rounds)] {
            // Most are gone already, and one that stays only takes space.
            let _ = fs::remove_file(self.replay_file(round.round));
        }
        Ok(())
    }

    fn replay_file(&self, round: u64) -> PathBuf {
        self.0.path().join(replay_name(round))
    }
}

fn replay_name(round: u64) -> String {
    format!("{REPLAY}/round-{round}.bin")
}

/// How many of the first `rounds` have no sample left in the replay buffer.
fn outdated(rounds: &[Round]) -> usize {
    let seen = rounds.last().map_or(0, |it| it.samples);
    rounds
        .iter()
        .take_while(|it| it.samples.saturating_add(Replay::window(seen) as u64) <= seen)
        .count()
}
