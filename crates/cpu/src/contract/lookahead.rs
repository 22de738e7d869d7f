//! Fetches what a task will pack next while it multiplies what it has.
//!
//! Packing alone would wait for memory with the multipliers idle, and multiplying alone would
//! leave memory idle. A few requests between tiles keep both busy.

use std::ops::Range;

use crate::simd::prefetch;
use crate::tensor::Matrix;

const LINE: usize = 64;

/// Some rows and columns of a matrix, as cache lines.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Patch {
    first: usize,
    pitch: usize,
    rows: usize,
    lines: usize,
}

impl Patch {
    #[inline]
    pub fn new(matrix: Matrix, rows: Range<usize>, columns: Range<usize>) -> Self {
        let first = matrix.from(rows.start, columns.start).data.0.addr();
        let (pitch, bytes) =
            (matrix.pitch * matrix.dtype.size(), columns.len() * matrix.dtype.size());
        match bytes == pitch {
            true => Self { first, pitch, rows: 1, lines: (rows.len() * bytes).div_ceil(LINE) },
            false => Self { first, pitch, rows: rows.len(), lines: bytes.div_ceil(LINE) },
        }
    }

    /// Asks for all of it now.
    #[inline(always)]
    pub fn fetch(self) {
        for first in (0..self.rows).map(|row| self.first + row * self.pitch) {
            (0..self.lines)
                .for_each(|line| prefetch(std::ptr::without_provenance(first + line * LINE)));
        }
    }
}

/// Patches that are asked for bit by bit.
pub(super) struct Lookahead<const N: usize> {
    patches: [Patch; N],
    current: usize,
    line: usize,
    per_tick: usize,
}

impl<const N: usize> Lookahead<N> {
    /// Spreads the `patches` over this many `ticks`.
    #[inline]
    pub fn new(patches: [Patch; N], ticks: usize) -> Self {
        let lines: usize = patches.iter().map(|patch| patch.rows * patch.lines).sum();
        Self { patches, current: 0, line: 0, per_tick: lines.div_ceil(ticks.max(1)) }
    }

    #[inline(always)]
    pub fn tick(&mut self) {
        let mut left = self.per_tick;
        while let (Some(patch), 1..) = (self.patches.get_mut(self.current), left) {
            if patch.rows == 0 {
                self.current += 1;
                continue;
            }
            let end = patch.lines.min(self.line + left);
            (self.line..end)
                .for_each(|line| prefetch(std::ptr::without_provenance(patch.first + line * LINE)));
            (left, self.line) = (left - (end - self.line), end);
            if end == patch.lines {
                (patch.first, patch.rows, self.line) =
                    (patch.first + patch.pitch, patch.rows - 1, 0);
            }
        }
    }
}
