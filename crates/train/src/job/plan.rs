//! Searches for a strategy, and explains it beside data parallelism.

use std::fmt;
use std::num::NonZero;
use std::path::PathBuf;
use std::time::Instant;

use serde::Serialize;
use shardwise_runtime::cost::{Cluster, LayerCost, Link, Simulation};
use shardwise_runtime::search::Candidate;
use shardwise_runtime::split::{Layer, Strategy};

use super::bench::Timed;
use super::summary::path_as_text;
use crate::report::timeline;
use crate::strategy::{self, Measurements, Subject};
use crate::team::agree;
use crate::{Error, Monitor, Result, StrategyChoice, TrainOptions, files, memory, units};

const MOST_WORKERS: usize = 4096;
/// Ordinary Ethernet, for a cluster whose links are not described.
const USUAL_GIGABITS: f64 = 10.0;
const USUAL_MICROSECONDS: f64 = 50.0;

/// The workers that [`plan`] plans for. Whatever is `None` is as on the team that runs it.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ClusterOptions {
    /// The number of workers.
    pub workers: Option<usize>,
    /// The number of machines.
    pub nodes: Option<usize>,
    /// The workers on each.
    pub workers_per_node: Option<usize>,
    /// What a machine can send to others, in Gbit/s.
    pub bandwidth: Option<f64>,
    /// The time for a short message between machines, in microseconds.
    pub latency: Option<f64>,
    /// Each worker's memory, in GB.
    pub memory: Option<f64>,
}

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
}

fn optional_path<S: serde::Serializer>(path: &Option<PathBuf>, to: S) -> Result<S::Ok, S::Error> {
    match path {
        Some(path) => path_as_text(path, to),
        None => to.serialize_none(),
    }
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
    /// What is sent for its results and gradients.
    pub bytes_sent: [u64; 2],
    /// Its weights, their optimiser state, and its results.
    pub memory_bytes: [u64; 2],
}

/// Finds the fastest strategy for the step that [`bench()`](crate::bench) would time with `options`,
/// or explains the one that they name. With `out`, it writes the strategy there and a timeline
/// beside it. The team only takes measurements, and only worker 0 gets the result.
pub fn plan(
    options: &TrainOptions,
    cluster: &ClusterOptions,
    monitor: &mut dyn Monitor,
) -> Result<Option<Explanation>> {
    let (team, began) = (&options.team, Instant::now());
    let Timed { model, parts, mut setting, .. } = Timed::new(options, monitor)?;
    let (workers, per_node) = agree(team, cluster.shape(options))?;
    let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
    let usual =
        if workers == team.size() && per_node == team.on_machine() { team.threads() } else { None };
    setting.engine.threads = options.threads.or(usual).or(Some((cores / per_node).max(1)));
    let mut subject = agree(team, Subject::new(&model, setting, parts, options.compress))?;
    let layers = agree(team, subject.layers())?;
    let given = match &options.strategy {
        Some(StrategyChoice::File(path)) if team.rank() == 0 => {
            strategy::read(path, &layers, workers).map(Some)
        }
        Some(StrategyChoice::Data) => Ok(Some(Strategy::new())),
        _ => Ok(None),
    };
    let given = agree(team, given)?;
    let free = memory::room_for_plan(&subject.learner, per_node);
    let measured = Measurements::take(&mut subject.learner)?;

    let explain = || {
        let between = cluster.between(per_node, options).unwrap_or(measured.link);
        let memory_bytes = cluster.memory.map_or(free, |it| (it * 1e9) as u64);
        let cluster = Cluster { workers, per_node, within: measured.link, between, memory_bytes };
        let (chosen, plain, verdict) =
            subject.search(&subject.simulator(measured, cluster), |search| {
                let Some(strategy) = given else {
                    let found = search.run()?;
                    let verdict = verdict(&found, memory_bytes);
                    return Ok((found.choice().clone(), found.data_parallel, verdict));
                };
                Ok((
                    search.price(strategy)?,
                    search.price(Strategy::new())?,
                    "the one that was named".into(),
                ))
            })?;
        let explanation = Explanation {
            step_seconds: chosen.simulation.seconds,
            data_parallel_step_seconds: plain.simulation.seconds,
            search_seconds: began.elapsed().as_secs_f64(),
            memory_bytes: chosen.simulation.memory_bytes,
            data_parallel_memory_bytes: plain.simulation.memory_bytes,
            fits: chosen.simulation.memory_bytes <= memory_bytes,
            workers,
            batch_size: parts.batch_size,
            cluster: describe(&cluster, &subject.learner.engine().describe()),
            verdict,
            layers: rows(&layers, [&chosen, &plain]),
            strategy: strategy::to_toml(&chosen.strategy, layers.iter().map(|it| &it.name[..])),
            timeline: options.out.as_ref().map(|out| {
                match out.extension().is_some_and(|it| it == "html") {
                    true => out.with_extension("timeline.html"),
                    false => out.with_extension("html"),
                }
            }),
        };
        if let Some((out, page)) = options.out.as_ref().zip(explanation.timeline.as_ref()) {
            files::replace(out, |writer| writer.write_all(explanation.strategy.as_bytes()))?;
            let html =
                timeline::html(model.name(), &explanation, [&chosen.simulation, &plain.simulation]);
            files::replace(page, |writer| writer.write_all(html.as_bytes()))?;
        }
        Ok(explanation)
    };
    agree(team, (team.rank() == 0).then(explain).transpose())
}

