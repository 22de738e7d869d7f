//! Finds the fastest strategy that fits in memory.
//!
//! Tables give each layer's cost under each of its placements, and the cost of moving a tensor
//! between two layers. Their least sum is found exactly, once for each of several opinions on how
//! much communication hides behind work and on how dear memory is. Only those finalists are split
//! and simulated. What is left of a fixed budget then goes to small changes of the best. Pipelines (`pipeline`)
//! and the ways to save memory (`memory`) are simulated beside them.
//!
//! The tables and their solution are those of Jia, Lin, Qi and Aiken, "Exploring Hidden Dimensions in
//! Parallelizing Convolutional Neural Networks" (OptCNN, 2018). Judging by simulation, and trying small
//! changes, come from Jia, Zaharia and Aiken, "Beyond Data and Model Parallelism for Deep Neural Networks"
//! (FlexFlow, 2019).

mod layer;
mod memory;
mod network;
mod pipeline;
mod solve;
mod tables;

use std::collections::HashSet;

use shardwise_graph::{GraphError, Program};

use self::network::Network;
use self::tables::Tables;
use crate::cost::{Simulation, Simulator};
use crate::split::{Layer, Placement, Prepared, Split, Strategy};

/// The simulator's usual error in comparing two strategies. A smaller gain over data parallelism may well be a loss.
const ERROR: f64 = 0.04;
/// The nodes that may be simulated, counted once for each worker. It is no clock, so that the same
/// measurements give the same strategy.
const BUDGET: usize = 400_000;
/// The nodes after which no more pipelines are tried.
const PIPELINE_BUDGET: usize = 600_000;
/// The shares of the gradients' time in the background that the finalists count.
const EXPOSED: [f64; 3] = [1.0, 0.4, 0.05];

/// A search for the strategy of one training step.
pub struct Search<'a> {
    simulator: &'a Simulator,
    split: Split,
    recorded: &'a Program,
    /// The step with all its composites whole, which serves most strategies.
    prepared: Prepared,
    /// The step as it was last prepared in another way.
    other: Option<(Preparation, Prepared)>,
    /// The nodes of unrolled steps that have been simulated.
    unrolled_nodes: usize,
}

/// What decides how a step is prepared: the cuts that decompose composites, the micro-batches and the stages.
type Preparation = (Vec<(usize, char)>, usize, usize);

/// A strategy, and how its step is predicted to go.
#[derive(Clone, Debug)]
pub struct Candidate {
    /// The strategy.
    pub strategy: Strategy,
    /// Its step.
    pub simulation: Simulation,
}

/// What a search has found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Found {
    /// The fastest that fits, or else the smallest that was simulated.
    pub best: Candidate,
    /// The step with every layer split by sample, and what that takes to fit.
    pub data_parallel: Candidate,
    /// Whether the best is surely better: clearly faster, or alone in fitting.
    pub is_clear_gain: bool,
}

impl Found {
    /// The strategy to use.
    pub fn choice(&self) -> &Candidate {
        if self.is_clear_gain { &self.best } else { &self.data_parallel }
    }
}

impl<'a> Search<'a> {
    /// For the step `recorded`, which is split as `split` says. Its strategy says what data parallelism shards.
    pub fn new(
        simulator: &'a Simulator,
        split: Split,
        recorded: &'a Program,
    ) -> Result<Self, GraphError> {
        let split = Split {
            strategy: Strategy { shard: split.strategy.shard, ..Strategy::default() },
            ..split
        };
        let prepared = split.prepare(recorded, simulator.backend.passes)?;
        Ok(Self { simulator, split, recorded, prepared, other: None, unrolled_nodes: 0 })
    }

    /// The step's layers, in the order of the forward pass.
    pub fn layers(&self) -> Vec<Layer> {
        self.prepared.layers()
    }

    /// The step with every layer split by sample, before anything is done to make it fit.
    pub fn plain(&mut self) -> Result<Candidate, GraphError> {
        self.price(self.split.strategy.clone())
    }

    /// Predicts the step under `strategy`.
    pub fn price(&mut self, strategy: Strategy) -> Result<Candidate, GraphError> {
        let split = Split { strategy, ..self.split.clone() };
        let Strategy { placements, micro_batches, .. } = &split.strategy;
        let way =
            (self.prepared.decomposing_cuts(placements), *micro_batches, split.strategy.stages());
        let prepared = match &mut self.other {
            _ if way.0.is_empty() && *micro_batches == 1 => &self.prepared,
            Some((known, prepared)) if *known == way => prepared,
            last => {
                let prepared = split.prepare(self.recorded, self.simulator.backend.passes)?;
                &last.insert((way, prepared)).1
            }
        };
        self.unrolled_nodes += if *micro_batches > 1 { prepared.program.nodes.len() } else { 0 };
        let simulation = self.simulator.simulate(prepared, &split)?;
        Ok(Candidate { simulation, strategy: split.strategy })
    }

