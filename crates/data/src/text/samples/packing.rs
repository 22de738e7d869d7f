//! Lays a language model's samples end to end in rows of one length, so that few tokens are padding.
//!
//! Rows are filled by best fit, the longest sample first: Ding et al., "Fewer truncations improve language
//! modeling" (2024). A token's position starts again with each sample, which tells attention where that begins.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use super::{Samples, places};
use crate::order::Order;
use crate::spelling::SEQ_LEN;
use crate::{Error, LoaderOptions, Result, Split};

/// The target of a token that the loss does not count, as in PyTorch.
pub const IGNORED: i32 = -100;

/// The rows of both parts of some [`Samples`]. Clones share them.
#[derive(Clone, Debug)]
pub struct Packing {
    samples: Arc<Samples>,
    seq_len: usize,
    /// For each part, each row's runs of input tokens. A run's targets lie one further on.
    rows: [Arc<[Vec<Range<usize>>]>; 2],
}

impl Packing {
    /// Rows of `seq_len` tokens. A longer document goes on in another row, and any other sample is cut.
    pub fn new(samples: Samples, seq_len: usize) -> Result<Self> {
        if seq_len == 0 {
            return Err(Error::Setting("a row must have at least 1 token".into()));
        }
        let rows = [Split::Train, Split::Validation].map(|split| {
            let mut runs = Vec::new();
            for sample in samples.part(split).iter().map(|&at| &samples.all[at]) {
                let (start, end) = (sample.tokens.start, sample.tokens.end - 1);
                let kept = if sample.is_divisible { end } else { end.min(start + seq_len) };
                runs.extend((start..kept).step_by(seq_len).map(|it| it..kept.min(it + seq_len)));
            }
            runs.retain(|run| samples.is_scored[run.start + 1..=run.end].contains(&true));
            best_fit(runs, seq_len).into()
        });
        Ok(Self { samples: samples.into(), seq_len, rows })
    }

    /// The length of row, up to `usual` and down to half of that, in which `samples` leave little
    /// padding. Samples of one length can leave nearly half of each row empty. None is cut to fit a shorter row.
    pub fn snug_row(samples: &Samples, usual: usize) -> usize {
        /// So many samples show how all would fit.
        const TRIED: usize = 2048;
        let tried = samples.in_use().step_by(samples.in_use().count() / TRIED + 1);
        let runs: Vec<_> = tried.map(|it| it.tokens.start..it.tokens.end - 1).collect();
        let shortest = samples.longest().saturating_sub(1).max(usual / 2);
        let places = |row: usize| (row, row * best_fit(runs.clone(), row).len());
        let choices: Vec<_> = (shortest..=usual).rev().step_by(16).map(places).collect();
        let fewest = choices.iter().map(|it| it.1).min().unwrap_or(0);
        choices.iter().find(|it| it.1 <= fewest + fewest / 10).map_or(usual, |it| it.0)
    }

    /// What it was made of.
    pub fn samples(&self) -> &Samples {
        &self.samples
    }

    /// The number of rows in a part.
    pub fn rows(&self, split: Split) -> usize {
        self.part(split).len()
    }

    /// The tokens in them, without the padding.
    pub fn tokens(&self, split: Split) -> usize {
        self.part(split).iter().flatten().map(Range::len).sum()
    }

    /// The samples in them: all of the part, but for any that has lost every token that counts by being cut.
    pub fn packed(&self, split: Split) -> usize {
        let starts: BTreeSet<_> = self.part(split).iter().flatten().map(|run| run.start).collect();
        let samples = self.samples.part(split).iter();
        samples.filter(|&&at| starts.contains(&self.samples.all[at].tokens.start)).count()
    }

