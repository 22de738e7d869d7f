//! Keeps the copies of a state or an output equal, bit for bit.
//!
//! Workers that repeat a computation may round it differently: their programs differ, and so what
//! fuses into one multiply-add, or the order of a sum. The copies of a weight would then drift apart.
//! So whatever outlives a run, and could differ, is taken from its first holder.

use shardwise_graph::DType;
use shardwise_graph::ops::{Linearity, ReduceKind, Role};

use super::Strategy;
use super::forms::{Splitter, Task, Work};

impl Splitter<'_, '_> {
    /// A form like `form`, whose copies are surely the same bits.
    pub(super) fn agreed(&mut self, form: usize) -> usize {
        // Then all workers have the same program.
        let shares = &self.split.shares;
        if self.split.strategy == Strategy::default()
            && shares.iter().all(|&share| share == shares[0])
        {
            return form;
        }
        self.judge_new_forms();
        if self.agrees[form] {
            return form;
        }
        let (value, wanted) = (self.forms[form].value, self.forms[form].sharding.clone());
        let serves = |&it: &usize| self.agrees[it] && self.forms[it].sharding == wanted;
        if let Some(earlier) = self.homes[value.0].iter().copied().find(serves) {
            return earlier;
        }
        if wanted.is_replicated(self.shape(value)) && self.program.ty(value).dtype == DType::F32 {
            // As a sum to which only one worker adds, it can travel in a bucket of gradients.
            let partial = self.as_partial(form, &wanted.as_partial(ReduceKind::Sum));
            return self.derive(Work::AllReduce { feedback: None }, partial, wanted);
        }
        let keep = Work::AsPartial { counts: vec![true; self.workers()].into() };
        let first = self.derive(keep, form, wanted.without_copies());
        self.derive(Work::Route, first, wanted)
    }

    /// Extends `agrees` to the forms that were added since the last call.
    fn judge_new_forms(&mut self) {
        let known = self.agrees.len();
        self.agrees.resize(self.forms.len(), true);
        let first = self.tasks.partition_point(|task| task.results[0] < known);
        for Task { work, operands, results } in &self.tasks[first..] {
            let follows = || operands.iter().all(|&form| self.agrees[form]);
            let agrees = match work {
                Work::AllReduce { .. } => true,
                Work::PoolMoments { .. } => false,
                Work::Route | Work::AsPartial { .. } => follows(),
                Work::Compute { node, .. } => {
                    operands.is_empty() || (rounds_alike(self.prepared.roles[*node]) && follows())
                }
            };
            for &form in results {
                self.agrees[form] = agrees || !self.forms[form].sharding.has_copies();
            }
        }
    }
}

/// Whether an op gives the same bits however it is fused. One that adds may not.
fn rounds_alike(role: Role) -> bool {
    use Role::*;
    match role {
        Elementwise(linearity) => linearity != Linearity::Joint,
        Reshape | View | Reorder | Join | Update { .. } => true,
        Plain
        | Product(_)
        | OutputLayer(_)
        | Convolution { .. }
        | Lookup
        | Attention { .. }
        | Pool
        | SampleNorm
        | Statistics
        | ChannelNorm => false,
    }
}
