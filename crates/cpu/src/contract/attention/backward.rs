//! The backward pass, which computes each block of scores again. A task takes a whole head, so the
//! gradients of its keys and values are summed in one order.

use std::ops::Range;

use shardwise_graph::fused::Fused;

use super::{Heads, KEYS, QUERIES, Room, blind_queries, hide_the_future};
use crate::Tensor;
use crate::contract::plain::Left;
use crate::simd::Simd;
use crate::vector_math::{dot, exp};
use crate::work::{Context, Scratch, Task, Work, chunks};

struct Backward<S> {
    s: S,
    heads: Heads,
    dy: Tensor,
    qkv: Tensor,
    y: Tensor,
    lse: Tensor,
    dqkv: Tensor,
    /// A block's queries, their `dy` and their gradient.
    by_query: [Room; 3],
    /// The first two of those, transposed.
    transposed: [Room; 2],
    /// A block's keys and values.
    by_key: [Room; 2],
    /// The softmax's weights, and the scores' gradient.
    by_pair: [Room; 2],
    /// The gradients of all keys and values.
    whole: [Room; 2],
    scratch: Scratch,
}

pub(crate) fn backward<S: Simd>(s: S, heads: usize, work: &Fused<Tensor>) -> Box<dyn Work> {
    let [dy, qkv, y, lse] = std::array::from_fn(|input| work.inputs[input].clone());
    let (heads, mut scratch) = (Heads::new(heads, &qkv), Scratch::default());
    Box::new(Backward {
        s,
        heads,
        dy,
        qkv,
        y,
        lse,
        dqkv: work.outputs[0].clone(),
        by_query: [(); 3].map(|()| Room::new(&mut scratch, QUERIES, heads.width)),
        transposed: [(); 2].map(|()| Room::new(&mut scratch, heads.width, QUERIES)),
        by_key: [(); 2].map(|()| Room::new(&mut scratch, KEYS, heads.width)),
        by_pair: [(); 2].map(|()| Room::new(&mut scratch, KEYS, QUERIES)),
        whole: [(); 2].map(|()| Room::new(&mut scratch, heads.length, heads.width)),
        scratch,
    })
}

impl<S: Simd> Backward<S> {
    #[inline(always)]
    unsafe fn head(&self, task: &Task<'_>) {
        let (&Self { s, heads, .. }, whole) = (self, self.whole.map(|room| room.of(task)));
        // SAFETY: the caller's promise, and the rooms were sized for the whole sequence.
        unsafe {
            for sums in whole {
                sums.row(0, heads.length * sums.pitch).fill(0.0);
            }
            for queries in chunks(0..heads.length, QUERIES) {
                self.block(task, queries);
            }
            for (part, sums) in [1, 2].into_iter().zip(whole) {
                sums.store(s, heads.of(&self.dqkv, task.index, part), [heads.length, heads.width]);
            }
        }
    }

    /// Writes the gradient of some queries, and adds their share to those of the keys and values.
    #[inline(always)]
    unsafe fn block(&self, task: &Task<'_>, range: Range<usize>) {
        let (&Self { s, heads, .. }, head) = (self, task.index);
        let (position, count, width) = (range.start, range.len(), heads.width);
        let [queries, dy, dqueries] = self.by_query.map(|room| room.of(task));
        let [[queries_across, dy_across], [keys, values], [weights, dscores], [dkeys, dvalues]] =
            [self.transposed, self.by_key, self.by_pair, self.whole]
                .map(|it| it.map(|room| room.of(task)));
        let own = |tensor: &Tensor| heads.of(tensor, head, 0).from(position, 0);
        let ([mut lse, mut expected], scale) = ([[0.0; QUERIES]; 2], s.splat(heads.scale()));
        // SAFETY: the caller's promise, and the rooms were sized for whole blocks.
        unsafe {
            for (from, rows, across) in
                [(&self.qkv, queries, queries_across), (&self.dy, dy, dy_across)]
            {
                rows.load(s, own(from), [count, width]);
                across.load_transposed(s, own(from), [count, width]);
            }
            self.lse.matrix().from(0, position).read_row(head, &mut lse[..count]);
            // The weighted mean of the weights' gradients is `dy · y`.
            dqueries.load(s, own(&self.y), [count, width]);
            for (query, expected) in expected[..count].iter_mut().enumerate() {
                *expected = dot(s, dy.row(query, width), dqueries.row(query, width));
            }
            for seen in chunks(0..range.end, KEYS) {
                let blind = blind_queries::<S>(&seen, position);
                let [visible, dvisible] = [weights, dscores].map(|it| it.from(0, blind));
                for (part, rows, across, product) in
                    [(1, keys, queries_across, visible), (2, values, dy_across, dvisible)]
                {
                    rows.load(
                        s,
                        heads.of(&self.qkv, head, part).from(seen.start, 0),
                        [seen.len(), width],
                    );
                    product.multiply(
                        s,
                        Left::Rows(rows),
                        across.from(0, blind),
                        [seen.len(), width, count - blind],
                        false,
                    );
                }
                hide_the_future(weights, &seen, position);
                for query in (blind..count).step_by(S::LANES) {
                    let minus_lse = s.sub(s.zero(), s.load(lse.as_ptr().add(query), S::LANES));
                    let expected = s.load(expected.as_ptr().add(query), S::LANES);
                    for key in 0..seen.len() {
                        let (score, dweight) = (weights.at(key, query), dscores.at(key, query));
                        let weight = exp(s, s.mul_add(s.load(score, S::LANES), scale, minus_lse));
                        let excess = s.sub(s.load(dweight, S::LANES), expected);
                        s.store(score, weight, S::LANES);
                        s.store(dweight, s.mul(s.mul(weight, scale), excess), S::LANES);
                    }
                }
                for (sums, a, b) in [(dvalues, visible, dy), (dkeys, dvisible, queries)] {
                    let sizes = [seen.len(), count - blind, width];
                    sums.from(seen.start, 0).multiply(
                        s,
                        Left::Rows(a),
                        b.from(blind, 0),
                        sizes,
                        true,
                    );
                }
                let sizes = [count - blind, seen.len(), width];
                dqueries.from(blind, 0).multiply(
                    s,
                    Left::Transposed(dvisible),
                    keys,
                    sizes,
                    seen.start > 0,
                );
            }
            dqueries.store(s, own(&self.dqkv), [count, width]);
        }
    }
}

impl<S: Simd> Work for Backward<S> {
    fn scratch(&self) -> Scratch {
        self.scratch
    }

    unsafe fn run(&self, context: &mut Context<'_>) {
        context.parallel(self.heads.all(), |task| {
            self.s.enable(
                #[inline(always)]
                // SAFETY: the caller's promise, and the tasks have different heads.
                || unsafe { self.head(task) },
            );
        });
    }
}
