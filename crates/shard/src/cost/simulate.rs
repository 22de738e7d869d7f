//! Simulates the workers' plans side by side. Each has a clock, and at a transfer it waits for those of
//! its partners.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use shardwise_graph::fused::Access;
use shardwise_graph::ops::{Piece, Role, Transfer};
use shardwise_graph::{GraphError, Precision, Program};
use shardwise_plan::{Backend, Memory, Plan, Slot, Step};

use super::cluster::TransferTime;
use super::{Cluster, Kernels};
use crate::split::{Prepared, Split, Splitting};

/// Of a larger team only some are simulated, and the others are taken to keep up with those.
const MOST_SIMULATED: usize = 8;
/// On a network, an urgent message queues behind this much of a bucket.
const BACKLOG_BYTES: f64 = (1 << 20) as f64;

/// Predicts steps on one cluster.
#[derive(Clone, Debug)]
pub struct Simulator {
    /// The speed of each worker.
    pub kernels: Kernels,
    /// The workers and their links.
    pub cluster: Cluster,
    /// The arithmetic.
    pub precision: Precision,
    /// The device's way of planning.
    pub backend: Backend,
    /// The bytes of a compressed sum, as a share of a plain one's.
    pub compressed_share: f64,
    /// How often the program runs in a step. If more than once, gradients travel after the last.
    pub parts: usize,
}

/// One predicted step.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Simulation {
    /// Until the last worker has ended.
    pub seconds: f64,
    /// The states and the arena of the worker that has most.
    pub memory_bytes: u64,
    /// The states alone, of the worker that has most.
    pub state_bytes: u64,
    /// The most time that a worker spends on computing again what it dropped to save memory.
    pub repeated_seconds: f64,
    /// What each layer costs the worker that it costs most.
    pub layers: BTreeMap<Arc<str>, LayerCost>,
    /// The rank of each worker that was simulated, and what it does when.
    pub timeline: Vec<(usize, Vec<Interval>)>,
}

/// What a layer costs one worker.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct LayerCost {
    /// Forward, backward and update.
    pub compute_seconds: f64,
    /// Computing its results again, where they were dropped to save memory.
    pub repeated_seconds: f64,
    /// What it sends for the layer's results and gradients.
    pub bytes_sent: u64,
    /// Its weights, their optimiser state, and the results of its forward pass.
    pub memory_bytes: u64,
}

/// What a worker is busy with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Activity {
    /// The forward pass.
    Forward,
    /// The backward pass or an update.
    Backward,
    /// A transfer that it waits for.
    Transfer,
    /// A transfer that goes on beside its other work.
    Background,
    /// Some of the forward pass again, as its results were dropped to save memory.
    Recompute,
}

/// One activity, in seconds from the step's start.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Interval {
    /// What it is.
    pub activity: Activity,
    /// The layer that it is for.
    pub layer: Arc<str>,
    /// When it starts.
    pub start: f64,
    /// When it ends.
    pub end: f64,
}

struct Worker {
    rank: usize,
    plan: Plan,
    waits: Vec<Option<usize>>,
    /// The number among all workers' transfers of each of its own that is still to come, last first.
    transfers: Vec<usize>,
    state_bytes: u64,
    next: usize,
    clock: f64,
    /// When each step's bucket arrives.
    arrivals: Vec<f64>,
    /// When the last of them does.
    link_free: f64,
    /// The time of the buckets that travel after the last part.
    put_off: f64,
    layers: BTreeMap<Arc<str>, LayerCost>,
    counted_states: HashSet<usize>,
    timeline: Vec<Interval>,
}

