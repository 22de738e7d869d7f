//! Attention to a cache of keys and values, which the new tokens' join first.

use shardwise_graph::fused::Fused;
use shardwise_graph::ops::{Attention, AttentionSizes};

use super::forward::Forward;
use super::{Buffer, Heads, sizes};
use crate::Tensor;
use crate::contract::gemv::{dots, multiples};
use crate::kernels::Target;
use crate::simd::Simd;
use crate::vector_math::{exp, sum};
use crate::work::{Context, Scratch, Split, Task, Work, task_count};

/// This few queries would leave most lanes of a block idle, so each streams the cache by itself.
const FEW_QUERIES: usize = 3;

struct Cached<S> {
    s: S,
    op: Attention,
    sizes: AttentionSizes,
    /// The new queries, and the keys and values in the next cache.
    operands: [Heads; 3],
    /// The new keys, beside which lie the new values.
    new: Heads,
    old_cache: Tensor,
    position: Tensor,
    y: Heads,
    cache: Tensor,
    tokens: Split,
    blocks: Forward<S>,
    /// For one query: itself and then its result, and its scores.
    line: Buffer,
    scores: Buffer,
    scratch: Scratch,
}

pub(super) fn prepare<S: Simd>(
    target: Target<S>,
    op: &Attention,
    work: &Fused<Tensor>,
) -> Box<dyn Work> {
    let Target { s, threads, .. } = target;
    let [qkv, old_cache, position] = std::array::from_fn(|input| work.inputs[input].clone());
    let (cache, sizes) = (work.outputs[1].clone(), sizes(op, &work.inputs));
    let ([queries, new, _], held) =
        (Heads::of_operands(op, &work.inputs), Heads::new(&cache, 2 * op.key_heads));
    let operands = [queries, held.part(0, op.key_heads), held.part(op.key_heads, op.key_heads)];
    let blocks = Forward::new(target, op, sizes, operands, &[], &work.outputs[..1]);
    let mut scratch = blocks.scratch();
    Box::new(Cached {
        s,
        op: *op,
        sizes,
        operands,
        new,
        old_cache,
        position,
        y: Heads::new(&work.outputs[0], op.heads),
        cache,
        tokens: Split::new(qkv.ty.rows(), 1, task_count(qkv.ty.elements() / 2, threads)),
        blocks,
        line: Buffer::new(&mut scratch, 1, sizes.width),
        scores: Buffer::new(&mut scratch, 1, held.tokens),
        scratch,
    })
}

impl<S: Simd> Cached<S> {
    /// Stores the new keys and values from `position` on, if there is one.
    ///
    /// # Safety
    /// As for [`Work::run`], and they fit there.
    unsafe fn extend(&self, context: &mut Context<'_>, position: Option<usize>) {
        let (cache, capacity, columns) =
            (self.cache.matrix(), self.cache.ty.shape[1], self.cache.ty.columns());
        let length = self.sizes.queries;
        // SAFETY: both caches have one shape and are f32, and each new token has a slot of its own.
        unsafe {
            if self.old_cache.data != cache.data {
                for row in 0..self.cache.ty.rows() {
                    self.old_cache.matrix().read_row(row, cache.row(row, columns));
                }
            }
            let Some(position) = position else { return };
            context.parallel(self.tokens.parts, |task| {
                for token in self.tokens.part(task.index) {
                    let slot = token / length * capacity + position + token % length;
                    self.new.matrix.read_row(token, cache.row(slot, columns));
                }
            });
        }
    }

    /// # Safety
    /// The task's index is a head that no other task has, and the new tokens fit from `position` on.
    #[inline(always)]
    unsafe fn attend_singly(&self, task: &Task<'_>, position: usize) {
        let Self {
            s,
            op,
            sizes: AttentionSizes { width, .. },
            operands: [queries, keys, values],
            ..
        } = *self;
        let (line, scores, head) = (self.line.of(task), self.scores.of(task), task.index);
        for query in 0..self.sizes.queries {
            let seen = position + query + 1;
            // SAFETY: `seen` is at most the cache's capacity, for which `scores` is sized. `line` holds a head.
            unsafe {
                queries.at(head, query).read_row(0, line.row(0, width));
                line.scale([1, width], op.scale);
                dots(s, line, keys.at(head / op.group(), 0), scores, [1, width, seen]);
                let weights = scores.row(0, seen);
                let largest = weights.iter().fold(f32::MIN, |largest, &score| largest.max(score));
                for part in weights.chunks_mut(S::LANES) {
                    let shifted = s.sub(s.load(part.as_ptr(), part.len()), s.splat(largest));
                    s.store(part.as_mut_ptr(), exp(s, shifted), part.len());
                }
                let share = sum(s, weights).recip();
                multiples(s, scores, values.at(head / op.group(), 0), line, [1, seen, width]);
                line.scale([1, width], share);
                line.store(s, self.y.at(head, query), [1, width]);
            }
        }
    }
}

impl<S: Simd> Work for Cached<S> {
    fn scratch(&self) -> Scratch {
        self.scratch
    }

    unsafe fn run(&self, context: &mut Context<'_>) {
        // SAFETY: the position is one integer. One that the program computes is only reported after the run, so it
        // is limited here to where the new tokens fit. Each task has one head.
        unsafe {
            let last = self.cache.ty.shape[1] - self.sizes.queries;
            let given = self.position.integers()[0] as usize;
            self.extend(context, (given <= last).then_some(given));
            let position = given.min(last);
            if self.sizes.queries > FEW_QUERIES {
                return self.blocks.run_after(context, position);
            }
            context.parallel(self.sizes.samples * self.op.heads, |task| {
                self.s.enable(
                    #[inline(always)]
                    || self.attend_singly(task, position),
                );
            });
        }
    }
}
