//! The composites that have a kernel. Any other runs as its decomposition.

use shardwise_graph::TensorType;
use shardwise_graph::fused::{Fused, Support};
use shardwise_graph::ops::{
    Attention, AttentionGradient, CachedAttention, Composite, Conv, LayerNorm, LayerNormGradient,
    Op, OutputLoss, Pool, PoolGradient,
};

use super::Lowering;
use crate::launch::Tensor;

/// A composite's kernel.
pub(super) trait Lower {
    /// What the kernel takes on besides the op, or none if it does not cover this form of the op.
    fn support(&self, _operands: &[&TensorType]) -> Option<Support> {
        Some(Support::ALONE)
    }

    /// Adds the launches of `work`, which has this op as its head.
    fn lower(&self, gpu: &mut Lowering, work: &Fused<Tensor>);
}

/// The kernel for `op`.
pub(super) fn find(op: &Op) -> Option<&dyn Lower> {
    fn entry<C: Composite + Lower>(op: &Op) -> Option<&dyn Lower> {
        Some(op.get::<C>()?)
    }
    let registry = [
        entry::<Attention>,
        entry::<AttentionGradient>,
        entry::<CachedAttention>,
        entry::<Conv>,
        entry::<LayerNorm>,
        entry::<LayerNormGradient>,
        entry::<OutputLoss>,
        entry::<Pool>,
        entry::<PoolGradient>,
    ];
    registry.iter().find_map(|entry| entry(op))
}
