//! The search that a ResNet plays with: PUCT, with batches of leaves.

use std::sync::Arc;

use super::tree::{Leaf, ROOT, Tree};
use crate::Result;
use crate::alpha_beta::Searcher;
use crate::clock::Stop;
use crate::resnet::{Resnet, Server};
use crate::rules::{Board, Move};
use crate::thinker::Line;

/// Leaves that are sent together search less well, so their number grows with the tree.
const MAX_LEAVES: u32 = 16;

pub struct Puct {
    server: Arc<Server>,
    model: Arc<Resnet>,
    pub solver: Searcher,
    /// All that it has made so far.
    pub simulations: u64,
}

impl Puct {
    pub fn new(server: Arc<Server>, model: Arc<Resnet>) -> Self {
        Self { server, model, solver: Searcher::solver(), simulations: 0 }
    }

    /// Another of the same net, for another thread.
    pub fn twin(&self) -> Self {
        Self::new(self.server.clone(), self.model.clone())
    }

    /// What stands for a depth. One of 8 is about the usual 800.
    pub fn simulations_for(plies: u32) -> u32 {
        12 * plies * plies
    }

    /// The `count` best lines of a board that has a move. Leaves with up to `exact` empty squares may
    /// be solved.
    pub fn lines(
        &mut self,
        board: Board,
        simulations: u32,
        exact: u32,
        count: usize,
        stop: Stop<'_>,
    ) -> Result<Vec<Line>> {
        let mut tree = Tree::new(board, exact);
        self.visit(&mut tree, ROOT, 1, Stop::default())?;
        let is_forced = tree.children(ROOT).len() == 1;
        let simulations = simulations.min(if is_forced { MAX_LEAVES } else { u32::MAX });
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
        // The best line is the one that the search has followed furthest.
        let depth = lines[0].depth;
        lines.iter_mut().for_each(|it| it.depth = depth);
        self.simulations += u64::from(tree.nodes[ROOT].visits);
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
    let depth = moves.len() as u32;
    Line { moves, depth, value: judge.value(), margin: judge.margin(), is_exact: false }
}
