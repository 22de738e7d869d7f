//! How a step is asked to split.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

/// The axes that a strategy can name. The last varies fastest over a layer's workers.
pub const AXES: [char; 5] = ['n', 'c', 'h', 'w', 'k'];

/// The placement of each layer that has one of its own. Any other follows what feeds it where it
/// can, and is otherwise split by sample. So an empty strategy is data parallelism.
pub type Placements = BTreeMap<String, Placement>;

/// How a step is split: each layer, the batch in time, and the states. It prints as a strategy file. The
/// default is data parallelism.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Strategy {
    #[doc(hidden)]
    pub placements: Placements,
    /// The parts of the batch that go through the layers one after another.
    pub micro_batches: usize,
    /// What is spread over workers that would otherwise each hold a copy.
    pub shard: Shard,
}

/// What of a layer's states is spread over the workers that share its samples.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Shard {
    /// Each has all of them.
    #[default]
    Nothing,
    /// Each has a part of the optimiser's state, and updates that part of the weights.
    Optimizer,
    /// Each keeps only that part of the weights too. They are gathered just before each use.
    Weights,
}

impl Default for Strategy {
    fn default() -> Self {
        Placements::new().into()
    }
}

#[doc(hidden)]
impl From<Placements> for Strategy {
    fn from(placements: Placements) -> Self {
        Self { placements, micro_batches: 1, shard: Shard::Nothing }
    }
}

impl Strategy {
    /// The most micro-batches. Each is a copy of the step's graph.
    pub const MOST_MICRO_BATCHES: usize = 256;

    /// The layers that are split in a way of their own. Any other follows what feeds it where it can,
    /// and is otherwise split by sample.
    pub fn layers(&self) -> impl ExactSizeIterator<Item = &str> {
        self.placements.keys().map(String::as_str)
    }

    /// Whether every layer is split by sample.
    pub fn is_data_parallel(&self) -> bool {
        self.placements.is_empty()
    }

    /// Whether it is data parallelism as that runs where memory is no concern.
    pub fn is_usual(&self) -> bool {
        self.is_data_parallel() && self.micro_batches == 1 && self.shard != Shard::Weights
    }

    /// The fewest workers that it can run on.
    pub fn workers(&self) -> usize {
        self.placements.values().flat_map(|it| &it.workers).max().map_or(1, |last| last + 1)
    }

    /// Its pipeline, its micro-batches and what it shards, each in a few words if it has any.
    pub fn methods(&self) -> Vec<String> {
        let Self { micro_batches, shard, .. } = self;
        let sharded = match shard {
            Shard::Nothing => None,
            Shard::Optimizer => Some("the optimiser sharded".into()),
            Shard::Weights => Some("weights and optimiser sharded".into()),
        };
        let pipeline =
            (self.stages() > 1).then(|| format!("a pipeline of {} stages", self.stages()));
        let parts = (*micro_batches > 1).then(|| format!("{micro_batches} micro-batches"));
        [pipeline, parts, sharded].into_iter().flatten().collect()
    }

    /// The stages of the pipeline that it is: groups of workers that each have whole layers of their own. Any other
    /// strategy has one.
    pub fn stages(&self) -> usize {
        let mut groups: Vec<_> = self.placements.values().map(|it| &it.workers).collect();
        groups.sort_unstable();
        groups.dedup();
        let workers: BTreeSet<_> = groups.iter().copied().flatten().collect();
        let are_apart = workers.len() == groups.iter().map(|it| it.len()).sum::<usize>();
        let is_whole = |placement: &Placement| placement.cuts().all(|(axis, _)| axis == 'n');
        if are_apart && self.placements.values().all(is_whole) { groups.len().max(1) } else { 1 }
    }
}

/// How one layer is split.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Placement {
    /// The number of parts along each of [`AXES`].
    pub parts: [usize; 5],
    /// A different worker for each tile.
    pub workers: Vec<usize>,
}

impl Placement {
    /// Each axis that is cut, with its number of parts.
    pub fn cuts(&self) -> impl Iterator<Item = (char, usize)> {
        AXES.into_iter().zip(self.parts).filter(|&(_, parts)| parts > 1)
    }
}
