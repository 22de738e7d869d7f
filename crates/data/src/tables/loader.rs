//! Batches of scaled rows.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::features::Coder;
use super::{Scaling, Table};
use crate::order::Order;
use crate::prefetch::{Filler, Prefetcher};
use crate::{LoaderOptions, Position, Result, Split};

/// Up to this size, all rows are scaled once. Those of a larger table are scaled for each batch.
const MOST_SCALED_BYTES: usize = 256 << 20;
const ROWS_AT_ONCE: usize = 128;

/// Rows that a step takes together.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Batch {
    /// The scaled inputs, as `[rows, width]`.
    pub inputs: Vec<f32>,
    /// The rows in the table of embeddings, as `[rows, embedded columns]`.
    pub ids: Vec<i32>,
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

impl Batch {
    fn clear(&mut self) {
        self.inputs.clear();
        self.ids.clear();
        self.values.clear();
        self.labels.clear();
    }
}

/// A table's two parts, for a model. Clones share the values.
#[derive(Clone, Debug)]
pub struct Dataset {
    train: Arc<Part>,
    validation: Arc<Part>,
    has_ids: bool,
}

#[derive(Debug)]
struct Part {
    /// The targets of all rows, and their inputs unless those are `unscaled`.
    all: Batch,
    unscaled: Option<Unscaled>,
}

#[derive(Debug)]
struct Unscaled {
    coder: Coder,
    scaling: Scaling,
    rows: Vec<u32>,
}

impl Unscaled {
    /// Adds the inputs of the part's rows at `places` to `batch`.
    fn scale(&self, places: impl Iterator<Item = usize>, batch: &mut Batch) {
        let rows = Vec::from_iter(places.map(|place| self.rows[place] as usize));
        let (mut values, mut scaled) = Default::default();
        for rows in rows.chunks(ROWS_AT_ONCE) {
            self.coder.rows(rows, &mut values);
            for row in values.chunks(values.len() / rows.len()) {
                self.scaling.apply(row, &mut scaled);
                batch.inputs.extend(scaled.iter().map(|&value| value as f32));
                batch.ids.extend(self.scaling.features().ids(row));
            }
        }
    }
}

impl Dataset {
    /// The rows of `table`, as `scaling` makes them.
    pub fn new(table: &Table, scaling: &Scaling) -> Self {
        Self::within(table, scaling, MOST_SCALED_BYTES)
    }

    fn within(table: &Table, scaling: &Scaling, most_bytes: usize) -> Self {
        let is_large = table.lines.len() * scaling.width() * size_of::<f32>() > most_bytes;
        let [train, validation] = [Split::Train, Split::Validation].map(|split| {
            let rows = table.rows(split);
            let mut all = Batch { rows: rows.len(), ..Batch::default() };
            let targets = rows.iter().filter_map(|&row| table.targets.get(row));
            match scaling.target() {
                Some(scale) => all.values.extend(targets.map(|&it| scale.apply(it) as f32)),
                None => all.labels.extend(targets.map(|&class| class as i32)),
            }
            let (coder, rows) =
                (Coder::new(table, scaling.features()), rows.iter().map(|&it| it as u32));
            let unscaled = Unscaled { coder, scaling: scaling.clone(), rows: rows.collect() };
            if !is_large {
                all.inputs.reserve(all.rows * scaling.width());
                unscaled.scale(0..all.rows, &mut all);
            }
            Arc::new(Part { all, unscaled: is_large.then_some(unscaled) })
        });
        Self { train, validation, has_ids: !scaling.features().embedded.is_empty() }
    }

    /// The number of rows in a part.
    pub fn len(&self, split: Split) -> usize {
        self.part(split).all.rows
    }

    /// The class of each of them. Numbers have none.
    pub fn labels(&self, split: Split) -> &[i32] {
        &self.part(split).all.labels
    }

    fn part(&self, split: Split) -> &Part {
        if split == Split::Train { &self.train } else { &self.validation }
    }
}

/// Gives the batches of a table in order, from one epoch on into the next.
pub struct Loader {
    prefetcher: Prefetcher<BatchFiller>,
    has_ids: bool,
}

impl Loader {
    /// Starts loading. Dropping the loader stops its threads.
    pub fn new(dataset: &Dataset, options: &LoaderOptions) -> Result<Self> {
        let order = Arc::new(Order::new(dataset.len(options.split), options)?);
        let filler = || BatchFiller { dataset: dataset.clone(), order: Arc::clone(&order) };
        Ok(Self {
            prefetcher: Prefetcher::new(order.numbers(), options.threads, filler)?,
            has_ids: dataset.has_ids,
        })
    }

    /// Waits for the next batch, and recycles the one before. `None` follows the last epoch.
    pub fn next_batch(&mut self) -> Option<&Batch> {
        self.prefetcher.advance().map(|batch| &*batch)
    }

    /// Whether its batches have [`ids`](Batch::ids), as an empty share of one does not show.
    pub fn has_ids(&self) -> bool {
        self.has_ids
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
        let Part { all, unscaled } = self.dataset.part(self.order.options.split);
        batch.position = self.order.position(number);
        let rows = Vec::from_iter(self.order.samples(batch.position));
        (batch.rows, batch.global_len) = (rows.len(), self.order.global_len(batch.position));
        batch.clear();
        let [width, ids] = [all.inputs.len(), all.ids.len()].map(|it| it / all.rows.max(1));
        for &row in &rows {
            batch.inputs.extend_from_slice(&all.inputs[row * width..][..width]);
            batch.ids.extend_from_slice(&all.ids[row * ids..][..ids]);
            batch.values.extend(all.values.get(row));
            batch.labels.extend(all.labels.get(row));
        }
        if let Some(unscaled) = unscaled {
            unscaled.scale(rows.into_iter(), batch);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::InMemory;
    use crate::tables::{Frame, Series};

    #[test]
    fn a_large_table_gives_the_batches_of_a_small_one() {
        let column = |cell: fn(usize) -> String| Series::Texts((0..400).map(cell).collect());
        let frame = Frame::new([
            ("zone", column(|it| format!("zone {}", it % 50))),
            (
                "size",
                column(|it| if it % 7 == 0 { String::new() } else { format!("{}.5", it * it) }),
            ),
            ("y", column(|it| format!("{it}.25"))),
        ]);
        let table = Table::open(&InMemory::Table(frame.unwrap()), None).unwrap().hold_out(0);
        let scaling = Scaling::robust(&table, |_| 4);
        let [small, large] = [usize::MAX, 0].map(|bytes| {
            let dataset = Dataset::within(&table, &scaling, bytes);
            let mut loader = Loader::new(&dataset, &LoaderOptions::train(9, 1)).unwrap();
            loader.next_batch().unwrap().clone()
        });
        assert_eq!((small.inputs.len(), small.ids.len()), (9 * 7, 9));
        assert_eq!(small, large);
    }
}
