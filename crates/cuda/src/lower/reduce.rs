//! Sums and maxima along neighbouring axes.

use shardwise_graph::DType;
use shardwise_graph::ops::{Reduce, ReduceKind};

use super::{Lowering, THREADS};
use crate::launch::{Instance, Tensor};

/// The loads that a thread has under way.
const IN_FLIGHT: usize = 4;
const BLOCKS_PER_MULTIPROCESSOR: usize = 8;

impl Lowering {
    pub(super) fn reduce(&mut self, Reduce { kind, axes }: &Reduce, from: &Tensor, to: &Tensor) {
        let (results, length) = (to.elements(), from.elements() / to.elements());
        let inner: usize = from.shape[axes.end..].iter().product();
        let side_by_side = inner.next_power_of_two().min(32);
        let members = length.div_ceil(IN_FLIGHT).next_power_of_two().min(THREADS / side_by_side);
        let blocks = results.div_ceil(THREADS / members);
        // Few results of long sums would leave most of the GPU idle.
        let wanted = BLOCKS_PER_MULTIPROCESSOR * self.target.multiprocessors / blocks;
        let pieces = wanted.min(length / (4 * IN_FLIGHT * members)).max(1);

        let parts = (pieces > 1).then(|| self.temporary(DType::F32, &[pieces, results]));
        let written = parts.as_ref().unwrap_or(to);
        let function = if *kind == ReduceKind::Sum { "Add" } else { "Max" };
        let instance = Instance::new(format!("Reduce<{function}, {}>", from.element()))
            .reads_rows(from)
            .integers([from.columns()])
            .writes_rows(written)
            .integers([
                written.columns(),
                results,
                length,
                inner,
                members,
                length.div_ceil(pieces),
            ]);
        self.kernel("reduce.cuh", instance, [blocks, pieces]);
        if let Some(parts) = parts {
            self.reduce(&Reduce { kind: *kind, axes: 0..1 }, &parts, to);
        }
    }
}
