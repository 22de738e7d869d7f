//! Exact scores of endgames, by principal-variation search.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use super::{Board, Square, squares};

/// With fewer empty squares, sorting moves and keeping a table cost more than they save.
const SORTED_FROM: u32 = 7;
/// With fewer, a position is solved in a millisecond and need not look at the clock.
const STOPPABLE_FROM: u32 = 11;
const BEYOND: i32 = 65;
const CORNERS: u64 = 0x8100_0000_0000_0081;
const QUADRANTS: [u64; 4] = [0x0f0f_0f0f, 0xf0f0_f0f0, 0x0f0f_0f0f << 32, 0xf0f0_f0f0 << 32];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Solution {
    /// None if the side to move has no move.
    pub best: Option<Square>,
    /// The final lead of the side to move.
    pub score: i32,
}

#[derive(Clone, Copy)]
struct Entry {
    board: Board,
    lower: i8,
    upper: i8,
    best: Square,
}

/// Remembers what it has solved, so the next position of a game comes faster.
#[derive(Default)]
pub struct Solver {
    table: Vec<Option<Entry>>,
}

/// When to give up.
#[derive(Clone, Copy, Default)]
pub struct Stop<'a> {
    pub flag: Option<&'a AtomicBool>,
    pub deadline: Option<Instant>,
}

impl Stop<'_> {
    pub fn is_due(self) -> bool {
        self.flag.is_some_and(|flag| flag.load(Ordering::Relaxed))
            || self.deadline.is_some_and(|deadline| Instant::now() >= deadline)
    }
}

impl Solver {
    /// Each two squares more take about six times as long, and this many take hours.
    pub const MAX_EMPTIES: u32 = 30;

    /// None if it was stopped.
    pub fn solve(&mut self, board: Board, stop: Stop<'_>) -> Option<Solution> {
        self.reserve(board);
        if board.moves() == 0 {
            return Some(Solution { best: None, score: self.score(board, -BEYOND, BEYOND, stop)? });
        }
        let (score, best) = self.best_of(board, None, -BEYOND, BEYOND, stop)?;
        Some(Solution { best: Some(best), score })
    }

    /// The score of each legal move, row by row.
    pub fn solve_each(&mut self, board: Board, stop: Stop<'_>) -> Option<Vec<(Square, i32)>> {
        self.reserve(board);
        let solve = |it| Some((it, -self.score(board.play(it), -BEYOND, BEYOND, stop)?));
        squares(board.moves()).map(solve).collect()
    }

    fn reserve(&mut self, board: Board) {
        let entries = 1 << (board.empties() + 1).clamp(10, 22);
        if self.table.len() < entries {
            self.table = vec![None; entries];
        }
    }

    /// Exact between `alpha` and `beta`, and otherwise a bound.
    fn score(
        &mut self,
        board: Board,
        mut alpha: i32,
        mut beta: i32,
        stop: Stop<'_>,
    ) -> Option<i32> {
        let empties = board.empties();
        if empties < SORTED_FROM {
            let odd = QUADRANTS.iter().filter(|&it| (board.empty() & it).count_ones() % 2 == 1);
            return Some(shallow(board, odd.sum(), alpha, beta, false));
        } else if empties >= STOPPABLE_FROM && stop.is_due() {
            return None;
        } else if board.moves() == 0 {
            return match board.is_over() {
                true => Some(board.score()),
                false => Some(-self.score(board.passed(), -beta, -alpha, stop)?),
            };
        }
        let slot = (board.mixed() >> (64 - self.table.len().ilog2())) as usize;
        let known = self.table[slot].filter(|entry| entry.board == board);
        let (lower, upper) =
            known.map_or((-BEYOND, BEYOND), |it| (it.lower.into(), it.upper.into()));
        if lower >= beta || lower == upper {
            return Some(lower);
        } else if upper <= alpha {
            return Some(upper);
        }
        (alpha, beta) = (alpha.max(lower), beta.min(upper));
        let (score, best) = self.best_of(board, known.map(|it| it.best), alpha, beta, stop)?;
        let lower = if score > alpha { score } else { lower } as i8;
        let upper = if score < beta { score } else { upper } as i8;
        self.table[slot] = Some(Entry { board, lower, upper, best });
        Some(score)
    }

