//! Finds the fastest strategy that fits in memory.
//!
//! Tables give each layer's cost under each of its placements, and the cost of moving a tensor
//! between two layers. Their least sum is found exactly, once for each of several opinions on how
//! much communication hides behind work and on how dear memory is. Only those finalists are split
//! and simulated. What is left of a fixed budget then goes to small changes of the best.

mod network;
mod solve;
mod tables;

use std::collections::HashSet;

use shardwise_graph::{GraphError, Program};

use self::network::Network;
use self::tables::Tables;
use crate::cost::{Simulation, Simulator};
use crate::split::{Placement, Split, Strategy};

/// The simulator's usual error. A smaller gain over data parallelism may well be a loss.
const ERROR: f64 = 0.15;
/// The nodes that may be simulated, counted once for each worker. It is no clock, so that the same
/// measurements give the same strategy.
const BUDGET: usize = 400_000;
/// The shares of the gradients' time in the background that the finalists count.
const EXPOSED: [f64; 3] = [1.0, 0.4, 0.05];

/// A search for the strategy of one training step.
pub struct Search<'a> {
    /// What prices a strategy.
    pub simulator: &'a Simulator,
    /// The step's split, apart from its strategy.
    pub split: Split,
    /// The step, as it was recorded.
    pub program: &'a Program,
}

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
    /// The fastest that fits, or else the one that needs the least memory.
    pub best: Candidate,
    /// The empty strategy.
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

impl Search<'_> {
    /// Predicts the step under `strategy`.
    pub fn price(&mut self, strategy: Strategy) -> Result<Candidate, GraphError> {
        let split = Split { strategy, ..self.split.clone() };
        Ok(Candidate {
            simulation: self.simulator.simulate(self.program, &split)?,
            strategy: split.strategy,
        })
    }

    /// Each layer that the search decides, with all the placements that it considers.
    pub fn choices(&mut self) -> Result<Vec<(String, Vec<Placement>)>, GraphError> {
        let network = Network::of(&self.prepared()?);
        let workers = self.simulator.cluster.workers;
        let placements = |it: &network::Layer| {
            it.placements(workers).into_iter().map(tables::placement).collect()
        };
        Ok(network.layers.iter().map(|it| (it.name.to_string(), placements(it))).collect())
    }

    fn prepared(&self) -> Result<Program, GraphError> {
        Split::default().prepare(self.program, self.simulator.backend.passes)
    }

    /// Searches.
    pub fn run(&mut self) -> Result<Found, GraphError> {
        let (cluster, program) = (self.simulator.cluster, self.prepared()?);
        let network = Network::of(&program);
        let tables = Tables::new(&network, self.simulator);
        let data_parallel = self.price(Strategy::new())?;
        let plain = Standing::of(&data_parallel, cluster.memory_bytes);
        let mut trials = Trials {
            tables: &tables,
            seen: HashSet::from([tables.data_parallel()]),
            unexplored: vec![(plain, tables.data_parallel())],
            best: (plain, data_parallel.clone()),
        };
        for exposed in EXPOSED {
            trials.add(self, tables.solve(exposed, 0.0))?;
        }
        // A byte's price starts where all the memory is worth a small part of the step.
        let Simulation { seconds, memory_bytes, .. } = data_parallel.simulation;
        for price in (0..12).map(|it| 0.03 * 3f64.powi(it) * seconds / memory_bytes as f64) {
            if trials.best.0.is_too_large {
                trials.add(self, tables.solve(1.0, price))?;
            }
        }
        trials.explore(self, BUDGET / (program.nodes.len() * (4 + cluster.workers)))?;

        let (standing, best) = trials.best;
        let is_faster = best.simulation.seconds * (1.0 + ERROR) < seconds;
        let is_clear_gain = is_faster || (plain.is_too_large && standing < plain);
        Ok(Found { best, data_parallel, is_clear_gain })
    }
}

/// Orders candidates, the best first.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
struct Standing {
    is_too_large: bool,
    /// Its memory if that is too much, and else its time.
    cost: f64,
}

impl Standing {
    fn of(Candidate { simulation, .. }: &Candidate, memory_bytes: u64) -> Self {
        let is_too_large = simulation.memory_bytes > memory_bytes;
        Self {
            is_too_large,
            cost: if is_too_large { simulation.memory_bytes as f64 } else { simulation.seconds },
        }
    }
}

/// The strategies that have been simulated, each as every layer's pick among its placements.
struct Trials<'a> {
    tables: &'a Tables<'a>,
    seen: HashSet<Vec<usize>>,
    /// Those whose neighbours have not all been tried, the best last.
    unexplored: Vec<(Standing, Vec<usize>)>,
    best: (Standing, Candidate),
}

impl Trials<'_> {
    /// Returns whether `picks` are the best so far.
    fn add(&mut self, search: &mut Search, picks: Vec<usize>) -> Result<bool, GraphError> {
        if !self.seen.insert(picks.clone()) {
            return Ok(false);
        }
        let candidate = search.price(self.tables.strategy(&picks))?;
        let standing = Standing::of(&candidate, search.simulator.cluster.memory_bytes);
        let place = self.unexplored.partition_point(|other| other.0 > standing);
        self.unexplored.insert(place, (standing, picks));
        let is_best = standing < self.best.0;
        if is_best {
            self.best = (standing, candidate);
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
