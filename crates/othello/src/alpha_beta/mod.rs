//! The NNUE's search, which is also the exact solver.
//!
//! It is principal-variation search with iterative deepening. The net orders the moves, and prunes
//! those that are very unlikely to matter. Near the end it searches to the last move, pruning less in
//! each iteration, until the score is exact.

mod deepening;
mod depth;
mod endgame;
mod node;
mod table;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread;
use std::time::Duration;

pub use self::depth::Depth;
use self::node::{Shared, Worker};
use self::table::Table;
use crate::clock::{Pace, Stop};
use crate::nnue::{DISC, Nnue};
use crate::rules::{Board, Move, Square};
use crate::simd::{Isa, with_simd};

/// Each two squares more take about five times as long, and this many take minutes to hours.
pub const MAX_EMPTIES: u32 = 30;
/// A search that is shorter than this is over before another thread has started.
const WORTH_THREADS: Duration = Duration::from_millis(4);
const WORTH_THREADS_TO_SOLVE: u32 = 17;
/// Roughly, to size the table by.
const NODES_PER_SECOND: f64 = 1e7;

/// When a search ends. Its first iteration always does.
#[derive(Clone, Copy, Default)]
pub struct Limits<'a> {
    /// About how many positions it may visit.
    pub nodes: Option<u64>,
    pub plies: Option<u32>,
    /// With up to this many empty squares, those two limits do not count.
    pub exact: u32,
    pub pace: Option<Pace>,
    pub stop: Stop<'a>,
}

impl Limits<'_> {
    /// Until the score is exact.
    pub fn none() -> Self {
        Self { exact: u32::MAX, ..Self::default() }
    }
}

/// A move's worth to the side that makes it, in 128ths of a disc.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Scored {
    pub square: Square,
    pub score: i32,
}

impl Scored {
    pub fn discs(self) -> f32 {
        self.score as f32 / DISC as f32
    }
}

/// What the last iteration has found.
#[derive(Clone, Debug)]
pub struct Found {
    /// From the best.
    pub moves: Vec<Scored>,
    pub depth: Depth,
}

/// Keeps its table from one search to the next, so a game's later moves come faster.
pub struct Searcher {
    net: Arc<Nnue>,
    table: Table,
    isa: Isa,
    /// They share each search that a clock or the end of the game bounds. One that counts positions
    /// runs on a single thread, so that it repeats.
    pub threads: usize,
    /// The most that its table may take.
    pub memory: usize,
    /// The positions visited so far.
    pub nodes: u64,
    /// Those of them that the net was run on.
    pub evaluations: u64,
}

impl Searcher {
    pub fn new(net: Arc<Nnue>) -> Self {
        let (table, isa) = (Table::default(), Isa::fastest());
        Self { net, table, isa, threads: 1, memory: 256 << 20, nodes: 0, evaluations: 0 }
    }

    /// With the embedded net. Where it solves, that only orders the moves and changes no score.
    pub fn solver() -> Self {
        Self::new(Nnue::embedded())
    }

    pub fn net(&self) -> &Arc<Nnue> {
        &self.net
    }

    /// The `count` best moves of a board that has one, or all if it has fewer.
    pub fn search(&mut self, board: Board, count: usize, mut limits: Limits<'_>) -> Found {
        if board.empties() <= limits.exact {
            (limits.nodes, limits.plies) = (None, None);
        }
        let in_time = limits.pace.map(|it| (it.aim.as_secs_f64() * NODES_PER_SECOND) as u64);
        let in_plies = 1 << limits.plies.map_or(board.empties(), |it| it + 8).min(40);
        let nodes = [limits.nodes, in_time].into_iter().flatten().fold(in_plies, u64::min);
        self.table.prepare((nodes as usize).min(self.memory));

        let is_long = limits.nodes.is_none()
            && board.empties() >= WORTH_THREADS_TO_SOLVE
            && limits.pace.is_none_or(|it| it.aim >= WORTH_THREADS);
        let helpers = if is_long { self.threads - 1 } else { 0 };
        let shared = &Shared::new(&self.net, &self.table, helpers > 0);
        let work =
            |limits| with_simd!(self.isa, |s| Worker::new(s, shared).deepen(board, count, limits));
        let found = if helpers == 0 {
            work(limits)
        } else {
            thread::scope(|scope| {
                let stop = Stop { flag: Some(&shared.is_over), deadline: None };
                for _ in 0..helpers {
                    // If the system has no thread to spare, the others do the work.
                    let help = move || work(Limits { stop, pace: None, ..limits });
                    let _ = thread::Builder::new().spawn_scoped(scope, help);
                }
                let found = work(limits);
                shared.is_over.store(true, Ordering::Relaxed);
                found
            })
        };
        self.nodes += shared.nodes.load(Ordering::Relaxed);
        self.evaluations += shared.evaluations.load(Ordering::Relaxed);
        found
    }

    /// The final lead of the side to move, and a move that gets it unless there is none.
    pub fn solve(&mut self, board: Board) -> (i32, Move) {
        if board.is_over() {
            return (board.score(), Move::Pass);
        } else if board.moves() == 0 {
            return (-self.solve(board.passed()).0, Move::Pass);
        }
        let Scored { square, score } = self.search(board, 1, Limits::none()).moves[0];
        (score / DISC, Move::Place(square))
    }

    /// The play that the last search expects from `first` on, as far as its table remembers.
    pub fn line(&self, board: Board, first: Square, depth: Depth) -> Vec<Move> {
        let plies = depth.plies(board.empties()) as usize;
        let (mut moves, mut board) = (vec![Move::Place(first)], board.play(first));
        while moves.len() < plies {
            let passes = board.moves() == 0;
            board = if passes { board.passed() } else { board };
            let best = self.table.get(Table::key(board)).map(|it| it.best);
            let Some(best) = best.filter(|it| board.moves() & it.bit() != 0) else { break };
            moves.extend(passes.then_some(Move::Pass).into_iter().chain([Move::Place(best)]));
            board = board.play(best);
        }
        moves
    }
}