    /// Each layer that the search decides, with all the placements that it considers.
    pub fn choices(&self) -> Vec<(String, Vec<Placement>)> {
        let choices = |layer: layer::Layer| {
            let cuts = layer.cuts(self.simulator.cluster.workers);
            (layer.name.to_string(), cuts.into_iter().map(tables::placement).collect())
        };
        Network::of(&self.prepared).layers.into_iter().map(choices).collect()
    }

    /// Searches.
    pub fn run(&mut self) -> Result<Found, GraphError> {
        let plain = self.plain()?;
        let data_parallel = self.fit(plain.clone())?;
        let mut best = data_parallel.clone();
        if self.simulator.cluster.workers > 1 {
            let split = self.split_layers(&plain)?;
            if !split.strategy.is_data_parallel() {
                let split = self.fit(split)?;
                best = self.better(best, split);
            }
            if let Some(pipeline) = self.pipeline(&plain, &best)? {
                best = self.better(best, pipeline);
            }
        }
        let (score, usual) = (self.score(&best), self.score(&data_parallel));
        let is_faster =
            !score.is_too_large && score.cost * (1.0 + ERROR) < data_parallel.simulation.seconds;
        // Where memory is short, data parallelism has no tried and plain form to fall back on.
        let is_clear_gain = is_faster || (!self.is_roomy(&plain) && score < usual);
        Ok(Found { best, data_parallel, is_clear_gain })
    }

    /// The best way to split each layer over all workers, where `plain` is that by sample.
    fn split_layers(&mut self, plain: &Candidate) -> Result<Candidate, GraphError> {
        let (cluster, nodes) = (self.simulator.cluster, self.prepared.program.nodes.len());
        let network = Network::of(&self.prepared);
        let tables = Tables::new(&network, self.simulator);
        let mut trials = Trials {
            tables: &tables,
            seen: HashSet::from([tables.data_parallel()]),
            unexplored: vec![(self.score(plain), tables.data_parallel())],
            best: (self.score(plain), plain.clone()),
        };
        for exposed in EXPOSED {
            trials.add(self, tables.solve(exposed, 0.0))?;
        }
        // A byte's price starts where all the memory is worth a small part of the step.
        let Simulation { seconds, memory_bytes, .. } = plain.simulation;
        for price in (0..12).map(|it| 0.03 * 3f64.powi(it) * seconds / memory_bytes as f64) {
            if !self.is_roomy(&trials.best.1) {
                trials.add(self, tables.solve(1.0, price))?;
            }
        }
        trials.explore(self, BUDGET / (nodes * (4 + cluster.workers)))?;
        Ok(trials.best.1)
    }

    fn is_spent(&self) -> bool {
        self.unrolled_nodes > PIPELINE_BUDGET
    }

    fn score(&self, Candidate { simulation, .. }: &Candidate) -> Score {
        let is_too_large = simulation.memory_bytes > self.simulator.cluster.memory_bytes;
        Score {
            is_too_large,
            cost: if is_too_large { simulation.memory_bytes as f64 } else { simulation.seconds },
        }
    }

    /// The first, unless the second is better.
    fn better(&self, first: Candidate, second: Candidate) -> Candidate {
        if self.score(&second) < self.score(&first) { second } else { first }
    }
}

/// Orders candidates, the best first.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
struct Score {
    is_too_large: bool,
    /// Its memory if that is too much, and else its time.
    cost: f64,
}

/// The strategies that have been simulated, each as every layer's pick among its placements.
struct Trials<'a> {
    tables: &'a Tables<'a>,
    seen: HashSet<Vec<usize>>,
    /// Those whose neighbours have not all been tried, the best last.
    unexplored: Vec<(Score, Vec<usize>)>,
    best: (Score, Candidate),
}

impl Trials<'_> {
    /// Returns whether `picks` are the best so far.
    fn add(&mut self, search: &mut Search, picks: Vec<usize>) -> Result<bool, GraphError> {
        if !self.seen.insert(picks.clone()) {
            return Ok(false);
        }
        let candidate = search.price(Strategy {
            placements: self.tables.strategy(&picks),
            ..search.split.strategy.clone()
        })?;
        let score = search.score(&candidate);
        let place = self.unexplored.partition_point(|other| other.0 > score);
        self.unexplored.insert(place, (score, picks));
        let is_best = score < self.best.0;
        if is_best {
            self.best = (score, candidate);
        }
        Ok(is_best)
    }

    /// Tries small changes to the best strategy, and then to the next best, until there have been
    /// `most` trials.
    fn explore(&mut self, search: &mut Search, most: usize) -> Result<(), GraphError> {
        while let Some((_, mut picks)) = self.unexplored.pop().filter(|_| self.seen.len() < most) {
            for (layers, changes) in self.tables.changes(&picks) {
                let mut changed = picks.clone();
                layers.into_iter().zip(changes).for_each(|(layer, pick)| changed[layer] = pick);
                if self.seen.len() < most && self.add(search, changed.clone())? {
                    picks = changed;
                }
            }
        }
        Ok(())
    }
}
