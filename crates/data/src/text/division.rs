//! Keeps the text that was trained on out of a corpus's validation part.

use std::ops::Range;
use std::sync::Arc;

use super::Corpus;
use super::corpus::READ_AT_OPENING;
use super::pieces::Pieces;
use super::tokens::Tokens;
use crate::random::Digest;
use crate::unseen::{Divisible, Division, Ledger, Mark, Record};
use crate::{Result, Split};

/// Any two texts share a few lines. One is taken for a copy of the other where they share a passage
/// of this many tokens, or this much of all its lines.
const PASSAGE: usize = 256;
const COPIED_SHARE: f64 = 0.5;
/// Training loses little by a line, so it leaves out even a single repeated one of this length.
const LONG_LINE: usize = 32;
/// Token files that are too long to read at the start are known by the first tokens of each block.
const BLOCK: usize = 1 << 20;
const OF_A_BLOCK: usize = 256;

type Ranges = Vec<Range<usize>>;

/// What a text is recognised by.
struct Identity {
    /// Absent if it is too long to read.
    pieces: Option<Pieces>,
    blocks: Vec<(u64, Range<usize>)>,
    tokens: usize,
}

/// In a ledger, it says that some of the text is known only by its blocks.
fn only_blocks() -> u64 {
    Mark::Block.of([])
}

impl Identity {
    fn new(corpus: &Corpus, tokens: &Tokens) -> Result<Self> {
        let is_read = corpus.is_text || tokens.len() <= READ_AT_OPENING;
        let pieces = is_read.then(|| Pieces::new(tokens, &corpus.line_ends)).transpose()?;
        let block = |at: Range<usize>| {
            let first = tokens.slice(at.start..at.end.min(at.start + OF_A_BLOCK));
            (Mark::Block.of([first.digest(OF_A_BLOCK, Digest::default()).0]), at)
        };
        let blocks = tokens.blocks(BLOCK).filter(|_| !corpus.is_text).map(block).collect();
        Ok(Self { pieces, blocks, tokens: tokens.len() })
    }

    /// Adds `ranges` to `ledger`, but for the pieces in `except`.
    fn enter(&self, ranges: &[Range<usize>], except: &Ledger, ledger: &mut Ledger) {
        let meets =
            |at: &Range<usize>| ranges.iter().any(|it| it.start < at.end && at.start < it.end);
        ledger.add(self.blocks.iter().filter(|it| meets(&it.1)).map(|it| it.0));
        match &self.pieces {
            Some(pieces) => pieces.enter(ranges, except, ledger),
            None => ledger.add([only_blocks()]),
        }
    }

    /// All that may be in `ledger`.
    fn suspected(&self, ledger: &Ledger) -> Ranges {
        let pieces = self.pieces.iter().flat_map(|it| it.known(ledger, true));
        pieces.chain(self.known_blocks(ledger)).collect()
    }

    /// What is a copy of text in `ledger`, and not alike by chance.
    fn copied(&self, ledger: &Ledger) -> Ranges {
        let mut known: Ranges = self.pieces.iter().flat_map(|it| it.known(ledger, false)).collect();
        if total(&known) as f64 >= COPIED_SHARE * self.tokens as f64 {
            return self.suspected(ledger);
        }
        known.retain(|it| it.len() >= PASSAGE);
        known.into_iter().chain(self.known_blocks(ledger)).collect()
    }

    /// Blocks are coarse, so they count only where pieces cannot tell.
    fn known_blocks(&self, ledger: &Ledger) -> impl Iterator<Item = Range<usize>> {
        let count = self.pieces.is_none() || ledger.has(only_blocks());
        self.blocks.iter().filter(move |it| count && ledger.has(it.0)).map(|it| it.1.clone())
    }

    /// All of the text but `ranges`.
    fn without(&self, mut ranges: Ranges) -> Ranges {
        ranges.sort_unstable_by_key(|it| it.start);
        let (mut rest, mut start) = (Vec::new(), 0);
        for range in ranges.into_iter().chain(std::iter::once(self.tokens..self.tokens)) {
            rest.extend(Some(start..range.start).filter(|it| !it.is_empty()));
            start = start.max(range.end);
        }
        rest
    }
}

