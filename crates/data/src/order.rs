//! Which samples a batch holds, whatever kind of data they are.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::random::{Permutation, Purpose, Random};
use crate::{Error, Result};

const MAX_THREADS: usize = 1024;

/// A part of a data set.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Split {
    /// What a model learns from.
    Train,
    /// What it is scored on.
    Validation,
}

/// A batch's place in a run. Both numbers count from zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Position {
    /// The pass over the data.
    pub epoch: u64,
    /// The batch within that pass.
    pub batch: usize,
}

/// One worker's share of every global batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Share {
    /// This worker, from zero.
    pub rank: usize,
    /// How many workers share a batch.
    pub workers: usize,
}

impl Share {
    /// The whole of every batch.
    pub const WHOLE: Self = Self { rank: 0, workers: 1 };

    /// This worker's rows in a global batch of `len` samples. There may be none.
    pub fn rows(self, len: usize) -> Range<usize> {
        len * self.rank / self.workers..len * (self.rank + 1) / self.workers
    }

    /// Those rows of `values`, which hold the `len` samples one after the other.
    pub fn of<T>(self, values: &[T], len: usize) -> &[T] {
        let (rows, width) = (self.rows(len), values.len() / len.max(1));
        &values[rows.start * width..rows.end * width]
    }
}

/// Which batches a loader gives, and with how many threads.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LoaderOptions {
    /// The part of the data set to go through.
    pub split: Split,
    /// Samples in a global batch. An epoch's last batch holds what remains.
    pub batch_size: usize,
    /// Decides the order and the augmentation.
    pub seed: u64,
    /// Whether each epoch has an order of its own. Otherwise samples come in file order.
    pub shuffle: bool,
    /// In file order, each epoch starts with so many of the samples that ended the one before.
    pub rotation: usize,
    /// The first batch to give. A batch number past its epoch's end counts on into later epochs.
    pub start: Position,
    /// The loader ends when it reaches this epoch; with `None`, never.
    pub epochs: Option<u64>,
    /// It also ends after this many batches.
    pub batches: Option<u64>,
    /// Threads that load ahead. With none, the caller's thread loads each batch when asked.
    pub threads: usize,
    /// The rows of each global batch to load.
    pub share: Share,
    /// If a global batch is computed in parts of this size, the share is of each part.
    pub part_size: Option<usize>,
    /// Whether all batches of texts are padded to one length, and not each to its own.
    pub has_one_length: bool,
}

impl LoaderOptions {
    /// Shuffled epochs of the training part without end, on one thread.
    pub fn train(batch_size: usize, seed: u64) -> Self {
        Self {
            split: Split::Train,
            batch_size,
            seed,
            shuffle: true,
            rotation: 0,
            start: Position::default(),
            epochs: None,
            threads: 1,
            share: Share::WHOLE,
            part_size: None,
            has_one_length: false,
            batches: None,
        }
    }

    /// One pass over the validation part in file order, on one thread.
    pub fn validation(batch_size: usize) -> Self {
        let train = Self::train(batch_size, 0);
        Self { split: Split::Validation, shuffle: false, epochs: Some(1), ..train }
    }

    /// How many batches a loader keeps in memory: one per thread, and the one in use.
    pub fn buffers(&self) -> usize {
        self.threads + 1
    }
}

/// The batches of a run, numbered across epochs.
pub(crate) struct Order {
    pub options: LoaderOptions,
    samples: usize,
}

impl Order {
    pub fn new(samples: usize, options: &LoaderOptions) -> Result<Self> {
        let Share { rank, workers } = options.share;
        let problem = if options.batch_size == 0 || options.part_size == Some(0) {
            "the batch size must be at least 1".to_owned()
        } else if rank >= workers {
            format!("there is no rank {rank} among {workers} workers")
        } else if options.threads > MAX_THREADS {
            format!("{} loaders are too many; the limit is {MAX_THREADS}", options.threads)
        } else {
            return Ok(Self { options: options.clone(), samples });
        };
        Err(Error::Setting(problem))
    }

    pub fn batches_per_epoch(&self) -> usize {
        self.samples.div_ceil(self.options.batch_size)
    }

    /// The numbers of the batches to give.
    pub fn numbers(&self) -> Range<u64> {
        let first_of = |epoch: u64| epoch.saturating_mul(self.batches_per_epoch() as u64);
        let Position { epoch, batch } = self.options.start;
        let end = first_of(self.options.epochs.unwrap_or(u64::MAX));
        let start = first_of(epoch).saturating_add(batch as u64).min(end);
        start..end.min(start.saturating_add(self.options.batches.unwrap_or(u64::MAX)))
    }

    pub fn position(&self, number: u64) -> Position {
        let per_epoch = self.batches_per_epoch() as u64;
        Position { epoch: number / per_epoch, batch: (number % per_epoch) as usize }
    }

    /// The size of a batch over all workers.
    pub fn global_len(&self, position: Position) -> usize {
        self.options.batch_size.min(self.samples - position.batch * self.options.batch_size)
    }

    /// This worker's samples in a batch.
    pub fn samples(&self, position: Position) -> impl ExactSizeIterator<Item = usize> {
        let LoaderOptions { batch_size, seed, shuffle, share, .. } = self.options;
        let shuffled =
            Permutation::new(self.samples, Random::new(Purpose::Order, &[seed, position.epoch]));
        let (len, part) = (self.global_len(position), self.options.part_size.unwrap_or(batch_size));
        let own = |start: usize| share.rows(part.min(len - start)).map(move |row| start + row);
        let rows: Vec<_> = (0..len).step_by(part).flat_map(own).collect();
        let samples = self.samples;
        let turned =
            self.options.rotation as u128 * u128::from(position.epoch) % samples.max(1) as u128;
        rows.into_iter().map(move |row| {
            let place = position.batch * batch_size + row;
            if shuffle { shuffled.at(place) } else { (place + samples - turned as usize) % samples }
        })
    }
}

/// Divides samples into a training part and a held-out tenth, each in file order. Every class
/// gives its own tenth, to within one sample.
pub(crate) fn hold_out(labels: &[i32], seed: u64) -> (Vec<usize>, Vec<usize>) {
    let len = labels.len();
    let shuffled = Permutation::new(len, Random::new(Purpose::HeldOut, &[seed]));
    let mut by_class: Vec<_> = (0..len).map(|place| shuffled.at(place)).collect();
    by_class.sort_by_key(|&sample| labels[sample]);

    let count = (len / 10).max(usize::from(len > 1));
    let mut held = vec![false; len];
    for k in 0..count {
        held[by_class[(2 * k + 1) * len / (2 * count)]] = true;
    }
    (0..len).partition(|&sample| !held[sample])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rotation_brings_the_last_samples_of_an_epoch_to_the_start_of_the_next() {
        let options = LoaderOptions { shuffle: false, rotation: 1, ..LoaderOptions::train(3, 0) };
        let order = Order::new(4, &options).unwrap();
        let batches = (0..6).map(|number| Vec::from_iter(order.samples(order.position(number))));
        let expected: [&[usize]; 6] = [&[0, 1, 2], &[3], &[3, 0, 1], &[2], &[2, 3, 0], &[1]];
        assert_eq!(Vec::from_iter(batches), expected);
    }
}
