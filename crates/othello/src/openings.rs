//! Where the games of a match start. Most players always answer a position alike, so only its
//! openings keep a match from being one game many times.

use std::collections::HashSet;
use std::path::Path;

use crate::alpha_beta::Searcher;
use crate::formats::read_games;
use crate::players::GtpEngine;
use crate::rules::{Game, Size, Symmetry};
use crate::thinker::Strength;
use crate::{Error, Result};

/// After this many draws in a row with nothing new, openings of that length count as used up.
const PATIENCE: usize = 500;
/// Moves that are taken from each game of a file, unless a number is given.
const USUAL_BOOK_MOVES: usize = 8;
/// The greatest lead, in discs, with which an opening counts as even.
const EVEN: f32 = 2.0;

/// Tells the openings that either colour can win.
pub struct Scales(Searcher);

impl Default for Scales {
    fn default() -> Self {
        Self(Searcher::solver())
    }
}

impl Scales {
    pub fn is_even(&mut self, opening: &Game) -> bool {
        let board = opening.now().board;
        let board = if board.moves() == 0 { board.passed() } else { board };
        // A glance rules out most.
        [(2, 3.0 * EVEN), (200, EVEN)].into_iter().all(|(simulations, most)| {
            let found = self.0.search(board, 1, Strength::new(simulations, 12).limits());
            found.moves[0].discs().abs() <= most
        })
    }
}

/// Up to `count` random openings that are fit, no two of which are images of each other. Unless their `moves` are
/// given, they are as short as can be. All have one length, or one could lead into another.
pub fn random(
    size: Size,
    moves: Option<usize>,
    count: usize,
    rng: &mut fastrand::Rng,
    mut is_fit: impl FnMut(&Game) -> bool,
) -> Vec<Game> {
    let mut most = Vec::new();
    for moves in moves.map_or(size.side() / 2..=size.area() / 2, |moves| moves..=moves) {
        let (mut openings, mut seen, mut misses) = (Vec::new(), HashSet::new(), 0);
        while most.len() < count && openings.len() < count && misses < PATIENCE {
            let game = Game::random(size, moves, rng);
            misses += 1;
            if game.result().is_none()
                && seen.insert(Symmetry::canonical(game.now().board).0)
                && is_fit(&game)
            {
                openings.push(game);
                misses = 0;
            }
        }
        most = std::cmp::max_by_key(openings, most, Vec::len);
    }
    most
}

/// Splits all openings in two by a hash, which is the same for an opening's images.
pub fn is_in_first_half(opening: &Game) -> bool {
    let board = Symmetry::canonical(opening.now().board).0;
    (board.own ^ board.other.rotate_left(29)).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 63 == 0
}

/// The different beginnings of the games in a file, in its order.
pub fn from_file(path: &Path, moves: Option<usize>, for_gtp: bool) -> Result<Vec<Game>> {
    let (mut openings, mut seen) = (Vec::new(), HashSet::new());
    for (number, record) in (1..).zip(read_games(path)?) {
        let has_result = record.tag("RE").is_some_and(|it| !["", "?"].contains(&it.trim()));
        let mut game = record.game;
        if for_gtp && GtpEngine::view_of(&game).is_none() {
            let cause = format!("game {number} has an unusual start, which GTP cannot set up");
            return Err(Error::file(path, cause));
        }
        // A file of unfinished games is one of openings.
        let whole =
            if has_result || game.result().is_some() { USUAL_BOOK_MOVES } else { usize::MAX };
        while game.moves().len() > moves.unwrap_or(whole) {
            game.undo();
        }
        if game.result().is_none() && seen.insert(game.now()) {
            openings.push(game);
        }
    }
    if openings.is_empty() {
        return Err(Error::file(
            path,
            "all its games are over by then; give fewer --opening-moves",
        ));
    }
    Ok(openings)
}