impl Simulator {
    /// Predicts one step of a program that has been [prepared](Split::prepare) for `split`.
    pub fn simulate(&self, prepared: &Prepared, split: &Split) -> Result<Simulation, GraphError> {
        let splitting = Splitting::new(prepared, split)?;
        let worker = |rank| {
            let (program, mut transfers) = splitting.numbered_program_of(rank)?;
            transfers.reverse();
            let own = if split.keeps_states_whole { &prepared.program } else { &program };
            let state_bytes = self.state_bytes(own, &prepared.program);
            let room = self.cluster.memory_bytes.saturating_sub(state_bytes);
            let backend = Backend { arena_limit: room.try_into().ok(), ..self.backend };
            let plan = Plan::new(&program, self.precision, backend)?;
            Ok(Worker {
                rank,
                waits: plan.waits(),
                arrivals: vec![0.0; plan.steps.len()],
                plan,
                state_bytes,
                transfers,
                next: 0,
                clock: 0.0,
                link_free: 0.0,
                put_off: 0.0,
                layers: BTreeMap::new(),
                counted_states: HashSet::new(),
                timeline: Vec::new(),
            })
        };
        let mut workers =
            self.ranks(split).into_iter().map(worker).collect::<Result<Vec<_>, _>>()?;
        while let Some(number) = workers.iter().filter_map(|it| it.transfers.last()).min().copied()
        {
            let mut party: Vec<_> =
                workers.iter_mut().filter(|it| it.transfers.last() == Some(&number)).collect();
            party.iter_mut().for_each(|worker| worker.compute(&self.kernels));
            let ready: Vec<_> = party.iter().map(|it| (it.rank, it.clock, it.link_free)).collect();
            party.into_iter().for_each(|worker| worker.transfer(self, &splitting, &ready));
        }
        let mut all = Simulation::default();
        for mut worker in workers {
            worker.compute(&self.kernels);
            worker.wait_until(worker.link_free, "".into());
            let repeated: f64 = worker.layers.values().map(|it| it.repeated_seconds).sum();
            all.repeated_seconds = all.repeated_seconds.max(repeated * self.parts as f64);
            all.state_bytes = all.state_bytes.max(worker.state_bytes);
            all.seconds = all.seconds.max(worker.clock * self.parts as f64 + worker.put_off);
            all.memory_bytes =
                all.memory_bytes.max(worker.state_bytes + worker.plan.arena_bytes as u64);
            for (name, own) in worker.layers {
                let most = all.layers.entry(name).or_default();
                most.compute_seconds = most.compute_seconds.max(own.compute_seconds);
                most.repeated_seconds = most.repeated_seconds.max(own.repeated_seconds);
                most.bytes_sent = most.bytes_sent.max(own.bytes_sent);
                most.memory_bytes = most.memory_bytes.max(own.memory_bytes);
            }
            all.timeline.push((worker.rank, worker.timeline));
        }
        Ok(all)
    }

    /// The workers that stand for all: of many, the first of each stage, or some of those that differ.
    fn ranks(&self, split: &Split) -> BTreeSet<usize> {
        let (size, firsts) =
            (self.cluster.workers, split.strategy.placements.values().map(|it| it.workers[0]));
        let are_alike = split.shares.iter().all(|&it| it == split.shares[0])
            && split.strategy.placements.values().all(|it| it.workers.len() == size);
        match split.strategy.stages() {
            _ if size <= MOST_SIMULATED => (0..size).collect(),
            1 if are_alike => [0].into(),
            1 => [0, size / 2, size - 1].into(),
            _ => firsts.collect(),
        }
    }

    /// The states of a worker's `own` part of the `whole` step, and the gradients that it keeps from part to part.
    fn state_bytes(&self, own: &Program, whole: &Program) -> u64 {
        let updates = whole.nodes.iter().filter(|_| self.parts > 1).filter_map(|node| match whole
            .role(node)
        {
            Role::Update { state } => whole.state_name(node.inputs[state]),
            _ => None,
        });
        let with_gradient: HashSet<_> = updates.collect();
        let copies = |name| 1 + usize::from(with_gradient.contains(name));
        own.states().map(|(name, ty)| (copies(name) * ty.bytes()) as u64).sum()
    }
}

impl Worker {
    /// Goes on to its next transfer, or to the end.
    fn compute(&mut self, kernels: &Kernels) {
        while let Some(step) = self.plan.steps.get(self.next) {
            let layer = step.origin.layer.clone();
            if let Some(bucket) = self.waits[self.next] {
                self.wait_until(
                    self.arrivals[bucket],
                    self.plan.steps[bucket].origin.layer.clone(),
                );
            }
            let step @ Step { work, origin, is_repeat, .. } = &self.plan.steps[self.next];
            if work.transfer().is_some() {
                return;
            }
            let (seconds, cost) =
                (kernels.seconds(step), self.layers.entry(layer.clone()).or_default());
            *if *is_repeat { &mut cost.repeated_seconds } else { &mut cost.compute_seconds } +=
                seconds;
            work.map(|slot: &Slot, access| {
                let counts = match slot.memory {
                    Memory::State(state) => self.counted_states.insert(state),
                    _ => access == Access::Write && origin.mirror.is_none() && !is_repeat,
                };
                cost.memory_bytes += if counts { slot.ty.bytes() as u64 } else { 0 };
            });
            let activity = match origin.mirror {
                _ if *is_repeat => Activity::Recompute,
                Some(_) => Activity::Backward,
                None => Activity::Forward,
            };
            self.spend(activity, layer, self.clock + seconds);
            self.next += 1;
        }
    }

