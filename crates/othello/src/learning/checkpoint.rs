//! A run as it stood after a round.
//!
//! `checkpoint/round-N.json` is written last, and so commits it. It holds its own checksum, and those
//! of the two files of tensors beside it and of the saved nets.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::config::{Config, VERSION};
use super::settings::Round;
use crate::Result;
use crate::library::{Checksum, Folder, Learner};
use crate::model::Model;

pub(super) const FOLDER: &str = "checkpoint";
pub(super) const LEARNER: &str = "learner.safetensors";
pub(super) const BEST: &str = "best.safetensors";
const MANIFEST: &str = "json";

#[derive(Serialize, Deserialize)]
pub(super) struct Checkpoint {
    /// Its goal is the one that the next round is played for.
    pub config: Config,
    pub rounds: Vec<Round>,
    learner: Checksum,
    best: Checksum,
    /// Of the saved nets, by their rounds.
    #[serde(default)]
    pub nets: BTreeMap<u64, Checksum>,
}

impl Checkpoint {
    /// The rounds that have one, from the newest.
    pub fn list(folder: &Folder) -> Result<Vec<u64>> {
        let names = folder.list(FOLDER)?;
        let mut rounds: Vec<_> = names.iter().filter_map(|it| round_of_manifest(it)).collect();
        rounds.sort_unstable_by(|a, b| b.cmp(a));
        Ok(rounds)
    }

    /// The outer error is that of a later version, and the inner one that of a damaged file.
    pub fn read(folder: &Folder, round: u64) -> Result<Result<Self>> {
        let read = folder.read_sealed(file(round, MANIFEST), VERSION.into())?;
        Ok(read.and_then(|checkpoint: Self| {
            folder.verify(file(round, LEARNER), checkpoint.learner)?;
            folder.verify(file(round, BEST), checkpoint.best)?;
            Ok(checkpoint)
        }))
    }

    /// Saves a new one, and removes all but the one before it.
    pub fn save(
        folder: &Folder,
        config: &Config,
        rounds: &[Round],
        learner: &Learner,
        best: &Model,
        nets: BTreeMap<u64, Checksum>,
    ) -> Result<Self> {
        let round = last_round(rounds);
        folder.make_folder(FOLDER)?;
        let learner = folder.write_summed(file(round, LEARNER), |it| learner.write_state(it))?;
        let best = folder.write_summed(file(round, BEST), |it| best.write(it))?;
        let checkpoint =
            Self { config: config.clone(), rounds: rounds.into(), learner, best, nets };
        checkpoint.commit(folder)?;
        let kept = round.saturating_sub(1)..=round;
        for name in folder.list(FOLDER)? {
            if parse(&name).is_some_and(|(round, _)| !kept.contains(&round)) {
                // What stays is removed the next time.
                let _ = folder.remove(format!("{FOLDER}/{name}"));
            }
        }
        Ok(checkpoint)
    }

    pub fn commit(&self, folder: &Folder) -> Result<()> {
        folder.write_sealed(file(last_round(&self.rounds), MANIFEST), VERSION.into(), self)
    }

    /// Withdraws that of `round`, before its files are written again.
    pub fn withdraw(folder: &Folder, round: u64) -> Result<()> {
        folder.remove(file(round, MANIFEST))
    }
}

pub(super) fn last_round(rounds: &[Round]) -> u64 {
    rounds.last().map_or(0, |it| it.round)
}

pub(super) fn file(round: u64, ending: &str) -> String {
    format!("{FOLDER}/round-{round}.{ending}")
}

pub(super) fn round_of_manifest(name: &str) -> Option<u64> {
    parse(name).filter(|&(_, ending)| ending == MANIFEST).map(|(round, _)| round)
}

fn parse(name: &str) -> Option<(u64, &str)> {
    let (round, ending) = name.strip_prefix("round-")?.split_once('.')?;
    Some((round.parse().ok()?, ending))
}
