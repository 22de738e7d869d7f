//! Small matrices in a thread's cache, and their products.

use shardwise_graph::DType;

use super::panels::{Panels, RowChoice};
use super::tile::{Ahead, Tile};
use crate::Address;
use crate::epilogue::TILE_ROWS;
use crate::simd::Simd;
use crate::tensor::Matrix;
use crate::work::chunks;

/// A matrix in scratch memory, with room for whole vectors and for an even number of rows.
///
/// Its unsafe methods require that the rows and columns that they are given exist.
#[derive(Clone, Copy, Debug)]
pub(super) struct Plain {
    pub first: *mut f32,
    pub pitch: usize,
}

/// The left operand of a product.
#[derive(Clone, Copy, Debug)]
pub(super) enum Left {
    Rows(Plain),
    Transposed(Plain),
}

impl Plain {
    #[inline(always)]
    pub fn at(self, row: usize, column: usize) -> *mut f32 {
        self.first.wrapping_add(row * self.pitch + column)
    }

    /// The matrix that starts at an element of this one.
    #[inline(always)]
    pub fn from(self, row: usize, column: usize) -> Self {
        Self { first: self.at(row, column), ..self }
    }

    #[inline(always)]
    pub unsafe fn row<'a>(self, row: usize, columns: usize) -> &'a mut [f32] {
        // SAFETY: the row has these columns, and a thread's scratch memory is its own.
        unsafe { std::slice::from_raw_parts_mut(self.at(row, 0), columns) }
    }

    /// Fills the first `rows` with zeros, up to the pitch.
    #[inline(always)]
    pub unsafe fn clear(self, rows: usize) {
        // SAFETY: rows that exist lie one after the other, each as long as the pitch.
        unsafe { self.row(0, rows * self.pitch) }.fill(0.0);
    }

    #[inline(always)]
    pub unsafe fn scale(self, [rows, columns]: [usize; 2], factor: f32) {
        for row in 0..rows {
            // SAFETY: the row and its columns exist, and nothing else refers to them meanwhile.
            unsafe { self.row(row, columns) }.iter_mut().for_each(|it| *it *= factor);
        }
    }

    #[inline(always)]
    pub fn matrix(self) -> Matrix {
        Matrix { data: Address(self.first.cast()), pitch: self.pitch, dtype: DType::F32 }
    }

    /// As one panel, as wide as the pitch.
    pub fn panel(self) -> Panels {
        Panels { first: self.first, width: self.pitch, depth: 0 }
    }

    pub unsafe fn load<S: Simd>(self, s: S, from: Matrix, [rows, columns]: [usize; 2]) {
        // SAFETY: both matrices have these rows and columns, and this one has room for whole vectors.
        unsafe { self.panel().pack_rows(s, from, RowChoice::first(rows, false), columns) }
    }

    /// The rows of `from` become columns.
    pub unsafe fn load_transposed<S: Simd>(self, s: S, from: Matrix, [rows, columns]: [usize; 2]) {
        // SAFETY: `from` has these rows and columns, and this matrix has room for their transpose.
        unsafe { self.panel().pack_transposed(s, from, columns, rows, false) }
    }

    pub unsafe fn store<S: Simd>(self, s: S, to: Matrix, [rows, columns]: [usize; 2]) {
        s.enable(
            #[inline(always)]
            || {
                for row in 0..rows {
                    // SAFETY: both matrices have this row and these columns.
                    unsafe { to.write_row(row, self.row(row, columns)) };
                }
            },
        );
    }
}

/// `a · b`
#[derive(Clone, Copy, Debug)]
pub(super) struct Product {
    pub a: Left,
    pub b: Plain,
    /// The rows, the depth in words, and the columns.
    pub sizes: [usize; 3],
    /// Whether the words are pairs.
    pub pairs: bool,
}

impl Product {
    /// Stores it in `c`, or with `accumulate` adds it there.
    ///
    /// # Safety
    /// The three matrices have these sizes.
    #[inline(never)]
    pub unsafe fn write<S: Simd>(self, s: S, c: Plain, accumulate: bool) {
        let Self { a, b, sizes: [rows, depth, columns], pairs } = self;
        let (first, row_step, a_step) = match a {
            Left::Rows(a) => (a.first, a.pitch, 1),
            Left::Transposed(a) => (a.first, 1, a.pitch),
        };
        for columns in chunks(0..columns, S::TILE_VECTORS * S::LANES) {
            for rows in chunks(0..rows, TILE_ROWS) {
                let row =
                    |r: usize| first.wrapping_add((rows.start + r).min(rows.end - 1) * row_step);
                let tile = Tile {
                    a: std::array::from_fn(|r| row(r).cast_const()),
                    runs: &[0],
                    run_length: depth,
                    a_step,
                    b: b.at(0, columns.start),
                    b_pitch: b.pitch,
                    c: c.at(rows.start, columns.start),
                    c_pitch: c.pitch,
                    accumulate,
                    rows: rows.len(),
                    vectors: columns.len().div_ceil(S::LANES),
                    pairs,
                };
                // SAFETY: the operands have these sizes, rows of A past the end repeat the last,
                // and C has room for whole vectors and an even number of rows.
                unsafe { tile.run(s, Ahead::Nothing) };
            }
        }
    }
}
