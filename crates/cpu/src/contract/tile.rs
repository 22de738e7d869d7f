//! The micro-kernel that does every contraction: a tile of up to 6 rows by
//! [`TILE_VECTORS`](Simd::TILE_VECTORS) vectors, accumulated in registers.
//!
//! It works on 4-byte words, each an f32 or a pair of bf16 values.

use super::lookahead::Requests;
use super::panels::Panels;
use crate::epilogue::TILE_ROWS;
use crate::simd::{MAX_LANES, Simd, prefetch};
use crate::work::chunks;

/// `C[r] (+)= Σ A[r][k] · B[k]`, where the rows of A are broadcast and those of B are vectors.
#[derive(Clone, Copy)]
pub(super) struct Tile<'a> {
    /// The first word of each row of A. All are readable, beyond `rows` too.
    pub a: [*const f32; TILE_ROWS],
    /// A row of A is a list of runs: one for each row of a kernel, or each line of an image.
    /// These are their offsets.
    pub runs: &'a [u32],
    /// The words in each run, and the distance between them.
    pub run_length: usize,
    pub a_step: usize,
    /// B has a row for each word of all the runs.
    pub b: *const f32,
    pub b_pitch: usize,
    /// C has room for an even number of rows.
    pub c: *mut f32,
    pub c_pitch: usize,
    /// Whether to add to C or to overwrite it.
    pub accumulate: bool,
    pub rows: usize,
    pub vectors: usize,
    /// Whether the words are pairs.
    pub pairs: bool,
}

/// Memory to ask for while a tile runs. Spread out over its sum, the requests never fill the queue
/// and stall the multipliers.
pub(super) enum Ahead<'a> {
    Nothing,
    Requests(&'a mut Requests),
    /// Besides the requests, one address for each word of the sum.
    Strided {
        requests: &'a mut Requests,
        first: *const f32,
        step: usize,
    },
}

impl Tile<'_> {
    /// # Safety
    /// Every word that the fields describe exists.
    #[inline(always)]
    pub unsafe fn run<S: Simd>(&self, s: S, ahead: Ahead<'_>) {
        macro_rules! choose {
            ($($rows:literal $vectors:literal,)*) => {
                match (self.rows.next_multiple_of(2), self.vectors) {
                    // SAFETY: the shape is the fields' own, with rows rounded up to the even number
                    // that C has room for.
                    $(($rows, $vectors) if const { $vectors <= S::TILE_VECTORS } => unsafe {
                        if const { S::HAS_PAIRS } && self.pairs {
                            self.shaped::<S, $rows, $vectors, true>(s, ahead)
                        } else {
                            self.shaped::<S, $rows, $vectors, false>(s, ahead)
                        }
                    })*
                    _ => unreachable!("no tile has this shape"),
                }
            };
        }
        choose!(6 4, 6 3, 6 2, 6 1, 4 4, 4 3, 4 2, 4 1, 2 4, 2 3, 2 2, 2 1,);
    }

    /// Runs on so many `columns` of B and C, a panel at a time.
    ///
    /// # Safety
    /// As for [`run`](Self::run), with each of those panels.
    #[inline(always)]
    pub unsafe fn run_across<S: Simd>(
        &self,
        s: S,
        panels: Panels,
        columns: usize,
        requests: &mut Requests,
    ) {
        let mut tile = *self;
        for panel in chunks(0..columns, panels.width) {
            tile.b = self.b.wrapping_add(panel.start * panels.depth);
            (tile.c, tile.vectors) =
                (self.c.wrapping_add(panel.start), panel.len().div_ceil(S::LANES));
            // SAFETY: the tile is moved to one of the panels, and is no wider than that.
            unsafe { tile.run(s, Ahead::Requests(requests)) };
        }
    }

    #[inline(always)]
    unsafe fn shaped<S: Simd, const ROWS: usize, const VECTORS: usize, const PAIRS: bool>(
        &self,
        s: S,
        ahead: Ahead<'_>,
    ) {
        macro_rules! asking {
            ($requests:ident $(, $first:ident, $step:ident)?) => {
                s.enable(#[inline(always)] move || {
                    let mut cursor = $requests.cursor;
                    $(let mut $first = $first;)?
                    self.multiply::<S, ROWS, VECTORS, PAIRS>(s, #[inline(always)] || {
                        $(prefetch($first.cast());
                        $first = $first.wrapping_add($step);)?
                        $requests.count_word(&mut cursor, prefetch);
                    });
                    $requests.cursor = cursor;
                })
            };
        }
        // SAFETY: each arm only runs `multiply` on this tile, and a prefetch never faults.
        unsafe {
            match ahead {
                Ahead::Requests(requests) if const { ROWS == TILE_ROWS && VECTORS > 1 } => {
                    asking!(requests)
                }
                Ahead::Strided { requests, first, step }
                    if const { ROWS == TILE_ROWS && VECTORS > 1 } =>
                {
                    asking!(requests, first, step)
                }
                _ => s.enable(
                    #[inline(always)]
                    move || self.multiply::<S, ROWS, VECTORS, PAIRS>(s, || {}),
                ),
            }
        }
    }

    #[inline(always)]
    unsafe fn multiply<S: Simd, const ROWS: usize, const VECTORS: usize, const PAIRS: bool>(
        &self,
        s: S,
        mut before_word: impl FnMut(),
    ) {
        let Self { a, runs, run_length, a_step, mut b, b_pitch, c, c_pitch, .. } = *self;
        let mut sums = [[s.zero(); VECTORS]; ROWS];
        // SAFETY: the loops touch just the words of A, B and C that the fields describe.
        unsafe {
            if self.accumulate {
                unroll!(r < ROWS => unroll!(j < VECTORS => sums[r][j] = s.load(c.add(r * c_pitch + j * S::LANES), S::LANES)));
            }
            for &run in runs {
                let mut offset = run as usize;
                let end = offset + run_length * a_step;
                while offset != end {
                    // After the products, its branches would draw them apart and spill the sums.
                    before_word();
                    let mut row = [s.zero(); VECTORS];
                    unroll!(j < VECTORS => row[j] = s.load(b.add(j * S::LANES), S::LANES));
                    unroll!(r < ROWS => {
                        // A row of bf16 may start between words.
                        let word = a[r].add(offset).read_unaligned();
                        let broadcast = s.splat(word);
                        unroll!(j < VECTORS => sums[r][j] = match PAIRS {
                            true => s.dot_pairs(word, row[j], sums[r][j]),
                            false => s.mul_add(broadcast, row[j], sums[r][j]),
                        });
                    });
                    b = b.wrapping_add(b_pitch);
                    offset += a_step;
                }
            }
            unroll!(r < ROWS => unroll!(j < VECTORS => s.store(c.add(r * c_pitch + j * S::LANES), sums[r][j], S::LANES)));
        }
    }
}

/// How many columns each panel of B has, for `columns` in all. Three vectors serve better than
/// four where four would leave one or two over, since a narrow tile loads more for each product.
pub(super) fn panel_width<S: Simd>(columns: usize) -> usize {
    let vectors = columns.div_ceil(S::LANES);
    let three = matches!((vectors % 4, vectors % 3), (1 | 2, 0) | (1, 2));
    S::LANES * vectors.min(S::TILE_VECTORS).min(if three { 3 } else { 4 })
}

/// How many columns go to the epilogue together. A narrow panel alone would not repay the call.
pub(super) fn group_width(panel_width: usize) -> usize {
    if panel_width > MAX_LANES { panel_width } else { 8 * panel_width }
}