fn total(ranges: &[Range<usize>]) -> usize {
    ranges.iter().map(Range::len).sum()
}

/// The last `tokens` of `ranges`.
fn tail(mut ranges: Ranges, mut tokens: usize) -> Ranges {
    for range in ranges.iter_mut().rev() {
        range.start = range.end - tokens.min(range.len());
        tokens -= range.len();
    }
    ranges.retain(|it| !it.is_empty());
    ranges
}

impl Divisible for Corpus {
    fn size(&self, split: Split) -> usize {
        self.tokens(split)
    }

    fn has_validation_part(&self) -> bool {
        !self.held_out
    }

    fn validate_on(&mut self, mut other: Self) -> Result<()> {
        other.select_for_scoring();
        (self.train, self.validation) = (Arc::clone(&self.pool), other.validation);
        self.held_out = false;
        Ok(())
    }

    fn divide(&mut self, fraction: Option<f64>, inherited: &Record) -> Result<Record> {
        let (pool, mut ledger) = (Identity::new(self, &self.pool)?, inherited.ledger.clone());
        let whole = self.pool.digest(READ_AT_OPENING, Digest::default()).0;
        let whole = Mark::WholeText.of([whole]);
        let mut validated = Ledger::default();
        let (size, validation) = if let Some(fraction) = fraction {
            let Division { is_held_out, sizes, ranges: [_, earlier] } = &inherited.division;
            // Pieces would give the same less the one at the border, which each run would nibble off.
            let untrained = match *is_held_out && sizes[0] == pool.tokens && ledger.has(whole) {
                true => earlier.clone(),
                false => pool.without(pool.suspected(&ledger)),
            };
            let held = tail(untrained, (pool.tokens as f64 * fraction + 1e-6) as usize);
            pool.pieces.iter().for_each(|it| it.enter_within(&held, &mut validated));
            (pool.tokens, held)
        } else {
            let named = Identity::new(self, &self.validation)?;
            let kept = named.without(named.copied(&ledger));
            named.pieces.iter().for_each(|it| it.enter_within(&kept, &mut validated));
            (named.tokens, kept)
        };
        // A copy of a validated passage is not trained on either.
        let mut barred: Ranges =
            pool.pieces.iter().flat_map(|it| it.known(&validated, false)).collect();
        let itself = if fraction.is_some() { 1.0 } else { 0.0 };
        if (total(&barred) as f64) < (itself + COPIED_SHARE) * total(&validation) as f64 {
            barred.retain(|it| it.len() >= LONG_LINE);
        }
        barred.extend(fraction.iter().flat_map(|_| validation.iter().cloned()));
        let train = pool.without(barred);
        pool.enter(&train, &validated, &mut ledger);
        ledger.add([whole]);
        let division = Division {
            is_held_out: fraction.is_some(),
            sizes: [pool.tokens, size],
            ranges: [train, validation],
        };
        self.divide_as(&division);
        Ok(Record { division, ledger })
    }

    fn divide_as(&mut self, Division { is_held_out, sizes, ranges }: &Division) -> bool {
        let from = [&self.pool, if *is_held_out { &self.pool } else { &self.validation }];
        if from.map(|it| it.len()) != *sizes {
            return false;
        }
        [self.train, self.validation] = [0, 1].map(|it| from[it].select(&ranges[it]).into());
        self.held_out = *is_held_out;
        true
    }

    fn record(&self, split: Split, ledger: &mut Ledger) -> Result<()> {
        let identity = Identity::new(self, self.part(split))?;
        identity.enter(&identity.without(Vec::new()), &Ledger::default(), ledger);
        Ok(())
    }

    fn select_for_scoring(&mut self) {
        if std::mem::take(&mut self.held_out) {
            self.validation = Arc::clone(&self.pool);
        }
        (self.train, self.pool) = Default::default();
    }

    fn drop_trained(&mut self, ledger: &Ledger, is_own: bool) -> Result<()> {
        let identity = Identity::new(self, &self.validation)?;
        let trained = if is_own { identity.suspected(ledger) } else { identity.copied(ledger) };
        self.validation = self.validation.select(&identity.without(trained)).into();
        Ok(())
    }
}
