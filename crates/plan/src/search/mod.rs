//! Finds the fastest strategy that fits in memory.
//!
//! Tables give each layer's cost under each of its placements, and the cost of moving a tensor
//! between two layers. Their least sum is found exactly, once for each of several opinions on how
//! much communication hides behind work and on how dear memory is. Only those finalists are split
//! and simulated. What is left of a fixed budget then goes to changing one layer at a time.

mod network;
mod solve;
mod tables;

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
    /// Records the step for a strategy.
    pub record: &'a mut dyn FnMut(&Strategy) -> Result<Program, GraphError>,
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
        let program = (self.record)(&strategy)?;
        let split = Split { strategy, ..self.split.clone() };
        Ok(Candidate {
            simulation: self.simulator.simulate(&program, &split)?,
            strategy: split.strategy,
        })
    }

    /// Each layer that the search decides, with all the placements that it considers.
    pub fn choices(&mut self) -> Result<Vec<(String, Vec<Placement>)>, GraphError> {
        let network = Network::of(&(self.record)(&Strategy::new())?);
        let workers = self.simulator.cluster.workers;
        let placements = |it: &network::Layer| {
            it.placements(workers).into_iter().map(tables::placement).collect()
        };
        Ok(network.layers.iter().map(|it| (it.name.to_string(), placements(it))).collect())
    }

    /// Searches.
    pub fn run(&mut self) -> Result<Found, GraphError> {
        let (cluster, program) = (self.simulator.cluster, (self.record)(&Strategy::new())?);
        let network = Network::of(&program);
        let tables = Tables::new(&network, self.simulator);
        let data_parallel = self.price(Strategy::new())?;
        let fits = |it: &Candidate| it.simulation.memory_bytes <= cluster.memory_bytes;
        let rank = |it: &Candidate| {
            (
                !fits(it),
                if fits(it) { it.simulation.seconds } else { it.simulation.memory_bytes as f64 },
            )
        };

        let (mut best, mut best_picks) = (data_parallel.clone(), tables.data_parallel());
        let mut tried = vec![best_picks.clone()];
        let mut consider = |search: &mut Self,
                            picks: Vec<usize>,
                            best: &mut Candidate,
                            best_picks: &mut Vec<usize>| {
            if tried.contains(&picks) {
                return Ok(false);
            }
            tried.push(picks.clone());
            let candidate = search.price(tables.strategy(&picks))?;
            if rank(&candidate) < rank(best) {
                (*best, *best_picks) = (candidate, picks);
            }
            Ok(true)
        };
        let mut budget = (BUDGET / (program.nodes.len() * (4 + cluster.workers))) as isize;
        for exposed in EXPOSED {
            let picks = tables.solve(exposed, 0.0);
            budget -= isize::from(consider(self, picks, &mut best, &mut best_picks)?);
        }
        // A byte's price starts where all the memory is worth a small part of the step.
        let mut price =
            0.03 * data_parallel.simulation.seconds / data_parallel.simulation.memory_bytes as f64;
        for _ in 0..12 {
            if !fits(&best) {
                budget -= isize::from(consider(
                    self,
                    tables.solve(1.0, price),
                    &mut best,
                    &mut best_picks,
                )?);
            }
            price *= 3.0;
        }
        let mut has_moved = true;
        while std::mem::take(&mut has_moved) {
            let start = best_picks.clone();
            for (layers, picks) in tables.changes(&start) {
                if budget > 0 {
                    let mut changed = best_picks.clone();
                    layers.into_iter().zip(picks).for_each(|(layer, pick)| changed[layer] = pick);
                    budget -= isize::from(consider(self, changed, &mut best, &mut best_picks)?);
                }
            }
            has_moved = best_picks != start;
        }
        let is_faster = best.simulation.seconds * (1.0 + ERROR) < data_parallel.simulation.seconds;
        let is_clear_gain =
            is_faster || (!fits(&data_parallel) && rank(&best) < rank(&data_parallel));
        Ok(Found { best, data_parallel, is_clear_gain })
    }
}
