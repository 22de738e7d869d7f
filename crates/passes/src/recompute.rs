//! Trades a little arithmetic for memory: Chen, Xu, Zhang and Guestrin, "Training Deep Nets with
//! Sublinear Memory Cost" (2016), for the cheapest ops only.
//!
//! The gradient of `x · sigmoid(x)` reads `x` and `sigmoid(x)`. Computing the second from the first again
//! costs less than writing it to memory and reading it back.

use std::collections::{BTreeSet, HashMap};

use shardwise_graph::ops::{Normalize, Op};
use shardwise_graph::{Expr, Node, Program, Uses, ValueId};

use crate::Rewritten;
use crate::rewrite::{Rewriter, rewrite};

/// The most ops that are repeated for one value.
const MAX_OPS: usize = 12;
/// The most stored tensors that are read for one value. Storing it costs a write and a read, which are about as slow as
/// three reads. So an LSTM's cell, which would take four, is not computed again through the steps before it.
const MAX_READS: usize = 3;

/// What it takes to compute a value again.
#[derive(Clone, Default)]
struct Cost {
    ops: usize,
    /// The stored tensors that are as large as the value.
    reads: BTreeSet<ValueId>,
}

/// Has the backward pass compute again each elementwise value that only it would need stored, wherever
/// that takes only values which it keeps anyway, or one value in the place of several.
pub fn recompute(program: &Program) -> Rewritten {
    let costs = costs(program);
    let mut again = HashMap::new();
    rewrite(program, |new, node| {
        if !node.is_backward() {
            return new.copy(node);
        }
        // A value that had to outlast a product or a convolution would be stored after all.
        if program.role(node).contraction().is_some() {
            again.clear();
        }
        let operands = node.inputs.iter().map(|&it| operand(program, &costs, new, &mut again, it));
        new.record(node.op.clone(), &operands.collect::<Vec<_>>())
    })
}

/// The cost of each value that is to be computed again.
fn costs(program: &Program) -> Vec<Option<Cost>> {
    let uses = Uses::of(program);
    let readers = |value| uses.readers(value).iter().map(|&reader| &program.nodes[reader]);
    // Any other reader needs it in memory. The second time it may also be rounded differently.
    let fuses = |reader: &Node| {
        (reader.op.is_elementwise() || matches!(reader.op, Op::Reduce(_)))
            && reader.op.rules().rounding().tolerates(0)
    };
    let can_repeat = |node: &&Node| {
        let is_cheap = node.op.is_elementwise() || node.op.is::<Normalize>();
        is_cheap && !node.is_backward() && {
            let (value, ty) = (node.outputs[0], program.ty(node.outputs[0]));
            ty.rows() > 1 && ty.columns() > 1 && !uses.is_result(value) && readers(value).all(fuses)
        }
    };
    let repeatable: Vec<_> = program.nodes.iter().filter(can_repeat).collect();
    let is_kept = |value| {
        matches!(program.producer(value).op, Op::Source(_)) || readers(value).any(Node::is_backward)
    };
    let mut kept: Vec<_> = (0..program.values.len()).map(ValueId).map(is_kept).collect();
    keep_common_operands(program, &repeatable, &mut kept);
    costs_from(program, &repeatable, &kept)
}

/// The operands of `node` that would take as much memory as its result.
fn large_operands(program: &Program, node: &Node) -> impl Iterator<Item = ValueId> {
    let elements = program.ty(node.outputs[0]).elements();
    node.inputs.iter().copied().filter(move |&input| program.ty(input).elements() >= elements)
}

fn costs_from(program: &Program, repeatable: &[&Node], kept: &[bool]) -> Vec<Option<Cost>> {
    let mut costs = vec![None::<Cost>; program.values.len()];
    for node in repeatable {
        let add = |mut total: Cost, &input: &ValueId| {
            if let Some(Cost { ops, reads }) = &costs[input.0] {
                total.ops += ops;
                total.reads.extend(reads);
            } else if large_operands(program, node).any(|it| it == input) {
                total.reads.insert(kept[input.0].then_some(input)?);
            }
            Some(total)
        };
        let cost = node.inputs.iter().try_fold(Cost { ops: 1, ..Cost::default() }, add);
        costs[node.outputs[0].0] =
            cost.filter(|it| it.ops <= MAX_OPS && it.reads.len() <= MAX_READS);
    }
    costs
}

/// Also keeps each value from which several kept ones can be computed. GELU's gradient reads `x / 2` and
/// `x / √2`, and `x` serves for both.
fn keep_common_operands(program: &Program, repeatable: &[&Node], kept: &mut [bool]) {
    let costs = costs_from(program, repeatable, kept);
    // How many stored values each one would replace.
    let mut replaced = vec![0; program.values.len()];
    for node in repeatable.iter().rev() {
        let value = node.outputs[0].0;
        let is_missing = |input: &ValueId| !kept[input.0] && costs[input.0].is_none();
        let mut missing = large_operands(program, node).filter(is_missing);
        if let Some(first) = missing.next()
            && missing.all(|other| other == first)
        {
            replaced[first.0] += usize::from(kept[value] || replaced[value] > 0);
        }
    }
    kept.iter_mut().zip(replaced).for_each(|(kept, replaced)| *kept |= replaced > 1);
}

/// What the backward pass reads for `value`.
fn operand(
    program: &Program,
    costs: &[Option<Cost>],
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
