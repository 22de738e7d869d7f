//! Fetches what a task will pack next while it multiplies what it has.
//!
//! Packing alone would wait for memory with the multipliers idle, and multiplying alone would
//! leave memory idle. A few requests during each tile keep both busy.

use std::ops::Range;

use super::tile::Ahead;
use crate::epilogue::{Rows, Sink};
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
    pub fn tick(&mut self, requests: &mut Requests) {
        let mut left = self.per_tick;
        while let (Some(patch), 1..) = (self.patches.get_mut(self.current), left) {
            if patch.rows == 0 {
                self.current += 1;
                continue;
            }
            let (first, line) = (patch.first + self.line * LINE, self.line);
            let (rows, lines) = match line == 0 && left >= 2 * patch.lines {
                true => (patch.rows.min(left / patch.lines.max(1)), patch.lines),
                false => (1, left.min(patch.lines - line)),
            };
            requests.push(Patch { first, rows, lines, ..*patch });
            (left, self.line) = (left - rows * lines, line + lines);
            if self.line == patch.lines {
                (patch.first, patch.rows, self.line) =
                    (patch.first + rows * patch.pitch, patch.rows - rows, 0);
            }
        }
    }
}

/// The patches that the next tile is to ask for. The tile walks them itself, because scalar work
/// is free between its multiplications and costly between tiles.
pub(super) struct Requests {
    patches: [Patch; 12],
    count: usize,
    lines: usize,
    /// The words of the tile's sum over which the lines are spread.
    span: usize,
}

impl Requests {
    /// The last line is asked for this many words before the tile ends: about memory's latency.
    const LEAD: usize = 40;
    /// Few lines are asked for early on, which gives them the most time to arrive.
    const LONGEST_PERIOD: usize = 8;

    /// For tiles whose sums have `depth` words.
    #[inline]
    pub fn new(depth: usize) -> Self {
        let span = depth.saturating_sub(Self::LEAD);
        Self { patches: Default::default(), count: 0, lines: 0, span }
    }

    /// Adds what `sink` will touch for these rows and columns.
    #[inline(always)]
    pub fn push_epilogue(&mut self, sink: &Sink<'_>, rows: &Rows, columns: Range<usize>) {
        let Some(rows) = rows.range() else { return sink.prefetch(rows, columns) };
        for &stream in sink.streams() {
            self.push(Patch::new(stream, rows.clone(), columns.clone()));
        }
    }

    /// If the tile is too short for `patch`, it is asked for now.
    #[inline(always)]
    fn push(&mut self, patch: Patch) {
        let lines = self.lines + patch.rows * patch.lines;
        match self.patches.get_mut(self.count) {
            Some(place) if lines <= self.span && lines > self.lines => {
                (*place, self.count, self.lines) = (patch, self.count + 1, lines);
            }
            _ => patch.fetch(),
        }
    }

    /// Hands the patches to a tile, and starts a new list.
    #[inline(always)]
    pub fn take(&mut self) -> Ahead<'_> {
        let (count, lines) = (std::mem::take(&mut self.count), std::mem::take(&mut self.lines));
        match self.span.checked_div(lines) {
            Some(period) => Ahead::Patches {
                patches: &self.patches[..count],
                period: period.min(Self::LONGEST_PERIOD),
            },
            None => Ahead::Nothing,
        }
    }
}

/// Walks the lines of patches, none of which is empty.
pub(super) struct Walk<'a> {
    patches: std::slice::Iter<'a, Patch>,
    rest: Patch,
    line: usize,
}

impl<'a> Walk<'a> {
    #[inline(always)]
    pub fn new(patches: &'a [Patch]) -> Self {
        Self { patches: patches.iter(), rest: Patch::default(), line: 0 }
    }
}

impl Iterator for Walk<'_> {
    type Item = *const u8;

    #[inline(always)]
    fn next(&mut self) -> Option<*const u8> {
        if self.rest.rows == 0 {
            self.rest = *self.patches.next()?;
        }
        let line = std::ptr::without_provenance(self.rest.first + self.line * LINE);
        self.line += 1;
        if self.line == self.rest.lines {
            (self.rest.first, self.rest.rows, self.line) =
                (self.rest.first + self.rest.pitch, self.rest.rows - 1, 0);
        }
        Some(line)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tiles_ask_for_each_line_once_and_in_order() {
        let patch = |first, rows, lines| Patch { first, pitch: 100 * LINE, rows, lines };
        let patches = [patch(0, 7, 3), patch(1, 2, 0), patch(2, 0, 5), patch(3, 1, 50)];
        let rows = patches.iter().flat_map(|it| (0..it.rows).map(|row| (row, *it)));
        let all: Vec<_> = rows
            .flat_map(|(row, it)| {
                (0..it.lines).map(move |line| it.first + row * it.pitch + line * LINE)
            })
            .collect();
        for ticks in 1..80 {
            let (mut lookahead, mut requests) =
                (Lookahead::new(patches, ticks), Requests::new(200));
            let mut asked = Vec::new();
            for _ in 0..ticks {
                lookahead.tick(&mut requests);
                if let Ahead::Patches { patches, period } = requests.take() {
                    assert!(period > 0 && period * Walk::new(patches).count() <= 200);
                    asked.extend(Walk::new(patches).map(<*const u8>::addr));
                }
            }
            assert_eq!(asked, all, "{ticks} ticks");
        }
    }
}
