//! What all passes share: recording a program again, with some nodes replaced.

use shardwise_graph::ops::{Op, Source};
use shardwise_graph::{Expr, Graph, Node, Program, Uses, ValueId};

use crate::Rewritten;

/// The new program, as far as it is recorded.
pub(crate) struct Rewriter {
    pub graph: Graph,
    /// What stands for each value of the old program.
    values: Vec<Option<Expr>>,
}

impl Rewriter {
    /// What stands for a value of the old program that has been passed.
    pub fn value(&self, old: ValueId) -> Expr {
        self.values[old.0].clone().expect("a node comes after its operands")
    }

    pub fn operands(&self, old: &Node) -> Vec<Expr> {
        old.inputs.iter().map(|&input| self.value(input)).collect()
    }

    pub fn record(&self, op: Op, operands: &[Expr]) -> Vec<Expr> {
        self.graph.record_node(op, &operands.iter().collect::<Vec<_>>())
    }

    /// Records a node of the old program unchanged.
    pub fn copy(&self, old: &Node) -> Vec<Expr> {
        self.record(old.op.clone(), &self.operands(old))
    }
}

/// Has `replace` record each node that a result needs, in order and under the node's origin, and
/// return what stands for its results. Nodes that a replacement leaves unused are dropped.
pub(crate) fn rewrite(
    program: &Program,
    replace: impl FnMut(&Rewriter, &Node) -> Vec<Expr>,
) -> Rewritten {
    rewrite_assigning(program, replace, |new, _, next| new.value(next))
}

/// As [`rewrite`]. After the last node, `assign` is given each state with its next value, and returns what the
/// state is to get in its place.
pub(crate) fn rewrite_assigning(
    program: &Program,
    replace: impl FnMut(&Rewriter, &Node) -> Vec<Expr>,
    assign: impl Fn(&Rewriter, ValueId, ValueId) -> Expr,
) -> Rewritten {
    let rewritten = record_again(program, replace, assign)?;
    let live = needed_nodes(&rewritten);
    if live.contains(&false) {
        rewrite_keeping_indices(&rewritten, Rewriter::copy)
    } else {
        Ok(rewritten)
    }
}

/// As [`rewrite`], but drops nothing that `replace` records, so that indices into it stay valid.
pub(crate) fn rewrite_keeping_indices(
    program: &Program,
    replace: impl FnMut(&Rewriter, &Node) -> Vec<Expr>,
) -> Rewritten {
    record_again(program, replace, |new, _, next| new.value(next))
}

fn record_again(
    program: &Program,
    mut replace: impl FnMut(&Rewriter, &Node) -> Vec<Expr>,
    assign: impl Fn(&Rewriter, ValueId, ValueId) -> Expr,
) -> Rewritten {
    let graph = Graph::new();
    let mut new = Rewriter { graph: graph.clone(), values: vec![None; program.values.len()] };
    for (node, _) in program.nodes.iter().zip(needed_nodes(program)).filter(|(_, needed)| *needed) {
        let results = graph.with_origin(node.origin.clone(), || replace(&new, node));
        graph.check()?;
        node.outputs.iter().zip(results).for_each(|(old, result)| new.values[old.0] = Some(result));
    }
    let id = |value: Expr| value.id().expect("the graph has no mistake");
    let outputs = program.outputs.iter().map(|(name, value)| (name.clone(), id(new.value(*value))));
    let assignments = (program.assignments.iter())
        .map(|&(state, next)| (id(new.value(state)), id(assign(&new, state, next))));
    let (outputs, assignments): (Vec<_>, _) = (outputs.collect(), assignments.collect());
    let mut rewritten = graph.take()?;
    rewritten.outputs.splice(0..0, outputs);
    rewritten.assignments = assignments;
    rewritten.index_checks.clone_from(&program.index_checks);
    Ok(rewritten)
}

/// Inputs and states stay even if nothing reads them, since the caller still names them.
fn needed_nodes(program: &Program) -> Vec<bool> {
    let mut needed = Uses::live_nodes(program);
    for (needed, node) in needed.iter_mut().zip(&program.nodes) {
        *needed |= matches!(node.op, Op::Source(Source::Input { .. } | Source::State { .. }));
    }
    needed
}

/// Marks `sources`, and each value that is computed from one of them.
pub(crate) fn downstream(program: &Program, sources: impl Iterator<Item = ValueId>) -> Vec<bool> {
    let mut marked = vec![false; program.values.len()];
    sources.for_each(|source| marked[source.0] = true);
    for node in &program.nodes {
        if node.inputs.iter().any(|input| marked[input.0]) {
            node.outputs.iter().for_each(|output| marked[output.0] = true);
        }
    }
    marked
}

/// The nodes that ask for gradients. Each reads a loss and then its variables.
pub(crate) fn gradient_requests(program: &Program) -> impl Iterator<Item = &Node> {
    program.nodes.iter().filter(|node| matches!(node.op, Op::Gradient(_)))
}

/// Marks each value that is a gradient, or is computed from one.
pub(crate) fn from_gradients(program: &Program) -> Vec<bool> {
    downstream(program, gradient_requests(program).flat_map(|node| node.outputs.iter().copied()))
}
