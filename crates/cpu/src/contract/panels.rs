//! The B operand: columns packed into panels as wide as a tile, in a thread's own cache.
//!
//! Weights have one plain f32 copy. Each thread packs the block that it is about to use, so no
//! second copy of a model exists, and none has to be kept in step with the optimiser.

use std::ops::Range;

use crate::simd::{Element, MAX_LANES, Simd};
use crate::tensor::Matrix;
use crate::work::chunks;

/// Panels of `depth` rows of `width` words, one after the other.
#[derive(Clone, Copy, Debug)]
pub(super) struct Panels {
    pub first: *mut f32,
    pub width: usize,
    pub depth: usize,
}

/// The rows of a matrix that become the rows of panels.
#[derive(Clone, Copy, Debug)]
pub(super) struct RowChoice {
    pub count: usize,
    pub step: usize,
    /// For pairs: how many rows further on a row's partner is, and how many of the rows have one.
    pub partners: Option<(usize, usize)>,
}

impl RowChoice {
    /// The first so many `rows`, each alone or with `pairs` two by two.
    pub fn first(rows: usize, pairs: bool) -> Self {
        match pairs {
            true => Self { count: rows.div_ceil(2), step: 2, partners: Some((1, rows / 2)) },
            false => Self { count: rows, step: 1, partners: None },
        }
    }
}

impl Panels {
    /// The panel that starts at `column`.
    #[inline(always)]
    pub fn panel(&self, column: usize) -> *mut f32 {
        self.first.wrapping_add(column * self.depth)
    }

    /// The same panels from `row` on.
    pub fn skip_rows(&self, row: usize) -> Self {
        Self { first: self.first.wrapping_add(row * self.width), ..*self }
    }

    /// Packs the first `columns` of some rows of `from`, and zeros to fill the last vector.
    ///
    /// # Safety
    /// Those elements exist, and the panels have room.
    pub unsafe fn pack_rows<S: Simd>(self, s: S, from: Matrix, rows: RowChoice, columns: usize) {
        macro_rules! pack {
            ($rows:expr, |$row:ident, $column:ident, $lanes:ident| $vector:expr) => {
                for row in $rows {
                    let $row = row * rows.step;
                    for panel in chunks(0..columns, self.width) {
                        let to = self.panel(panel.start).add(row * self.width);
                        for_vector_groups!(S, panel.clone(), |first, VECTORS, $lanes| unroll!(j < VECTORS => {
                            let $column = first + j * S::LANES;
                            s.store(to.add($column - panel.start), $vector, S::LANES);
                        }));
                    }
                }
            };
        }
        // SAFETY: only the chosen rows, their partners and `columns` are read, and the panels have
        // a vector for each.
        with_element!(from.dtype, E => s.enable(#[inline(always)] move || unsafe {
            match rows.partners {
                Some((distance, paired)) if const { S::HAS_PAIRS && E::IN_PAIRS } => {
                    pack!(0..paired, |row, column, lanes| {
                        E::load_zipped(s, from.at(row, column), from.at(row + distance, column), lanes)
                    });
                    pack!(paired..rows.count, |row, column, lanes| s.zip_pairs(E::load(s, from.at(row, column), lanes), s.zero()));
                }
                _ => pack!(0..rows.count, |row, column, lanes| E::load(s, from.at(row, column), lanes)),
            }
        }));
    }

    /// Packs the transpose of the first `depth` elements of the first `columns` rows of `from`.
    ///
    /// # Safety
    /// As for [`pack_rows`](Self::pack_rows).
    pub unsafe fn pack_transposed<S: Simd>(
        self,
        s: S,
        from: Matrix,
        depth: usize,
        columns: usize,
        pairs: bool,
    ) {
        // SAFETY: the squares cover just `columns` rows of `depth` elements, for whose transpose
        // the panels have room.
        with_element!(from.dtype, E => s.enable(#[inline(always)] move || unsafe {
            let pairs = const { S::HAS_PAIRS && E::IN_PAIRS } && pairs;
            let span = if pairs { 2 * S::LANES } else { S::LANES };
            for rows in chunks(0..columns, S::LANES) {
                let mut to = self.panel(rows.start - rows.start % self.width).add(rows.start % self.width);
                let from = from.from(rows.start, 0);
                for part in chunks(0..depth, span) {
                    // The same call, but the first has constant sizes.
                    if rows.len() == S::LANES && part.len() == span && pairs {
                        self.square::<S, E>(s, from, S::LANES, part.start..part.start + 2 * S::LANES, true, to);
                    } else if rows.len() == S::LANES && part.len() == span {
                        self.square::<S, E>(s, from, S::LANES, part.start..part.start + S::LANES, false, to);
                    } else {
                        self.square::<S, E>(s, from, rows.len(), part, pairs, to);
                    }
                    to = to.wrapping_add(S::LANES * self.width);
                }
            }
        }));
    }

    #[inline(always)]
    unsafe fn square<S: Simd, E: Element>(
        &self,
        s: S,
        from: Matrix,
        rows: usize,
        part: Range<usize>,
        pairs: bool,
        to: *mut f32,
    ) {
        let length = part.end.wrapping_sub(part.start);
        let mut square = [s.zero(); MAX_LANES];
        // SAFETY: only `part` of the first `rows` is read, and `to` has a row for each word of that.
        unsafe {
            unroll!(wide i < S::LANES => if i < rows {
                let first = from.at::<E>(i, part.start);
                square[i] = match const { S::HAS_PAIRS } && pairs {
                    true => E::load_packed(s, first, length),
                    false => E::load(s, first, length),
                };
            });
            s.transpose(&mut square);
            let words = if pairs { length.div_ceil(2) } else { length };
            unroll!(wide i < S::LANES => if i < words {
                s.store(to.add(i * self.width), square[i], S::LANES);
            });
        }
    }
}