    /// Says which samples were cut or left out, for a model with so many positions.
    pub fn notes(&self, context: usize) -> Vec<String> {
        let Self { samples, seq_len, .. } = self;
        let advice = match samples.longest().saturating_sub(1) {
            longest if longest <= context => format!("{SEQ_LEN:#}{longest} would hold the longest"),
            longest => format!("the longest has {longest}, and the model takes up to {context}"),
        };
        let files = match samples.is_held_out || samples.train.is_empty() {
            true => vec![("", [&samples.train[..], &samples.validation].concat())],
            false => vec![
                ("", samples.train.clone()),
                (" of the validation set", samples.validation.clone()),
            ],
        };
        let mut notes = Vec::new();
        for (file, indices) in files {
            let long = indices.iter().map(|&at| &samples.all[at]);
            let long = long.filter(|it| !it.is_divisible && it.tokens.len() > seq_len + 1);
            let (cut, lost): (Vec<_>, Vec<_>) = long
                .partition(|it| samples.is_scored[it.tokens.start..][..=*seq_len].contains(&true));
            for (what, found) in [("cut to", cut), ("left out for having no reply in", lost)] {
                let lines = Vec::from_iter(found.iter().map(|it| it.line).collect::<BTreeSet<_>>());
                notes.extend((!lines.is_empty()).then(|| {
                    format!(
                        "{what} their first {seq_len} tokens: {}{file}; {advice}",
                        places("line", &lines)
                    )
                }));
            }
        }
        notes
    }

    fn part(&self, split: Split) -> &[Vec<Range<usize>>] {
        &self.rows[usize::from(split == Split::Validation)]
    }
}

/// Puts each run in the row that it leaves the least room in.
fn best_fit(mut runs: Vec<Range<usize>>, seq_len: usize) -> Vec<Vec<Range<usize>>> {
    runs.sort_by_key(|run| Reverse(run.len()));
    let (mut rows, mut by_room) = (Vec::new(), BTreeSet::new());
    for run in runs {
        let (room, row) = by_room.range((run.len(), 0)..).next().copied().unwrap_or_else(|| {
            rows.push(Vec::new());
            (seq_len, rows.len() - 1)
        });
        by_room.remove(&(room, row));
        by_room.insert((room - run.len(), row));
        rows[row].push(run);
    }
    rows
}

/// Rows that a step takes together. Each tensor is `[rows, seq_len]`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PackedBatch {
    /// The tokens.
    pub tokens: Vec<i32>,
    /// The position of each in its own sample.
    pub positions: Vec<i32>,
    /// The token that follows each, or [`IGNORED`].
    pub targets: Vec<i32>,
    /// The number of rows.
    pub rows: usize,
}

/// Gives the rows of a [`Packing`] in batches, from one epoch on into the next. It needs no thread.
pub struct PackedLoader {
    packing: Packing,
    order: Order,
    remaining: Range<u64>,
    batch: PackedBatch,
}

impl PackedLoader {
    /// A row takes the place of a sample in `options`.
    pub fn new(packing: &Packing, options: &LoaderOptions) -> Result<Self> {
        let order = Order::new(packing.rows(options.split), options)?;
        Ok(Self {
            packing: packing.clone(),
            remaining: order.numbers(),
            order,
            batch: PackedBatch::default(),
        })
    }

    /// The next batch. `None` follows the last epoch.
    pub fn next_batch(&mut self) -> Option<&PackedBatch> {
        let Self { packing, order, remaining, batch } = self;
        let chosen = order.samples(order.position(remaining.next()?));
        let (PackedBatch { tokens, positions, targets, rows }, samples) =
            (&mut *batch, &packing.samples);
        *rows = chosen.len();
        [&mut *tokens, positions, targets].into_iter().for_each(Vec::clear);
        for row in chosen {
            let end = tokens.len() + packing.seq_len;
            for run in &packing.part(order.options.split)[row] {
                let target = |at: usize| {
                    if samples.is_scored[at + 1] { samples.tokens[at + 1] } else { IGNORED }
                };
                tokens.extend(&samples.tokens[run.clone()]);
                positions.extend(0..run.len() as i32);
                targets.extend(run.clone().map(target));
            }
            tokens.resize(end, 0);
            positions.resize(end, 0);
            targets.resize(end, IGNORED);
        }
        Some(batch)
    }

    /// The batch that [`next_batch`](Self::next_batch) gave last. Before the first it is empty.
    pub fn batch(&self) -> &PackedBatch {
        &self.batch
    }
}
