//! Spreads requests for memory over products and epilogues alike, since either may be the longer.

use std::ops::Range;

use super::{GROUP, WIDTH};
use crate::contract::lookahead::{Patch, Requests};
use crate::epilogue::{Sink, TILE_ROWS};

/// A *round* is the products of [`WIDTH`] rows of the result with all of a task's columns.
pub(super) struct Pace {
    /// What the next round's epilogue touches, and what is packed after the last round.
    soon: Requests,
    later: Requests,
    /// The calls of [`tick`](Self::tick) in a round.
    ticks: usize,
}

impl Pace {
    #[inline(always)]
    pub fn new() -> Self {
        Self { soon: Requests::new(), later: Requests::new(), ticks: 0 }
    }

    /// Starts rounds over `[rows, columns]`, with products of this many `steps`.
    #[inline(always)]
    pub fn start(
        &mut self,
        [rows, columns]: [usize; 2],
        steps: usize,
        has_epilogue: bool,
        next: impl IntoIterator<Item = Patch>,
    ) {
        let puts = usize::from(has_epilogue) * WIDTH.div_ceil(TILE_ROWS) * columns.div_ceil(GROUP);
        self.ticks = steps * columns.div_ceil(WIDTH) + puts;
        next.into_iter().for_each(|patch| self.later.push(patch));
        self.later.spread(self.ticks * rows.div_ceil(WIDTH));
    }

    /// Starts a round, after which come the rows `next`.
    #[inline(always)]
    pub fn start_round(
        &mut self,
        sink: Option<&Sink<'_>>,
        next: impl Iterator<Item = Range<usize>>,
        columns: &Range<usize>,
    ) {
        self.soon.finish();
        let Some(sink) = sink else { return };
        next.for_each(|rows| self.soon.push_rows(sink, rows, columns));
        self.soon.spread(self.ticks);
    }

    /// Comes in each step of a product, and before each group of rows goes to the epilogue.
    #[inline(always)]
    pub fn tick(&mut self) {
        self.soon.ask();
        self.later.ask();
    }

    #[inline(always)]
    pub fn finish(&mut self) {
        self.later.finish();
    }
}
