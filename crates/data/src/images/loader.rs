//! Batches of images, loaded ahead of the step.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::picture::Canvas;
use super::transform::Transform;
use super::{Augmentation, Dataset, Preprocessing};
use crate::order::Order;
use crate::prefetch::{Filler, Prefetcher};
use crate::random::{Purpose, Random};
use crate::{Error, LoaderOptions, Position, Result, Skipped};

/// Samples that a step takes together. An image that fails to decode is left out, so a batch can
/// be shorter than planned, or even empty.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Batch {
    /// The pixels, as `[len, height, width, channels]`.
    pub images: Vec<f32>,
    /// Each sample's class.
    pub labels: Vec<i32>,
    /// Each sample's index in its part of the data set.
    pub indices: Vec<usize>,
    /// The batch's place in the run.
    pub position: Position,
    /// Whether it is the last of its epoch.
    pub ends_epoch: bool,
    /// The samples planned for this batch over all workers.
    pub global_len: usize,
    /// The images left out of this batch that this loader has not named before.
    pub skipped: Vec<Skipped>,
}

impl Batch {
    /// The number of samples.
    pub fn len(&self) -> usize {
        self.labels.len()
    }

    /// Whether there are no samples.
    pub fn is_empty(&self) -> bool {
        self.labels.is_empty()
    }
}

/// Gives the batches of a data set in order, from one epoch on into the next.
pub struct Loader {
    prefetcher: Prefetcher<BatchFiller>,
    order: Arc<Order>,
    named: HashSet<PathBuf>,
}

impl Loader {
    /// Starts loading. Dropping the loader stops its threads.
    pub fn new(
        dataset: &Dataset,
        preprocessing: &Preprocessing,
        augmentation: Augmentation,
        options: &LoaderOptions,
    ) -> Result<Self> {
        preprocessing.check()?;
        dataset.check_channels(preprocessing)?;
        let order = Arc::new(Order::new(dataset.len(options.split), options)?);
        let filler = || BatchFiller {
            dataset: dataset.clone(),
            order: Arc::clone(&order),
            transform: Transform::new(preprocessing, augmentation)
                .with_floats(dataset.float_range()),
            image_len: preprocessing.image_len(),
            canvas: preprocessing.canvas(),
        };
        let prefetcher = Prefetcher::new(order.numbers(), options.threads, filler)?;
        Ok(Self { prefetcher, order, named: HashSet::new() })
    }

    /// The number of batches in every epoch.
    pub fn batches_per_epoch(&self) -> usize {
        self.order.batches_per_epoch()
    }

    /// Waits for the next batch, and recycles the one before. `None` follows the last epoch.
    ///
    /// It fails if one of the batch's files has vanished or changed since the data was opened.
    pub fn next_batch(&mut self) -> Result<Option<&Batch>> {
        let Some((batch, failure)) = self.prefetcher.advance() else { return Ok(None) };
        if let Some(error) = failure.take() {
            return Err(error);
        }
        batch.skipped.retain(|skipped| self.named.insert(skipped.path.clone()));
        Ok(Some(batch))
    }

    /// The batch that [`next_batch`](Self::next_batch) gave last. Before the first it is empty.
    pub fn batch(&self) -> &Batch {
        &self.prefetcher.current().0
    }
}

struct BatchFiller {
    dataset: Dataset,
    order: Arc<Order>,
    transform: Transform,
    image_len: usize,
    canvas: Canvas,
}

impl Filler for BatchFiller {
    type Buffer = (Batch, Option<Error>);

    fn fill(&mut self, number: u64, (batch, failure): &mut Self::Buffer, stop: &AtomicBool) {
        let LoaderOptions { split, seed, .. } = self.order.options;
        let position = self.order.position(number);
        let samples = self.order.samples(position);
        batch.position = position;
        batch.ends_epoch = position.batch + 1 == self.order.batches_per_epoch();
        batch.global_len = self.order.global_len(position);
        batch.labels.clear();
        batch.indices.clear();
        batch.skipped.clear();
        let len = samples.len() * self.image_len;
        batch.images.reserve_exact(len.saturating_sub(batch.images.len()));
        batch.images.resize(len, 0.0);

        for index in samples.take_while(|_| !stop.load(Ordering::Relaxed)) {
            match self.dataset.read(split, index, &mut self.canvas) {
                Ok(Ok(picture)) => {
                    let key = [seed, position.epoch, index as u64];
                    let start = batch.len() * self.image_len;
                    let out = &mut batch.images[start..start + self.image_len];
                    self.transform.apply(picture, Random::new(Purpose::Augmentation, &key), out);
                    batch.labels.push(self.dataset.label(split, index));
                    batch.indices.push(index);
                }
                Ok(Err(skipped)) => batch.skipped.push(skipped),
                Err(error) => {
                    *failure = Some(error);
                    break;
                }
            }
        }
        batch.images.truncate(batch.len() * self.image_len);
    }
}
