//! Turns the choice of a strategy into a strategy: by reading a file, or by a search.
//!
//! The search simulates a step under each candidate with measured costs, after Jia, Zaharia and
//! Aiken, "Beyond Data and Model Parallelism for Deep Neural Networks" (2019).

use std::time::Instant;

use shardwise_comm::Compression;
use shardwise_graph::ops::Update;
use shardwise_graph::{Precision, Program};
use shardwise_runtime::cost::{Cluster, Kernels, Simulator};
use shardwise_runtime::search::Search;
use shardwise_runtime::split::{Layer, Shard, Split};
use shardwise_runtime::{Device, Engine, EngineOptions};

use super::{
    ClusterOptions, Explanation, Measurements, Strategy, StrategyChoice, describe_cluster, parse,
    read, rows, to_toml, verdict,
};
use crate::team::{agree, broadcast, decide, even_shares, gather_one};
use crate::{Error, Parallelism, Result, memory};

/// A weight of fewer values is updated in less time than handing a part of it to another thread takes.
const LEAST_SHARDED: usize = 1 << 18;
/// More workers would get parts of a weight that are too small.
const MOST_SHARING: usize = 16;

/// A training step that needs a strategy.
pub struct Step<'a> {
    /// The step on the whole batch, as it was recorded.
    pub program: Program,
    /// The samples in that batch.
    pub samples: usize,
    /// See [`Split::keeps_states_whole`].
    pub keeps_states_whole: bool,
    /// The bytes that this worker's plans may take.
    pub memory: u64,
    /// Which strategy is asked for, and what the workers divide.
    pub parallelism: &'a Parallelism,
    /// The arithmetic.
    pub precision: Precision,
    /// The engine that is to run it.
    pub engine: &'a Engine,
    /// How that was set up.
    pub options: &'a EngineOptions,
}

