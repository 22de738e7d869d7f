//! A tile of scores, with its bias, its causal mask and its dropout. Both passes make it in just this way.

use std::ops::Range;

use shardwise_graph::ops::{Attention, AttentionDropout, AttentionSizes, Uniform};

use super::products::Products;
use super::{Buffer, Heads, KEYS, QUERIES};
use crate::Tensor;
use crate::contract::plain::Plain;
use crate::kernels::Target;
use crate::simd::Simd;
use crate::tensor::Matrix;
use crate::work::{Scratch, Task, chunks};

/// Up to [`QUERIES`] queries of one head against up to [`KEYS`] keys.
pub(super) struct Tile {
    pub head: usize,
    pub queries: Range<usize>,
    pub keys: Range<usize>,
    /// How many of the first queries see none of the keys, in whole vectors. Their scores are not computed.
    pub blind: usize,
    /// The last key that the first query may see.
    horizon: usize,
}

pub(super) struct Scorer<S> {
    pub s: S,
    pub products: Products<S>,
    pub op: Attention,
    pub sizes: AttentionSizes,
    keys: Heads,
    bias: Option<Tensor>,
    dropout: Option<Dropout>,
    /// Room for a tile's keys, which is free again once it is [scored](Self::score).
    pub tile_keys: Buffer,
}

struct Dropout {
    settings: AttentionDropout,
    numbers: Uniform,
    counter: Tensor,
    factors: Buffer,
}

impl<S: Simd> Scorer<S> {
    /// `rest` are the bias and the counter, as far as `op` has them.
    pub fn new(
        Target { s, multiplier, .. }: Target<S>,
        op: &Attention,
        sizes: AttentionSizes,
        keys: Heads,
        rest: &[Tensor],
        scratch: &mut Scratch,
    ) -> Self {
        let dropout = op.dropout.zip(rest.last()).map(|(settings, counter)| Dropout {
            settings,
            numbers: settings.numbers(sizes),
            counter: counter.clone(),
            factors: Buffer::new(scratch, KEYS, QUERIES),
        });
        let (bias, tile_keys) =
            (op.biased.then(|| rest[0].clone()), Buffer::new(scratch, KEYS, sizes.width));
        Self {
            s,
            products: Products::new(s, multiplier),
            op: *op,
            sizes,
            keys,
            bias,
            dropout,
            tile_keys,
        }
    }

    /// The tiles of some queries that causality does not hide, where `earlier` tokens come before the first query
    /// of the sequence.
    #[inline(always)]
    pub fn tiles(
        &self,
        head: usize,
        queries: Range<usize>,
        earlier: usize,
    ) -> impl Iterator<Item = Tile> {
        let horizon = if self.op.causal { earlier + queries.start } else { self.keys.tokens };
        chunks(0..self.keys.tokens.min(horizon + queries.len()), KEYS).map(move |keys| Tile {
            head,
            queries: queries.clone(),
            blind: keys.start.saturating_sub(horizon) / S::LANES * S::LANES,
            keys,
            horizon,
        })
    }

    /// Makes the tile's `scores` from its `queries`, which are scaled and transposed. Returns false, with no
    /// product made, if the bias hides them all.
    ///
    /// # Safety
    /// The tile is one of [`tiles`](Self::tiles), and both matrices have room for a whole block.
    #[inline(always)]
    pub unsafe fn score(
        &self,
        task: &Task<'_>,
        tile: &Tile,
        queries: Plain,
        scores: Plain,
    ) -> bool {
        let (s, products, width) = (self.s, self.products, self.sizes.width);
        let (&Tile { blind, horizon, .. }, count, seen) =
            (tile, tile.queries.len(), tile.keys.len());
        // SAFETY: a tile's queries and keys exist in the tensors, and number at most a block's. Its last key is
        // below `horizon + count`, so the queries that are hidden from it are among the tile's.
        unsafe {
            if let Some(bias) = self.bias_of(tile) {
                scores.load_transposed(s, bias, [count, seen]);
                let is_hidden = |key| {
                    scores
                        .row(key, count)
                        .iter()
                        .fold(true, |all, &it| all & (it == f32::NEG_INFINITY))
                };
                if (0..seen).all(is_hidden) {
                    return false;
                }
            }
            let keys = products.left(self.tile_keys.of(task), self.keys_of(tile), [seen, width]);
            let (visible, sizes) = (scores.from(0, blind), [seen, width, count - blind]);
            products.multiply(visible, (keys, queries.from(0, blind)), sizes, self.op.biased);
            for key in tile.keys.start.max(horizon)..tile.keys.end {
                scores.row(key - tile.keys.start, key - horizon).fill(f32::NEG_INFINITY);
            }
        }
        true
    }

    #[inline(always)]
    pub fn keys_of(&self, tile: &Tile) -> Matrix {
        self.keys.at(tile.head / self.op.group(), tile.keys.start)
    }

    /// What dropout multiplies each of the tile's weights by, if there is any dropout.
    ///
    /// # Safety
    /// The tile is one of [`tiles`](Self::tiles).
    #[inline(always)]
    pub unsafe fn dropout(&self, task: &Task<'_>, tile: &Tile) -> Option<Plain> {
        let Dropout { settings, numbers, counter, factors } = self.dropout.as_ref()?;
        let AttentionDropout { probability, all_heads, first_head, .. } = *settings;
        let (AttentionSizes { queries, keys, .. }, heads) = (self.sizes, self.op.heads);
        let head = tile.head / heads * all_heads + first_head + tile.head % heads;
        let (first, kept) =
            ((head * queries + tile.queries.start) * keys, (1.0 - probability).recip());
        // SAFETY: the graph has checked that the counter is integers.
        let (seed, factors) = (numbers.key(unsafe { counter.integers() }), factors.of(task));
        for (row, key) in tile.keys.clone().enumerate() {
            // SAFETY: the buffer is this thread's, and holds a whole block.
            let line = unsafe { factors.row(row, tile.queries.len()) };
            for (query, factor) in line.iter_mut().enumerate() {
                let number = Uniform::draw(seed, (first + query * keys + key) as u64);
                *factor = if number > probability { kept } else { 0.0 };
            }
        }
        Some(factors)
    }

    /// The tile's bias as `[query][key]`. An axis of size 1 repeats.
    fn bias_of(&self, tile: &Tile) -> Option<Matrix> {
        let bias = self.bias.as_ref()?;
        let [samples, heads, queries] = std::array::from_fn(|axis| bias.ty.shape[axis]);
        let head = tile.head / self.op.heads % samples * heads + tile.head % heads;
        let matrix =
            bias.matrix().from(head * queries + tile.queries.start % queries, tile.keys.start);
        Some(Matrix { pitch: if queries > 1 { matrix.pitch } else { 0 }, ..matrix })
    }
}

impl Tile {
    /// Multiplies each of the tile's `values` by the one of `factors` at its place.
    ///
    /// # Safety
    /// They are different matrices, each with room for a whole block.
    #[inline(always)]
    pub unsafe fn multiply_each(&self, values: Plain, factors: Plain) {
        for key in 0..self.keys.len() {
            // SAFETY: a tile is at most a block, and the two rows are in different matrices.
            let [values, factors] =
                [values, factors].map(|it| unsafe { it.row(key, self.queries.len()) });
            values.iter_mut().zip(factors).for_each(|(value, factor)| *value *= *factor);
        }
    }
}
