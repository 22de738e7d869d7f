//! Carries out the requests for gradients.

use shardwise_graph::ops::Op;
use shardwise_graph::{Expr, Mirror, Program};

use crate::Rewritten;
use crate::rewrite::rewrite_keeping_indices;

/// Replaces each [`Gradient`](shardwise_graph::ops::Gradient) by its backward pass, whose nodes refer to
/// those that they mirror by index.
pub fn differentiate(program: &Program) -> Rewritten {
    rewrite_keeping_indices(program, |new, node| {
        let operands = new.operands(node);
        match (&node.op, node.origin.mirror) {
            (Op::Gradient(_), _) => new.graph.backward(&operands[0], &operands[1..]),
            (_, Some(Mirror::Pending)) => {
                let of = |id| new.graph.inspect(|program| program.producer(id).origin.clone());
                let origin = operands.first().and_then(Expr::id).map(of).unwrap_or_default();
                new.graph.with_origin(origin, || new.copy(node))
            }
            _ => new.copy(node),
        }
    })
}
