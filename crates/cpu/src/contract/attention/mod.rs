//! Causal attention, for a block of queries against a block of keys at a time.
//!
//! Scores lie as `[key][query]`, so the softmax works on each lane alone. The products are f32 in
//! any precision: they are a small share of a transformer's.

mod backward;
mod cached;
mod forward;

use std::ops::Range;

use shardwise_graph::TensorType;
use shardwise_graph::fused::{Fused, Support};
use shardwise_graph::ops::{Attention, AttentionGradient, CachedAttention};

use self::{backward::backward, cached::cached, forward::forward};
use super::plain::Plain;
use crate::Tensor;
use crate::kernels::{HasKernel, Target};
use crate::simd::{MAX_LANES, Simd};
use crate::tensor::Matrix;
use crate::work::{Scratch, Task, ThreadRegion, Work};

/// The queries of a block: whole vectors.
const QUERIES: usize = 64;
/// The keys of a block: whole tiles.
const KEYS: usize = 48;

/// The sizes of an attention.
#[derive(Clone, Copy, Debug)]
struct Heads {
    samples: usize,
    /// The tokens of each sample.
    length: usize,
    count: usize,
    /// The channels of each head.
    width: usize,
}

/// Room for a [`Plain`] matrix in each thread.
#[derive(Clone, Copy, Debug)]
struct Room {
    region: ThreadRegion,
    pitch: usize,
}

impl Heads {
    fn new(count: usize, qkv: &Tensor) -> Self {
        let shape = &qkv.ty.shape;
        Self { samples: shape[0], length: shape[1], count, width: shape[2] / 3 / count }
    }

    /// The number of heads in all samples.
    fn all(&self) -> usize {
        self.samples * self.count
    }

    fn scale(&self) -> f32 {
        1.0 / (self.width as f32).sqrt()
    }

    /// The channels of `head`, counted over all samples, in a tensor `[n, tokens, parts · c]`.
    fn of(&self, tensor: &Tensor, head: usize, part: usize) -> Matrix {
        let column = (part * self.count + head % self.count) * self.width;
        tensor.matrix().from(head / self.count * tensor.ty.shape[1], column)
    }
}

impl Room {
    fn new(scratch: &mut Scratch, rows: usize, columns: usize) -> Self {
        let pitch = columns.next_multiple_of(MAX_LANES);
        Self { region: scratch.per_thread(rows.next_multiple_of(2) * pitch), pitch }
    }

    #[inline(always)]
    fn of(self, task: &Task<'_>) -> Plain {
        Plain { first: task.own(self.region), pitch: self.pitch }
    }
}

/// Of the queries from `position` on, how many whole vectors' worth see none of `keys`.
#[inline(always)]
fn blind_queries<S: Simd>(keys: &Range<usize>, position: usize) -> usize {
    keys.start.saturating_sub(position) / S::LANES * S::LANES
}

/// Makes each key's score −∞ for the queries before it. The first query is at `position`.
///
/// # Safety
/// `scores` has these keys, and a query at the last of them.
#[inline(always)]
unsafe fn hide_the_future(scores: Plain, keys: &Range<usize>, position: usize) {
    for key in keys.start.max(position)..keys.end {
        // SAFETY: the caller's promise.
        unsafe { scores.row(key - keys.start, key - position).fill(f32::NEG_INFINITY) };
    }
}

impl HasKernel for Attention {
    fn support(&self, _: &[&TensorType]) -> Option<Support> {
        Some(Support::ALONE)
    }

    fn prepare<S: Simd>(&self, target: Target<S>, work: &Fused<Tensor>) -> Box<dyn Work> {
        forward(target.s, self.heads, work)
    }
}

impl HasKernel for AttentionGradient {
    fn support(&self, _: &[&TensorType]) -> Option<Support> {
        Some(Support::ALONE)
    }

    fn prepare<S: Simd>(&self, target: Target<S>, work: &Fused<Tensor>) -> Box<dyn Work> {
        backward(target.s, self.heads, work)
    }
}

impl HasKernel for CachedAttention {
    fn support(&self, _: &[&TensorType]) -> Option<Support> {
        Some(Support::ALONE)
    }

    fn prepare<S: Simd>(&self, target: Target<S>, work: &Fused<Tensor>) -> Box<dyn Work> {
        cached(target.s, self.heads, work, target.threads)
    }
}
