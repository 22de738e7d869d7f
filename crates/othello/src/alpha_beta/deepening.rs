//! Iterative deepening: which depth comes next, and when to stop.

use super::node::{BEYOND, Node, Worker};
use super::{Depth, Found, Limits, Scored};
use crate::nnue::DISC;
use crate::rules::{Board, Square};
use crate::simd::Simd;

/// Up to this many empty squares, the exact search is too quick to be worth preparing.
const SOLVED_AT_ONCE: u32 = 13;
/// Up to this many, it is not worth preparing by a rougher search to the end.
const SOLVED_WITHOUT_PRUNING: u32 = 17;
/// The last moves are so cheap that a rough search to the end costs about as much as one that stops
/// this many plies short of it.
const CHEAP_PLIES: u32 = 8;
/// A move that is forced is searched only for a score to tell.
const FORCED_PLIES: u32 = 4;

impl<'a, S: Simd> Worker<'a, S> {
    pub fn deepen(&mut self, board: Board, count: usize, limits: Limits<'a>) -> Found {
        let root = self.look_at(board);
        let (empties, choices) = (board.empties(), root.estimate.moves.count_ones() as usize);
        let count = count.clamp(1, choices);
        let is_unbounded = limits.nodes.is_none() && limits.plies.is_none();
        self.root_empties = empties;

        let mut found = Found { moves: Vec::new(), depth: Depth(0) };
        let mut steady = 0;
        let mut depth = if is_unbounded && empties <= 8 { Depth::EXACT } else { Depth(1) };
        loop {
            let Some(moves) = self.iterate(&root, count, depth, &found.moves) else {
                // A move that has beaten the last iteration's best one at the new depth is the better.
                if let ([last], Some(better)) = (&mut found.moves[..], self.root_best) {
                    *last = better;
                }
                return found;
            };
            let is_steady = |last: &Scored| {
                last.square == moves[0].square && moves[0].score > last.score - 2 * DISC
            };
            steady = if found.moves.first().is_none_or(is_steady) { steady + 1 } else { 0 };
            found = Found { moves, depth };
            (self.stop, self.most_nodes) =
                (limits.stop, limits.nodes.map_or(u64::MAX, |it| 2 * it));

            // An iteration takes about as long as all before it.
            let has_spent = limits.nodes.is_some_and(|it| 2 * self.nodes >= it)
                || limits.plies.is_some_and(|it| depth.plies(empties) >= it)
                || limits.pace.is_some_and(|it| it.is_spent(steady))
                || limits.pace.is_some() && choices == 1 && depth >= Depth::of(FORCED_PLIES);
            if has_spent || depth == Depth::EXACT || limits.stop.is_due() {
                return found;
            }
            depth = next_depth(depth, empties, limits.plies, is_unbounded && limits.pace.is_none());
        }
    }

    /// The `count` best moves at one depth. `before` are those of the last iteration.
    fn iterate(
        &mut self,
        root: &Node,
        count: usize,
        depth: Depth,
        before: &[Scored],
    ) -> Option<Vec<Scored>> {
        let (mut found, mut moves) = (Vec::with_capacity(count), root.estimate.moves);
        self.root_best = None;
        for _ in 0..count {
            let expected = before.iter().find(|it| moves & it.square.bit() != 0);
            let hint = expected.map(|it| it.square).or_else(|| self.hint(root.board));
            let guess = expected.map_or(root.estimate.score, |it| it.score);
            let best = self.aspire(root, moves, hint, depth, guess)?;
            moves ^= best.square.bit();
            found.push(best);
        }
        found.sort_by_key(|it| -it.score);
        Some(found)
    }

    /// Searches a narrow window around `guess`, and widens it until the score is inside.
    fn aspire(
        &mut self,
        root: &Node,
        moves: u64,
        mut hint: Option<Square>,
        depth: Depth,
        guess: i32,
    ) -> Option<Scored> {
        let (guess, mut reach) = match depth {
            // A final score is even.
            _ if depth.reaches_the_end() => ((guess + DISC).div_euclid(2 * DISC) * 2 * DISC, DISC),
            Depth(..4) => (0, BEYOND),
            _ => (guess, DISC),
        };
        let (mut alpha, mut beta) = (guess - reach, guess + reach);
        loop {
            let best =
                self.best_of(root, moves, hint, depth, alpha.max(-BEYOND), beta.min(BEYOND))?;
            if best.score <= alpha {
                // A search that prunes may contradict itself, so only an exact one narrows the window.
                beta = if depth == Depth::EXACT { best.score + DISC } else { beta };
                alpha = best.score - reach;
            } else if best.score >= beta {
                alpha = if depth == Depth::EXACT { best.score - DISC } else { alpha };
                (beta, hint) = (best.score + reach, Some(best.square));
            } else {
                return Some(best);
            }
            reach *= 2;
        }
    }
}

/// `is_solving` says that only the exact score is wanted, and the rest is its preparation.
fn next_depth(depth: Depth, empties: u32, most_plies: Option<u32>, is_solving: bool) -> Depth {
    if depth.reaches_the_end() {
        return if is_solving { Depth::EXACT } else { Depth(depth.0 + 1) };
    }
    let plies = depth.plies(empties);
    let is_far =
        empties > SOLVED_AT_ONCE && plies + CHEAP_PLIES + 2 * u32::from(is_solving) < empties;
    if is_far || most_plies.is_some_and(|it| it < empties) {
        Depth::of(plies + 1)
    } else if empties <= SOLVED_WITHOUT_PRUNING {
        Depth::EXACT
    } else {
        Depth::ROUGHLY_TO_THE_END
    }
}