impl ClusterOptions {
    /// The number of workers, and of those on one machine.
    fn shape(&self, options: &TrainOptions) -> Result<(usize, usize)> {
        let refuse = |cause: String| Err(Error::Usage(cause));
        let Self { workers, nodes, workers_per_node, bandwidth, latency, memory } = *self;
        let amounts = [
            ("--bandwidth", bandwidth),
            ("--memory", memory),
            ("--latency", latency.filter(|&it| it != 0.0)),
        ];
        if let Some((flag, _)) =
            amounts.iter().find(|(_, it)| it.is_some_and(|it| !(it > 0.0 && it.is_finite())))
        {
            return refuse(format!("{flag} must be above 0 and finite"));
        }
        if options.sync_every.is_some() || options.local_batch_norm {
            return refuse("--sync-every and --local-batch-norm give each worker the whole model, so there is nothing to plan".into());
        }
        let implied = nodes.map(|nodes| nodes.saturating_mul(workers_per_node.unwrap_or(1)));
        let all = workers.or(implied).or(workers_per_node).unwrap_or(options.team.size());
        let is_own = bandwidth.is_none() && latency.is_none();
        let usual = match (is_own, all == options.team.size()) {
            (true, true) => options.team.on_machine(),
            (true, false) => all,
            (false, _) => 1,
        };
        let per_node =
            workers_per_node.or(nodes.map(|nodes| all.div_ceil(nodes.max(1)))).unwrap_or(usual);
        if !(1..=MOST_WORKERS).contains(&all) || per_node == 0 {
            return refuse(format!(
                "a plan is for 1 to {MOST_WORKERS} workers, with at least 1 on each node"
            ));
        }
        match nodes.filter(|&nodes| nodes != all.div_ceil(per_node)) {
            Some(nodes) => {
                refuse(format!("{all} workers at {per_node} a node do not make {nodes} nodes"))
            }
            None => Ok((all, per_node.min(all))),
        }
    }

    /// The link between machines, unless it is the one that the team has.
    fn between(&self, per_node: usize, options: &TrainOptions) -> Option<Link> {
        let is_described = self.bandwidth.is_some() || self.latency.is_some();
        let bytes_per_second =
            self.bandwidth.unwrap_or(USUAL_GIGABITS) * 1e9 / 8.0 / per_node as f64;
        let latency = self.latency.unwrap_or(USUAL_MICROSECONDS) * 1e-6;
        (is_described
            || options.team.on_machine() == options.team.size()
                && options.team.transport(options.device) != "mpi")
            .then(|| Measurements::network(bytes_per_second, latency, options.device))
    }
}

