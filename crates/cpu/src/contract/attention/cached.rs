//! Attention to a cache of keys and values, which the new tokens' join first.

use shardwise_graph::fused::Fused;

use super::forward::Blocks;
use super::{Heads, Room};
use crate::contract::stream::{dots, multiples};
use crate::simd::Simd;
use crate::vector_math::sum;
use crate::work::{Context, Scratch, Split, Task, Work, task_count};
use crate::{Tensor, math};

/// This few queries would leave most lanes of a block idle, so each streams the cache by itself.
const FEW_QUERIES: usize = 3;

struct Cached<S> {
    s: S,
    heads: Heads,
    qkv: Tensor,
    old_cache: Tensor,
    position: Tensor,
    y: Tensor,
    cache: Tensor,
    tokens: Split,
    blocks: Blocks<S>,
    /// For one query: itself and then its result, and its scores.
    line: Room,
    scores: Room,
    scratch: Scratch,
}

pub(crate) fn cached<S: Simd>(
    s: S,
    heads: usize,
    work: &Fused<Tensor>,
    threads: usize,
) -> Box<dyn Work> {
    let [qkv, old_cache, position] = std::array::from_fn(|input| work.inputs[input].clone());
    let [y, cache] = std::array::from_fn(|output| work.outputs[output].clone());
    let (heads, mut scratch) = (Heads::new(heads, &qkv), Scratch::default());
    Box::new(Cached {
        tokens: Split::new(qkv.ty.rows(), 1, task_count(qkv.ty.elements() / 2, threads)),
        blocks: Blocks::new(s, heads, work, &mut scratch),
        line: Room::new(&mut scratch, 1, heads.width),
        scores: Room::new(&mut scratch, 1, cache.ty.shape[1]),
        s,
        heads,
        qkv,
        old_cache,
        position,
        y,
        cache,
        scratch,
    })
}

impl<S: Simd> Cached<S> {
    /// Stores the new keys and values from `position` on.
    unsafe fn extend(&self, context: &mut Context<'_>, position: usize) {
        let (cache, capacity, columns) =
            (self.cache.matrix(), self.cache.ty.shape[1], self.cache.ty.columns());
        let (new, length) = (self.qkv.matrix().from(0, columns / 2), self.heads.length);
        // SAFETY: the caller's promise, and the engine has checked that the tokens fit.
        unsafe {
            if self.old_cache.data != cache.data {
                for row in 0..self.cache.ty.rows() {
                    self.old_cache.matrix().read_row(row, cache.row(row, columns));
                }
            }
            context.parallel(self.tokens.parts, |task| {
                for token in self.tokens.part(task.index) {
                    let slot = token / length * capacity + position + token % length;
                    new.read_row(token, cache.row(slot, columns));
                }
            });
        }
    }

    #[inline(always)]
    unsafe fn attend_singly(&self, task: &Task<'_>, position: usize) {
        let (&Self { s, heads, .. }, head) = (self, task.index);
        let (line, scores, scale) = (self.line.of(task), self.scores.of(task), heads.scale());
        for query in 0..heads.length {
            let seen = position + query + 1;
            // SAFETY: the caller's promise, and the rooms were sized for a head and the cache.
            unsafe {
                heads.of(&self.qkv, head, 0).read_row(query, line.row(0, heads.width));
                dots(s, line, heads.of(&self.cache, head, 0), scores, [1, heads.width, seen]);
                let weights = scores.row(0, seen);
                let largest = weights.iter().fold(f32::MIN, |largest, &score| largest.max(score));
                weights.iter_mut().for_each(|it| *it = math::exp((*it - largest) * scale));
                let share = sum(s, weights).recip();
                multiples(s, scores, heads.of(&self.cache, head, 1), line, [1, seen, heads.width]);
                line.row(0, heads.width).iter_mut().for_each(|sum| *sum *= share);
                line.store(s, heads.of(&self.y, head, 0).from(query, 0), [1, heads.width]);
            }
        }
    }
}

impl<S: Simd> Work for Cached<S> {
    fn scratch(&self) -> Scratch {
        self.scratch
    }

    unsafe fn run(&self, context: &mut Context<'_>) {
        // SAFETY: the caller's promise, and the tasks have different heads.
        unsafe {
            let position = self.position.integers()[0] as usize;
            self.extend(context, position);
            if self.heads.length > FEW_QUERIES {
                return self.blocks.run(context, (&self.cache, 2), position, None);
            }
            context.parallel(self.heads.all(), |task| {
                self.s.enable(
                    #[inline(always)]
                    || self.attend_singly(task, position),
                );
            });
        }
    }
}
