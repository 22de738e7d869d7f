//! The forward pass. The softmax runs along with the keys, and shrinks what it has summed whenever
//! it meets a larger score.

use shardwise_graph::fused::Fused;

use super::{Heads, KEYS, QUERIES, Room, blind_queries, hide_the_future};
use crate::Tensor;
use crate::contract::plain::Left;
use crate::simd::Simd;
use crate::tensor::Matrix;
use crate::vector_math::RunningSoftmax;
use crate::work::{Context, Scratch, Task, Work, chunks};

/// Attends with one block of one head's queries in each task.
pub(super) struct Blocks<S> {
    s: S,
    heads: Heads,
    qkv: Tensor,
    y: Tensor,
    /// Transposed.
    queries: Room,
    keys: Room,
    values: Room,
    scores: Room,
    sums: Room,
}

struct Forward<S> {
    blocks: Blocks<S>,
    lse: Matrix,
    scratch: Scratch,
}

pub(crate) fn forward<S: Simd>(s: S, heads: usize, work: &Fused<Tensor>) -> Box<dyn Work> {
    let mut scratch = Scratch::default();
    let blocks = Blocks::new(s, Heads::new(heads, &work.inputs[0]), work, &mut scratch);
    Box::new(Forward { blocks, lse: work.outputs[1].matrix(), scratch })
}

impl<S: Simd> Blocks<S> {
    pub fn new(s: S, heads: Heads, work: &Fused<Tensor>, scratch: &mut Scratch) -> Self {
        Self {
            s,
            heads,
            qkv: work.inputs[0].clone(),
            y: work.outputs[0].clone(),
            queries: Room::new(scratch, heads.width, QUERIES),
            keys: Room::new(scratch, KEYS, heads.width),
            values: Room::new(scratch, KEYS, heads.width),
            scores: Room::new(scratch, KEYS, QUERIES),
            sums: Room::new(scratch, QUERIES, heads.width),
        }
    }

    /// Attends to the keys and values that are the last two of the `parts` of `memory`, where
    /// `earlier` tokens come before the queries' own.
    ///
    /// # Safety
    /// As for [`Work::run`].
    pub unsafe fn run(
        &self,
        context: &mut Context<'_>,
        (memory, parts): (&Tensor, usize),
        earlier: usize,
        lse: Option<Matrix>,
    ) {
        let Self { s, heads, .. } = *self;
        let blocks = heads.length.div_ceil(QUERIES);
        context.parallel(heads.all() * blocks, |task| {
            let (head, start) = (task.index / blocks, task.index % blocks * QUERIES);
            let block = Block {
                queries: heads.of(&self.qkv, head, 0).from(start, 0),
                keys: heads.of(memory, head, parts - 2),
                values: heads.of(memory, head, parts - 1),
                y: heads.of(&self.y, head, 0).from(start, 0),
                lse: lse.map(|lse| lse.from(head, start)),
                position: earlier + start,
                count: QUERIES.min(heads.length - start),
            };
            s.enable(
                #[inline(always)]
                // SAFETY: the caller's promise, and the tasks have different queries.
                || unsafe { self.attend(task, &block) },
            );
        });
    }

    #[inline(always)]
    unsafe fn attend(&self, task: &Task<'_>, block: &Block) {
        let (&Self { s, heads, .. }, &Block { position, count, .. }) = (self, block);
        let (width, scale) = (heads.width, heads.scale());
        let [queries, keys, values, scores, sums] =
            [self.queries, self.keys, self.values, self.scores, self.sums]
                .map(|room| room.of(task));
        let mut maxima = [RunningSoftmax::<S>::NONE; QUERIES];
        let [mut totals, mut shrinks] = [[0.0; QUERIES]; 2];
        // SAFETY: the caller's promise, and the rooms were sized for whole blocks.
        unsafe {
            queries.load_transposed(s, block.queries, [count, width]);
            for seen in chunks(0..position + count, KEYS) {
                let blind = blind_queries::<S>(&seen, position);
                keys.load(s, block.keys.from(seen.start, 0), [seen.len(), width]);
                values.load(s, block.values.from(seen.start, 0), [seen.len(), width]);
                let (visible, sizes) = (scores.from(0, blind), [seen.len(), width, count - blind]);
                visible.multiply(s, Left::Rows(keys), queries.from(0, blind), sizes, false);
                hide_the_future(scores, &seen, position);
                for query in (blind..count).step_by(S::LANES) {
                    let [maxima, totals, shrinks] = [&mut maxima, &mut totals, &mut shrinks]
                        .map(|it| it.as_mut_ptr().add(query));
                    let mut softmax = RunningSoftmax {
                        largest: s.load(maxima, S::LANES),
                        sum: s.load(totals, S::LANES),
                    };
                    let shrink = softmax.absorb::<true>(
                        s,
                        scores.at(0, query),
                        [seen.len(), scores.pitch],
                        s.splat(scale),
                    );
                    s.store(maxima, softmax.largest, S::LANES);
                    s.store(totals, softmax.sum, S::LANES);
                    s.store(shrinks, shrink, S::LANES);
                }
                if seen.start > 0 {
                    for (query, &shrink) in shrinks[..count].iter().enumerate().skip(blind) {
                        sums.row(query, width).iter_mut().for_each(|sum| *sum *= shrink);
                    }
                }
                let sizes = [count - blind, seen.len(), width];
                sums.from(blind, 0).multiply(
                    s,
                    Left::Transposed(visible),
                    values,
                    sizes,
                    seen.start > 0,
                );
            }
            for (query, (total, largest)) in totals[..count].iter().zip(maxima).enumerate() {
                let share = total.recip();
                sums.row(query, width).iter_mut().for_each(|sum| *sum *= share);
                if let Some(lse) = block.lse {
                    *lse.at(0, query) = largest * scale + total.ln();
                }
            }
            sums.store(s, block.y, [count, width]);
        }
    }
}

/// Some queries of one head with their results, and all its keys and values.
struct Block {
    queries: Matrix,
    keys: Matrix,
    values: Matrix,
    y: Matrix,
    lse: Option<Matrix>,
    /// The last key that the first query sees.
    position: usize,
    count: usize,
}

impl<S: Simd> Work for Forward<S> {
    fn scratch(&self) -> Scratch {
        self.scratch
    }

    unsafe fn run(&self, context: &mut Context<'_>) {
        // SAFETY: the caller's promise.
        unsafe { self.blocks.run(context, (&self.blocks.qkv, 3), 0, Some(self.lse)) }
    }
}
