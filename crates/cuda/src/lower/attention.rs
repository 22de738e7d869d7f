//! Causal attention.

use shardwise_graph::fused::Fused;

use super::Lowering;
use crate::launch::Tensor;

impl Lowering {
    pub(super) fn attention(&mut self, _heads: usize, _work: &Fused<Tensor>) {
        unimplemented!()
    }

    pub(super) fn attention_gradient(&mut self, _heads: usize, _work: &Fused<Tensor>) {
        unimplemented!()
    }

    pub(super) fn cached_attention(&mut self, _heads: usize, _work: &Fused<Tensor>) {
        unimplemented!()
    }
}
