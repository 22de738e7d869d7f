//! Moves permutes towards the results, until they meet and cancel.
//!
//! A model that is written channels-first permutes its images before and after each convolution, since
//! kernels take them channels-last. Everything between two convolutions works in either order.

use shardwise_graph::ops::{Concat, Op, Pad, Permute, Reduce, ReduceKind, Scan, Slice};
use shardwise_graph::{Expr, Program};

use crate::Rewritten;
use crate::pattern::{value, when};
use crate::rules::{Found, Rule, apply, producer};
use crate::simplify::join_permutes;

/// Turns `f(permute(x))` into `permute(f′(x))` wherever `f` is a function, a reduction, or works along
/// one axis.
pub fn sink_permutes(program: &Program) -> Rewritten {
    let permute = |of| when(|op| matches!(op, Op::Permute(_)), [of]);
    let along_axis =
        |op: &Op| matches!(op, Op::Slice(_) | Op::Pad(_) | Op::Scan(_) | Op::Concat(_));
    let rules = [
        Rule(permute(permute(value("x"))), join_permutes),
        Rule(
            when(|op| matches!(op, Op::Permute(order) if order.0.is_sorted()), [value("x")]),
            |found| Some(found.value("x")),
        ),
        Rule(when(|op| matches!(op, Op::Function(_)), []), through_function),
        Rule(when(along_axis, [permute(value("x"))]), through_axis),
        Rule(when(|op| matches!(op, Op::Reduce(_)), [permute(value("x"))]), through_reduction),
    ];
    apply(program, &rules)
}

/// The order and the operand of the permute that makes `value`, if one does.
fn unpermuted(value: &Expr) -> Option<(Permute, Expr)> {
    let (Op::Permute(order), mut operands) = producer(value) else { return None };
    Some((order, operands.remove(0)))
}

/// Operands that broadcast are permuted the other way, which is cheap as they are small.
fn through_function(found: &Found) -> Option<Expr> {
    let (shape, operands) = (found.result.shape(), found.operands());
    let (order, _) = unpermuted(operands.iter().find(|operand| operand.shape() == shape)?)?;
    let before = |operand: &Expr| match unpermuted(operand) {
        Some((own, source)) if own == order => Some(source),
        _ if operand.shape().is_empty() => Some(operand.clone()),
        _ if operand.elements() < found.result.elements() => {
            let added = vec![1; shape.len() - operand.shape().len()];
            Some(operand.reshape([added, operand.shape()].concat()).permute(order.inverse()))
        }
        _ => None,
    };
    let operands: Vec<_> = operands.iter().map(before).collect::<Option<_>>()?;
    // Without leading axes of size 1, a value for each channel is the vector that epilogues look for.
    let trimmed = operands.iter().map(|operand| match operand.elements() {
        count if count == operand.channels() && count < found.result.elements() && count > 1 => {
            operand.reshape([count])
        }
        _ => operand.clone(),
    });
    Some(found.record(found.op(0), &trimmed.collect::<Vec<_>>())?.permute(order.0))
}

fn through_axis(found: &Found) -> Option<Expr> {
    let Op::Permute(order) = found.op(1) else { return None };
    let source = |operand| unpermuted(operand).filter(|it| it.0 == order).map(|it| it.1);
    let operands: Vec<_> = found.operands().iter().map(source).collect::<Option<_>>()?;
    let moved: Op = match found.op(0) {
        Op::Slice(op) => Slice { axis: order.0[op.axis], ..op }.into(),
        Op::Pad(op) => Pad { axis: order.0[op.axis], ..op }.into(),
        Op::Scan(op) => Scan { axis: order.0[op.axis], ..op }.into(),
        Op::Concat(op) => Concat { axis: order.0[op.axis] }.into(),
        _ => return None,
    };
    Some(found.record(moved, &operands)?.permute(order.0))
}

fn through_reduction(found: &Found) -> Option<Expr> {
    let (Op::Reduce(Reduce { kind, axes }), Op::Permute(Permute(mut kept))) =
        (found.op(0), found.op(1))
    else {
        return None;
    };
    let gone: Vec<_> = kept.drain(axes).collect();
    // Ties of a maximum would share its gradient differently if it were taken in two rounds.
    let span = gone.iter().max()? - gone.iter().min()? + 1;
    let reduced = match kind {
        ReduceKind::Sum => found.value("x").sum_over(&gone),
        ReduceKind::Max if span == gone.len() => found.value("x").max_over(&gone),
        ReduceKind::Max => return None,
    };
    let renumbered = kept.iter().map(|axis| axis - gone.iter().filter(|it| *it < axis).count());
    Some(reduced.permute(renumbered.collect::<Vec<_>>()))
}
