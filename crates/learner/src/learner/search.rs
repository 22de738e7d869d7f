//! Turns the choice of a strategy into a strategy: by reading a file, or by a search.
//!
//! The search simulates a step under each candidate with measured costs, after Jia, Zaharia and
//! Aiken, "Beyond Data and Model Parallelism for Deep Neural Networks" (2019).

use std::time::Instant;

use shardwise_comm::Compression;
use shardwise_runtime::Engine;
use shardwise_runtime::cost::{Cluster, Simulator};
use shardwise_runtime::search::Search;
use shardwise_runtime::split::{Layer, Placements, Split};

use super::Learner;
use crate::strategy::{
    self, ClusterOptions, Explanation, Measurements, Strategy, StrategyChoice, describe_cluster,
};
use crate::team::{agree, even_shares};
use crate::{Error, Parallelism, Result, memory};

impl<S: Copy + PartialEq> Learner<S> {
    /// Predicts the costs of a step on `shape`, under the strategy of `parallelism` and under data
    /// parallelism. For [`Auto`](StrategyChoice::Auto) it searches for the fastest that fits.
    ///
    /// The workers of `cluster` need not exist. Those of this learner's team all call this and take
    /// the measurements, and worker 0 gets the result.
    pub fn explain(
        &mut self,
        shape: S,
        parallelism: &Parallelism,
        cluster: &ClusterOptions,
    ) -> Result<Option<Explanation>> {
        let (team, began) = (self.team().clone(), Instant::now());
        let (workers, per_node) = agree(&team, cluster.shape(&team))?;
        let samples = agree(&team, self.count_samples(shape, &parallelism.per_sample))?;
        let read = || self.named_strategy(shape, parallelism, workers);
        let named = agree(&team, (team.rank() == 0).then(read).transpose())?;

        // Described workers that outnumber the cores would not run on a machine like this one.
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let neighbours = if workers == team.size() { per_node } else { per_node.min(cores) };
        let free = memory::budget_for_plan(&self.engine, neighbours);
        // An engine of their own keeps the probes' states out of the learner's. All workers hold
        // theirs until the search is over, as GPUs leave NCCL together.
        let mut prober =
            agree(&team, Engine::new(self.options.engine.clone()).map_err(Error::from))?;
        let Measurements { kernels, link } =
            Measurements::take(&mut prober, self.options.precision)?;

        let explain = |named: Option<Strategy>| {
            let between = cluster.between(per_node, &team, self.engine.device()).unwrap_or(link);
            let memory_bytes = cluster.memory.map_or(free, |it| (it * 1e9) as u64);
            let cluster = Cluster { workers, per_node, within: link, between, memory_bytes };
            let simulator = &Simulator {
                kernels,
                cluster,
                precision: self.options.precision,
                backend: self.engine.planning(),
                compressed_share: compressed_share(parallelism.compression, workers),
                parts: parallelism.micro_batches.max(1),
            };
            let device = self.engine.describe();
            let split = Split {
                shares: even_shares(samples, workers),
                by_sample: parallelism.per_sample.clone(),
                ..Split::default()
            };
            let program = &self.step_program(shape, parallelism.compression)?;
            let mut search = Search::new(simulator, split, program)?;
            let layers = search.layers();
            let (chosen, plain, verdict) = match named {
                Some(Strategy(named)) => (
                    search.price(named)?,
                    search.price(Placements::new())?,
                    "the one that was named".into(),
                ),
                None => {
                    let found = search.run()?;
                    let verdict = strategy::verdict(&found, memory_bytes);
                    (found.choice().clone(), found.data_parallel, verdict)
                }
            };
            Ok(Explanation {
                step_seconds: chosen.simulation.seconds,
                data_parallel_step_seconds: plain.simulation.seconds,
                search_seconds: began.elapsed().as_secs_f64(),
                memory_bytes: chosen.simulation.memory_bytes,
                data_parallel_memory_bytes: plain.simulation.memory_bytes,
                fits: chosen.simulation.memory_bytes <= memory_bytes,
                workers,
                batch_size: samples * simulator.parts,
                cluster: describe_cluster(&cluster, &device),
                verdict,
                layers: strategy::rows(&layers, [&chosen, &plain]),
                strategy: strategy::to_toml(&chosen.strategy, layers.iter().map(|it| &it.name[..])),
                timeline: None,
                schedules: [chosen.simulation.timeline, plain.simulation.timeline],
                chosen: Strategy(chosen.strategy),
            })
        };
        agree(&team, named.map(explain).transpose())
    }

    /// The strategy that `parallelism` names for so many workers, unless it leaves that to a search.
    pub(super) fn named_strategy(
        &mut self,
        shape: S,
        parallelism: &Parallelism,
        workers: usize,
    ) -> Result<Option<Strategy>> {
        Ok(Some(match &parallelism.strategy {
            StrategyChoice::Auto => return Ok(None),
            StrategyChoice::Data => Strategy::default(),
            StrategyChoice::File(path) => {
                strategy::read(path, &self.layers(shape, parallelism)?, workers)?
            }
            StrategyChoice::Text(text) => {
                let parsed =
                    strategy::parse(text.as_bytes(), &self.layers(shape, parallelism)?, workers);
                parsed.map_err(|cause| Error::Usage(format!("the strategy: {cause}")))?
            }
            StrategyChoice::Given(strategy) if strategy.workers() <= workers => strategy.clone(),
            StrategyChoice::Given(strategy) => {
                let needed = strategy.workers();
                let cause = format!("the strategy needs {needed} workers, and there are {workers}");
                return Err(Error::Usage(cause));
            }
        }))
    }

    fn layers(&mut self, shape: S, parallelism: &Parallelism) -> Result<Vec<Layer>> {
        let split = Split { by_sample: parallelism.per_sample.clone(), ..Split::default() };
        let program = self.step_program(shape, Compression::None)?;
        Ok(split.prepare(&program, self.engine.planning().passes)?.layers())
    }
}

/// The bytes that a compressed sum sends, as a share of those of f32.
fn compressed_share(compression: Compression, workers: usize) -> f64 {
    match compression {
        Compression::F16 | Compression::Bf16 => 0.5,
        // Every worker sends an index and a value to every other.
        Compression::TopK(fraction) => fraction * workers as f64,
        _ => 1.0,
    }
}
