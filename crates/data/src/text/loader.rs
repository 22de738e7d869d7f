//! Batches of windows, loaded ahead of the step.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::Corpus;
use crate::order::Order;
use crate::prefetch::{Filler, Prefetcher};
use crate::random::{Purpose, Random};
use crate::{Error, LoaderOptions, Position, Result};

/// Windows of text that a step takes together.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Batch {
    /// The tokens, as `[windows, seq_len]`.
    pub tokens: Vec<i32>,
    /// The token that follows each of them.
    pub targets: Vec<i32>,
    /// The number of windows.
    pub windows: usize,
    /// The batch's place in the run.
    pub position: Position,
}

/// Gives the batches of a corpus in order, from one epoch on into the next.
///
/// A sample is a window, and windows follow each other without a gap. Shuffling also shifts all
/// of an epoch's windows by the same random distance, so that each epoch cuts the text anew.
pub struct Loader {
    prefetcher: Prefetcher<BatchFiller>,
}

impl Loader {
    /// Starts loading windows of `seq_len` tokens. Dropping the loader stops its threads.
    pub fn new(corpus: &Corpus, seq_len: usize, options: &LoaderOptions) -> Result<Self> {
        if seq_len == 0 {
            return Err(Error::Setting("a window must have at least 1 token".into()));
        }
        let order = Arc::new(Order::new(corpus.windows(options.split, seq_len), options)?);
        let filler = || BatchFiller { corpus: corpus.clone(), order: Arc::clone(&order), seq_len };
        Ok(Self { prefetcher: Prefetcher::new(order.numbers(), options.threads, filler)? })
    }

    /// Waits for the next batch, and recycles the one before. `None` follows the last epoch.
    ///
    /// It fails if the batch has a token outside the vocabulary.
    pub fn next_batch(&mut self) -> Result<Option<&Batch>> {
        let Some((batch, failure)) = self.prefetcher.advance() else { return Ok(None) };
        failure.take().map_or(Ok(Some(batch)), Err)
    }

    /// The batch that [`next_batch`](Self::next_batch) gave last. Before the first it is empty.
    pub fn batch(&self) -> &Batch {
        &self.prefetcher.current().0
    }
}

struct BatchFiller {
    corpus: Corpus,
    order: Arc<Order>,
    seq_len: usize,
}

impl Filler for BatchFiller {
    type Buffer = (Batch, Option<Error>);

    fn fill(&mut self, number: u64, (batch, failure): &mut Self::Buffer, _: &AtomicBool) {
        let Self { ref corpus, ref order, seq_len } = *self;
        let LoaderOptions { split, seed, shuffle, .. } = order.options;
        let position = order.position(number);
        let windows = order.samples(position);
        (batch.position, batch.windows) = (position, windows.len());
        batch.tokens.resize(windows.len() * seq_len, 0);
        batch.targets.resize(windows.len() * seq_len, 0);

        let mut random = Random::new(Purpose::WindowShift, &[seed, position.epoch]);
        let shift = if shuffle { random.below(seq_len) } else { 0 };
        let last_start = corpus.tokens(split) - 1 - seq_len;
        let rows = batch.tokens.chunks_mut(seq_len).zip(batch.targets.chunks_mut(seq_len));
        let read = windows.zip(rows).try_for_each(|(window, (tokens, targets))| {
            let start = last_start.min(window * seq_len + shift);
            corpus.read(split, start, tokens)?;
            corpus.read(split, start + 1, targets)
        });
        *failure = read.err();
    }
}
