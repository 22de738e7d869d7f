//! A Monte Carlo search tree. It holds no passes: a node's side to move has a move, unless the game
//! is over, and the node's sign says whether that side is also its parent's.

use std::ops::Range;

use crate::alpha_beta::Searcher;
use crate::model::utility;
use crate::resnet::Evaluation;
use crate::rules::{Board, Square, squares};

pub const ROOT: usize = 0;
/// Up to this many empty squares, solving a leaf takes less time than running the net.
const CHEAP_TO_SOLVE: u32 = 8;
const EXPLORATION: f32 = 1.1;
/// How much worse than its parent an untried move is taken to be, once all the others are tried.
const FIRST_PLAY_PENALTY: f32 = 0.25;

#[derive(Clone, Copy, PartialEq)]
enum State {
    Fresh,
    /// Its board is with the net.
    Waiting,
    Expanded,
    Solved(i32),
}

pub struct Node {
    pub board: Board,
    /// The move that leads here.
    pub square: Square,
    pub logit: f32,
    pub prior: f32,
    pub visits: u32,
    sign: f32,
    parent: usize,
    children: Range<usize>,
    state: State,
    /// Visits under way, which count as losses so that a batch spreads out.
    pending: u32,
    /// Sums over the visits, for this node's side to move.
    values: f32,
    margins: f32,
}

impl Node {
    fn new(board: Board, square: Square, sign: f32, parent: usize) -> Self {
        let (logit, prior, values, margins) = (0.0, 0.0, 0.0, 0.0);
        let (children, state) = (0..0, State::Fresh);
        Self {
            board,
            square,
            logit,
            prior,
            visits: 0,
            sign,
            parent,
            children,
            state,
            pending: 0,
            values,
            margins,
        }
    }

    /// The mean utility of a visited node, for the side that moved to it.
    pub fn value(&self) -> f32 {
        self.sign * self.values / self.visits as f32
    }

    /// The same for the final lead.
    pub fn margin(&self) -> f32 {
        self.sign * self.margins / self.visits as f32
    }
}

/// Where a descent has ended.
pub enum Leaf {
    /// At a node that needs [`Tree::expand`].
    Unknown(usize),
    /// At an exact score, which has been counted.
    Counted,
    /// At a node that is already with the net.
    Busy,
}

pub struct Tree {
    pub nodes: Vec<Node>,
    solves_from: u32,
}

impl Tree {
    /// `board` must have a move. Leaves with up to `exact` empty squares may be solved.
    pub fn new(board: Board, exact: u32) -> Self {
        let nodes = vec![Node::new(board, Square::at(0, 0), 1.0, ROOT)];
        Self { nodes, solves_from: exact.min(CHEAP_TO_SOLVE) }
    }

    pub fn children(&self, index: usize) -> Range<usize> {
        self.nodes[index].children.clone()
    }

    /// Follows PUCT from the node `index` down to a leaf.
    pub fn descend(&mut self, mut index: usize, solver: &mut Searcher) -> Leaf {
        while self.nodes[index].state == State::Expanded {
            index = self.select(index);
        }
        let node = &mut self.nodes[index];
        if node.state == State::Fresh && index != ROOT {
            if node.board.moves() == 0 {
                node.state = State::Solved(node.board.score());
            } else if node.board.empties() <= self.solves_from {
                node.state = State::Solved(solver.solve(node.board).0);
            }
        }
        match node.state {
            State::Solved(score) => {
                let value = utility(score as f32, 0.0, node.board.size);
                self.count(index, value, score as f32);
                Leaf::Counted
            }
            State::Waiting => Leaf::Busy,
            _ => {
                node.state = State::Waiting;
                self.upwards(index, |node| node.pending += 1);
                Leaf::Unknown(index)
            }
        }
    }

    /// Gives a waiting node its children, and counts the visit.
    pub fn expand(&mut self, index: usize, evaluation: &Evaluation) {
        let (board, first) = (self.nodes[index].board, self.nodes.len());
        let logits = squares(board.moves()).map(|it| evaluation.logits[it.index()]);
        for (square, prior) in squares(board.moves()).zip(softmax(logits)) {
            let ((next, sign), logit) = (board.advance(square), evaluation.logits[square.index()]);
            self.nodes.push(Node { logit, prior, ..Node::new(next, square, sign, index) });
        }
        self.nodes[index].children = first..self.nodes.len();
        self.nodes[index].state = State::Expanded;
        self.upwards(index, |node| node.pending -= 1);
        self.count(index, evaluation.value, evaluation.margin);
    }

    fn select(&self, index: usize) -> usize {
        let (node, children) = (&self.nodes[index], &self.nodes[self.children(index)]);
        let tried: f32 = children.iter().filter(|it| it.visits > 0).map(|it| it.prior).sum();
        let untried = node.values / node.visits as f32 - FIRST_PLAY_PENALTY * tried.sqrt();
        let reach = EXPLORATION * ((node.visits + node.pending) as f32).sqrt();
        let urge = |child: &Node| {
            let begun = (child.visits + child.pending) as f32;
            let value = match begun > 0.0 {
                true => (child.sign * child.values - child.pending as f32) / begun,
                false => untried,
            };
            value + reach * child.prior / (1.0 + begun)
        };
        let urges = self.children(index).zip(children.iter().map(urge));
        urges.max_by(|a, b| a.1.total_cmp(&b.1)).expect("an expanded node has a move").0
    }

    fn count(&mut self, index: usize, mut value: f32, mut margin: f32) {
        self.upwards(index, |node| {
            node.visits += 1;
            node.values += value;
            node.margins += margin;
            (value, margin) = (value * node.sign, margin * node.sign);
        });
    }

    fn upwards(&mut self, mut index: usize, mut change: impl FnMut(&mut Node)) {
        while index != ROOT {
            change(&mut self.nodes[index]);
            index = self.nodes[index].parent;
        }
        change(&mut self.nodes[ROOT]);
    }
}

/// Over legal moves alone and from their own largest logit, so it sums to 1 however little the net
/// thinks of them.
pub fn softmax(logits: impl Iterator<Item = f32> + Clone) -> impl Iterator<Item = f32> {
    let largest = logits.clone().fold(f32::MIN, f32::max);
    let weights = logits.map(move |logit| (logit - largest).exp());
    let sum: f32 = weights.clone().sum();
    weights.map(move |weight| weight / sum)
}
