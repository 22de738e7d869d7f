//! Batches of scaled rows.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::{Scaling, Table};
use crate::order::Order;
use crate::prefetch::{Filler, Prefetcher};
use crate::{LoaderOptions, Position, Result, Split};

/// Rows that a step takes together.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Batch {
    /// The scaled inputs, as `[rows, inputs]`.
    pub inputs: Vec<f32>,
    /// The scaled targets, if they are numbers.
    pub values: Vec<f32>,
    /// The targets, if they are classes.
    pub labels: Vec<i32>,
    /// The number of rows, which is this worker's share.
    pub rows: usize,
    /// The number of rows over all workers.
    pub global_len: usize,
    /// The batch's place in the run.
    pub position: Position,
}

/// A table's two parts, scaled for a model. Clones share the values.
#[derive(Clone, Debug)]
pub struct Dataset {
    train: Arc<Batch>,
    validation: Arc<Batch>,
    width: usize,
}

impl Dataset {
    /// Scales every row of `table`.
    pub fn new(table: &Table, scaling: &Scaling) -> Self {
        let [train, validation] = [Split::Train, Split::Validation].map(|split| {
            let mut part = Batch { rows: table.rows(split).len(), ..Batch::default() };
            let mut scaled = Vec::new();
            for &row in table.rows(split) {
                scaling.apply(table.inputs(row), &mut scaled);
                part.inputs.extend(scaled.iter().map(|&value| value as f32));
                match (table.targets().get(row), scaling.target()) {
                    (Some(&value), Some(scale)) => part.values.push(scale.apply(value) as f32),
                    (Some(&class), None) => part.labels.push(class as i32),
                    (None, _) => {}
                }
            }
            Arc::new(part)
        });
        Self { train, validation, width: table.schema().inputs.len() }
    }

    /// The number of rows in a part.
    pub fn len(&self, split: Split) -> usize {
        self.part(split).rows
    }

    /// The class of each of them. Numbers have none.
    pub fn labels(&self, split: Split) -> &[i32] {
        &self.part(split).labels
    }

    fn part(&self, split: Split) -> &Batch {
        if split == Split::Train { &self.train } else { &self.validation }
    }
}

/// Gives the batches of a table in order, from one epoch on into the next.
pub struct Loader {
    prefetcher: Prefetcher<BatchFiller>,
}

impl Loader {
    /// Starts loading. Dropping the loader stops its threads.
    pub fn new(dataset: &Dataset, options: &LoaderOptions) -> Result<Self> {
        let order = Arc::new(Order::new(dataset.len(options.split), options)?);
        let filler = || BatchFiller { dataset: dataset.clone(), order: Arc::clone(&order) };
        Ok(Self { prefetcher: Prefetcher::new(order.numbers(), options.threads, filler)? })
    }

    /// Waits for the next batch, and recycles the one before. `None` follows the last epoch.
    pub fn next_batch(&mut self) -> Option<&Batch> {
        self.prefetcher.advance().map(|batch| &*batch)
    }

    /// The batch that [`next_batch`](Self::next_batch) gave last. Before the first it is empty.
    pub fn batch(&self) -> &Batch {
        self.prefetcher.current()
    }
}

struct BatchFiller {
    dataset: Dataset,
    order: Arc<Order>,
}

impl Filler for BatchFiller {
    type Buffer = Batch;

    fn fill(&mut self, number: u64, batch: &mut Batch, _: &AtomicBool) {
        let (part, width) = (self.dataset.part(self.order.options.split), self.dataset.width);
        batch.position = self.order.position(number);
        let rows = self.order.samples(batch.position);
        (batch.rows, batch.global_len) = (rows.len(), self.order.global_len(batch.position));
        batch.inputs.clear();
        batch.values.clear();
        batch.labels.clear();
        for row in rows {
            batch.inputs.extend_from_slice(&part.inputs[row * width..][..width]);
            batch.values.extend(part.values.get(row));
            batch.labels.extend(part.labels.get(row));
        }
    }
}
