//! Decides where each index is checked.
//!
//! Kernels are safe with any index: one that is out of range reads zeros and writes nothing. The checks
//! only turn that into an error.

use std::cell::RefCell;
use std::collections::HashMap;

use shardwise_graph::ops::{CheckIndex, Op, Source, Update};
use shardwise_graph::{Expr, IndexCheck, Node, Origin, Program, Uses, ValueId};

use crate::Rewritten;
use crate::rewrite::{Rewriter, from_gradients, rewrite_assigning};

/// Removes each [`CheckIndex`]. Indices that are an input are checked before a run starts. Those that the
/// program computes are checked by the program itself, which reports on them in the output
/// [`IndexCheck::OUTPUT`]. If any is out of range, a training step changes no state: its gradients are zero,
/// the optimiser skips it, and running statistics stay as they were.
///
/// Without `sees_inputs`, the program checks its inputs too.
pub fn check_indices(program: &Program, sees_inputs: bool) -> Rewritten {
    let mut limits = HashMap::<ValueId, usize>::new();
    let mut computed = Vec::new();
    let live = program.nodes.iter().zip(Uses::live_nodes(program)).filter(|(_, live)| *live);
    for (node, _) in live {
        let Op::CheckIndex(CheckIndex { limit, .. }) = node.op else { continue };
        let source = before_views(program, node.inputs[0]);
        match &program.producer(source).op {
            Op::Source(Source::Input { .. }) if sees_inputs => {
                _ = limits.entry(source).and_modify(|it| *it = limit.min(*it)).or_insert(limit);
            }
            Op::Source(Source::Constant { bits, .. })
                if bits.iter().all(|&id| (id as usize) < limit.min(1 << 31)) => {}
            _ => computed.push(node.outputs[0]),
        }
    }
    let report = RefCell::new(Report { expected: computed.len(), ..Report::default() });
    let replace = |new: &Rewriter, node: &Node| match &node.op {
        Op::Source(Source::Input { name, ty, .. }) => {
            let classes = limits.get(&node.outputs[0]).copied();
            new.record(Source::Input { name: name.clone(), ty: ty.clone(), classes }.into(), &[])
        }
        Op::CheckIndex(check) => {
            if computed.contains(&node.outputs[0]) {
                report.borrow_mut().add(&new.value(node.inputs[0]), check, node);
            }
            new.operands(node)
        }
        Op::Gradient(_) => report.borrow().guard_gradients(new, node),
        op if op.is::<Update>() => report.borrow().guard_update(new, node),
        _ => new.copy(node),
    };
    let (trains, is_guarded) = (program.has_gradient_requests(), from_gradients(program));
    let assign = |new: &Rewriter, state, next: ValueId| match &report.borrow().any_failed {
        Some(any_failed) if trains && !is_guarded[next.0] => {
            any_failed.select(&new.value(state), &new.value(next))
        }
        _ => new.value(next),
    };
    let mut checked = rewrite_assigning(program, replace, assign)?;
    checked.index_checks = report.into_inner().checks;
    Ok(checked)
}

/// The checks of computed indices so far.
#[derive(Default)]
struct Report {
    expected: usize,
    checks: Vec<IndexCheck>,
    numbers: Vec<Expr>,
    any_failed: Option<Expr>,
}

impl Report {
    fn add(&mut self, ids: &Expr, &CheckIndex { user, limit }: &CheckIndex, node: &Node) {
        let (graph, axes) = (ids.graph(), (0..ids.shape().len()).collect::<Vec<_>>());
        let last = graph.integer(i32::try_from(limit - 1).unwrap_or(i32::MAX));
        // Compared as integers, since f32 would round those past 2^24.
        let failed = (ids.less(&graph.integer(0)) | ids.greater(&last)).max_over(&axes);
        let lowest = ids.min_over(&axes);
        let worst = lowest.less(&graph.scalar(0.0)).select(&lowest, &ids.max_over(&axes));
        self.any_failed = Some(self.any_failed.take().map_or(failed.clone(), |any| any + &failed));
        self.numbers.extend([worst, failed]);
        self.checks.push(IndexCheck { user, layer: node.origin.layer.clone(), limit });
        if self.checks.len() == self.expected {
            graph.output(IndexCheck::OUTPUT, &graph.stack(&self.numbers, 0));
        }
    }

    /// Gradients may be added to a state, and applied by a later run.
    fn guard_gradients(&self, new: &Rewriter, request: &Node) -> Vec<Expr> {
        let mut operands = new.operands(request);
        if let Some(any_failed) = &self.any_failed {
            let guarded = || any_failed.select(&new.graph.scalar(0.0), &operands[0]);
            let loss = new.graph.with_origin(Origin::default(), guarded);
            operands[0] = loss;
        }
        new.record(request.op.clone(), &operands)
    }

    /// A gradient scale of zero makes an update change nothing.
    fn guard_update(&self, new: &Rewriter, update: &Node) -> Vec<Expr> {
        let mut operands = new.operands(update);
        if let Some(any_failed) = &self.any_failed {
            let scale = &mut operands[Update::GRADIENT_SCALE];
            *scale = any_failed.select(&new.graph.scalar(0.0), scale);
        }
        new.record(update.op.clone(), &operands)
    }
}

/// The value that has just the same elements as `value`, in whatever shape.
fn before_views(program: &Program, mut value: ValueId) -> ValueId {
    use Op::{Broadcast, CheckIndex, Permute, Reshape};
    while let Reshape(_) | Broadcast(_) | Permute(_) | CheckIndex(_) = program.producer(value).op {
        value = program.producer(value).inputs[0];
    }
    value
}
