//! What the net sees, what it computes and what it is trained on.

use serde::{Deserialize, Serialize};

use crate::library::{Conv, Expr, Net, Reduction};
use crate::rules::{Board, Size, squares};

const PLANES: usize = 8;
const VALUE_CHANNELS: usize = 32;
/// Taken off the logit of an illegal move, so that no capacity goes into learning the rules.
const ILLEGAL: f32 = 50.0;
const VALUE_WEIGHT: f32 = 2.0;

/// The size of a ResNet. It is convolutional throughout, and so suits any board.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shape {
    /// Residual blocks, of two 3×3 convolutions each.
    pub blocks: usize,
    /// Their width.
    pub channels: usize,
}

impl Shape {
    /// Unless it is given.
    pub const USUAL: Self = Self { blocks: 5, channels: 48 };
    pub(crate) const MAX: Self = Self { blocks: 64, channels: 512 };
}

/// The net's opinion of a board, for the side to move.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Evaluation {
    /// By the index of a square. Only those of legal moves mean anything.
    pub logits: [f32; 64],
    /// The expected [`utility`](crate::model::utility).
    pub value: f32,
    /// The expected final lead, in discs.
    pub margin: f32,
}

/// The discs that make a margin of 1 in the net's output.
pub fn margin_unit(size: Size) -> f32 {
    size.area() as f32 / 2.0
}

/// Appends the input for `board`. All of it follows from the rules.
pub fn encode(board: Board, planes: &mut Vec<f32>) {
    let sets = [board.own, board.other, board.empty(), board.moves(), board.passed().moves()];
    let (left, parity) = (board.empties() as f32 / 64.0, (board.empties() % 2) as f32);
    for square in squares(board.size.mask()) {
        let [own, other, empty, moves, replies] =
            sets.map(|it| ((it >> square.index()) & 1) as f32);
        // The ones show where the padding starts.
        planes.extend::<[f32; PLANES]>([own, other, empty, moves, replies, left, parity, 1.0]);
    }
}

pub struct Heads {
    /// `[boards, squares]`
    pub logits: Expr,
    /// `[boards, squares]`: who will hold each square in the end. It only helps to learn.
    pub owners: Expr,
    /// `[boards, 2]`: the utility before its tanh, and the margin.
    pub outcome: Expr,
}

/// The net on `boards` boards, whose input is `planes`.
pub fn forward(net: &Net, shape: Shape, size: Size, boards: usize) -> Heads {
    let convolve = |net: &Net, number: &str, x: &Expr| {
        let conv = Conv::new(3).same_padding().no_bias();
        net.batch_norm(
            format!("bn{number}"),
            &net.conv2d(format!("conv{number}"), x, shape.channels, conv),
        )
    };
    let planes = net.graph().input("planes", [boards, size.side(), size.side(), PLANES]);
    let mut x = convolve(net, "", &planes).relu();
    for block in 0..shape.blocks {
        let net = net.scope(format!("blocks.{block}"));
        x = (convolve(&net, "2", &convolve(&net, "1", &x).relu()) + &x).relu();
    }
    let of_squares = net.conv2d("squares", &x, 2, Conv::new(1));
    let plane = |index: usize| of_squares.slice(3, index..index + 1).reshape([boards, size.area()]);
    let pooled = net.conv2d("value", &x, VALUE_CHANNELS, Conv::new(1)).relu().mean_over(&[1, 2]);
    let outcome = net.linear("outcome", &pooled.reshape([boards, VALUE_CHANNELS]), 2);
    Heads { logits: plane(0), owners: plane(1), outcome }
}

/// Takes the inputs `legal`, `policy`, `owners`, `value` and `margin`, and gives the outputs
/// `policy_loss` and `value_loss`.
pub fn loss(net: &Net, heads: Heads) -> Expr {
    let graph = net.graph();
    let error = |name, guess: Expr| (graph.input(name, guess.shape()) - guess).square().mean();
    let squares = heads.logits.shape();
    let logits = heads.logits + (graph.input("legal", squares.clone()) - 1.0) * ILLEGAL;
    let policy = logits.cross_entropy(&graph.input("policy", squares), Reduction::Mean);
    let value = error("value", heads.outcome.slice(1, 0..1).tanh());
    graph.output("policy_loss", &policy);
    graph.output("value_loss", &value);
    policy
        + value * VALUE_WEIGHT
        + error("margin", heads.outcome.slice(1, 1..2))
        + error("owners", heads.owners.tanh())
}
