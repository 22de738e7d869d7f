//! The search that plays: PUCT with batches of leaves, and the solver near the end.

use std::sync::Arc;
use std::time::Instant;

use super::tree::{Leaf, ROOT, Tree};
use crate::Result;
use crate::error::check_range;
use crate::net::{Model, Server, utility};
use crate::rules::{Board, Move, Solver, Stop};

/// Leaves that are sent together search less well, so their number grows with the tree.
const MAX_LEAVES: u32 = 16;

/// How hard a net thinks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Strength {
    /// Simulations for a move. With none it plays its policy's first choice.
    pub simulations: u32,
    /// It solves positions with up to this many empty squares.
    pub exact: u32,
}

impl Strength {
    /// A tree of this many takes about 150 MB.
    pub const MAX_SIMULATIONS: u32 = 200_000;

    pub(crate) fn check(self) -> Result<()> {
        check_range("--sims", self.simulations, 0..=Self::MAX_SIMULATIONS)?;
        check_range("--exact", self.exact, 0..=Solver::MAX_EMPTIES)
    }
}

impl Default for Strength {
    fn default() -> Self {
        Self { simulations: 800, exact: 12 }
    }
}

/// A move with the play that is expected to follow, and its worth to the side that makes it.
#[derive(Clone, Debug, PartialEq)]
pub struct Line {
    pub moves: Vec<Move>,
    pub value: f32,
    /// The final lead, in discs.
    pub margin: f32,
    pub is_exact: bool,
}

pub struct Thinker {
    server: Arc<Server>,
    model: Arc<Model>,
    solver: Solver,
}

impl Thinker {
    pub fn new(server: Arc<Server>, model: Arc<Model>) -> Self {
        Self { server, model, solver: Solver::default() }
    }

    /// Another of the same net, for another thread.
    pub fn twin(&self) -> Self {
        Self::new(self.server.clone(), self.model.clone())
    }

    /// The best line. It starts with a pass if the side to move has no move, or the game is over.
    pub fn best(&mut self, board: Board, strength: Strength, stop: Stop<'_>) -> Result<Line> {
        Ok(self.lines(board, strength, 1, stop)?.swap_remove(0))
    }

    /// The `count` best lines, from the best. There is one at least, however soon it is stopped.
    pub fn lines(
        &mut self,
        board: Board,
        strength: Strength,
        count: usize,
        stop: Stop<'_>,
    ) -> Result<Vec<Line>> {
        if board.is_over() {
            return Ok(vec![exact_line(board, Move::Pass, board.score())]);
        } else if board.moves() == 0 {
            let reply = self.best(board.passed(), strength, stop)?;
            let moves = [&[Move::Pass], &reply.moves[..]].concat();
            return Ok(vec![Line {
                moves,
                value: -reply.value,
                margin: 0.0 - reply.margin,
                ..reply
            }]);
        }
        // If the solver cannot finish, half of the time is left for the net.
        let halfway = |end: Instant| end - end.saturating_duration_since(Instant::now()) / 2;
        let sooner = Stop { deadline: stop.deadline.map(halfway), ..stop };
        let solved = (board.empties() <= strength.exact).then(|| self.solve(board, count, sooner));
        let mut lines = match solved.flatten() {
            Some(lines) => lines,
            None => self.search(board, strength, count, stop)?,
        };
        lines.truncate(count.max(1));
        Ok(lines)
    }

    fn solve(&mut self, board: Board, count: usize, stop: Stop<'_>) -> Option<Vec<Line>> {
        let mut scores = match count {
            1 => self.solver.solve(board, stop).and_then(|it| Some(vec![(it.best?, it.score)]))?,
            _ => self.solver.solve_each(board, stop)?,
        };
        scores.sort_by_key(|&(_, score)| -score);
        Some(scores.iter().map(|&(it, score)| exact_line(board, Move::Place(it), score)).collect())
    }

    fn search(
        &mut self,
        board: Board,
        strength: Strength,
        count: usize,
        stop: Stop<'_>,
    ) -> Result<Vec<Line>> {
        let mut tree = Tree::new(board, strength.exact);
        self.visit(&mut tree, ROOT, 1, Stop::default())?;
        let is_forced = tree.children(ROOT).len() == 1;
        let simulations = strength.simulations.min(if is_forced { MAX_LEAVES } else { u32::MAX });
        self.visit(&mut tree, ROOT, simulations, stop)?;

        let mut ranked: Vec<_> = tree.children(ROOT).collect();
        ranked.sort_by(|&a, &b| preference(&tree, b).total_cmp(&preference(&tree, a)));
        ranked.truncate(count.max(1));
        if count > 1 {
            // PUCT hardly looks at a poor move, but whoever asks about it wants a sound figure.
            let least = (simulations / (2 * ranked.len() as u32)).max(1);
            for &child in &ranked {
                let lacking = least.saturating_sub(tree.nodes[child].visits);
                self.visit(&mut tree, child, lacking, stop)?;
            }
            ranked.retain(|&child| tree.nodes[child].visits > 0 || tree.nodes[ROOT].visits == 1);
        }
        let mut lines: Vec<_> = ranked.iter().map(|&child| line_from(&tree, child)).collect();
        lines[1..].sort_by(|a, b| b.margin.total_cmp(&a.margin));
        Ok(lines)
    }

    /// Adds `visits` visits to the node `from`.
    fn visit(&mut self, tree: &mut Tree, from: usize, visits: u32, stop: Stop<'_>) -> Result<()> {
        let goal = tree.nodes[from].visits + visits;
        while tree.nodes[from].visits < goal && !stop.is_due() {
            let done = tree.nodes[from].visits;
            let mut unknown = Vec::new();
            for _ in 0..(done / 16).clamp(1, MAX_LEAVES).min(goal - done) {
                match tree.descend(from, &mut self.solver) {
                    Leaf::Unknown(index) => match self.model.recall(tree.nodes[index].board) {
                        Some(evaluation) => tree.expand(index, &evaluation),
                        None => unknown.push(index),
                    },
                    Leaf::Counted => {}
                    Leaf::Busy => break,
                }
            }
            let boards: Vec<_> = unknown.iter().map(|&index| tree.nodes[index].board).collect();
            for (index, evaluation) in
                unknown.iter().zip(self.server.compute(&self.model, &boards)?)
            {
                tree.expand(*index, &evaluation);
            }
        }
        Ok(())
    }
}

/// Visits, and the policy where those are equal.
fn preference(tree: &Tree, index: usize) -> f64 {
    f64::from(tree.nodes[index].visits) + f64::from(tree.nodes[index].prior) / 2.0
}

fn line_from(tree: &Tree, first: usize) -> Line {
    let judge = &tree.nodes[if tree.nodes[first].visits > 0 { first } else { ROOT }];
    let (mut moves, mut board, mut next) = (Vec::new(), tree.nodes[ROOT].board, Some(first));
    while let Some(index) = next {
        if board.moves() == 0 {
            moves.push(Move::Pass);
            board = board.passed();
        }
        moves.push(Move::Place(tree.nodes[index].square));
        board = board.play(tree.nodes[index].square);
        let tried = tree.children(index).filter(|&it| tree.nodes[it].visits > 0);
        next = tried.max_by(|&a, &b| preference(tree, a).total_cmp(&preference(tree, b)));
    }
    Line { moves, value: judge.value(), margin: judge.margin(), is_exact: false }
}

fn exact_line(board: Board, first: Move, score: i32) -> Line {
    let margin = score as f32;
    Line { moves: vec![first], value: utility(margin, board.size), margin, is_exact: true }
}
