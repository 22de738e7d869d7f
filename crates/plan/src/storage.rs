//! Mixed precision: which tensors are stored as bf16.

use shardwise_graph::ops::{Binary, Op, Pass, Unary};
use shardwise_graph::{DType, Precision, Program, TensorType};

/// The stored type of each value. Images narrow where a convolution makes them, and stay narrow
/// through the layers between convolutions. Sums, losses and all results stay f32.
pub(crate) fn types(program: &Program, precision: Precision) -> Vec<TensorType> {
    let mut types: Vec<_> = program.values.iter().map(|value| value.ty.clone()).collect();
    if precision == Precision::F32 {
        return types;
    }
    for node in &program.nodes {
        let narrow = match &node.op {
            Op::Conv(conv) => conv.pass != Pass::WeightGradient,
            Op::Unary(Unary::Relu)
            | Op::Binary(Binary::Add | Binary::Mul | Binary::Gate)
            | Op::Normalize(_)
            | Op::Pool(_)
            | Op::PoolGradient(_)
            | Op::Concat(_)
            | Op::Slice(_) => node.inputs.iter().any(|input| types[input.0].dtype == DType::BF16),
            _ => false,
        };
        if narrow {
            types[node.outputs[0].0].dtype = DType::BF16;
        }
    }
    program.results().for_each(|result| types[result.0].dtype = DType::F32);
    types
}
