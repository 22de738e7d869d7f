//! Rewrites that are declared as a pattern and its replacement.

use shardwise_graph::ops::Op;
use shardwise_graph::{Expr, Graph, Program, ValueId};

use crate::Rewritten;
use crate::pattern::{Match, Pattern};
use crate::rewrite::rewrite;

/// Replaces what fits the pattern by what the function records, unless that declines or gives another
/// type. It must bring the program nearer to some end, since rules apply until none fits.
pub(crate) struct Rule(pub Pattern, pub fn(&Found) -> Option<Expr>);

/// Where a pattern fits.
pub(crate) struct Found<'a> {
    pub graph: &'a Graph,
    /// The value that is to be replaced.
    pub result: &'a Expr,
    found: Match,
}

impl Found<'_> {
    /// The value that the pattern calls `name`.
    pub fn value(&self, name: &str) -> Expr {
        self.graph.expr(self.found.value(name))
    }

    /// The op of one of the pattern's nodes, counted in the order in which they are written.
    pub fn op(&self, node: usize) -> Op {
        self.graph.inspect(|program| program.nodes[self.found.nodes[node]].op.clone())
    }

    /// The operands of the node that is to be replaced.
    pub fn operands(&self) -> Vec<Expr> {
        producer(self.result).1
    }

    /// Records `op`, and returns its first result.
    pub fn record(&self, op: impl Into<Op>, operands: &[Expr]) -> Option<Expr> {
        self.graph.record_node(op.into(), &operands.iter().collect::<Vec<_>>()).into_iter().next()
    }
}

/// The op that makes `value`, and its operands.
pub(crate) fn producer(value: &Expr) -> (Op, Vec<Expr>) {
    let (graph, id) = (value.graph(), value.id().expect("a pass stops at the first mistake"));
    graph.inspect(|program| {
        let node = program.producer(id);
        (node.op.clone(), node.inputs.iter().map(|&input| graph.expr(input)).collect())
    })
}

/// Applies `rules` to each node in turn, so that a node sees its operands already rewritten.
pub(crate) fn apply(program: &Program, rules: &[Rule]) -> Rewritten {
    rewrite(program, |new, node| {
        let mut results = new.copy(node);
        if let [result] = &mut results[..] {
            while let Some(better) = result.id().and_then(|id| improve(result, id, rules)) {
                *result = better;
            }
        }
        results
    })
}

fn improve(result: &Expr, id: ValueId, rules: &[Rule]) -> Option<Expr> {
    let graph = result.graph();
    let is_like = |new: &Expr| new.shape() == result.shape() && new.dtype() == result.dtype();
    rules.iter().find_map(|Rule(pattern, replace)| {
        let ways = graph.inspect(|program| pattern.matches(program, id));
        ways.into_iter().find_map(|found| replace(&Found { graph, result, found }).filter(is_like))
    })
}
