//! Cuts tokens into the pieces by which a text is recognised: lines, and stretches of long ones.
//!
//! The content decides each cut, so a passage has the same pieces wherever it moves.

use std::ops::Range;

use super::tokens::Tokens;
use crate::Result;
use crate::unseen::{Ledger, Mark, mark};

/// A shorter piece, or one that comes this often, would be in any text of its kind.
const LEAST_TOKENS: usize = 4;
const COMMON: usize = 8;
/// A line longer than the first is cut where its latest tokens say so, and at the second anyhow.
const LONG_LINE: Range<usize> = 128..1024;
/// A text of more than two to this many tokens is thinned: known by only some of its pieces.
const UNTHINNED_BITS: u32 = 25;
const MOST_THINNING: u32 = 40;

/// The pieces of a text that tell something, in order.
pub(super) struct Pieces {
    pieces: Vec<(u64, Range<usize>)>,
    tokens: usize,
    /// Only marks that end in so many zero bits are kept.
    thinning: u32,
}

impl Pieces {
    /// A line ends with any of `line_ends`.
    pub fn new(tokens: &Tokens, line_ends: &[i32]) -> Result<Self> {
        const STRETCH: usize = 1 << 14;
        let thinning = (tokens.len() >> UNTHINNED_BITS).checked_ilog2().map_or(0, |it| it + 1);
        let (mut pieces, mut piece) = (Vec::new(), Vec::new());
        let (mut buffer, mut latest) = (vec![0; STRETCH], 0u64);
        for start in (0..tokens.len()).step_by(STRETCH) {
            let buffer = &mut buffer[..STRETCH.min(tokens.len() - start)];
            tokens.read(start, buffer, usize::MAX)?;
            for (end, &token) in (start + 1..).zip(&*buffer) {
                piece.push(token.to_le_bytes());
                latest = (latest << 8) ^ token as u64;
                let is_cut = || latest.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 58 == 0;
                let ends_line = line_ends.contains(&token);
                let is_long =
                    piece.len() >= LONG_LINE.end || piece.len() >= LONG_LINE.start && is_cut();
                if ends_line || is_long || end == tokens.len() {
                    // A file's last line is the same line with or without its end.
                    let words = &piece[..piece.len() - usize::from(ends_line)];
                    let mark = mark(Mark::Piece, words.as_flattened());
                    if piece.len() >= LEAST_TOKENS && mark.trailing_zeros() >= thinning {
                        pieces.push((mark, end - piece.len()..end));
                    }
                    piece.clear();
                }
            }
        }
        let mut marks: Vec<_> = pieces.iter().map(|it| it.0).collect();
        marks.sort_unstable();
        let common = marks.chunk_by(|a, b| a == b).filter(|it| it.len() >= COMMON);
        let common: Vec<_> = common.map(|it| it[0]).collect();
        pieces.retain(|it| common.binary_search(&it.0).is_err());
        Ok(Self { pieces, tokens: tokens.len(), thinning })
    }

    /// Adds to `ledger` the pieces that meet any of `ranges`, which are in order, but for those in
    /// `except`.
    pub fn enter(&self, ranges: &[Range<usize>], except: &Ledger, ledger: &mut Ledger) {
        let meets = |piece: &Range<usize>| {
            let next = ranges.get(ranges.partition_point(|it| it.end <= piece.start));
            next.is_some_and(|it| it.start < piece.end)
        };
        let wanted = self.pieces.iter().filter(|(mark, at)| meets(at) && !except.has(*mark));
        ledger.add(wanted.map(|it| it.0).chain([Mark::Thinning.of([self.thinning.into()])]));
    }

    /// Adds those that lie wholly within one of `ranges`.
    pub fn enter_within(&self, ranges: &[Range<usize>], ledger: &mut Ledger) {
        let is_within = |piece: &Range<usize>| {
            let next = ranges.get(ranges.partition_point(|it| it.end < piece.end));
            next.is_some_and(|it| it.start <= piece.start)
        };
        let wanted = self.pieces.iter().filter(|it| is_within(&it.1));
        ledger.add(wanted.map(|it| it.0).chain([Mark::Thinning.of([self.thinning.into()])]));
    }

    /// The stretches that `ledger` knows. Each takes in the pieces between its own that tell nothing,
    /// and if it is `wide`, those around it too.
    pub fn known(&self, ledger: &Ledger, wide: bool) -> Vec<Range<usize>> {
        let was_thinned = |&bits: &u32| ledger.has(Mark::Thinning.of([bits.into()]));
        let thinning = (0..=MOST_THINNING).rfind(was_thinned).unwrap_or(0);
        let judged = self.pieces.iter().map(|(mark, at)| (ledger.has(*mark), mark, at));
        // That a thinned ledger lacks a piece may mean only that it was not kept.
        let judged: Vec<_> =
            judged.filter(|it| it.0 || it.1.trailing_zeros() >= thinning).collect();
        let (mut known, mut first) = (Vec::new(), 0usize);
        for run in judged.chunk_by(|a, b| a.0 == b.0) {
            let next = first + run.len();
            if run[0].0 && wide {
                let start = first.checked_sub(1).map_or(0, |before| judged[before].2.end);
                known.push(start..judged.get(next).map_or(self.tokens, |it| it.2.start));
            } else if run[0].0 {
                known.push(run[0].2.start..run[run.len() - 1].2.end);
            }
            first = next;
        }
        known
    }
}
