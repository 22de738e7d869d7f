//! Carries out the requests for gradients.

use shardwise_graph::ops::Op;
use shardwise_graph::{Mirror, Program};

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
                let gradient = operands[0].id().expect("a pass stops at the first mistake");
                let origin = new.graph.inspect(|program| program.producer(gradient).origin.clone());
                new.graph.with_origin(origin, || new.copy(node))
            }
            _ => new.copy(node),
        }
    })
}
