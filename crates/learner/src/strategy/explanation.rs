//! A strategy's predicted costs, beside those of data parallelism.

use std::fmt;
use std::path::PathBuf;

use serde::Serialize;
use shardwise_runtime::cost::{Interval, LayerCost, Simulation};
use shardwise_runtime::search::{Candidate, Found};
use shardwise_runtime::split::Layer;
use shardwise_runtime::strategy::describe;

use super::{Shard, Strategy};
use crate::units;

/// A strategy, and what it is predicted to cost. It prints as a table of the layers.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Explanation {
    /// The time of a step.
    pub step_seconds: f64,
    /// The same with every layer split by sample.
    pub data_parallel_step_seconds: f64,
    /// The time taken by measuring and searching.
    pub search_seconds: f64,
    /// The weights, optimiser state and activations of the worker that has most.
    pub memory_bytes: u64,
    /// The same with every layer split by sample.
    pub data_parallel_memory_bytes: u64,
    /// Whether that fits in a worker's memory.
    pub fits: bool,
    /// The time in a step for computing activations again, which were dropped to save memory.
    pub recompute_seconds: f64,
    /// The stages of its pipeline, or 1.
    pub stages: usize,
    /// See [`Strategy::micro_batches`].
    pub micro_batches: usize,
    /// See [`Strategy::shard`].
    pub shard: Shard,
    /// The number of workers.
    pub workers: usize,
    /// The samples in a step.
    pub batch_size: usize,
    /// The workers and their links, in words.
    pub cluster: String,
    /// Why this strategy, in words.
    pub verdict: String,
    /// The layers in the order of the forward pass, and then all other work as one.
    pub layers: Vec<LayerExplanation>,
    /// The strategy as TOML.
    pub strategy: String,
    /// The page with the step's timeline, if one was written.
    #[serde(serialize_with = "optional_path")]
    pub timeline: Option<PathBuf>,
    /// The strategy itself, for [`StrategyChoice::Given`](super::StrategyChoice::Given).
    #[serde(skip)]
    pub chosen: Strategy,
    /// The rank of each simulated worker and what it does when: under the strategy, and then under
    /// data parallelism.
    #[serde(skip)]
    pub schedules: [Vec<(usize, Vec<Interval>)>; 2],
}

fn optional_path<S: serde::Serializer>(path: &Option<PathBuf>, to: S) -> Result<S::Ok, S::Error> {
    path.as_ref().map(|path| path.display().to_string()).serialize(to)
}

/// One layer's costs for the worker that it costs most. Each pair is under the strategy, and then
/// under data parallelism.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct LayerExplanation {
    /// The layer.
    pub name: String,
    /// How it is split. Empty if it follows what feeds it.
    pub split: String,
    /// Forward, backward and update.
    pub compute_seconds: [f64; 2],
    /// Computing its results again, under the strategy.
    pub recompute_seconds: f64,
    /// What is sent for its results and gradients.
    pub bytes_sent: [u64; 2],
    /// Its weights, their optimiser state, and its results.
    pub memory_bytes: [u64; 2],
}

/// Why the search chose what it did, in words.
pub(crate) fn verdict(found: &Found, memory_bytes: u64) -> String {
    let [best, plain] = [&found.best.simulation, &found.data_parallel.simulation];
    let gain = plain.seconds / best.seconds;
    if best.memory_bytes > memory_bytes {
        format!(
            "nothing fits in the {} that a step may take, nor does this",
            units::bytes(memory_bytes)
        )
    } else if plain.memory_bytes > memory_bytes {
        format!(
            "the fastest that fits in the {} that a step may take, which data parallelism does not",
            units::bytes(memory_bytes)
        )
    } else if found.is_clear_gain {
        format!("{gain:.2}x as fast as data parallelism")
    } else if found.best.strategy.is_data_parallel() {
        "data parallelism, as nothing faster was found".into()
    } else {
        format!("data parallelism, as the best gain ({gain:.2}x) is within the simulator's error")
    }
}