fn verdict(found: &shardwise_runtime::search::Found, memory_bytes: u64) -> String {
    let [best, plain] = [&found.best.simulation, &found.data_parallel.simulation];
    let gain = plain.seconds / best.seconds;
    if best.memory_bytes > memory_bytes {
        format!("nothing fits in {}; this needs the least memory", units::bytes(memory_bytes))
    } else if plain.memory_bytes > memory_bytes {
        format!(
            "the fastest that fits in {}, which data parallelism does not",
            units::bytes(memory_bytes)
        )
    } else if found.is_clear_gain {
        format!("{gain:.2}x as fast as data parallelism")
    } else if found.best.strategy.is_empty() {
        "data parallelism, as nothing faster was found".into()
    } else {
        format!("data parallelism, as the best gain ({gain:.2}x) is within the simulator's error")
    }
}

fn describe(Cluster { workers, per_node, within, between, .. }: &Cluster, device: &str) -> String {
    let link = |it: &Link, sharers: usize| {
        format!(
            "{:.3} Gbit/s and {:.1} µs",
            it.bytes_per_second * sharers as f64 * 8e-9,
            it.latency * 1e6
        )
    };
    let mut text = format!("{workers} workers, each {device}");
    if *per_node > 1 {
        text += &format!("; {per_node} on a node, at {}", link(within, 1));
    }
    if per_node < workers {
        text +=
            &format!("; {} nodes, at {}", workers.div_ceil(*per_node), link(between, *per_node));
    }
    text
}

fn rows(layers: &[Layer], candidates: [&Candidate; 2]) -> Vec<LayerExplanation> {
    let row = |name: &str, counts: &dyn Fn(&str) -> bool| {
        let total = |Simulation { layers, .. }: &Simulation| {
            let costs = layers.iter().filter(|(name, _)| counts(name)).map(|(_, cost)| *cost);
            costs.fold(
                (0.0, 0, 0),
                |sums, LayerCost { compute_seconds, bytes_sent, memory_bytes, .. }| {
                    (sums.0 + compute_seconds, sums.1 + bytes_sent, sums.2 + memory_bytes)
                },
            )
        };
        let totals = candidates.map(|it| total(&it.simulation));
        LayerExplanation {
            name: name.into(),
            split: candidates[0].strategy.get(name).map(strategy::describe).unwrap_or_default(),
            compute_seconds: totals.map(|it| it.0),
            bytes_sent: totals.map(|it| it.1),
            memory_bytes: totals.map(|it| it.2),
        }
    };
    let named = layers.iter().map(|layer| row(&layer.name, &|name| name == layer.name));
    named.chain([row("(other)", &|name| layers.iter().all(|layer| layer.name != name))]).collect()
}

impl LayerExplanation {
    /// Compute, bytes and memory under the strategy, and then under data parallelism.
    pub(crate) fn cells(&self) -> Vec<String> {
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
        let widest = |of: fn(&LayerExplanation) -> &str| {
            self.layers.iter().map(|it| of(it).len()).fold(7, usize::max)
        };
        let (names, splits) = (widest(|it| &it.name), widest(|it| &it.split));
        writeln!(
            f,
            "{:names$}  {:splits$}{:>33}{:>33}",
            "", "", "this strategy", "data parallelism"
        )?;
        let titles =
            ["compute", "sent", "memory"].repeat(2).into_iter().map(String::from).collect();
        let rows = self.layers.iter().map(|it| {
            (&it.name[..], if it.split.is_empty() { "follows" } else { &it.split }, it.cells())
        });
        for (name, split, cells) in [("layer", "split", titles)].into_iter().chain(rows) {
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
        writeln!(
            f,
            "step      {step} for a batch of {}, predicted (data parallelism {plain})",
            self.batch_size
        )?;
        writeln!(f, "memory    {memory} a worker (data parallelism {plain_memory})")?;
        match &self.timeline {
            Some(page) => writeln!(f, "timeline  {}", page.display()),
            None => writeln!(f, "Add -o FILE to write the strategy and its timeline."),
        }
    }
}
