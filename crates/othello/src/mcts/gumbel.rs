//! Gumbel search (Danihelka and others, 2022), which improves on the policy with very few
//! simulations: it samples some moves without replacement, and halves them until one is left.
//!
//! It hands out one board at a time, so that a thread can batch the boards of many games.

use super::tree::{Leaf, ROOT, Tree, softmax};
use crate::alpha_beta::Searcher;
use crate::resnet::Evaluation;
use crate::rules::{Board, Square};

const VISIT_OFFSET: f32 = 50.0;
/// With the offset, this turns a utility into a logit.
const VALUE_SCALE: f32 = 0.35;

/// The largest of some logits, each with this added, is a draw from their softmax.
pub fn gumbel_noise(rng: &mut fastrand::Rng) -> f32 {
    -(-rng.f32().max(f32::MIN_POSITIVE).ln()).ln()
}

/// What a search has learnt of a board.
pub struct Conclusion {
    pub square: Square,
    /// The improved policy, over the legal moves row by row.
    pub policy: Vec<f32>,
    pub value: f32,
    pub margin: f32,
}

pub struct Gumbel {
    tree: Tree,
    /// The net's own value of the root.
    first_value: f32,
    /// The moves still in the race, as nodes, each with its noise.
    contenders: Vec<(usize, f32)>,
    /// Where this phase has yet to descend from.
    descents: Vec<usize>,
    simulations_left: usize,
    waiting: usize,
}

impl Gumbel {
    pub fn new(board: Board, simulations: usize, exact: u32) -> Self {
        Self {
            tree: Tree::new(board, exact),
            first_value: 0.0,
            contenders: Vec::new(),
            descents: vec![ROOT],
            simulations_left: simulations,
            waiting: ROOT,
        }
    }

    /// The board that it needs an [`answer`](Self::answer) for, or None when it has finished.
    pub fn question(&mut self, solver: &mut Searcher, rng: &mut fastrand::Rng) -> Option<Board> {
        loop {
            if self.descents.is_empty() {
                self.start_phase(rng);
            }
            if let Leaf::Unknown(index) = self.tree.descend(self.descents.pop()?, solver) {
                self.waiting = index;
                return Some(self.tree.nodes[index].board);
            }
        }
    }

    pub fn answer(&mut self, evaluation: &Evaluation) {
        if self.waiting == ROOT {
            self.first_value = evaluation.value;
        }
        self.tree.expand(self.waiting, evaluation);
    }

    fn start_phase(&mut self, rng: &mut fastrand::Rng) {
        let kept = if self.contenders.is_empty() {
            self.contenders =
                self.tree.children(ROOT).map(|child| (child, gumbel_noise(rng))).collect();
            (self.simulations_left / 2).clamp(2, 16)
        } else {
            self.contenders.len().div_ceil(2)
        };
        let (logits, first) = (self.improved_logits(), self.tree.children(ROOT).start);
        let merit = |&(child, noise): &(usize, f32)| logits[child - first] + noise;
        self.contenders.sort_by(|a, b| merit(b).total_cmp(&merit(a)));
        self.contenders.truncate(kept);

        let count = self.contenders.len();
        if count > 1 {
            let phases = count.next_power_of_two().ilog2() as usize;
            let visits = (self.simulations_left / (phases * count)).max(1) * count;
            let visits = visits.min(self.simulations_left);
            self.descents.extend(self.contenders.iter().map(|it| it.0).cycle().take(visits));
            self.simulations_left -= visits;
        }
    }

    /// Each move's value. That of an untried one is a blend of the root's and the tried ones'.
    fn completed_values(&self) -> impl Iterator<Item = f32> {
        let children = &self.tree.nodes[self.tree.children(ROOT)];
        let tried = || children.iter().filter(|it| it.visits > 0);
        let visits = tried().map(|it| it.visits).sum::<u32>() as f32;
        let weight = tried().map(|it| it.prior).sum::<f32>().max(f32::MIN_POSITIVE);
        let mean = tried().map(|it| it.prior * it.value()).sum::<f32>() / weight;
        let blend = (self.first_value + visits * mean) / (1.0 + visits);
        children.iter().map(move |it| if it.visits > 0 { it.value() } else { blend })
    }

    fn improved_logits(&self) -> Vec<f32> {
        let children = &self.tree.nodes[self.tree.children(ROOT)];
        let most = children.iter().map(|it| it.visits).max().unwrap_or(0);
        let scale = (VISIT_OFFSET + most as f32) * VALUE_SCALE;
        children
            .iter()
            .zip(self.completed_values())
            .map(|(it, value)| it.logit + scale * value)
            .collect()
    }

    /// The result, once there is no question left.
    pub fn conclusion(&self) -> Conclusion {
        let chosen = &self.tree.nodes[self.contenders[0].0];
        let judge = if chosen.visits > 0 { chosen } else { &self.tree.nodes[ROOT] };
        let policy = softmax(self.improved_logits().into_iter()).collect();
        Conclusion { square: chosen.square, policy, value: judge.value(), margin: judge.margin() }
    }
}
