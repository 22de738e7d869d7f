//! The forward pass. The softmax runs along with the keys, and shrinks what it has summed whenever it meets a
//! larger score: Milakov and Gimelshein, "Online Normalizer Calculation for Softmax" (2018).

use std::ops::Range;

use shardwise_graph::fused::Fused;
use shardwise_graph::ops::{Attention, AttentionSizes};

use super::scores::Scorer;
use super::{Buffer, Heads, KEYS, QUERIES, sizes};
use crate::Tensor;
use crate::contract::plain::Left;
use crate::kernels::Target;
use crate::simd::Simd;
use crate::vector_math::RunningSoftmax;
use crate::work::{Context, Scratch, Task, Work};

/// Attends with one block of one head's queries in each task.
pub(super) struct Forward<S> {
    scorer: Scorer<S>,
    queries: Heads,
    values: Heads,
    y: Heads,
    /// The results behind `y`, which only a gradient needs.
    statistics: Vec<Heads>,
    /// A block's queries, transposed; a tile's values; its scores, and those in pairs; and the block's result.
    buffers: [Buffer; 5],
    scratch: Scratch,
}

pub(super) fn prepare<S: Simd>(
    target: Target<S>,
    op: &Attention,
    work: &Fused<Tensor>,
) -> Box<dyn Work> {
    let (operands, rest) =
        (Heads::of_operands(op, &work.inputs), &work.inputs[op.sequence_operands()..]);
    Box::new(Forward::new(target, op, sizes(op, &work.inputs), operands, rest, &work.outputs))
}

impl<S: Simd> Forward<S> {
    /// `rest` are the operands behind the values. Of the `results`, all but the first may be left out.
    pub fn new(
        target: Target<S>,
        op: &Attention,
        sizes: AttentionSizes,
        [queries, keys, values]: [Heads; 3],
        rest: &[Tensor],
        results: &[Tensor],
    ) -> Self {
        let mut scratch = Scratch::default();
        let shapes = [
            [sizes.width, QUERIES],
            [KEYS, values.width],
            [KEYS, QUERIES],
            [KEYS, QUERIES],
            [QUERIES, values.width.max(sizes.width)],
        ];
        Self {
            scorer: Scorer::new(target, op, sizes, keys, rest, &mut scratch),
            queries,
            values,
            y: Heads::new(&results[0], op.heads),
            statistics: results[1..].iter().map(|it| Heads::of_statistic(op, it)).collect(),
            buffers: shapes.map(|[rows, columns]| Buffer::new(&mut scratch, rows, columns)),
            scratch,
        }
    }

    /// Attends where `earlier` keys come before the first query's own.
    ///
    /// # Safety
    /// As for [`Work::run`].
    pub unsafe fn run_after(&self, context: &mut Context<'_>, earlier: usize) {
        let Scorer { s, op, sizes, .. } = self.scorer;
        let blocks = sizes.queries.div_ceil(QUERIES);
        context.parallel(sizes.samples * op.heads * blocks, |task| {
            let (head, start) = (task.index / blocks, task.index % blocks * QUERIES);
            s.enable(
                #[inline(always)]
                // SAFETY: the head and the queries exist, and no other task has them.
                || unsafe {
                    self.attend(task, head, start..sizes.queries.min(start + QUERIES), earlier)
                },
            );
        });
    }

    /// # Safety
    /// `block` is at most [`QUERIES`] queries of `head`, whose results nothing else touches.
    #[inline(always)]
    unsafe fn attend(&self, task: &Task<'_>, head: usize, block: Range<usize>, earlier: usize) {
        let Scorer { s, products, op, sizes: AttentionSizes { width, value_width, .. }, .. } =
            self.scorer;
        let ([queries, values, scores, pairs, sums], count) =
            (self.buffers.map(|it| it.of(task)), block.len());
        let mut maxima = [RunningSoftmax::<S>::NONE; QUERIES];
        let [mut totals, mut shrinks] = [[0.0; QUERIES]; 2];
        // SAFETY: the module's invariants hold. `QUERIES` is whole vectors, so a vector that starts at one of the
        // block's queries ends within its line.
        unsafe {
            // The queries are scaled where the sums will be.
            sums.load(s, self.queries.at(head, block.start), [count, width]);
            sums.scale([count, width], op.scale);
            let queries = products.transposed(queries, sums, [count, width]);
            sums.clear(count);
            for tile in self.scorer.tiles(head, block.clone(), earlier) {
                if !self.scorer.score(task, &tile, queries, scores) {
                    continue;
                }
                let (blind, seen) = (tile.blind, tile.keys.len());
                for query in (blind..count).step_by(S::LANES) {
                    let [maxima, totals, shrinks] = [&mut maxima, &mut totals, &mut shrinks]
                        .map(|it| it.as_mut_ptr().add(query));
                    let mut softmax = RunningSoftmax {
                        largest: s.load(maxima, S::LANES),
                        sum: s.load(totals, S::LANES),
                    };
                    let shrink =
                        softmax.absorb::<true>(s, scores.at(0, query), [seen, scores.pitch]);
                    s.store(maxima, softmax.largest, S::LANES);
                    s.store(totals, softmax.sum, S::LANES);
                    s.store(shrinks, shrink, S::LANES);
                }
                // The totals are of all weights, so dropout comes after them.
                if let Some(factors) = self.scorer.dropout(task, &tile) {
                    tile.multiply_each(scores, factors);
                }
                if tile.keys.start > 0 {
                    for (query, &shrink) in shrinks[..count].iter().enumerate().skip(blind) {
                        sums.from(query, 0).scale([1, value_width], shrink);
                    }
                }
                let from = self.values.at(head / op.group(), tile.keys.start);
                let values = products.right(values, from, [seen, value_width]);
                let weights =
                    products.right_of_own(pairs, scores.from(0, blind), [seen, count - blind]);
                let (operands, sizes) =
                    ((Left::Transposed(weights), values), [count - blind, seen, value_width]);
                products.multiply(sums.from(blind, 0), operands, sizes, true);
            }
            for (query, (&total, largest)) in totals[..count].iter().zip(maxima).enumerate() {
                // A query that sees no key has summed nothing.
                let total = if total == 0.0 { 1.0 } else { total };
                sums.from(query, 0).scale([1, value_width], total.recip());
                let write =
                    |to: &Heads, value: f32| *to.at(head, 0).at(0, block.start + query) = value;
                match &self.statistics[..] {
                    [log_sums] => write(log_sums, largest + total.ln()),
                    [log_sums, peaks] => {
                        write(log_sums, total.ln());
                        write(peaks, largest);
                    }
                    _ => {}
                }
            }
            sums.store(s, self.y.at(head, block.start), [count, value_width]);
        }
    }
}

impl<S: Simd> Work for Forward<S> {
    fn scratch(&self) -> Scratch {
        self.scratch
    }

    unsafe fn run(&self, context: &mut Context<'_>) {
        // SAFETY: `run_after` has the contract of this method.
        unsafe { self.run_after(context, 0) }
    }
}