/// Each layer's costs under a strategy, and under data parallelism.
pub(crate) fn rows(layers: &[Layer], candidates: [&Candidate; 2]) -> Vec<LayerExplanation> {
    let row = |name: &str, counts: &dyn Fn(&str) -> bool| {
        let costs = |Simulation { layers, .. }: &Simulation| -> Vec<_> {
            layers.iter().filter(|(name, _)| counts(name)).map(|(_, cost)| *cost).collect()
        };
        let total = |simulation: &Simulation| {
            costs(simulation).into_iter().fold(
                (0.0, 0, 0),
                |sums, LayerCost { compute_seconds, bytes_sent, memory_bytes, .. }| {
                    (sums.0 + compute_seconds, sums.1 + bytes_sent, sums.2 + memory_bytes)
                },
            )
        };
        let totals = candidates.map(|it| total(&it.simulation));
        LayerExplanation {
            name: name.into(),
            split: candidates[0].strategy.placements.get(name).map(describe).unwrap_or_default(),
            compute_seconds: totals.map(|it| it.0),
            recompute_seconds: costs(&candidates[0].simulation)
                .iter()
                .fold(0.0, |sum, it| sum + it.repeated_seconds),
            bytes_sent: totals.map(|it| it.1),
            memory_bytes: totals.map(|it| it.2),
        }
    };
    let named = layers.iter().map(|layer| row(&layer.name, &|name| name == layer.name));
    named.chain([row("(other)", &|name| layers.iter().all(|layer| layer.name != name))]).collect()
}

impl Explanation {
    /// How the step is run beside the split of each layer, in words. Empty if there is nothing to say.
    pub fn method(&self) -> String {
        let recomputing =
            format!("activations recomputed in {}", units::milliseconds(self.recompute_seconds));
        let mut words = self.chosen.methods();
        words.extend((self.recompute_seconds > 0.0).then_some(recomputing));
        words.join(", ")
    }
}

impl LayerExplanation {
    /// How it is split and whether it is recomputed, in words.
    pub fn treatment(&self) -> String {
        let split = if self.split.is_empty() { "follows" } else { &self.split };
        format!("{split}{}", if self.recompute_seconds > 0.0 { ", recomputed" } else { "" })
    }

    /// Its compute, bytes and memory as text: under the strategy, and then under data parallelism.
    pub fn cells(&self) -> Vec<String> {
        let side = |it: usize| {
            let sent = if self.bytes_sent[it] == 0 {
                "-".into()
            } else {
                units::fine_bytes(self.bytes_sent[it])
            };
            [
                units::milliseconds(self.compute_seconds[it]),
                sent,
                units::fine_bytes(self.memory_bytes[it]),
            ]
        };
        [side(0), side(1)].concat()
    }
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let widest =
            |of: fn(&LayerExplanation) -> usize| self.layers.iter().map(of).fold(7, usize::max);
        let (names, splits) = (widest(|it| it.name.len()), widest(|it| it.treatment().len()));
        writeln!(
            f,
            "{:names$}  {:splits$}{:>33}{:>33}",
            "", "", "this strategy", "data parallelism"
        )?;
        let titles =
            ["compute", "sent", "memory"].repeat(2).into_iter().map(String::from).collect();
        let rows = self.layers.iter().map(|it| (&it.name[..], it.treatment(), it.cells()));
        for (name, split, cells) in [("layer", "split".into(), titles)].into_iter().chain(rows) {
            let cells: String = cells
                .iter()
                .flat_map(|cell| [" ".repeat(11usize.saturating_sub(cell.len())), cell.clone()])
                .collect();
            writeln!(f, "{name:names$}  {split:splits$}{cells}")?;
        }
        let [step, plain] =
            [self.step_seconds, self.data_parallel_step_seconds].map(units::milliseconds);
        let [memory, plain_memory] =
            [self.memory_bytes, self.data_parallel_memory_bytes].map(units::bytes);
        writeln!(f, "\ncluster   {}\nchoice    {}", self.cluster, self.verdict)?;
        if !self.method().is_empty() {
            writeln!(f, "method    {}", self.method())?;
        }
        writeln!(
            f,
            "step      {step} for a batch of {}, predicted (data parallelism {plain})",
            self.batch_size
        )?;
        writeln!(f, "memory    {memory} a worker (data parallelism {plain_memory})")?;
        self.timeline.iter().try_for_each(|page| writeln!(f, "timeline  {}", page.display()))
    }
}