    /// Takes part in a transfer with the workers that are `ready`: each with its rank, its clock and
    /// the time at which its buckets end.
    fn transfer(
        &mut self,
        Simulator { kernels, cluster, compressed_share, parts, .. }: &Simulator,
        splitting: &Splitting,
        ready: &[(usize, f64, f64)],
    ) {
        let Step { work, origin, .. } = &self.plan.steps[self.next];
        let (transfer, layer) = (work.transfer().expect("it is at one"), origin.layer.clone());
        let number = self.transfers.pop().expect("it is at one");
        let peers = (cluster.workers - 1) as f64 / cluster.workers as f64;
        let (time, sent, partners): (TransferTime, Vec<f64>, Option<HashSet<_>>) = match transfer {
            Transfer::Route(route) => {
                let element = work.inputs[0].ty.dtype.size().max(route.result.dtype.size());
                let by_worker = |pieces: &[Piece]| {
                    let mut bytes = BTreeMap::<usize, f64>::new();
                    for piece in pieces.iter().filter(|it| it.worker != self.rank) {
                        *bytes.entry(piece.worker).or_default() +=
                            (piece.elements() * element) as f64;
                    }
                    bytes
                };
                let [out, back] = [&route.sends, &route.receives].map(|it| by_worker(it));
                let ways = [&out, &back]
                    .map(|it| cluster.exchange(self.rank, 1, it.iter().map(|(&a, &b)| (a, b))));
                let longer = ways.into_iter().max_by(|a, b| a.seconds.total_cmp(&b.seconds));
                (
                    longer.unwrap_or_default(),
                    vec![out.values().sum()],
                    Some(out.into_keys().chain(back.into_keys()).collect()),
                )
            }
            _ => {
                let (count, share) = match transfer {
                    Transfer::CompressedSum => (1, *compressed_share),
                    _ => (work.inputs.len(), 1.0),
                };
                let bytes: Vec<_> =
                    work.inputs[..count].iter().map(|it| it.ty.bytes() as f64 * share).collect();
                let sent = bytes.iter().map(|bytes| 2.0 * peers * bytes).collect();
                (cluster.all_reduce(self.rank, bytes.iter().sum()), sent, None)
            }
        };
        for (layer, bytes) in splitting.layers_of(number).into_iter().zip(sent) {
            self.layers.entry(layer).or_default().bytes_sent += bytes as u64;
        }
        let partners =
            ready.iter().filter(|it| partners.as_ref().is_none_or(|all| all.contains(&it.0)));
        let (start, link_free) =
            partners.fold((self.clock, self.link_free), |(a, b), it| (a.max(it.1), b.max(it.2)));
        let (is_background, copying) =
            (transfer.is_background(), kernels.stream(2.0 * copied_bytes(transfer, self.rank)));
        if is_background && *parts > 1 && splitting.is_for_update(number) {
            self.put_off += time.seconds;
        } else if is_background {
            let start = start.max(link_free);
            self.link_free = start + time.seconds;
            self.arrivals[self.next] = self.link_free;
            self.timeline.push(Interval {
                activity: Activity::Background,
                layer: layer.clone(),
                start,
                end: self.link_free,
            });
            self.spend(Activity::Transfer, layer, self.clock + time.busy + copying);
        } else {
            // The link is shared, so buckets on their way delay this, and it delays them.
            let backlog = cluster.all_reduce(self.rank, BACKLOG_BYTES);
            let queued = (link_free - start).clamp(0.0, backlog.seconds - backlog.busy);
            self.link_free += if self.link_free > start { time.seconds } else { 0.0 };
            self.spend(Activity::Transfer, layer, start + queued + time.seconds + copying);
        }
        self.next += 1;
    }

    fn wait_until(&mut self, time: f64, layer: Arc<str>) {
        if time > self.clock {
            self.spend(Activity::Transfer, layer, time);
        }
    }

    fn spend(&mut self, activity: Activity, layer: Arc<str>, end: f64) {
        let start = std::mem::replace(&mut self.clock, end);
        match self.timeline.last_mut().filter(|it| it.activity == activity && it.layer == layer) {
            Some(last) => last.end = end,
            None => self.timeline.push(Interval { activity, layer, start, end }),
        }
    }
}

/// The bytes of a route that stay with the worker `rank`.
fn copied_bytes(transfer: &Transfer, rank: usize) -> f64 {
    let Transfer::Route(route) = transfer else { return 0.0 };
    route.receives.iter().filter(|it| it.worker == rank).map(|it| 4.0 * it.elements() as f64).sum()
}