    fn best_of(
        &mut self,
        board: Board,
        hint: Option<Square>,
        mut alpha: i32,
        beta: i32,
        stop: Stop<'_>,
    ) -> Option<(i32, Square)> {
        // A move that leaves few replies has a small tree, and is often good too.
        let (mut ranked, mut count) = ([(0, Square::at(0, 0)); 64], 0);
        for square in squares(board.moves()) {
            let replies = board.play(square).moves();
            let cost = 2 * (replies.count_ones() + (replies & CORNERS).count_ones())
                + u32::from(square.bit() & CORNERS == 0);
            ranked[count] = (if hint == Some(square) { 0 } else { 1 + cost as u8 }, square);
            count += 1;
        }
        ranked[..count].sort_unstable_by_key(|&(cost, _)| cost);

        let mut best = (-BEYOND, ranked[0].1);
        for (index, &(_, square)) in ranked[..count].iter().enumerate() {
            let next = board.play(square);
            let narrow = if index == 0 { beta } else { alpha + 1 };
            let mut score = -self.score(next, -narrow, -alpha, stop)?;
            if narrow <= score && score < beta {
                score = -self.score(next, -beta, -alpha, stop)?;
            }
            if score > best.0 {
                (best, alpha) = ((score, square), alpha.max(score));
                if score >= beta {
                    break;
                }
            }
        }
        Some(best)
    }
}

/// Plain alpha-beta. It tries first the `odd` quadrants, where the mover may get the last disc.
fn shallow(board: Board, odd: u64, mut alpha: i32, beta: i32, has_passed: bool) -> i32 {
    let (empty, mut best) = (board.empty(), -BEYOND);
    if empty == 0 {
        return board.score();
    }
    for square in squares(empty & odd).chain(squares(empty & !odd)) {
        let flips = board.flips(square);
        if flips != 0 {
            let odd = odd ^ QUADRANTS[square.index() / 32 * 2 + square.index() / 4 % 2];
            best = best.max(-shallow(board.turning(square, flips), odd, -beta, -alpha, false));
            if best >= beta {
                return best;
            }
            alpha = alpha.max(best);
        }
    }
    match best == -BEYOND {
        true if has_passed => board.score(),
        true => -shallow(board.passed(), odd, -beta, -alpha, true),
        false => best,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rules::{Game, Size};

    fn minimax(board: Board) -> i32 {
        match squares(board.moves()).map(|it| -minimax(board.play(it))).max() {
            Some(best) => best,
            None if board.is_over() => board.score(),
            None => -minimax(board.passed()),
        }
    }

    #[test]
    fn scores_are_those_of_minimax() {
        let (mut rng, mut solver) = (fastrand::Rng::with_seed(3), Solver::default());
        for side in [4, 6, 8].repeat(40) {
            let size = Size::try_from(side).unwrap();
            let board = Game::random(size, size.area() - 4 - rng.usize(..10), &mut rng).now().board;
            for board in [board, board.passed()] {
                let solution = solver.solve(board, Stop::default()).unwrap();
                assert_eq!(solution.score, minimax(board), "{board:?}");
                for (square, score) in solver.solve_each(board, Stop::default()).unwrap() {
                    assert_eq!(score, -minimax(board.play(square)));
                    assert!(solution.best != Some(square) || score == solution.score);
                }
            }
        }
    }

    #[test]
    fn white_wins_four_by_four_and_a_stopped_search_has_no_answer() {
        let solve = |side: usize, stop| {
            Solver::default().solve(Board::start(side.try_into().unwrap()), stop)
        };
        assert_eq!(solve(4, Stop::default()).unwrap().score, -10);
        assert_eq!(solve(6, Stop { flag: Some(&AtomicBool::new(true)), deadline: None }), None);
    }
}
