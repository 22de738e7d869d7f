//! Fetches what a task will touch next while it multiplies what it has.
//!
//! Packing or an epilogue alone would wait for memory with the multipliers idle, and multiplying
//! alone would leave memory idle. A few requests during each tile keep both busy.

use std::ops::Range;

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

/// Patches that a run of tiles asks for, a line at a time. The tiles walk them themselves, because
/// scalar work is free between their multiplications and costly between tiles.
pub(super) struct Requests {
    patches: [Patch; 48],
    /// The patches that have rows left.
    pending: Range<usize>,
    lines: usize,
    /// The words of a sum from one request to the next, or the lines of one [`ask`](Self::ask).
    period: usize,
    pub cursor: Cursor,
}

/// The part of [`Requests`] that a tile keeps in registers.
#[derive(Clone, Copy)]
pub(super) struct Cursor {
    /// What is left of the current row.
    line: usize,
    end: usize,
    /// The words until the next request.
    wait: usize,
}

impl Cursor {
    const IDLE: Self = Self { line: 0, end: 0, wait: usize::MAX };
}

impl Requests {
    #[inline]
    pub fn new() -> Self {
        let patches = [Patch::default(); _];
        Self { patches, pending: 0..0, lines: 0, period: 1, cursor: Cursor::IDLE }
    }

    /// Adds `patch`, unless the list is full: a request is only ever a hint.
    #[inline(always)]
    pub fn push(&mut self, patch: Patch) {
        let lines = patch.rows * patch.lines;
        if let (Some(place), 1..) = (self.patches.get_mut(self.pending.end), lines) {
            (*place, self.pending.end, self.lines) =
                (patch, self.pending.end + 1, self.lines + lines);
        }
    }

    /// Adds what `sink` will touch for these rows and columns.
    #[inline(always)]
    pub fn push_rows(&mut self, sink: &Sink<'_>, rows: Range<usize>, columns: &Range<usize>) {
        for &stream in sink.streams() {
            self.push(Patch::new(stream, rows.clone(), columns.clone()));
        }
    }

    /// The same for rows that need not be neighbours.
    #[inline(always)]
    pub fn push_epilogue(&mut self, sink: &Sink<'_>, rows: &Rows, columns: Range<usize>) {
        match rows.range() {
            Some(rows) => self.push_rows(sink, rows, &columns),
            None => rows.index[..rows.count]
                .iter()
                .for_each(|&row| self.push_rows(sink, row..row + 1, &columns)),
        }
    }

    /// Spreads what has been added over this many calls of [`ask`](Self::ask).
    #[inline(always)]
    pub fn spread(&mut self, calls: usize) {
        self.period = self.lines.div_ceil(calls.max(1));
        self.cursor = self.next_row();
    }

    /// Asks for the next few lines.
    #[inline(always)]
    pub fn ask(&mut self) {
        let mut left = self.period * LINE;
        while left > 0 && self.cursor.line < self.cursor.end {
            let Cursor { line, end, .. } = self.cursor;
            let stop = end.min(line + left);
            (line..stop)
                .step_by(LINE)
                .for_each(|line| prefetch(std::ptr::without_provenance(line)));
            (self.cursor.line, left) = (stop, left - (stop - line));
            if stop == end {
                self.cursor = self.next_row();
            }
        }
    }

    /// Spreads what has been added over tiles whose sums have this many `words` in all.
    #[inline(always)]
    pub fn start(&mut self, words: usize) {
        self.period = (words * 7 / 8).checked_div(self.lines).unwrap_or(1).max(1);
        self.cursor = self.next_row();
    }

    /// Counts a word of a tile's sum, and asks for a line if one is due.
    #[inline(always)]
    pub fn count_word(&mut self, cursor: &mut Cursor, mut ask: impl FnMut(*const u8)) {
        cursor.wait -= 1;
        if cursor.wait == 0 {
            ask(std::ptr::without_provenance(cursor.line));
            (cursor.line, cursor.wait) = (cursor.line + LINE, self.period);
            if cursor.line == cursor.end {
                *cursor = self.next_row();
            }
        }
    }

    #[inline(always)]
    fn next_row(&mut self) -> Cursor {
        let patch = self.patches.get_mut(self.pending.start).filter(|_| !self.pending.is_empty());
        let Some(patch) = patch else { return Cursor::IDLE };
        let line = patch.first;
        (patch.first, patch.rows) = (line + patch.pitch, patch.rows - 1);
        self.pending.start += usize::from(patch.rows == 0);
        Cursor { line, end: line + patch.lines * LINE, wait: self.period }
    }

    /// Asks at once for whatever the tiles were too short for, and empties the list.
    #[inline(always)]
    pub fn finish(&mut self) {
        self.drain(prefetch);
    }

    #[inline(always)]
    fn drain(&mut self, mut ask: impl FnMut(*const u8)) {
        while self.cursor.line < self.cursor.end {
            while self.cursor.line < self.cursor.end {
                ask(std::ptr::without_provenance(self.cursor.line));
                self.cursor.line += LINE;
            }
            self.cursor = self.next_row();
        }
        (self.pending, self.lines) = (0..0, 0);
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
        for (ticks, words) in (1..80).flat_map(|ticks| [(ticks, 3), (ticks, 200)]) {
            let (mut lookahead, mut requests) = (Lookahead::new(patches, ticks), Requests::new());
            let (mut asked, mut late) = (Vec::new(), 0);
            for _ in 0..ticks {
                lookahead.tick(&mut requests);
                requests.start(words);
                let mut cursor = requests.cursor;
                (0..words).for_each(|_| requests.count_word(&mut cursor, |line| asked.push(line)));
                requests.cursor = cursor;
                requests.drain(|line| {
                    asked.push(line);
                    late += 1;
                });
            }
            assert!(asked.iter().map(|line| line.addr()).eq(all.iter().copied()), "{ticks} ticks");
            assert!(words < all.len() || late == 0, "{ticks} ticks");
        }
    }
}
