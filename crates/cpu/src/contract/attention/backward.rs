//! The backward pass, which computes each tile of scores again.
//!
//! With `P` for the softmax's weights and `D` for dropout's factors, the scores' gradient is
//! `P · (D · (dy vᵀ) − dy · y)`. A task takes a whole head of keys with all the queries that read it, so the
//! gradients of its keys and values are summed in one order. Where such heads are too few for the threads,
//! several tasks share each, and their sums are then added in order.

use std::ops::Range;

use shardwise_graph::fused::Fused;
use shardwise_graph::ops::{AttentionGradient, AttentionSizes};

use super::scores::{Scorer, Tile};
use super::{Buffer, Heads, KEYS, QUERIES, sizes};
use crate::Tensor;
use crate::contract::plain::{Left, Plain};
use crate::kernels::Target;
use crate::simd::{Interleaved, MAX_LANES, Simd};
use crate::tensor::Matrix;
use crate::vector_math::{dot, exp};
use crate::work::{Context, Scratch, SharedRegion, Task, ThreadRegion, Work, balanced_parts};

/// The sums of all shares are held at once, but no more than so many for each thread.
const MOST_SUMS: usize = 4;
/// What it takes to clear a share's sums and to add them up, in blocks of queries.
const SHARING: f64 = 0.5;

struct Backward<S> {
    scorer: Scorer<S>,
    queries: Heads,
    values: Heads,
    dy: Heads,
    y: Heads,
    /// The forward results behind `y`. A weight is the exponential of its score less each of them.
    statistics: Vec<Heads>,
    /// Those for the queries, the keys and the values.
    gradients: [Heads; 3],
    dscores: Option<Heads>,
    /// The tasks for each head of keys.
    shares: usize,
    /// A task's sums for all its keys and then all its values. They are in its thread unless it shares its head.
    sums: (ThreadRegion, SharedRegion),
    /// A block's queries, their `dy` and their gradient.
    by_query: [Buffer; 3],
    /// The first two of those, transposed, and in pairs of queries.
    transposed: [Buffer; 2],
    paired: [Buffer; 2],
    /// A tile's values, its weights, its scores' gradient, and either of the last two in pairs.
    by_key: [Buffer; 4],
    scratch: Scratch,
}

/// The pitches of the sums for a head's keys and for its values, and the words that both take. Like any
/// [`Plain`], each has an even number of rows.
fn layout_of_sums(sizes: AttentionSizes) -> ([usize; 2], usize) {
    let pitches = [sizes.width, sizes.value_width].map(|it| it.next_multiple_of(MAX_LANES));
    (pitches, sizes.keys.next_multiple_of(2) * (pitches[0] + pitches[1]))
}

pub(super) fn prepare<S: Simd>(
    target: Target<S>,
    op: &AttentionGradient,
    work: &Fused<Tensor>,
) -> Box<dyn Work> {
    let ([sequences, results, rest], forward) = (op.operands(&work.inputs), &op.forward);
    let (sizes, [queries, keys, values]) =
        (sizes(forward, sequences), Heads::of_operands(forward, sequences));
    let (key_heads, (_, words)) = (sizes.samples * forward.key_heads, layout_of_sums(sizes));
    let blocks = forward.group() * sizes.queries.div_ceil(QUERIES);
    let most = blocks.min(MOST_SUMS * target.threads / key_heads);
    let shares = balanced_parts(1..=most, key_heads, target.threads, SHARING / blocks as f64);
    let mut scratch = Scratch::default();
    let [own, shared] = if shares == 1 { [words, 0] } else { [0, key_heads * shares * words] };
    let sums = (scratch.per_thread(own), scratch.shared(shared));
    let scorer = Scorer::new(target, forward, sizes, keys, rest, &mut scratch);
    let mut buffer = |[rows, columns]: [usize; 2]| Buffer::new(&mut scratch, rows, columns);
    let (width, value_width) = (sizes.width, sizes.value_width);
    let dscores = |it: &Tensor| Heads {
        matrix: it.matrix(),
        tokens: sizes.queries,
        heads: 1,
        width: sizes.keys,
    };
    Box::new(Backward {
        scorer,
        queries,
        values,
        dy: Heads::new(&work.inputs[0], forward.heads),
        y: Heads::new(&results[0], forward.heads),
        statistics: results[1..].iter().map(|it| Heads::of_statistic(forward, it)).collect(),
        gradients: Heads::of_operands(forward, &work.outputs),
        dscores: work.outputs.get(sequences.len()).map(dscores),
        shares,
        sums,
        by_query: [[QUERIES, width], [QUERIES, value_width], [QUERIES, width.max(value_width)]]
            .map(&mut buffer),
        transposed: [[width, QUERIES], [value_width, QUERIES]].map(&mut buffer),
        paired: [[QUERIES / 2, width], [QUERIES / 2, value_width]].map(&mut buffer),
        by_key: [[KEYS, value_width], [KEYS, QUERIES], [KEYS, QUERIES], [KEYS, QUERIES]]
            .map(&mut buffer),
        scratch,
    })
}

