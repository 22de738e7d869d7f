//! Whoever can play a game: a net, chance, or another program.

mod gtp;
mod nboard;
mod process;

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

pub use self::gtp::GtpEngine;
pub use self::nboard::NboardEngine;
pub use self::process::Process;
use crate::clock::{Clock, Stop};
use crate::error::excerpt;
use crate::model::Model;
use crate::nnue::Nnue;
use crate::rules::{Game, Move, squares};
use crate::thinker::{Effort, Strength, Thinker};
use crate::{Error, Result};

/// A player as a user names it.
#[derive(Clone, Debug, PartialEq)]
pub enum Spec {
    /// `default`: the embedded net.
    Embedded,
    /// A run's folder, or its weight file.
    Run(PathBuf),
    /// `random`.
    Random,
    /// `gtp:COMMAND`.
    Gtp(String),
    /// `nboard:DEPTH:COMMAND`.
    Nboard(u32, String),
}

impl Spec {
    pub(crate) fn is_a_program(&self) -> bool {
        matches!(self, Self::Gtp(_) | Self::Nboard(..))
    }

    /// Its net, if it is one.
    pub(crate) fn model(&self) -> Result<Option<Model>> {
        match self {
            Self::Embedded => Ok(Some(Model::Nnue(Nnue::embedded()))),
            Self::Run(path) if path.exists() => Model::open(path).map(Some),
            Self::Run(path) => Err(unknown(path)),
            _ => Ok(None),
        }
    }
}

fn unknown(path: &Path) -> Error {
    let players = "`default`, a run's folder, `random`, `gtp:COMMAND` or `nboard:DEPTH:COMMAND`";
    Error::file(path, format!("there is no such folder; a player is {players}"))
}

impl FromStr for Spec {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let command = |text: &str| match shlex::split(text) {
            Some(words) if !words.is_empty() => Ok(text.to_string()),
            _ => Err(format!(
                "{} is not a command: it is empty, or has an open quote",
                excerpt(text)
            )),
        };
        Ok(match text.split_once(':') {
            _ if text == "default" => Self::Embedded,
            _ if text == "random" => Self::Random,
            Some(("gtp", rest)) => Self::Gtp(command(rest)?),
            Some(("nboard", rest)) => {
                let parts = rest
                    .split_once(':')
                    .and_then(|(depth, rest)| Some((depth.parse().ok()?, rest)));
                let (depth, rest) =
                    parts.ok_or("write nboard:DEPTH:COMMAND, as in nboard:6:./ntest x")?;
                Self::Nboard(depth, command(rest)?)
            }
            _ => Self::Run(text.into()),
        })
    }
}

impl fmt::Display for Spec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Embedded => f.write_str("default"),
            Self::Run(path) => path.display().fmt(f),
            Self::Random => f.write_str("random"),
            Self::Gtp(command) => write!(f, "gtp:{command}"),
            Self::Nboard(depth, command) => write!(f, "nboard:{depth}:{command}"),
        }
    }
}

/// A player's turn, at which it has a legal move.
pub struct Turn<'a> {
    pub game: &'a Game,
    /// Its time for the whole game, and what is left of it.
    pub clock: Option<(Duration, Duration)>,
    /// Set once nobody wants the answer.
    pub stop: &'a AtomicBool,
}

pub enum Answer {
    /// With the final lead that it expects, if it says.
    Play(Move, Option<f32>),
    Resign,
}

pub trait Player {
    /// An error says what the player did, as in "crashed".
    fn answer(&mut self, turn: &Turn<'_>) -> Result<Answer, String>;
}

pub struct Chance(pub fastrand::Rng);

impl Player for Chance {
    fn answer(&mut self, turn: &Turn<'_>) -> Result<Answer, String> {
        let moves: Vec<_> = squares(turn.game.now().board.moves()).collect();
        Ok(Answer::Play(self.0.choice(moves).map_or(Move::Pass, Move::Place), None))
    }
}

pub struct NetPlayer(pub Thinker, pub Strength);

impl Player for NetPlayer {
    fn answer(&mut self, turn: &Turn<'_>) -> Result<Answer, String> {
        let clock = turn.clock.map(|(_, left)| Clock::for_the_game(left));
        let stop = Stop { flag: Some(turn.stop), deadline: None };
        let line = self.0.best(turn.game.now().board, Effort { strength: self.1, clock, stop });
        let line = line.map_err(|cause| format!("failed: {cause}"))?;
        Ok(Answer::Play(line.moves[0], Some(line.margin)))
    }
}
