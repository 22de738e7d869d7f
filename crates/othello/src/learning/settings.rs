//! What a run is asked to do, and what it has done.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::Rated;
use crate::compute::Compute;
use crate::error::check_range;
use crate::model::Architecture;
use crate::resnet::Shape;
use crate::rules::Size;
use crate::{Result, Score};

/// Beyond this, solving every game's end takes longer than playing the rest of it.
const MAX_EXACT: u32 = 16;

/// What a run keeps from start to end.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    /// The board.
    pub size: Size,
    /// The kind of net.
    pub net: Architecture,
    /// Simulations for each move of self-play.
    pub simulations: usize,
    /// Self-play solves positions with up to this many empty squares.
    pub exact: u32,
    /// Decides the first weights and the openings.
    pub seed: u64,
}

impl Settings {
    /// The usual ones for a kind of net.
    pub fn new(net: Architecture) -> Self {
        let (simulations, exact) = if net == Architecture::Nnue { (2, 12) } else { (16, 10) };
        Self { size: Size::EIGHT, net, simulations, exact, seed: 0 }
    }

    pub(super) fn check(&self) -> Result<()> {
        if let Architecture::Resnet(Shape { blocks, channels }) = self.net {
            check_range("--blocks", blocks, 0..=Shape::MAX.blocks)?;
            check_range("--channels", channels, 1..=Shape::MAX.channels)?;
        }
        check_range("--sims", self.simulations, 2..=10_000)?;
        check_range("--exact", self.exact, 0..=MAX_EXACT)
    }
}

/// Where a run begins.
#[derive(Clone, Debug)]
pub enum Origin {
    /// With no knowledge, in this folder or else in a new one under `runs/`.
    Fresh(Settings, Option<PathBuf>),
    /// Where the run in this folder stopped.
    Resumed(PathBuf),
}

/// How to [`train`](crate::train).
#[derive(Clone, Debug)]
pub struct TrainOptions {
    /// A new run or an earlier one.
    pub origin: Origin,
    /// How long to go on. With neither this nor `games`, a new run takes an hour, and an earlier one
    /// does what it had left.
    pub minutes: Option<f64>,
    /// How many games to play at most.
    pub games: Option<u64>,
    /// The device and the workers.
    pub compute: Compute,
}

/// The totals at which a run ends.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Goal {
    pub seconds: Option<f64>,
    pub games: Option<u64>,
}

impl Goal {
    pub const DEFAULT: Self = Self { seconds: Some(3600.0), games: None };

    /// What `options` ask for beyond what is `done`, if they say.
    pub fn asked(options: &TrainOptions, done: &Round) -> Option<Self> {
        let seconds = options.minutes.map(|minutes| done.seconds + 60.0 * minutes);
        let games = options.games.map(|games| games.saturating_add(done.games));
        (seconds.is_some() || games.is_some()).then_some(Self { seconds, games })
    }

    /// The part of the way that `done` has come.
    pub fn progress(self, done: &Round) -> f64 {
        let part = |done: f64, whole: f64| if done < whole { done / whole } else { 1.0 };
        let of_time = self.seconds.map_or(0.0, |whole| part(done.seconds, whole));
        of_time.max(self.games.map_or(0.0, |whole| part(done.games as f64, whole as f64)))
    }
}

/// A run's state after a round of self-play, training and the new net's trial.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Round {
    /// Its number, from 1.
    pub round: u64,
    /// The run's time so far.
    pub seconds: f64,
    /// The games so far, those of trials and of the league too, but for its closing games.
    pub games: u64,
    /// The positions that it has learnt from.
    pub samples: u64,
    /// Those of them that the replay buffer holds.
    #[serde(default)]
    pub buffered: usize,
    /// The optimiser's steps so far.
    pub steps: u64,
    /// The boards that self-play has run a net on. Those that a cache knew do not count.
    pub evaluations: u64,
    /// The time that self-play has taken.
    pub play_seconds: f64,
    /// This round's mean cross-entropy of the policy, which only a ResNet has.
    pub policy_loss: Option<f32>,
    /// This round's mean squared error of the value.
    pub value_loss: f32,
    /// How the new net did against the best one.
    pub trial: Score,
    /// How it did with neither net searching, if the trial was tied.
    pub playoff: Option<Score>,
    /// Whether it has replaced it.
    pub promoted: bool,
    /// The further games that rate the run, and had no say in that. Version 1 played none.
    pub league: Option<Vec<Rated>>,
    /// The best net's [`Gain`](crate::Gain).
    pub elo: f64,
}

impl Round {
    /// Of self-play, over all workers.
    pub fn evaluations_per_second(&self) -> f64 {
        if self.play_seconds > 0.0 { self.evaluations as f64 / self.play_seconds } else { 0.0 }
    }
}
