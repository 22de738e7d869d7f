//! The NNUE in floats, as it trains.

use std::collections::HashMap;

use super::patterns::{INDEXER, PATTERNS, VIEWS, rows};
use super::{HIDDEN, MOST_MOVES, OUTPUT_UNIT, STAGES, WIDTH};
use crate::library::{Expr, Init, Input, Net};
use crate::rules::Board;
use crate::simd::Portable;

/// Errors beyond this count by their size and not by its square, as a few are always huge.
const LARGE_ERROR: f32 = 0.15;
const SPREAD_WEIGHT: f32 = 0.5;
/// The rows of a factor: those of four squares.
const FACTOR_ROWS: usize = 81;

/// `[boards, 2]`: the final lead of the side to move, and how far off that tends to be.
pub fn forward(net: &Net, boards: usize) -> Expr {
    let graph = net.graph();
    let indices = graph.integer_input("indices", [boards, PATTERNS.len(), VIEWS]);
    let [stage, moves, replies] =
        ["stage", "moves", "replies"].map(|name| graph.integer_input(name, [boards]));
    let normal = |std| Init::Normal { mean: 0.0, std };
    let chosen = |name: &str, shape: [usize; 2], init, by: &Expr| {
        net.parameter(name, shape, init).lookup(by)
    };

    // `[boards, views, width]`
    let mut sum = chosen("stage.bias", [STAGES, WIDTH], Init::Constant(0.3), &stage)
        .reshape([boards, 1, WIDTH]);
    for pattern in 0..PATTERNS.len() {
        let own = indices.slice(1, pattern..pattern + 1).reshape([boards, VIEWS]);
        let whole = [rows(pattern), WIDTH];
        let mut table = net.parameter(&table_name(pattern), whole, Init::ZEROS);
        for (name, below) in factors(pattern) {
            let factor = net.parameter(&name, [1, FACTOR_ROWS, 1, WIDTH], normal(0.01));
            let above = rows(pattern) / FACTOR_ROWS / below;
            table = (table.reshape([above, FACTOR_ROWS, below, WIDTH]) + factor).reshape(whole);
        }
        sum = sum + table.lookup(&own);
    }
    let pooled = sum.clamp(0.0, 1.0).square().sum_over(&[1]).reshape([boards, WIDTH]);

    let hidden = pooled.matmul(&net.parameter("hidden.weight", [WIDTH, HIDDEN], normal(0.15)))
        + chosen("stage.hidden", [STAGES, HIDDEN], Init::Constant(0.2), &stage)
        + chosen("moves", [MOST_MOVES + 1, HIDDEN], Init::ZEROS, &moves)
        + chosen("replies", [MOST_MOVES + 1, HIDDEN], Init::ZEROS, &replies);
    // Each stage adds its own weights to those that all share.
    let weights = chosen("stage.output", [STAGES, 2 * HIDDEN], Init::ZEROS, &stage)
        + net.parameter("output.weight", [2 * HIDDEN], normal(0.15));
    let products =
        hidden.relu().reshape([boards, 1, HIDDEN]) * weights.reshape([boards, 2, HIDDEN]);
    products.sum_over(&[2]).reshape([boards, 2])
}

pub(super) fn table_name(pattern: usize) -> String {
    format!("patterns.{pattern}")
}

/// While it trains, a pattern's table is a sum with small ones, each for four of its squares in a row.
/// They carry what is learnt of common discs over to rare ones. Each comes with the number of rows
/// from one value of its first square to the next.
fn factors(pattern: usize) -> impl Iterator<Item = (String, usize)> {
    let last = rows(pattern) / FACTOR_ROWS;
    let belows = [1, 9, 81].into_iter().filter(move |&it| it < last).chain([last]);
    belows.enumerate().map(move |(at, below)| (format!("factors.{pattern}.{at}"), below))
}

/// Takes a pattern's table and its factors out of trained `tensors`, and gives their sum.
pub(super) fn take_table(tensors: &mut HashMap<String, Vec<f32>>, pattern: usize) -> Vec<f32> {
    let mut take = |name: &str| tensors.remove(name).expect("the graph has declared it");
    let mut table = take(&table_name(pattern));
    for (name, below) in factors(pattern) {
        let factor = take(&name);
        for (at, row) in table.chunks_mut(WIDTH).enumerate() {
            let part = &factor[at / below % FACTOR_ROWS * WIDTH..];
            row.iter_mut().zip(part).for_each(|(sum, it)| *sum += it);
        }
    }
    table
}

/// Takes the input `margin`, and gives the output `value_loss`.
pub fn loss(net: &Net, outputs: Expr) -> Expr {
    let (lead, spread) = (outputs.slice(1, 0..1), outputs.slice(1, 1..2));
    let error = net.graph().input("margin", lead.shape()) - lead;
    net.graph().output("value_loss", &error.square().mean());
    let value = (error.square() + LARGE_ERROR * LARGE_ERROR).sqrt().mean();
    value + (error.detach().abs() - spread).square().mean() * SPREAD_WEIGHT
}

#[derive(Default)]
pub struct Batch {
    indices: Vec<i32>,
    stage: Vec<i32>,
    moves: Vec<i32>,
    replies: Vec<i32>,
    margin: Vec<f32>,
}

impl Batch {
    /// `margin` is the lead to be learnt, in discs.
    pub fn push(&mut self, board: Board, margin: f32) {
        let indices = INDEXER.indices(Portable, board).0;
        self.indices.extend(indices[..PATTERNS.len() * VIEWS].iter().map(|&it| i32::from(it)));
        self.stage.push(board.empties().min(STAGES as u32 - 1) as i32);
        let count = |board: Board| board.moves().count_ones().min(MOST_MOVES as u32) as i32;
        self.moves.push(count(board));
        self.replies.push(count(board.passed()));
        self.margin.push(margin / (OUTPUT_UNIT * board.size.area() as f32));
    }

    pub fn inputs(&self) -> Vec<(&'static str, Input<'_>)> {
        vec![
            ("indices", Input::I32(&self.indices)),
            ("stage", Input::I32(&self.stage)),
            ("moves", Input::I32(&self.moves)),
            ("replies", Input::I32(&self.replies)),
            ("margin", Input::F32(&self.margin)),
        ]
    }
}
