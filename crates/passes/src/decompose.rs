//! Replaces composites by the ops that define them.

use shardwise_graph::{Node, Program, Uses};

use crate::Rewritten;
use crate::rewrite::rewrite;

/// Decomposes each composite for which `is_wanted` holds, and any such that its parts are. One whose
/// later results nothing reads first becomes its cheaper form.
pub fn decompose(mut program: Program, is_wanted: impl Fn(&Program, &Node) -> bool) -> Rewritten {
    loop {
        let uses = Uses::of(&program);
        let has_requests = program.has_gradient_requests();
        // Until it is differentiated, a program does not show which results it needs.
        let cheaper = |node: &Node| {
            let is_idle = !has_requests && !node.outputs[1..].iter().any(|&it| uses.is_needed(it));
            node.op.composite().filter(|_| is_idle)?.for_first_result()
        };
        let changes = |node: &Node| {
            node.op.composite().is_some() && (cheaper(node).is_some() || is_wanted(&program, node))
        };
        if !program.nodes.iter().zip(&uses.live).any(|(node, &live)| live && changes(node)) {
            return Ok(program);
        }
        program = rewrite(&program, |new, node| match (cheaper(node), node.op.composite()) {
            (Some(op), _) => new.record(op, &new.operands(node)),
            (_, Some(op)) if changes(node) => new.graph.decompose(op, &new.operands(node)),
            _ => new.copy(node),
        })?;
    }
}
