//! Algebra that makes a program shorter, and changes no result but by rounding.

use shardwise_graph::ops::{Concat, Function, MatMul, Op, Pad, Permute};
use shardwise_graph::{DType, Expr, Program};

use crate::Rewritten;
use crate::pattern::{Pattern, op, value, when};
use crate::rules::{Found, Rule, apply, producer};

/// Folds constant numbers, drops identities, joins views, and folds transposes into products.
pub fn simplify(program: &Program) -> Rewritten {
    let x = || value("x");
    let same = |found: &Found| Some(found.value("x"));
    let reshape = |of| when(|op| matches!(op, Op::Reshape(_)), [of]);
    let permute = |of| when(|op| matches!(op, Op::Permute(_)), [of]);
    let transpose = |name| when(is_transpose, [value(name)]);
    let pad =
        |name| when(|op| matches!(op, Op::Pad(Pad { step: 1, value: 0.0, .. })), [value(name)]);
    let function = || when(|op| matches!(op, Op::Function(_)), []);
    let mut rules = vec![
        Rule(function(), fold_numbers),
        Rule(function(), broadcast_last),
        Rule(op(Function::Mul, [x(), Pattern::Number(1.0)]), same),
        Rule(op(Function::Div, [x(), Pattern::Number(1.0)]), same),
        Rule(op(Function::Neg, [op(Function::Neg, [x()])]), same),
        // These apply only where the shape stays the same.
        Rule(when(|op| matches!(op, Op::Slice(_) | Op::Pad(_)), [x()]), same),
        Rule(reshape(reshape(x())), |found| Some(found.value("x").reshape(found.result.shape()))),
        Rule(permute(permute(x())), join_permutes),
        Rule(permute(x()), permute_as_reshape),
        Rule(op(MatMul::Plain, [value("a"), transpose("b")]), |found| {
            product(found, MatMul::RightTransposed)
        }),
        // The weight of a layer with one output, whose transpose has become a reshape.
        Rule(op(MatMul::Plain, [value("a"), reshape(value("b"))]), |found| {
            let inputs = found.value("a").channels();
            let is_transposed = found.value("b").shape() == [1, inputs]
                && found.operands()[1].shape() == [inputs, 1];
            is_transposed.then(|| product(found, MatMul::RightTransposed))?
        }),
        Rule(op(MatMul::RightTransposed, [value("a"), transpose("b")]), |found| {
            product(found, MatMul::Plain)
        }),
        Rule(op(MatMul::Plain, [transpose("a"), value("b")]), |found| {
            let is_paired = found.value("a").shape().len() == found.value("b").shape().len();
            is_paired.then(|| product(found, MatMul::LeftTransposed))?
        }),
        Rule(op(Function::Add, [pad("a"), pad("b")]), join_pads),
    ];
    if !program.has_gradient_requests() {
        rules.push(Rule(op(Function::Detach, [x()]), same));
    }
    apply(program, &rules)
}

pub(crate) fn is_transpose(op: &Op) -> bool {
    let Op::Permute(Permute(order)) = op else { return false };
    matches!(&order[..], [batch @ .., a, b] if batch.iter().copied().eq(0..*b) && *a == b + 1)
}

fn product(found: &Found, form: MatMul) -> Option<Expr> {
    found.record(form, &[found.value("a"), found.value("b")])
}

/// Only functions that every device rounds in the same way are folded.
fn fold_numbers(found: &Found) -> Option<Expr> {
    let Op::Function(function) = found.op(0) else { return None };
    let number = |x: &Expr| found.graph.inspect(|program| program.number(x.id()?));
    let numbers: Vec<_> = found.operands().iter().map(number).collect::<Option<_>>()?;
    let folded = match (function, &numbers[..]) {
        _ if found.result.dtype() != DType::F32 => return None,
        (Function::Cast(_), &[x]) => x,
        (Function::Neg, &[x]) => -x,
        (Function::Sqrt, &[x]) => x.sqrt(),
        (Function::Add, &[a, b]) => a + b,
        (Function::Sub, &[a, b]) => a - b,
        (Function::Mul, &[a, b]) => a * b,
        (Function::Div, &[a, b]) => a / b,
        _ => return None,
    };
    Some(found.graph.constant(found.result.shape(), &[folded as f32]))
}

/// A function broadcasts its operands itself, and of small operands alone it is small.
fn broadcast_last(found: &Found) -> Option<Expr> {
    let (shape, mut operands) = (found.result.shape(), found.operands());
    let mut is_changed = false;
    for operand in operands.iter_mut().filter(|operand| operand.shape() == shape) {
        if let (Op::Broadcast(_), mut source) = producer(operand) {
            (*operand, is_changed) = (source.remove(0), true);
        }
    }
    is_changed.then(|| Some(found.record(found.op(0), &operands)?.broadcast_to(shape)))?
}

pub(crate) fn join_permutes(found: &Found) -> Option<Expr> {
    let (Op::Permute(outer), Op::Permute(inner)) = (found.op(0), found.op(1)) else { return None };
    Some(found.value("x").permute(outer.0.iter().map(|&axis| inner.0[axis]).collect::<Vec<_>>()))
}

/// Moving only axes of size 1 moves no element.
fn permute_as_reshape(found: &Found) -> Option<Expr> {
    let (Op::Permute(order), x) = (found.op(0), found.value("x")) else { return None };
    let shape = x.shape();
    let keeps_order = order.0.iter().filter(|&&axis| shape[axis] > 1).is_sorted();
    keeps_order.then(|| x.reshape(found.result.shape()))
}

/// The gradients of neighbouring slices are each padded with zeros and then added. Side by side, they
/// need neither.
fn join_pads(found: &Found) -> Option<Expr> {
    let (Op::Pad(first), Op::Pad(second)) = (found.op(1), found.op(2)) else { return None };
    let [a, b] = ["a", "b"].map(|name| found.value(name));
    let is_full = found.operands().iter().all(|operand| operand.shape() == found.result.shape());
    if !is_full || first.axis != second.axis || first.start + a.shape()[first.axis] != second.start
    {
        return None;
    }
    let parts = [a, b].into_iter().flat_map(|part| match producer(&part) {
        (Op::Concat(Concat { axis }), parts) if axis == first.axis => parts,
        _ => vec![part],
    });
    let joined = found.graph.concat(&parts.collect::<Vec<_>>(), first.axis);
    found.record(first, &[joined])
}
