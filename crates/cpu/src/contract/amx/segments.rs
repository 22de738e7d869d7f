//! The rows of a weight's gradient in the way that matrix registers take them.

use std::ops::Range;

use crate::contract::band::Band;
use crate::contract::blocks::{Block, Cuts};
use crate::epilogue::{Rows, TILE_ROWS};
use crate::simd::SIDE;
use crate::work::chunks;

/// Up to a register's worth of the result's rows, which are neighbours in the band too.
#[derive(Clone, Copy, Default)]
pub(super) struct Segment {
    /// Where they start in a window, in the block's sums and in the result.
    pub offset: usize,
    pub place: usize,
    row: usize,
    pub count: usize,
}

#[inline(always)]
pub(super) fn segments(band: &Band, cuts: &Cuts, block: &Block) -> impl Iterator<Item = Segment> {
    let channels = &block.channels;
    // With so few channels that pixels touch, a row of the window is one span.
    let touch = band.pitch == channels.len() && cuts.channels.parts == 1;
    let (width, span) = (band.across.kernel, if touch { band.touching_taps() } else { 1 });
    (0..cuts.taps).step_by(span).flat_map(move |tap| {
        let offset = band.tap_offset(tap / width, tap % width);
        let row = (block.batch * cuts.taps + tap) * cuts.channels.total + channels.start;
        chunks(0..span * channels.len(), SIDE).map(move |part| Segment {
            offset: offset + part.start,
            place: tap * channels.len() + part.start,
            row: row + part.start,
            count: part.len(),
        })
    })
}

/// The segments of one product. Past the last, they are empty.
#[derive(Clone, Copy)]
pub(super) struct Pair(pub [Segment; 2]);

impl Pair {
    #[inline(always)]
    pub fn take(segments: &mut impl Iterator<Item = Segment>) -> Self {
        Self([(); 2].map(|()| segments.next().unwrap_or_default()))
    }

    #[inline(always)]
    pub fn rows(&self) -> impl Iterator<Item = Range<usize>> {
        self.0.iter().map(|it| it.row..it.row + it.count)
    }

    /// Its rows in groups that an epilogue takes, each with the number of its first.
    #[inline(always)]
    pub fn groups(&self) -> impl Iterator<Item = (usize, Rows)> {
        let [first, second] = self.0;
        let row =
            move |r: usize| r.checked_sub(first.count).map_or(first.row + r, |r| second.row + r);
        chunks(0..first.count + second.count, TILE_ROWS).map(move |part| {
            let index = std::array::from_fn(|r| row(part.start + r));
            (part.start, Rows { index, count: part.len() })
        })
    }
}