impl<S: Simd> Backward<S> {
    /// The sums for the keys and for the values of the task numbered `index`, as `task` finds them.
    fn sums(&self, task: &Task<'_>, index: usize) -> [Plain; 2] {
        let ([for_keys, for_values], words) = layout_of_sums(self.scorer.sizes);
        let first = match self.shares {
            1 => task.own(self.sums.0),
            _ => task.shared(self.sums.1).wrapping_add(index * words),
        };
        let keys = Plain { first, pitch: for_keys };
        [
            keys,
            Plain {
                first: keys.at(self.scorer.sizes.keys.next_multiple_of(2), 0),
                pitch: for_values,
            },
        ]
    }

    /// Takes a share of the queries that read one head of keys. Their blocks are dealt out to and fro, which evens
    /// out causal work.
    ///
    /// # Safety
    /// The task's index is below the heads of keys times the shares.
    #[inline(always)]
    unsafe fn share(&self, task: &Task<'_>) {
        let Scorer { op, sizes, .. } = self.scorer;
        let (key_head, blocks) = (task.index / self.shares, sizes.queries.div_ceil(QUERIES));
        let sums = self.sums(task, task.index);
        // SAFETY: the sums have a row for each key and are this task's alone, and so is each of its blocks.
        unsafe {
            sums.iter().for_each(|it| it.clear(sizes.keys.next_multiple_of(2)));
            let turns = [task.index % self.shares, 2 * self.shares - 1 - task.index % self.shares];
            for block in
                (0..op.group() * blocks).filter(|it| turns.contains(&(it % (2 * self.shares))))
            {
                let (head, start) =
                    (key_head * op.group() + block / blocks, block % blocks * QUERIES);
                self.block(task, head, start..sizes.queries.min(start + QUERIES), sums);
            }
            // Products write their rows in pairs, which may spill into the first key that no query sees.
            if op.causal && sizes.queries < sizes.keys {
                sums.iter().for_each(|it| it.from(sizes.queries, 0).clear(1));
            }
            if self.shares == 1 {
                self.finish(task, key_head);
            }
        }
    }

    /// Adds up the shares of a head of keys, and writes its two gradients.
    ///
    /// # Safety
    /// All those shares have ended, and nothing else finishes this head.
    unsafe fn finish(&self, task: &Task<'_>, key_head: usize) {
        let (Scorer { s, sizes, .. }, first) = (&self.scorer, key_head * self.shares);
        let (totals, (_, words)) = (self.sums(task, first), layout_of_sums(*sizes));
        // SAFETY: each share's two sums are `words` in a row, and apart from every other share's.
        unsafe {
            for share in first + 1..first + self.shares {
                let terms = self.sums(task, share)[0].row(0, words);
                totals[0]
                    .row(0, words)
                    .iter_mut()
                    .zip(terms)
                    .for_each(|(total, term)| *total += *term);
            }
            for (total, to) in totals.into_iter().zip(&self.gradients[1..]) {
                total.store(*s, to.at(key_head, 0), [sizes.keys, to.width]);
            }
        }
    }

