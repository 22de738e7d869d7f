//! Batches of texts of like length, each text in a row of its own, so that few tokens are padding.

use std::cmp::Reverse;
use std::ops::Range;
use std::sync::Arc;

use super::Samples;
use crate::order::Order;
use crate::random::{Permutation, Purpose, Random};
use crate::{LoaderOptions, Result, Split};

/// The batches whose texts are sorted together. More would save little padding, and mix the texts less.
const POOLED_BATCHES: usize = 64;

/// Texts that a step takes together.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct GroupedBatch {
    /// The tokens, as `[texts, length]`.
    pub tokens: Vec<i32>,
    /// The position of each in its text, or -1 for padding.
    pub positions: Vec<i32>,
    /// Each text's class.
    pub labels: Vec<i32>,
    /// Its index in its part.
    pub indices: Vec<usize>,
    /// It holds the longest text of the global batch, and so is the same on every worker.
    pub length: usize,
}

/// Gives the batches of some [`Samples`], from one epoch on into the next. It needs no thread.
///
/// The validation part comes longest first. The training part is grouped only if it is shuffled.
pub struct GroupedLoader {
    samples: Arc<Samples>,
    /// Gives places in the `arrangement`.
    order: Order,
    shuffles: bool,
    longest: usize,
    remaining: Range<u64>,
    /// An epoch, and the order of its samples.
    arrangement: Option<(u64, Vec<usize>)>,
    batch: GroupedBatch,
}

impl GroupedLoader {
    /// No batch is padded past the longest text of either part.
    pub fn new(samples: &Arc<Samples>, options: &LoaderOptions) -> Result<Self> {
        let in_order = LoaderOptions { shuffle: false, ..options.clone() };
        let order = Order::new(samples.len(options.split), &in_order)?;
        Ok(Self {
            samples: Arc::clone(samples),
            shuffles: options.shuffle,
            longest: samples.longest(),
            remaining: order.numbers(),
            order,
            arrangement: None,
            batch: GroupedBatch::default(),
        })
    }

    /// The next batch. `None` follows the last epoch.
    pub fn next_batch(&mut self) -> Option<&GroupedBatch> {
        let position = self.order.position(self.remaining.next()?);
        let known = self.arrangement.take().filter(|it| it.0 == position.epoch);
        let arranged = known.unwrap_or_else(|| (position.epoch, self.arrange(position.epoch)));
        let (Self { samples, order, longest, batch, .. }, indices) = (&mut *self, &arranged.1);
        let LoaderOptions { split, batch_size, has_one_length, .. } = order.options;
        let global = &indices[position.batch * batch_size..][..order.global_len(position)];
        let needed = global.iter().map(|&it| samples.tokens(split, it).len()).max().unwrap_or(1);

        let GroupedBatch { tokens, positions, labels, indices: own, length } = batch;
        *length = if has_one_length { *longest } else { padded(needed).min(*longest) };
        [&mut *tokens, positions, labels].into_iter().for_each(Vec::clear);
        own.clear();
        for index in order.samples(position).map(|place| indices[place]) {
            let (text, end) = (samples.tokens(split, index), tokens.len() + *length);
            tokens.extend(text);
            tokens.resize(end, 0);
            positions.extend(0..text.len() as i32);
            positions.resize(end, -1);
            labels.push(samples.label(split, index));
            own.push(index);
        }
        self.arrangement = Some(arranged);
        Some(&self.batch)
    }

    /// The batch that [`next_batch`](Self::next_batch) gave last. Before the first it is empty.
    pub fn batch(&self) -> &GroupedBatch {
        &self.batch
    }

    fn arrange(&self, epoch: u64) -> Vec<usize> {
        let LoaderOptions { split, seed, batch_size, .. } = self.order.options;
        let count = self.samples.len(split);
        let longest_first = |&index: &usize| Reverse(self.samples.tokens(split, index).len());
        if !self.shuffles {
            let mut indices = Vec::from_iter(0..count);
            if split == Split::Validation {
                indices.sort_by_key(longest_first);
            }
            return indices;
        }
        let shuffled = Permutation::new(count, Random::new(Purpose::Order, &[seed, epoch]));
        let mut indices: Vec<_> = (0..count).map(|place| shuffled.at(place)).collect();
        // A short last batch stays last, and is of any texts.
        let (whole, rest) = indices.split_at_mut(count - count % batch_size);
        let pools = whole.chunks_mut(batch_size.saturating_mul(POOLED_BATCHES));
        pools.for_each(|pool| pool.sort_by_key(longest_first));
        let batches: Vec<_> = whole.chunks(batch_size).collect();
        let turns = Permutation::new(batches.len(), Random::new(Purpose::Grouping, &[seed, epoch]));
        (0..batches.len()).flat_map(|turn| batches[turns.at(turn)]).chain(&*rest).copied().collect()
    }
}

/// Each length takes a plan of its own. Most texts are short, and past those there are only eight lengths from
/// one power of two to the next.
fn padded(length: usize) -> usize {
    if length <= 32 { length } else { length.next_multiple_of(length.next_power_of_two() / 16) }
}
