//! Times a team's kernels and links, for the simulator.

use std::collections::BTreeMap;
use std::time::Instant;

use shardwise_comm::Compression;
use shardwise_graph::ops::Share;
use shardwise_graph::{Graph, Precision};
use shardwise_runtime::cost::{Kernels, Link, Probe};
use shardwise_runtime::split::Split;
use shardwise_runtime::{Device, Engine, Input, Plan, StepProfile};

use super::cluster::{USUAL_GIGABITS, USUAL_MICROSECONDS};
use crate::team::{agree, gather_one};
use crate::{Error, Result};

/// Each figure is the median of so many runs.
const RUNS: usize = 3;
/// Kernels take more, as a shared machine's speed changes from second to second.
const KERNEL_RUNS: usize = 8;
/// But slow workers stop at the usual number once they have taken this long.
const KERNEL_SECONDS: f64 = 3.0;
/// A network's protocol takes a whole core at about this rate.
const BYTES_PER_BUSY_SECOND: f64 = 3e9;
/// A GPU needs layers this much larger than one thread does.
const GPU_SCALE: usize = 64;

/// Shared memory on a usual machine.
const USUAL_MEMORY_LINK: Link = Link { bytes_per_second: 5e9, latency: 1e-6, busy_share: 1.0 };

/// How fast a team computes and communicates.
pub(crate) struct Measurements {
    /// The rates of its slowest worker.
    pub kernels: Kernels,
    /// Between the team's own workers.
    pub link: Link,
}

impl Measurements {
    /// All workers call it, so that they contend for memory as they will in training. Kernels are not
    /// timed if that would take more than so much `memory`.
    pub fn take(engine: &mut Engine, precision: Precision, memory: u64) -> Result<Self> {
        let team = engine.team().clone();
        let link = link(engine, precision)?;
        // A worker that would only take worker 0's cores stays out of its way.
        let has_cores = team.rank() == 0 || team.threads() >= Some(engine.threads());
        let probe = Probe::new(scale(engine));
        let plan = agree(&team, engine.compile(probe.graph(), precision).map_err(Error::from))?;
        if gather_one(&team, plan.memory_bytes() as u64)?.iter().any(|&bytes| bytes > memory) {
            return Ok(Self { kernels: Self::nominal_kernels(engine), link });
        }
        let plan = has_cores.then(|| warmed_up(plan, engine)).transpose();
        let (mut plan, mut timed, began) = (agree(&team, plan)?, Timings::new(), Instant::now());
        let mut runs = 0;
        while runs < KERNEL_RUNS {
            let units = plan.as_mut().map(|plan| time(engine, plan)).transpose();
            for unit in agree(&team, units)?.into_iter().flatten() {
                timed.entry((unit.layer, unit.backward)).or_default()[runs] += unit.seconds;
            }
            runs += 1;
            if runs >= RUNS && gather_one(&team, began.elapsed().as_secs_f64())?[0] > KERNEL_SECONDS
            {
                break;
            }
        }
        let all = team.gather(&timed.values().copied().collect::<Vec<_>>())?;
        // Workers wait for each other, so a step goes at the pace of the slowest.
        let typical = |place: usize| {
            let slowest = |run: usize| {
                all.iter().filter_map(|it| Some(it.get(place)?[run])).fold(0.0, f64::max)
            };
            median((0..runs).map(slowest).collect())
        };
        let seconds: BTreeMap<_, _> = timed.into_keys().zip((0..).map(typical)).collect();
        let of =
            |layer: &str, backward| seconds.get(&(layer.into(), backward)).copied().unwrap_or(0.0);
        Ok(Self { kernels: probe.kernels(precision, engine.planning(), of), link })
    }

    pub fn nominal_kernels(engine: &Engine) -> Kernels {
        Kernels::nominal(scale(engine))
    }

    /// The links within and between machines that `transport` usually has.
    pub fn usual_links(transport: &str, device: Device) -> [Link; 2] {
        let network = Self::network(USUAL_GIGABITS * 1e9 / 8.0, USUAL_MICROSECONDS * 1e-6, device);
        [if transport == "mpi" { network } else { USUAL_MEMORY_LINK }, network]
    }

    /// A link over a network, whose protocol keeps a CPU busy.
    pub fn network(bytes_per_second: f64, latency: f64, device: Device) -> Link {
        let busy_share = if device == Device::Cpu {
            (bytes_per_second / BYTES_PER_BUSY_SECOND).min(1.0)
        } else {
            0.0
        };
        Link { bytes_per_second, latency, busy_share }
    }
}

/// How many times the work of one thread an engine does.
fn scale(engine: &Engine) -> usize {
    if engine.device() == Device::Cpu { engine.threads() } else { GPU_SCALE }
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
}

/// The seconds of each run, for each layer's forward and backward pass.
type Timings = BTreeMap<(String, bool), [f64; KERNEL_RUNS]>;

fn warmed_up(mut plan: Plan, engine: &mut Engine) -> Result<Plan> {
    // Untouched memory would all be one page of zeros, and so always in cache.
    for (name, shape) in plan.states() {
        engine.state_mut(name, shape)?.fill(0.01);
    }
    // The first run also takes its memory from the system.
    time(engine, &mut plan).map(|_| plan)
}

fn time(engine: &mut Engine, plan: &mut Plan) -> Result<Vec<StepProfile>> {
    plan.start_profile();
    engine.run(plan, &[("step", Input::I32(&[1]))])?.get("loss")?;
    Ok(plan.profile())
}

/// A team of one has no link, and gets that of shared memory on a usual machine.
fn link(engine: &mut Engine, precision: Precision) -> Result<Link> {
    let team = engine.team().clone();
    if team.size() == 1 {
        return Ok(USUAL_MEMORY_LINK);
    }
    let slowest = |work: &mut dyn FnMut() -> Result<()>, runs: usize| -> Result<f64> {
        let mut timed = || {
            gather_one(&team, 0u8)?;
            let began = Instant::now();
            work().map(|()| began.elapsed().as_secs_f64())
        };
        let own = median((0..=runs).map(|_| timed()).collect::<Result<Vec<_>>>()?.split_off(1));
        Ok(gather_one(&team, own)?.into_iter().fold(0.0, f64::max))
    };
    let rounds = team.size().next_power_of_two().ilog2();
    let latency = slowest(&mut || gather_one(&team, 0u8).map(drop), 15)? / f64::from(rounds);

    let mut len = 1 << 16;
    let seconds = loop {
        let graph = Graph::new();
        let values = graph.state(&format!("link {len}"), [len]);
        let sums = values.share(Share { sums: true, feedback: None });
        graph.assign(&values, &sums);
        graph.output("first", &sums.slice(0, 0..1).detach());
        let mut split = Split { shares: vec![0; team.size()], ..Split::default() };
        let mut plan = engine.compile_split(&graph, precision, &mut split, Compression::None)?;
        let seconds =
            slowest(&mut || Ok(engine.run(&mut plan, &[])?.get("first").map(drop)?), RUNS)?;
        // Long enough for neither latency nor a link's first burst to count.
        if seconds > 0.05 || len >= 1 << 22 {
            break seconds;
        }
        len *= 4;
    };
    let sent = 8.0 * len as f64 * (team.size() - 1) as f64 / team.size() as f64;
    let link = Measurements::network(sent / seconds, latency, engine.device());
    let copies_itself = team.transport(engine.device()) == "shm";
    Ok(if copies_itself { Link { busy_share: 1.0, ..link } } else { link })
}