impl Step<'_> {
    /// The strategy for the engine's team, all of which calls this. After a search, worker 0 also gets
    /// its explanation.
    pub fn choose(&self) -> Result<(Strategy, Option<Explanation>)> {
        let team = self.engine.team();
        if self.parallelism.strategy != StrategyChoice::Auto || team.size() == 1 {
            return Ok((decide(team, || Ok(self.named(team.size())?.unwrap_or_default()))?, None));
        }
        let explanation = self.explain(&ClusterOptions::default())?;
        Ok((broadcast(team, explanation.as_ref().map(|it| it.chosen.clone()))?, explanation))
    }

    /// The cheapest way for the team, all of which calls this, to fit in memory with the placements of `start`.
    /// If it has none and must, layers are split too.
    /// Nothing is timed, so the strategy depends on the memory alone.
    pub fn fit(&self, start: Strategy) -> Result<Strategy> {
        let (team, memory_bytes) = (self.engine.team(), self.least_memory()?);
        decide(team, || {
            let (workers, per_node, device) =
                (team.size(), team.on_machine(), self.engine.device());
            let [within, between] = Measurements::usual_links(team.transport(device), device);
            let cluster = Cluster { workers, per_node, within, between, memory_bytes };
            let simulator = self.simulator(Measurements::nominal_kernels(self.engine), cluster);
            let mut search = Search::new(&simulator, self.split(workers), &self.program)?;
            let may_split = start.is_data_parallel() && !self.keeps_states_whole;
            let mut best = search.price(start).and_then(|it| search.fit(it))?;
            if may_split && best.simulation.memory_bytes > memory_bytes {
                best = search.run()?.best;
            }
            Ok(best.strategy)
        })
    }

    /// What the worker with the least memory has for states and an arena.
    fn least_memory(&self) -> Result<u64> {
        let least = gather_one(self.engine.team(), self.memory)?.into_iter().min();
        Ok(memory::without_scratch(least.unwrap_or(0)))
    }

    fn simulator(&self, kernels: Kernels, cluster: Cluster) -> Simulator {
        Simulator {
            kernels,
            cluster,
            precision: self.precision,
            backend: self.engine.planning(),
            compressed_share: compressed_share(self.parallelism.compression, cluster.workers),
            parts: self.parallelism.accumulated.max(1),
        }
    }

    /// How it is split among so many workers with even shares, but for the strategy.
    fn split(&self, workers: usize) -> Split {
        Split {
            shares: even_shares(self.samples, workers),
            by_sample: self.parallelism.per_sample.clone(),
            keeps_states_whole: self.keeps_states_whole,
            ..Split::default()
        }
    }

    /// See [`Learner::explain`](crate::Learner::explain).
    pub(crate) fn explain(&self, cluster: &ClusterOptions) -> Result<Option<Explanation>> {
        let (team, began, parallelism) =
            (self.engine.team().clone(), Instant::now(), self.parallelism);
        let (workers, per_node) = agree(&team, cluster.shape(&team))?;
        let named = agree(&team, (team.rank() == 0).then(|| self.named(workers)).transpose())?;

        // Described workers that outnumber the cores would not run on a machine like this one.
        // Logical cores count here, since a user may start a worker on each.
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let own = self.least_memory()?;
        let free = if workers == team.size() {
            own
        } else {
            memory::budget_for_plan(self.engine, per_node.min(cores))
        };
        // An engine of their own keeps the probes' states out of the step's. All workers hold
        // theirs until the search is over, as GPUs leave NCCL together.
        let mut prober = agree(&team, Engine::new(self.options.clone()).map_err(Error::from))?;
        let Measurements { kernels, link } = Measurements::take(&mut prober, self.precision, own)?;

        let explain = |named: Option<Strategy>| {
            let between = cluster.between(per_node, &team, self.engine.device()).unwrap_or(link);
            let memory_bytes = cluster.memory.map_or(free, |it| (it * 1e9) as u64);
            let cluster = Cluster { workers, per_node, within: link, between, memory_bytes };
            let (simulator, device) = (&self.simulator(kernels, cluster), self.engine.describe());
            let mut split = self.split(workers);
            let is_in_one_memory = per_node == workers && team.transport(Device::Cpu) != "mpi";
            let sharers = if is_in_one_memory && !self.keeps_states_whole { workers } else { 1 };
            split.strategy.shard =
                usual_shard(self.engine, parallelism, self.largest_with_two_moments(), sharers);
            let mut search = Search::new(simulator, split, &self.program)?;
            let layers = search.layers();
            let (chosen, plain, verdict) = match named {
                Some(named) => {
                    let plain = search.plain().and_then(|it| search.fit(it))?;
                    let chosen = match parallelism.strategy {
                        StrategyChoice::Data => plain.clone(),
                        _ => search.price(named)?,
                    };
                    (chosen, plain, "the one that was named".into())
                }
                None => {
                    let found = search.run()?;
                    let verdict = verdict(&found, memory_bytes);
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
                recompute_seconds: chosen.simulation.repeated_seconds,
                stages: chosen.strategy.stages(),
                micro_batches: chosen.strategy.micro_batches,
                shard: chosen.strategy.shard,
                workers,
                batch_size: self.samples * simulator.parts,
                cluster: describe_cluster(&cluster, &device),
                verdict,
                layers: rows(&layers, [&chosen, &plain]),
                strategy: to_toml(&chosen.strategy, layers.iter().map(|it| &it.name[..])),
                timeline: None,
                schedules: [chosen.simulation.timeline, plain.simulation.timeline],
                chosen: chosen.strategy,
            })
        };
        agree(&team, named.map(explain).transpose())
    }

    /// The strategy that is named for so many workers, unless that is left to a search.
    fn named(&self, workers: usize) -> Result<Option<Strategy>> {
        Ok(Some(match &self.parallelism.strategy {
            StrategyChoice::Auto => return Ok(None),
            StrategyChoice::Data => Strategy::default(),
            StrategyChoice::File(path) => read(path, &self.layers()?, workers)?,
            StrategyChoice::Text(text) => {
                let parsed = parse(text.as_bytes(), &self.layers()?, workers);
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

    /// See [`usual_shard`].
    fn largest_with_two_moments(&self) -> usize {
        let updates = self
            .program
            .nodes
            .iter()
            .filter(|it| it.op.get::<Update>().is_some_and(|it| it.moments() > 1));
        updates.map(|it| self.program.ty(it.outputs[0]).elements()).max().unwrap_or(0)
    }

    fn layers(&self) -> Result<Vec<Layer>> {
        Ok(self.split(1).prepare(&self.program, self.engine.planning().passes)?.layers())
    }
}

/// What data parallelism shards even where memory is no concern, given the values of the `largest` weight that has two
/// moments, and the workers that share one machine's memory. There it saves more of Adam's passes over memory than
/// its transfers add. SGD has too few.
pub(crate) fn usual_shard(
    engine: &Engine,
    parallelism: &Parallelism,
    largest: usize,
    sharers: usize,
) -> Shard {
    let is_plain = engine.device() == Device::Cpu && parallelism.compression == Compression::None;
    let pays = largest >= LEAST_SHARDED && (2..=MOST_SHARING).contains(&sharers);
    if is_plain && pays { Shard::Optimizer } else { Shard::Nothing }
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
