//! Pixels in the way that matrix registers take them: 16 at a time, evenly spaced in a band.
//!
//! A strip runs on from one line into the next. Its *slots* in the padding between them are
//! multiplied like the others, and count for nothing.

use std::ops::Range;

use crate::contract::band::Band;
use crate::contract::row_tiles::RowRun;
use crate::epilogue::{Rows, TILE_ROWS};
use crate::simd::SIDE;

#[derive(Clone, Copy, Default)]
pub(super) struct Strip {
    /// Where the first slot's window starts in the band.
    pub offset: usize,
    /// A bit for each slot that holds a pixel, and those pixels' rows in their tensor.
    pub used: u32,
    pub rows: [usize; SIDE],
}

/// No `lines` of `band` make more strips than this.
pub(super) fn most(band: &Band, lines: usize) -> usize {
    match band.is_one_run() || band.down.kernel == 1 && band.row_pitch() == band.spacing() {
        true => (lines * band.across.outputs).div_ceil(SIDE),
        false => lines * band.across.outputs.div_ceil(SIDE),
    }
}

/// The strips that hold `runs`, whose pixels are `spacing` apart.
#[inline(always)]
pub(super) fn strips(
    mut runs: impl Iterator<Item = RowRun>,
    spacing: usize,
) -> impl Iterator<Item = Strip> {
    let mut run = runs.next().unwrap_or_default();
    std::iter::from_fn(move || {
        let (mut strip, mut slot) = (Strip { offset: run.first[1], ..Strip::default() }, 0);
        while run.count > 0 {
            let count = run.count.min(SIDE - slot);
            for (i, row) in strip.rows[slot..slot + count].iter_mut().enumerate() {
                *row = run.first[0] + i * run.steps[0];
            }
            strip.used |= ((1 << count) - 1) << slot;
            run.skip(count);
            if run.count > 0 {
                break;
            }
            run = runs.next().unwrap_or_default();
            let distance = run.first[1].wrapping_sub(strip.offset);
            if !distance.is_multiple_of(spacing)
                || !(slot + count..SIDE).contains(&(distance / spacing))
            {
                break;
            }
            slot = distance / spacing;
        }
        (strip.used != 0).then_some(strip)
    })
}

/// The strips of one product.
#[derive(Clone, Copy)]
pub(super) struct Pair(pub [Strip; 2]);

impl Pair {
    #[inline(always)]
    pub fn take(strips: &mut impl Iterator<Item = Strip>) -> Self {
        Self([(); 2].map(|()| strips.next().unwrap_or_default()))
    }

    #[inline(always)]
    pub fn used(&self) -> u32 {
        self.0[0].used | self.0[1].used << SIDE
    }

    /// The rows of its pixels, in ranges.
    #[inline(always)]
    pub fn rows(&self) -> impl Iterator<Item = Range<usize>> + '_ {
        let slots = (0..2 * SIDE).filter(|slot| self.used() >> slot & 1 == 1);
        let mut rows = slots.map(|slot| self.0[slot / SIDE].rows[slot % SIDE]).peekable();
        std::iter::from_fn(move || {
            let first = rows.next()?;
            Some(first..(first + 1..).find(|row| rows.next_if_eq(row).is_none())?)
        })
    }

    /// Its pixels in groups that an epilogue takes, each with its first slot.
    #[inline(always)]
    pub fn groups(&self) -> impl Iterator<Item = (usize, Rows)> + '_ {
        let mut left = self.used();
        std::iter::from_fn(move || {
            let first = left.trailing_zeros() as usize;
            let count = (left.checked_shr(first as u32)?.trailing_ones() as usize).min(TILE_ROWS);
            left &= !(((1 << count) - 1) << first);
            let row = |slot: usize| self.0[slot / SIDE % 2].rows[slot % SIDE];
            Some((first, Rows { index: std::array::from_fn(|r| row(first + r)), count }))
        })
    }
}
