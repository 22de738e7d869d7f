//! Who plays a match or a league, and how.

use std::path::PathBuf;
use std::time::Duration;

use crate::compute::Compute;
use crate::error::check_range;
use crate::players::Spec;
use crate::rules::Size;
use crate::thinker::Strength;
use crate::{Error, Result};

const MAX_PLAYERS: usize = 256;
const MAX_GAMES: usize = 1_000_000;

/// A player with its own settings.
#[derive(Clone, Debug)]
pub struct Entrant {
    /// Who it is.
    pub spec: Spec,
    /// How hard it thinks, if it is a net.
    pub strength: Strength,
    /// Its time for a game.
    pub minutes: Option<f64>,
    /// Its starting rating.
    pub elo: f64,
    /// Where it runs, if it is another program.
    pub directory: Option<PathBuf>,
}

/// The colours of the earlier player of each pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Colours {
    /// Each opening is played twice, with either colour.
    Alternate,
    /// Always black.
    Black,
    /// Always white.
    White,
}

/// How to hold a [`contest`](crate::contest).
#[derive(Clone, Debug)]
pub struct ContestOptions {
    /// Two for a match.
    pub entrants: Vec<Entrant>,
    /// The games of each pair.
    pub games: usize,
    /// Who has which colour.
    pub colours: Colours,
    /// The board of random openings.
    pub size: Size,
    /// A file whose games give the openings.
    pub openings: Option<PathBuf>,
    /// The length of an opening.
    pub opening_moves: Option<usize>,
    /// Whether to take only the openings that the embedded net finds about even.
    pub balanced: bool,
    /// Decides the openings, and the moves of `random`.
    pub seed: u64,
    /// The games that are played at once.
    pub parallel: Option<usize>,
    /// How long another program may take over an answer, beyond the time on its clock.
    pub timeout: Duration,
    /// A GGF file to add the games to.
    pub out: Option<PathBuf>,
    /// Where nets run.
    pub compute: Compute,
}

impl ContestOptions {
    pub(super) fn check(&self) -> Result<()> {
        let players = self.entrants.len();
        check_range("the number of players", players, 2..=MAX_PLAYERS)?;
        check_range("--games", self.games, 1..=MAX_GAMES / (players * (players - 1) / 2))?;
        check_range("--parallel", self.parallel.unwrap_or(1), 1..=1024)?;
        let longest = if self.openings.is_some() { 200 } else { self.size.area() - 5 };
        check_range("--opening-moves", self.opening_moves.unwrap_or(0), 0..=longest)?;
        for entrant in &self.entrants {
            entrant.strength.check()?;
            check_range("--minutes", entrant.minutes.unwrap_or(0.0), 0.0..=10_000.0)?;
            check_range("--elo", entrant.elo, -100_000.0..=100_000.0)?;
            if let Some(directory) = entrant.directory.as_ref().filter(|it| !it.is_dir()) {
                return Err(Error::file(
                    directory,
                    "there is no such folder for an engine to run in",
                ));
            }
        }
        self.compute.check()
    }

    /// Nets fill their batches from several games each. Whoever may think by the clock needs a core.
    pub(super) fn parallel(&self) -> usize {
        let needs_a_core = |it: &Entrant| it.minutes.is_some() || it.spec.is_a_program();
        let for_each_thread = if self.entrants.iter().any(needs_a_core) { 1 } else { 4 };
        self.parallel.unwrap_or(for_each_thread * self.compute.threads())
    }

    /// The players' names, with a number where two are alike.
    pub(super) fn names(&self) -> Vec<String> {
        let name = |(index, entrant): (usize, &Entrant)| {
            let alike = self.entrants.iter().filter(|it| it.spec == entrant.spec).count();
            if alike > 1 {
                format!("{} #{}", entrant.spec, index + 1)
            } else {
                entrant.spec.to_string()
            }
        };
        self.entrants.iter().enumerate().map(name).collect()
    }
}
