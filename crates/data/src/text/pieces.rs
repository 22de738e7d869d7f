//! Cuts tokens into the pieces by which a text is recognised: lines, and stretches of long ones.
//!
//! The content decides each cut, so a passage has the same pieces wherever it moves.

use std::ops::Range;

use super::Tokenizer;
use super::tokens::Tokens;
use crate::Result;
use crate::unseen::{Ledger, Mark, mark};

/// A shorter piece, or one that comes this often, would be in any text of its kind.
const LEAST_TOKENS: usize = 3;
const COMMON: usize = 8;
/// Unless such pieces make up most of a text, and this many tokens with each counted once. Then it
/// is a real text that is there many times over.
const REAL_TEXT: usize = 4096;
/// A line longer than the first is cut where its latest tokens say so, and at the second anyhow.
const LONG_LINE: Range<usize> = 128..1024;
/// A text of more than two to this many tokens is thinned: known by only some of its pieces.
const UNTHINNED_BITS: u32 = 25;
const MOST_THINNING: u32 = 40;

/// The tokens that lay a text out, where a tokenizer tells them.
#[derive(Clone, Default)]
pub(super) struct Spacing {
    /// Those that end a line or a text.
    ends: Vec<i32>,
    /// Spaces and tabs, which make no line another.
    blanks: Vec<i32>,
}

impl Spacing {
    pub fn of(tokenizer: &Tokenizer) -> Result<Self> {
        let token = |text| tokenizer.encode(text).map(|tokens| tokens.last().copied());
        Ok(Self {
            ends: token("\n")?.into_iter().chain(tokenizer.end_of_text()).collect(),
            blanks: token(" ")?.into_iter().chain(token("\t")?).collect(),
        })
    }
}

/// The pieces of a text that tell something, in order.
pub(super) struct Pieces {
    pieces: Vec<(u64, Range<usize>)>,
    tokens: usize,
    /// Only marks that end in so many zero bits are kept.
    thinning: u32,
}

impl Pieces {
    pub fn new(tokens: &Tokens, spacing: &Spacing) -> Result<Self> {
        const STRETCH: usize = 1 << 14;
        let thinning = (tokens.len() >> UNTHINNED_BITS).checked_ilog2().map_or(0, |it| it + 1);
        let (mut pieces, mut words, mut first) = (Vec::new(), Vec::new(), 0);
        let (mut buffer, mut latest) = (vec![0; STRETCH], 0u64);
        let mut file_ends = tokens.file_ends().peekable();
        for start in (0..tokens.len()).step_by(STRETCH) {
            let buffer = &mut buffer[..STRETCH.min(tokens.len() - start)];
            tokens.read(start, buffer, usize::MAX)?;
            for (end, &token) in (start + 1..).zip(&*buffer) {
                let mut is_cut = spacing.ends.contains(&token);
                if !is_cut && !spacing.blanks.contains(&token) {
                    words.push(token.to_le_bytes());
                    latest = (latest << 8) ^ token as u64;
                    let may_cut = || latest.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 58 == 0;
                    is_cut =
                        words.len() >= LONG_LINE.end || words.len() >= LONG_LINE.start && may_cut();
                }
                while file_ends.next_if(|&it| it <= end).is_some() {
                    is_cut = true;
                }
                if is_cut {
                    let mark = mark(Mark::Piece, words.as_flattened());
                    if words.len() >= LEAST_TOKENS && mark.trailing_zeros() >= thinning {
                        pieces.push((mark, first..end));
                    }
                    words.clear();
                    first = end;
                }
            }
        }
        drop_common(&mut pieces, thinning);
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

fn drop_common(pieces: &mut Vec<(u64, Range<usize>)>, thinning: u32) {
    let mut sorted: Vec<_> = pieces.iter().map(|(mark, at)| (*mark, at.len())).collect();
    sorted.sort_unstable();
    let tokens = |pieces: &[(u64, usize)]| pieces.iter().map(|it| it.1).sum::<usize>();
    let common: Vec<_> =
        sorted.chunk_by(|a, b| a.0 == b.0).filter(|it| it.len() >= COMMON).collect();
    let [once, all] = [1, usize::MAX]
        .map(|most| common.iter().map(|it| tokens(&it[..most.min(it.len())])).sum::<usize>());
    if once << thinning < REAL_TEXT || 2 * all < tokens(&sorted) {
        pieces.retain(|piece| common.binary_search_by_key(&piece.0, |it| it[0].0).is_err());
    }
}
