//! Texts that each stand alone: conversations, documents, or texts with a class.

mod columns;
mod dialect;
mod division;
mod example;
mod grouping;
mod jsonl;
mod packing;
mod table;

use std::ops::Range;

pub use self::columns::TextColumns;
pub use self::grouping::{GroupedBatch, GroupedLoader};
pub use self::packing::{IGNORED, PackedBatch, PackedLoader, Packing};
pub use self::table::TextTable;
use crate::Split;
use crate::random::Digest;

/// Tokenised texts. They are all for validation until they are divided.
#[derive(Clone, Debug, Default)]
pub struct Samples {
    tokens: Vec<i32>,
    /// For a language model, whether the loss counts each token.
    is_scored: Vec<bool>,
    all: Vec<Sample>,
    /// Places in `all`.
    train: Vec<usize>,
    validation: Vec<usize>,
    /// Whether the validation part is of the same file.
    is_held_out: bool,
    notes: Vec<String>,
}

#[derive(Clone, Debug)]
struct Sample {
    tokens: Range<usize>,
    /// Its line in the file from 1, or its row in memory from 0.
    line: u64,
    /// Of its text, so that it is recognised under any tokenizer.
    mark: u64,
    /// Its class, or 0.
    label: i32,
    /// Whether it may be trained on in pieces, as a document may and a conversation may not.
    is_divisible: bool,
}

impl Samples {
    /// The number of samples in a part.
    pub fn len(&self, split: Split) -> usize {
        self.part(split).len()
    }

    /// Whether the validation part was taken out of the training data.
    pub fn is_held_out(&self) -> bool {
        self.is_held_out
    }

    /// The tokens of a sample.
    pub fn tokens(&self, split: Split, index: usize) -> &[i32] {
        &self.tokens[self.sample(split, index).tokens.clone()]
    }

    /// Those before the first that the loss counts. `None` for a document.
    pub fn prompt(&self, split: Split, index: usize) -> Option<&[i32]> {
        let Sample { tokens, is_divisible: false, .. } = self.sample(split, index) else {
            return None;
        };
        let length = self.is_scored.get(tokens.clone())?.iter().position(|&it| it)?;
        Some(&self.tokens[tokens.start..][..length])
    }

    /// A sample's class.
    pub fn label(&self, split: Split, index: usize) -> i32 {
        self.sample(split, index).label
    }

    /// Its line in its file from 1, or its row in memory from 0.
    pub fn line(&self, split: Split, index: usize) -> u64 {
        self.sample(split, index).line
    }

    /// The most tokens that a sample of either part has.
    pub fn longest(&self) -> usize {
        self.in_use().map(|it| it.tokens.len()).max().unwrap_or(0)
    }

    /// What was left out or cut, and what was in doubt.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    /// Text that changes when the samples, their classes or their division do.
    pub fn fingerprint(&self) -> String {
        let numbers = self.in_use().flat_map(|it| {
            let scored = self.is_scored.get(it.tokens.clone()).into_iter().flatten();
            [
                it.mark,
                it.label as u64,
                it.tokens.len() as u64,
                scored.filter(|it| **it).count() as u64,
            ]
        });
        format!("texts:{}:{:016x}", self.train.len(), Digest::default().numbers(numbers).0)
    }

    fn part(&self, split: Split) -> &[usize] {
        if split == Split::Train { &self.train } else { &self.validation }
    }

    fn sample(&self, split: Split, index: usize) -> &Sample {
        &self.all[self.part(split)[index]]
    }

    fn in_use(&self) -> impl Iterator<Item = &Sample> {
        self.train.iter().chain(&self.validation).map(|&at| &self.all[at])
    }

    /// Makes a sample of the tokens that have been added since the last.
    fn end_sample(&mut self, line: u64, mark: u64, label: i32, is_divisible: bool) {
        let tokens = self.all.last().map_or(0, |last| last.tokens.end)..self.tokens.len();
        self.validation.push(self.all.len());
        self.all.push(Sample { tokens, line, mark, label, is_divisible });
    }
}

/// Names the first few of some places, as in "lines 3, 8 and 9".
fn places(unit: &str, numbers: &[u64]) -> String {
    const SHOWN: usize = 5;
    let shown = |numbers: &[u64]| Vec::from_iter(numbers.iter().map(u64::to_string)).join(", ");
    match numbers {
        [one] => format!("{unit} {one}"),
        [first @ .., last] if first.len() < SHOWN => format!("{unit}s {} and {last}", shown(first)),
        _ => format!("{unit}s {} and {} more", shown(&numbers[..SHOWN]), numbers.len() - SHOWN),
    }
}
