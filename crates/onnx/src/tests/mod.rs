mod onnxruntime;
mod structure;

use shardwise_graph::ops::{Op, Source};
use shardwise_graph::{Expr, Graph, Program, ValueId};

use crate::size::Size;
use crate::{Builder, Dim, ElementType, Forward, Model, Result};

const LONGEST: usize = 12;

/// A model's result for a batch size and a length.
type Network = fn(&Graph, [usize; 2]) -> Expr;

/// The names and values of the inputs of `program`.
fn inputs(program: &Program) -> impl Iterator<Item = (&str, ValueId)> {
    program.nodes.iter().filter_map(|node| match &node.op {
        Op::Source(Source::Input { name, .. }) => Some((&name[..], node.outputs[0])),
        _ => None,
    })
}

/// `network` with its own inputs, and its result as `y`.
fn export(network: Network) -> Result<Model> {
    let (forward, onnx) = (Forward::record(LONGEST, network)?, Builder::default());
    let (program, shapes) = (forward.program(), forward.shapes()?);
    let dim = |&size: &Size| match size.as_fixed() {
        Some(size) => Dim::Fixed(size as usize),
        None if size == Size::BATCH => Dim::Batch,
        None => Dim::Length,
    };
    let dims = |id: usize| shapes[id].iter().map(dim).collect::<Vec<_>>();
    let declare = |(name, id)| (name, onnx.input(name, program.ty(id).dtype.into(), &dims(id.0)));
    let result = onnx.forward(&forward, &inputs(program).map(declare).collect::<Vec<_>>())?;
    onnx.output("y", result, ElementType::F32, &dims(program.outputs[0].1.0));
    Ok(onnx.finish("test", vec![("key".into(), "value".into())]))
}
