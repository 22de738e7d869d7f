//! The moments of joined channels are the joined moments.

use std::collections::HashMap;

use shardwise_graph::ops::{Concat, Moments, Op};
use shardwise_graph::{Expr, Program, ValueId};

use crate::Rewritten;
use crate::rewrite::rewrite;
use crate::rules::producer;

/// Takes the moments of a concat by channel from those of its parts. A dense block, which normalises
/// the same channels in layer after layer, then sums them once, and differentiates the sums once.
pub fn distribute_moments(program: &Program) -> Rewritten {
    let mut known = HashMap::new();
    rewrite(program, |new, node| match node.op.is::<Moments>() {
        true => moments(&new.value(node.inputs[0]), &mut known).into(),
        false => new.copy(node),
    })
}

fn moments(x: &Expr, known: &mut HashMap<Option<ValueId>, [Expr; 2]>) -> [Expr; 2] {
    if let Some(moments) = known.get(&x.id()) {
        return moments.clone();
    }
    let both: [Expr; 2] = match producer(x) {
        (Op::Concat(Concat { axis }), parts) if axis + 1 == x.shape().len() => {
            let of_parts: Vec<_> = parts.iter().map(|part| moments(part, known)).collect();
            [0, 1].map(|which| {
                x.graph()
                    .concat(&of_parts.iter().map(|it| it[which].clone()).collect::<Vec<_>>(), 0)
            })
        }
        _ => x.moments().into(),
    };
    known.insert(x.id(), both.clone());
    both
}
