//! Sums over all rows. Each group of tasks adds its rows in f32, and the groups are then combined
//! in f64 and in order, so the result does not depend on which thread ran what.

use std::ops::Range;

use crate::Address;
use crate::simd::{MAX_LANES, Simd};
use crate::work::{Context, Scratch, SharedRegion, Split, Task, chunks, task_count};

/// Channels that are combined together.
const BATCH: usize = 64;

/// A result for each channel, and where it goes.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Total {
    Sum(Address),
    /// The mean and the variance, from a count, a pivot, and the sums of the deviations from the
    /// pivot and of their squares.
    Moments(Address, Address),
}

impl Total {
    pub fn accumulators(&self) -> usize {
        match self {
            Self::Sum(_) => 1,
            Self::Moments(..) => 4,
        }
    }
}

/// Accumulators laid out as `[group][accumulator][channel]`.
pub(crate) struct Sums {
    totals: Vec<Total>,
    columns: usize,
    pub pitch: usize,
    accumulators: usize,
    groups: usize,
    region: SharedRegion,
}

impl Sums {
    pub fn new(totals: Vec<Total>, columns: usize, groups: usize, scratch: &mut Scratch) -> Self {
        let pitch = columns.next_multiple_of(MAX_LANES);
        let accumulators = totals.iter().map(Total::accumulators).sum();
        let region = scratch.shared(groups * accumulators * pitch);
        Self { totals, columns, pitch, accumulators, groups, region }
    }

    /// Zeroes `columns` of a group's accumulators, and returns where the group starts.
    pub unsafe fn clear(&self, task: &Task<'_>, group: usize, columns: Range<usize>) -> *mut f32 {
        let first = task.shared(self.region).wrapping_add(group * self.accumulators * self.pitch);
        let end = if columns.end == self.columns { self.pitch } else { columns.end };
        for accumulator in 0..self.accumulators {
            // SAFETY: the region has `pitch` words for each accumulator of each group, and no other
            // task has these columns of this group.
            unsafe {
                first
                    .add(accumulator * self.pitch + columns.start)
                    .write_bytes(0, end - columns.start)
            };
        }
        first
    }

    pub unsafe fn finish<S: Simd>(&self, s: S, context: &mut Context<'_>) {
        if self.totals.is_empty() {
            return;
        }
        // Many threads make many groups, which one alone would combine for longer than a layer takes.
        let cycles = self.groups * self.accumulators * self.columns;
        let parts = Split::new(self.columns, MAX_LANES, task_count(cycles, context.pool.threads()));
        context.parallel(parts.parts, |task| {
            let mut first = task.shared(self.region).cast_const();
            for total in &self.totals {
                for columns in chunks(parts.part(task.index), BATCH) {
                    s.enable(
                        #[inline(always)]
                        // SAFETY: all groups' accumulators are final, and these columns are this task's alone.
                        || unsafe { self.combine(*total, first, columns) },
                    );
                }
                first = first.wrapping_add(total.accumulators() * self.pitch);
            }
        });
    }

    #[inline(always)]
    unsafe fn combine(&self, total: Total, first: *const f32, columns: Range<usize>) {
        let width = columns.len().min(BATCH);
        let partial = |group: usize, accumulator: usize| {
            let offset = (group * self.accumulators + accumulator) * self.pitch + columns.start;
            // SAFETY: the region has `pitch` words for each accumulator of each group, and the
            // columns end within those.
            unsafe { std::slice::from_raw_parts(first.add(offset), width) }
        };
        // SAFETY: a result has one value for each channel.
        let result = |to: Address| unsafe {
            std::slice::from_raw_parts_mut(to.floats().add(columns.start), width)
        };
        let mut sums = [0.0f64; BATCH];
        match total {
            Total::Sum(to) => {
                for group in 0..self.groups {
                    sums.iter_mut()
                        .zip(partial(group, 0))
                        .for_each(|(sum, &x)| *sum += f64::from(x));
                }
                result(to).iter_mut().zip(sums).for_each(|(to, sum)| *to = sum as f32);
            }
            Total::Moments(mean, variance) => {
                // f64 has the digits to move every group's sums to the origin.
                let (mut squares, mut count) = ([0.0f64; BATCH], 0.0);
                for group in 0..self.groups {
                    let rows = f64::from(partial(group, 0)[0]);
                    let (pivots, linear, square) =
                        (partial(group, 1), partial(group, 2), partial(group, 3));
                    count += rows;
                    for i in 0..width {
                        let (pivot, linear) = (f64::from(pivots[i]), f64::from(linear[i]));
                        sums[i] += linear + rows * pivot;
                        squares[i] += f64::from(square[i]) + pivot * (2.0 * linear + rows * pivot);
                    }
                }
                let (mean, variance) = (result(mean), result(variance));
                for i in 0..width {
                    let average = sums[i] / count;
                    let spread = squares[i] / count - average * average;
                    (mean[i], variance[i]) =
                        (average as f32, if spread < 0.0 { 0.0 } else { spread as f32 });
                }
            }
        }
    }
}
