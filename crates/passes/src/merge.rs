//! Common subexpression elimination.

use std::collections::HashMap;

use shardwise_graph::ops::{Op, Source};
use shardwise_graph::{Expr, Program};

use crate::Rewritten;
use crate::rewrite::rewrite;

/// Computes equal nodes once: those with the same op and the same operands.
pub fn merge_equal_nodes(program: &Program) -> Rewritten {
    // Ops hold floats and so have no hash. The few with the same operands are compared instead.
    let mut earlier = HashMap::<_, Vec<(Op, Vec<Expr>)>>::new();
    rewrite(program, |new, node| {
        let bits = match &node.op {
            Op::Source(Source::Constant { bits, .. }) => Some(bits.clone()),
            // Each of these is one of its kind, or takes part in an exchange of its own.
            Op::Source(_) | Op::Share(_) | Op::Transfer(_) => return new.copy(node),
            _ => None,
        };
        let operands: Vec<_> = new.operands(node).iter().map(Expr::id).collect();
        let alike = earlier.entry((operands, bits)).or_default();
        if let Some((_, results)) = alike.iter().find(|(op, _)| *op == node.op) {
            return results.clone();
        }
        let results = new.copy(node);
        alike.push((node.op.clone(), results.clone()));
        results
    })
}
