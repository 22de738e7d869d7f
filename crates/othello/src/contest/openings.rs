//! Where the games of a match start. Most players always answer a position alike, so only its
//! openings keep a match from being one game many times.

use std::collections::HashSet;
use std::path::Path;

use crate::formats::ggf;
use crate::players::GtpEngine;
use crate::rules::{Game, Size, Symmetry};
use crate::{Error, Result};

/// After this many draws in a row with nothing new, openings of that length count as used up.
const PATIENCE: usize = 500;
/// Moves that are taken from each game of a file, unless a number is given.
const USUAL_BOOK_MOVES: usize = 8;

/// Up to `count` random openings, no two of which are images of each other. Unless their `moves` are
/// given, they are as short as can be. All have one length, or one could lead into another.
pub fn random(
    size: Size,
    moves: Option<usize>,
    count: usize,
    rng: &mut fastrand::Rng,
) -> Vec<Game> {
    let mut most = Vec::new();
    for moves in moves.map_or(size.side() / 2..=size.area() / 2, |moves| moves..=moves) {
        let (mut openings, mut seen, mut misses) = (Vec::new(), HashSet::new(), 0);
        while most.len() < count && openings.len() < count && misses < PATIENCE {
            let game = Game::random(size, moves, rng);
            misses += 1;
            if game.result().is_none() && seen.insert(Symmetry::canonical(game.now().board).0) {
                openings.push(game);
                misses = 0;
            }
        }
        most = std::cmp::max_by_key(openings, most, Vec::len);
    }
    most
}

/// The different beginnings of the games in a GGF file, in its order.
pub fn from_file(path: &Path, moves: Option<usize>, for_gtp: bool) -> Result<Vec<Game>> {
    let (mut openings, mut seen) = (Vec::new(), HashSet::new());
    for (number, record) in (1..).zip(ggf::read(path)?) {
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
