//! Attention, for a block of queries against a block of keys at a time, so that the scores are never stored:
//! Dao, Fu, Ermon, Rudra and Ré, "FlashAttention" (2022).
//!
//! Scores lie as `[key][query]`, so the softmax works on each lane alone. It is f32 in any precision.
//! Heads are counted over all samples, so query head `h` reads key head `h / group`.
//!
//! The `unsafe` code of this module rests on two invariants. [`Attention::sizes`] has checked that each tensor
//! has the heads, tokens and widths that are read from it, and [`Work::run`] requires that the tensors are
//! alive. Each [`Buffer`] is sized for a whole block, and only its own thread has it.

mod backward;
mod cached;
mod forward;
mod products;
mod scores;

use shardwise_graph::TensorType;
use shardwise_graph::fused::{Fused, Support};
use shardwise_graph::ops::{Attention, AttentionGradient, AttentionSizes, CachedAttention};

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

/// Where the heads lie in a tensor `[n, tokens, heads · width]`, which may have further channels.
#[derive(Clone, Copy, Debug)]
struct Heads {
    matrix: Matrix,
    tokens: usize,
    heads: usize,
    width: usize,
}

impl Heads {
    /// The heads that fill a tensor's channels.
    fn new(tensor: &Tensor, heads: usize) -> Self {
        let (tokens, width) = (tensor.ty.shape[1], tensor.ty.columns() / heads);
        Self { matrix: tensor.matrix(), tokens, heads, width }
    }

    /// The queries, keys and values at the start of `tensors`, or their gradients.
    fn of_operands(op: &Attention, tensors: &[Tensor]) -> [Self; 3] {
        if !op.packed {
            let heads = [op.heads, op.key_heads, op.key_heads];
            return std::array::from_fn(|index| Self::new(&tensors[index], heads[index]));
        }
        let all = Self::new(&tensors[0], op.heads + 2 * op.key_heads);
        let [keys, values] =
            [0, op.key_heads].map(|before| all.part(op.heads + before, op.key_heads));
        [all.part(0, op.heads), keys, values]
    }

    /// A result `[n, key_heads, group · t]`, in which a head is one row of `t` numbers.
    fn of_statistic(op: &Attention, tensor: &Tensor) -> Self {
        Self { tokens: 1, ..Self::new(tensor, op.group()) }
    }

    /// Of each sample, `heads` heads from number `first` on.
    fn part(self, first: usize, heads: usize) -> Self {
        Self { matrix: self.matrix.from(0, first * self.width), heads, ..self }
    }

    /// The rows of `head` from `token` on.
    fn at(&self, head: usize, token: usize) -> Matrix {
        self.matrix.from(head / self.heads * self.tokens + token, head % self.heads * self.width)
    }
}

/// The sizes of `op`, whose operands start `tensors`.
fn sizes(op: &Attention, tensors: &[Tensor]) -> AttentionSizes {
    let types: Vec<_> = tensors.iter().map(|tensor| &tensor.ty).collect();
    op.sizes(&types).expect("they were checked when the op was recorded")
}

/// Scratch memory for a [`Plain`] matrix in each thread.
#[derive(Clone, Copy, Debug)]
struct Buffer {
    region: ThreadRegion,
    pitch: usize,
}

impl Buffer {
    fn new(scratch: &mut Scratch, rows: usize, columns: usize) -> Self {
        let pitch = columns.next_multiple_of(MAX_LANES);
        Self { region: scratch.per_thread(rows.next_multiple_of(2) * pitch), pitch }
    }

    #[inline(always)]
    fn of(self, task: &Task<'_>) -> Plain {
        Plain { first: task.own(self.region), pitch: self.pitch }
    }
}

impl HasKernel for Attention {
    fn support(&self, _: &[&TensorType]) -> Option<Support> {
        Some(Support::ALONE)
    }

    fn prepare<S: Simd>(&self, target: Target<S>, work: &Fused<Tensor>) -> Box<dyn Work> {
        forward::prepare(target, self, work)
    }
}

impl HasKernel for AttentionGradient {
    fn support(&self, _: &[&TensorType]) -> Option<Support> {
        Some(Support::ALONE)
    }

    fn prepare<S: Simd>(&self, target: Target<S>, work: &Fused<Tensor>) -> Box<dyn Work> {
        backward::prepare(target, self, work)
    }
}

impl HasKernel for CachedAttention {
    fn support(&self, _: &[&TensorType]) -> Option<Support> {
        Some(Support::ALONE)
    }

    fn prepare<S: Simd>(&self, target: Target<S>, work: &Fused<Tensor>) -> Box<dyn Work> {
        cached::prepare(target, &self.0, work)
    }
}
