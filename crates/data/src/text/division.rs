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

/// Any two texts share a few lines. So a shared stretch counts as a copy if it has as many tokens as
/// a passage; or as a long line, where those make up a noticeable share of the text; or whatever its
/// length, where most of the text is shared.
const PASSAGE: usize = 256;
const LONG_LINE: usize = 32;
const NOTICEABLE_SHARE: f64 = 0.02;
const COPIED_SHARE: f64 = 0.5;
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
        let pieces = is_read.then(|| Pieces::new(tokens, &corpus.spacing)).transpose()?;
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
        known.retain(|it| it.len() >= LONG_LINE);
        if (total(&known) as f64) < NOTICEABLE_SHARE * self.tokens as f64 {
            known.retain(|it| it.len() >= PASSAGE);
        }
        known.into_iter().chain(self.known_blocks(ledger)).collect()
    }

    /// The pieces of `ranges`.
    fn ledger_of(&self, ranges: &[Range<usize>]) -> Ledger {
        let mut ledger = Ledger::default();
        self.pieces.iter().for_each(|it| it.enter_within(ranges, &mut ledger));
        ledger
    }

    /// What repeats the `validated` pieces. Training loses little by a line, so each long one
    /// counts, and the short ones do if there are at least `many` tokens in all.
    fn repeats(&self, validated: &Ledger, many: f64) -> Ranges {
        let mut known: Ranges =
            self.pieces.iter().flat_map(|it| it.known(validated, false)).collect();
        if (total(&known) as f64) < many {
            known.retain(|it| it.len() >= LONG_LINE);
        }
        known
    }

    /// The end of `untrained` that has `tokens` tokens, and all that must then leave training.
    fn hold_out(&self, untrained: &Ranges, tokens: usize) -> [Ranges; 2] {
        let held = tail(untrained.clone(), tokens);
        let many = (1.0 + COPIED_SHARE) * total(&held) as f64;
        let barred = [self.repeats(&self.ledger_of(&held), many), held.clone()].concat();
        [held, self.without(self.without(barred))]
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
        let digest = self.pool.digest(READ_AT_OPENING, Digest::default()).0;
        let (size, validated, [validation, barred]) = if let Some(fraction) = fraction {
            let parent = &inherited.division;
            // Pieces would give the same less the one at the border, which each run would nibble off.
            let untrained = match parent.is_held_out
                && (parent.digest, parent.sizes[0]) == (digest, pool.tokens)
            {
                true => parent.ranges[1].clone(),
                false => pool.without(pool.suspected(&ledger)),
            };
            let wanted = (pool.tokens as f64 * fraction + 1e-6) as usize;
            let mut parts = pool.hold_out(&untrained, wanted);
            let barred = total(&parts[1]);
            if 2 * barred > 3 * wanted {
                // The text is there several times over, and the share is meant of it once.
                let copies = barred as f64 / total(&parts[0]) as f64;
                parts = pool.hold_out(&untrained, (wanted as f64 / copies) as usize);
            }
            (pool.tokens, pool.ledger_of(&parts[0]), parts)
        } else {
            let named = Identity::new(self, &self.validation)?;
            let kept = named.without(named.copied(&ledger));
            let validated = named.ledger_of(&kept);
            let barred = pool.repeats(&validated, COPIED_SHARE * total(&kept) as f64);
            (named.tokens, validated, [kept, barred])
        };
        let train = pool.without(barred);
        pool.enter(&train, &validated, &mut ledger);
        let (is_held_out, sizes) = (fraction.is_some(), [pool.tokens, size]);
        let division = Division { is_held_out, sizes, digest, ranges: [train, validation] };
        self.divide_as(&division);
        Ok(Record { division, ledger })
    }

    fn divide_as(&mut self, Division { is_held_out, sizes, ranges, .. }: &Division) -> bool {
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
