//! Mixed precision (Micikevicius et al., 2018): which tensors are stored in 16 bits.
//!
//! A product has few digits to begin with, so its result is *narrow*, and so is what is made of it on the
//! way to the next product. What leads to none, such as logits and the gradients of weights, stays f32.
//! Each op's [`Rounding`] says how narrowness passes through it.

use shardwise_graph::ops::Rounding;
use shardwise_graph::{DType, Node, Precision, Program, Uses, ValueId};

/// What a value's readers make of it.
#[derive(Clone, Copy)]
struct Demand {
    /// It is a result, or some reader takes it only as f32.
    needs_f32: bool,
    /// Every reader rounds it to 16 bits, so f32 would be wasted on it.
    is_rounded: bool,
    /// It leads to a product in its own direction, forward or backward.
    feeds_product: bool,
    /// Every reader makes f32 of it, as a sum does of squares.
    is_only_reduced: bool,
}

/// Gives each value the type that it is stored in. No op is changed, and arithmetic stays f32.
pub fn choose_precision(mut program: Program, precision: Precision) -> Program {
    if precision == Precision::F32 {
        return program;
    }
    let (demands, mut is_narrow) = (demands(&program), vec![false; program.values.len()]);
    for node in &program.nodes {
        let (value, demand) = (node.outputs[0], demands[node.outputs[0].0]);
        let narrow = |input: &ValueId| is_narrow[input.0];
        // The terms of a norm's statistics need the range of f32: in f16, 256² is infinite.
        let may_inherit =
            demand.feeds_product && !(precision == Precision::F16 && demand.is_only_reduced);
        let follows = |inherits: bool| demand.is_rounded || (inherits && may_inherit);
        let could_be = match node.op.rules().rounding() {
            Rounding::Product(_) => follows(true),
            Rounding::Narrowest(count) => {
                follows(largest(&program, node, count).iter().any(narrow))
            }
            Rounding::Widest(count) => {
                // One row, such as a bias, is no stream of its own.
                let has_rows = |input: &&ValueId| program.ty(**input).rows() > 1;
                let mut streams = node.inputs.iter().take(count).filter(has_rows).peekable();
                follows(streams.peek().is_some() && streams.all(narrow))
            }
            Rounding::View => narrow(&node.inputs[0]),
            Rounding::WideProduct(_) | Rounding::Wide(_) => false,
        };
        is_narrow[value.0] = could_be && !demand.needs_f32 && program.ty(value).dtype == DType::F32;
    }
    let narrowed = program.values.iter_mut().zip(is_narrow).filter(|(_, is_narrow)| *is_narrow);
    narrowed.for_each(|(value, _)| value.ty.dtype = precision.dtype());
    program
}

/// Of the first `count` operands, those that do not broadcast to the others.
fn largest(program: &Program, node: &Node, count: usize) -> Vec<ValueId> {
    let operands = || node.inputs.iter().copied().take(count);
    let most = operands().map(|input| program.ty(input).elements()).max();
    operands().filter(|&input| Some(program.ty(input).elements()) == most).collect()
}

fn demands(program: &Program) -> Vec<Demand> {
    let unread =
        Demand { needs_f32: false, is_rounded: true, feeds_product: false, is_only_reduced: true };
    let mut demands = vec![unread; program.values.len()];
    program.results().for_each(|result| demands[result.0].needs_f32 = true);
    for (node, _) in program.nodes.iter().zip(Uses::live_nodes(program)).rev().filter(|it| it.1) {
        let (rounding, own) = (node.op.rules().rounding(), demands[node.outputs[0].0]);
        let is_product = matches!(rounding, Rounding::Product(_) | Rounding::WideProduct(_));
        let leads_on = |&output: &ValueId| {
            program.ty(output).dtype.is_real() && demands[output.0].feeds_product
        };
        let feeds_product = is_product || node.outputs.iter().any(leads_on);
        let (is_view, is_wide) =
            (rounding == Rounding::View, matches!(rounding, Rounding::Wide(_)));
        for (index, &input) in node.inputs.iter().enumerate() {
            let same_direction = program.producer(input).is_backward() == node.is_backward();
            let demand = &mut demands[input.0];
            demand.needs_f32 |= !rounding.tolerates(index) || (is_view && own.needs_f32);
            demand.is_rounded &= is_product || (is_view && own.is_rounded);
            demand.feeds_product |= feeds_product && same_direction;
            demand.is_only_reduced &= is_wide || (is_view && own.is_only_reduced);
        }
    }
    demands
}
