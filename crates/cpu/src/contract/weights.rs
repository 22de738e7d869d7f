use std::ops::Range;

use super::lookahead::Patch;
use super::panels::{Panels, RowChoice};
use crate::simd::Simd;
use crate::tensor::Matrix;

/// A matrix from input to output channels for each position in a window.
#[derive(Clone, Copy, Debug)]
pub(super) struct Weights {
    pub matrix: Matrix,
    /// Whether a matrix has a row for each output channel, not for each input channel.
    pub transposed: bool,
    /// The first row of the matrix at `[i, j]` is `first_row` plus their dot product with these.
    pub row_steps: [isize; 2],
    pub first_row: usize,
}

impl Weights {
    /// Where the weights from `channels` to `columns` at one position of the window are.
    pub fn source(
        &self,
        position: [usize; 2],
        channels: Range<usize>,
        columns: Range<usize>,
    ) -> Patch {
        let matrix = self.matrix.from(self.first_row_at(position), 0);
        if self.transposed {
            Patch::new(matrix, columns, channels)
        } else {
            Patch::new(matrix, channels, columns)
        }
    }

    fn first_row_at(&self, [i, j]: [usize; 2]) -> usize {
        self.first_row
            .wrapping_add_signed(i as isize * self.row_steps[0] + j as isize * self.row_steps[1])
    }

    /// Packs some rows and columns of the window, one position after the other, for some input
    /// channels and `columns`. Zeros fill each position up to this many `words`.
    ///
    /// # Safety
    /// Those weights exist, and the panels have room.
    pub unsafe fn pack<S: Simd>(
        &self,
        s: S,
        [down, across, channels]: [Range<usize>; 3],
        words: usize,
        columns: Range<usize>,
        pairs: bool,
        to: Panels,
    ) {
        let rows = RowChoice::first(channels.len(), pairs);
        let used = rows.count;
        for (index, [i, j]) in down.flat_map(|i| across.clone().map(move |j| [i, j])).enumerate() {
            let (first, to) = (self.first_row_at([i, j]), to.skip_rows(index * words));
            // SAFETY: the taps, channels and columns are within the weights, and each tap has
            // `words` rows in the panels.
            unsafe {
                if self.transposed {
                    let from = self.matrix.from(first + columns.start, channels.start);
                    to.pack_transposed(s, from, channels.len(), columns.len(), pairs);
                } else {
                    let from = self.matrix.from(first + channels.start, columns.start);
                    to.pack_rows(s, from, rows, columns.len());
                }
                for column in (0..columns.len()).step_by(to.width).filter(|_| used < words) {
                    to.skip_rows(used).panel(column).write_bytes(0, (words - used) * to.width);
                }
            }
        }
    }
}
