//! Trades a little arithmetic for memory: Chen, Xu, Zhang and Guestrin, "Training Deep Nets with
//! Sublinear Memory Cost" (2016), for the cheapest ops only.
//!
//! The gradient of `x · sigmoid(x)` reads `x` and `sigmoid(x)`. Computing the second from the first again
//! costs less than writing it to memory and reading it back.

use std::collections::HashMap;

use shardwise_graph::ops::{Normalize, Op, Role};
use shardwise_graph::{Expr, Node, Program, Uses, ValueId};

use crate::Rewritten;
use crate::rewrite::{Rewriter, rewrite};

/// The most ops that are repeated for one value.
const MAX_OPS: usize = 12;

/// Has the backward pass compute again each elementwise value that only it would need stored, wherever
/// that takes only values which it keeps anyway.
pub fn recompute(program: &Program) -> Rewritten {
    let costs = costs(program);
    let mut again = HashMap::new();
    rewrite(program, |new, node| {
        if !node.is_backward() {
            return new.copy(node);
        }
        // A value that had to outlast a product would be stored after all.
        if matches!(program.role(node), Role::Product(_)) {
            again.clear();
        }
        let operands = node.inputs.iter().map(|&it| operand(program, &costs, new, &mut again, it));
        new.record(node.op.clone(), &operands.collect::<Vec<_>>())
    })
}

/// For each value that is to be computed again, the number of ops that this takes.
fn costs(program: &Program) -> Vec<Option<usize>> {
    let uses = Uses::of(program);
    let readers = |value| uses.readers(value).iter().map(|&reader| &program.nodes[reader]);
    // Any other reader needs it in memory. The second time it may also be rounded differently.
    let fuses = |reader: &Node| {
        (reader.op.is_elementwise() || matches!(reader.op, Op::Reduce(_)))
            && reader.op.rules().rounding().tolerates(0)
    };
    let mut costs = vec![None; program.values.len()];
    let is_cheap = |node: &Node| node.op.is_elementwise() || node.op.is::<Normalize>();
    for node in program.nodes.iter().filter(|node| is_cheap(node) && !node.is_backward()) {
        let (value, ty) = (node.outputs[0], program.ty(node.outputs[0]));
        let is_large = ty.rows() > 1 && ty.columns() > 1;
        if !is_large || uses.is_result(value) || !readers(value).all(fuses) {
            continue;
        }
        let cost = |&input: &ValueId| {
            let is_at_hand = program.ty(input).elements() < ty.elements()
                || matches!(program.producer(input).op, Op::Source(_))
                || readers(input).any(Node::is_backward);
            costs[input.0].or(is_at_hand.then_some(0))
        };
        let of_operands: Option<usize> = node.inputs.iter().map(cost).sum();
        costs[value.0] = of_operands.map(|ops| ops + 1).filter(|&ops| ops <= MAX_OPS);
    }
    costs
}

/// What the backward pass reads for `value`.
fn operand(
    program: &Program,
    costs: &[Option<usize>],
    new: &Rewriter,
    again: &mut HashMap<ValueId, Expr>,
    value: ValueId,
) -> Expr {
    if costs[value.0].is_none() {
        return new.value(value);
    }
    if let Some(known) = again.get(&value) {
        return known.clone();
    }
    let node = program.producer(value);
    let operands = node.inputs.iter().map(|&input| operand(program, costs, new, again, input));
    let operands: Vec<_> = operands.collect();
    // As plain arithmetic, a composite can join the formula that reads it.
    let result = match node.op.composite() {
        Some(op) => new.graph.decompose(op, &operands).remove(0),
        None => new.record(node.op.clone(), &operands).remove(0),
    };
    again.insert(value, result.clone());
    result
}