    /// Writes the gradient of some queries, and adds their share to the sums for the keys and the values.
    ///
    /// # Safety
    /// `block` is at most [`QUERIES`] queries of `head`. Nothing else touches their gradients or the sums.
    #[inline(always)]
    unsafe fn block(
        &self,
        task: &Task<'_>,
        head: usize,
        block: Range<usize>,
        [dkeys, dvalues]: [Plain; 2],
    ) {
        let Scorer {
            s,
            products,
            op,
            sizes: AttentionSizes { width, value_width, keys: all_keys, .. },
            ..
        } = self.scorer;
        let [queries, dy, dqueries] = self.by_query.map(|it| it.of(task));
        let [values, weights, dscores, pairs] = self.by_key.map(|it| it.of(task));
        let count = block.len();
        let [mut log_sums, mut peaks, mut expected] = [[0.0; QUERIES]; 3];
        let own = |heads: &Heads| heads.at(head, block.start);
        // SAFETY: the module's invariants hold. `QUERIES` is whole vectors, so a vector that starts at one of the
        // block's queries ends within its line.
        unsafe {
            queries.load(s, own(&self.queries), [count, width]);
            queries.scale([count, width], op.scale);
            dy.load(s, own(&self.dy), [count, value_width]);
            let [(queries_across, queries_down), (dy_across, dy_down)] =
                [(0, queries, width), (1, dy, value_width)].map(|(which, rows, width)| {
                    let (across, down) =
                        (self.transposed[which].of(task), self.paired[which].of(task));
                    let sizes = [count, width];
                    (
                        products.transposed(across, rows, sizes),
                        products.right_of_own(down, rows, sizes),
                    )
                });
            for (from, line) in self.statistics.iter().zip([&mut log_sums, &mut peaks]) {
                from.at(head, 0).read(block.start, 1, &mut line[..count]);
            }
            // The weighted mean of the weights' gradients is `dy · y`.
            dqueries.load(s, own(&self.y), [count, value_width]);
            for (query, expected) in expected[..count].iter_mut().enumerate() {
                *expected = dot(s, dy.row(query, value_width), dqueries.row(query, value_width));
            }
            dqueries.clear(count);
            let all_dscores = self.dscores.as_ref().map(own);
            if let Some(all) = all_dscores {
                (0..count).for_each(|query| all.row(query, all_keys).fill(0.0));
            }
            for tile in self.scorer.tiles(head, block.clone(), 0) {
                if !self.scorer.score(task, &tile, queries_across, weights) {
                    continue;
                }
                let (blind, seen) = (tile.blind, tile.keys.len());
                let [visible, dvisible] = [weights, dscores].map(|it| it.from(0, blind));
                let from = self.values.at(head / op.group(), tile.keys.start);
                let operands =
                    (products.left(values, from, [seen, value_width]), dy_across.from(0, blind));
                products.multiply(dvisible, operands, [seen, value_width, count - blind], false);
                let dropout = self.scorer.dropout(task, &tile);
                if let Some(factors) = dropout {
                    tile.multiply_each(dscores, factors);
                }
                for query in (blind..count).step_by(S::LANES) {
                    let log_sum = s.load(log_sums.as_ptr().add(query), S::LANES);
                    let peak = s.load(peaks.as_ptr().add(query), S::LANES);
                    let expected = s.load(expected.as_ptr().add(query), S::LANES);
                    Interleaved(s).map(
                        seen,
                        #[inline(always)]
                        |key| s.sub(s.sub(s.load(weights.at(key, query), S::LANES), peak), log_sum),
                        #[expect(
                            clippy::redundant_closure,
                            reason = "a bare function is not inlined"
                        )]
                        #[inline(always)]
                        |s, x| exp(s, x),
                        #[inline(always)]
                        |key, weight| {
                            let (score, dweight) = (weights.at(key, query), dscores.at(key, query));
                            let excess = s.sub(s.load(dweight, S::LANES), expected);
                            s.store(score, weight, S::LANES);
                            s.store(dweight, s.mul(weight, excess), S::LANES);
                        },
                    );
                }
                if let Some(factors) = dropout {
                    tile.multiply_each(weights, factors);
                }
                if let Some(all) = all_dscores {
                    store_transposed(&tile, dscores, all);
                }
                for (sums, a, b, width) in [
                    (dvalues, visible, dy_down, value_width),
                    (dkeys, dvisible, queries_down, width),
                ] {
                    let a = products.left(pairs, a.matrix(), [seen, count - blind]);
                    let (operands, sizes) =
                        ((a, b.from(products.words(blind), 0)), [seen, count - blind, width]);
                    products.multiply(sums.from(tile.keys.start, 0), operands, sizes, true);
                }
                let a = products.right_of_own(pairs, dvisible, [seen, count - blind]);
                let (spare, from) = (self.scorer.tile_keys.of(task), self.scorer.keys_of(&tile));
                let operands = (Left::Transposed(a), products.right(spare, from, [seen, width]));
                products.multiply(
                    dqueries.from(blind, 0),
                    operands,
                    [count - blind, seen, width],
                    true,
                );
            }
            dqueries.scale([count, width], op.scale);
            dqueries.store(s, own(&self.gradients[0]), [count, width]);
        }
    }
}

/// Writes what is not blind of a tile, which lies as `[key][query]`, into `[query][key]`.
///
/// # Safety
/// `from` holds the tile. `to` is f32, with a row of all keys for each of the tile's queries.
unsafe fn store_transposed(tile: &Tile, from: Plain, to: Matrix) {
    for query in tile.blind..tile.queries.len() {
        for (row, key) in tile.keys.clone().enumerate() {
            // SAFETY: both places are within the tile.
            unsafe { *to.at(query, key) = *from.at(row, query) };
        }
    }
}

impl<S: Simd> Work for Backward<S> {
    fn scratch(&self) -> Scratch {
        self.scratch
    }

    unsafe fn run(&self, context: &mut Context<'_>) {
        let key_heads = self.scorer.sizes.samples * self.scorer.op.key_heads;
        context.parallel(key_heads * self.shares, |task| {
            self.scorer.s.enable(
                #[inline(always)]
                // SAFETY: there is one task for each share.
                || unsafe { self.share(task) },
            );
        });
        if self.shares > 1 {
            // SAFETY: the tasks above have ended, and there is now one for each head.
            context.parallel(key_heads, |task| unsafe { self.finish(task, task.index) });
        }
    }
}
