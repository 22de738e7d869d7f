//! Mixed precision: which tensors are stored in 16 bits.

use shardwise_graph::ops::{Binary, MatMul, Op, Pass, Unary};
use shardwise_graph::{Node, Precision, Program, TensorType};

/// Why a value is narrow, which decides what stays narrow behind it.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Narrow {
    /// Images narrow where a convolution makes them, and stay so between convolutions.
    Image,
    /// Sequences `[n, t, c]` are narrow within a transformer's branches. The residual stream, which
    /// sums them all, is not.
    Sequence,
}

/// The stored type of each value. Sums, losses, weights' gradients and all results stay f32.
pub(crate) fn types(program: &Program, precision: Precision) -> Vec<TensorType> {
    let mut types: Vec<_> = program.values.iter().map(|value| value.ty.clone()).collect();
    if precision == Precision::F32 {
        return types;
    }
    let mut is_result = vec![false; types.len()];
    program.results().for_each(|result| is_result[result.0] = true);
    // What travels is f32, so that its two ends agree.
    let transfers = program.nodes.iter().filter(|node| matches!(node.op, Op::Transfer(_)));
    transfers.flat_map(|node| &node.inputs).for_each(|sent| is_result[sent.0] = true);
    let mut narrow = vec![None; types.len()];
    for node in &program.nodes {
        let value = node.outputs[0].0;
        if is_narrow_image(node, &narrow) {
            narrow[value] = Some(Narrow::Image);
        } else if !is_result[value] && is_narrow_sequence(program, node, &narrow) {
            narrow[value] = Some(Narrow::Sequence);
        }
        if narrow[value].is_some() && !is_result[value] {
            types[value].dtype = precision.dtype();
        }
    }
    types
}

fn is_narrow_image(node: &Node, narrow: &[Option<Narrow>]) -> bool {
    match &node.op {
        Op::Conv(conv) => conv.pass != Pass::WeightGradient,
        Op::Unary(Unary::Relu | Unary::Gelu)
        | Op::Binary(Binary::Add | Binary::Mul | Binary::Gate | Binary::GeluGradient)
        | Op::Normalize(_)
        | Op::Pool(_)
        | Op::PoolGradient(_)
        | Op::Concat(_)
        | Op::Slice(_) => node.inputs.iter().any(|input| narrow[input.0] == Some(Narrow::Image)),
        _ => false,
    }
}

fn is_narrow_sequence(program: &Program, node: &Node, narrow: &[Option<Narrow>]) -> bool {
    let rank = |input: usize| program.ty(node.inputs[input]).shape.len();
    let is_narrow = |input: usize| narrow[node.inputs[input].0] == Some(Narrow::Sequence);
    match &node.op {
        Op::MatMul(MatMul::Plain | MatMul::RightTransposed) => rank(0) == 3 && rank(1) == 2,
        Op::LayerNorm(_) => rank(0) == 3,
        Op::Attention(_) | Op::AttentionGradient(_) | Op::CachedAttention(_) => true,
        // A bias.
        Op::Binary(Binary::Add) => (0..2).any(|i| is_narrow(i) && rank(i) > 1 && rank(1 - i) == 1),
        Op::Unary(Unary::Gelu) | Op::Binary(Binary::GeluGradient) | Op::Reshape(_) => {
            (0..node.inputs.len()).any(is_narrow)
        }
        _ => false,
    }
}
