//! The layers of a program, as a strategy sees them.

use shardwise_graph::Program;
use shardwise_graph::ops::{Attention, Conv, Moments, Op, OutputLoss, Pool};

use super::AXES;
use super::choose::is_principal;
use super::tiling::Space;

/// A layer that a strategy can name.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Layer {
    /// Its name.
    pub name: String,
    /// What it does: `conv`, `linear`, `pool`, `norm`, `attention` or `embedding`.
    pub kind: &'static str,
    /// The axes along which it can be cut.
    pub axes: Vec<char>,
}

/// The layers of `program` in the order of the forward pass.
pub fn layers(program: &Program) -> Vec<Layer> {
    let mut layers = Vec::<Layer>::new();
    for node in program.nodes.iter().filter(|it| it.origin.mirror.is_none() && is_principal(&it.op))
    {
        let name = &*node.origin.layer;
        // Clipping takes the moments of gradients, but a norm has more than its moments.
        if name.is_empty() || node.op.is::<Moments>() || layers.iter().any(|it| it.name == name) {
            continue;
        }
        let kind = match &node.op {
            Op::MatMul(_) => "linear",
            Op::Gather(_) => "embedding",
            op if op.is::<Conv>() => "conv",
            op if op.is::<OutputLoss>() => "linear",
            op if op.is::<Pool>() => "pool",
            op if op.is::<Attention>() => "attention",
            _ => "norm",
        };
        let space = Space::of(program, node);
        // A fused loss is built from its parts when its channels are cut.
        let is_composed =
            |axis| node.op.composite().is_some_and(|op| op.axes_of_parts().contains(&axis));
        let axes = AXES.into_iter().filter(|&axis| space.size(axis).is_some() || is_composed(axis));
        layers.push(Layer { name: name.into(), kind, axes: axes.collect() });
    }
    layers
}
