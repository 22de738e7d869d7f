//! Estimates of each layer's cost under each placement, and of each tensor's way between two.

use std::collections::HashMap;

use shardwise_graph::ops::{Contraction, Role};

use super::layer::{Cut, Layer};
use super::network::{Edge, Network};
use super::solve::{Pair, minimize};
use crate::cost::{Cluster, Kind, Simulator};
use crate::split::{Placement, Placements};

/// What one placement of a layer costs a worker.
#[derive(Clone, Copy)]
struct Cost {
    seconds: f64,
    /// Of gradients, which may hide behind other work.
    background_seconds: f64,
    memory_bytes: f64,
}

pub(super) struct Tables<'a> {
    network: &'a Network,
    cuts: Vec<Vec<Cut>>,
    costs: Vec<Vec<Cost>>,
    pairs: Vec<Pair>,
}

/// How a tensor lies: each of the first workers has a box of it, as a part along each of its
/// samples, channels and rows, and so many have the same one.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Grid {
    cut: Cut,
    /// Whether its channels are the layer's `k`.
    by_k: bool,
}

pub(super) fn placement(cut: Cut) -> Placement {
    Placement { parts: [cut.n, cut.c, cut.h, 1, cut.k], workers: (0..cut.tiles()).collect() }
}

impl<'a> Tables<'a> {
    pub fn new(network: &'a Network, simulator: &Simulator) -> Self {
        let (layers, cluster) = (&network.layers, &simulator.cluster);
        let cuts: Vec<_> = layers.iter().map(|it| it.cuts(cluster.workers)).collect();
        let costs = layers
            .iter()
            .zip(&cuts)
            .map(|(layer, cuts)| cuts.iter().map(|&it| cost(layer, it, simulator)).collect());
        let (mut costs, mut pairs): (Vec<Vec<Cost>>, _) = (costs.collect(), Vec::new());
        let samples = layers.first().map_or(1, |it| it.size.n);
        let by_sample = [Cut { n: cluster.workers, ..Cut::NONE }];
        // A deep model has the same few edges in every block.
        let mut known = HashMap::<_, Vec<f64>>::new();
        for edge in &network.edges {
            let grids = |end: Option<usize>, is_operand: bool| {
                let is_k = |layer: &Layer| if is_operand { layer.reads_k } else { layer.writes_k };
                let by_k = end.is_some_and(|it| is_k(&layers[it]));
                end.map_or(&by_sample[..], |it| &cuts[it])
                    .iter()
                    .map(move |&cut| Grid { cut, by_k })
            };
            let row = |from| {
                grids(edge.to, edge.is_operand)
                    .map(move |to| moving(edge, from, to, samples, cluster))
            };
            let ends =
                [grids(edge.from, false), grids(edge.to, edge.is_operand)].map(Vec::from_iter);
            let kind = [edge.is_operand, edge.has_gradient, edge.loses_channels, edge.loses_rows];
            let seconds = known.entry((ends, kind, edge.bytes.to_bits()));
            let seconds =
                seconds.or_insert_with(|| grids(edge.from, false).flat_map(row).collect()).clone();
            match (edge.from, edge.to) {
                (Some(first), Some(second)) => pairs.push(Pair { first, second, costs: seconds }),
                (Some(only), None) | (None, Some(only)) => {
                    costs[only]
                        .iter_mut()
                        .zip(seconds)
                        .for_each(|(cost, seconds)| cost.seconds += seconds);
                }
                (None, None) => {}
            }
        }
        // A tied weight has one sharding, and a name in a strategy one placement.
        for (second, layer) in layers.iter().enumerate() {
            let is_tied = |it: &Layer| it.weight == layer.weight || it.name == layer.name;
            if let Some(first) = layers[..second].iter().position(is_tied) {
                let row = |a: &Cut| {
                    cuts[second].iter().map(|b| if a == b { 0.0 } else { 1e6 }).collect::<Vec<_>>()
                };
                pairs.push(Pair {
                    first,
                    second,
                    costs: cuts[first].iter().flat_map(row).collect(),
                });
            }
        }
        Self { network, cuts, costs, pairs }
    }

    pub fn data_parallel(&self) -> Vec<usize> {
        vec![0; self.cuts.len()]
    }

    /// Each layer's pick, where `exposed` of the background's time counts and a byte has a `price`.
    pub fn solve(&self, exposed: f64, price: f64) -> Vec<usize> {
        let weigh =
            |it: &Cost| it.seconds + exposed * it.background_seconds + price * it.memory_bytes;
        minimize(
            self.costs.iter().map(|it| it.iter().map(weigh).collect()).collect(),
            self.pairs.clone(),
        )
    }

    pub fn strategy(&self, picks: &[usize]) -> Placements {
        if picks.iter().all(|&pick| pick == 0) {
            return Placements::new();
        }
        let named = self.network.layers.iter().zip(&self.cuts).zip(picks);
        named
            .map(|((layer, cuts), &pick)| (layer.name.to_string(), placement(cuts[pick])))
            .collect()
    }

    /// New picks for one layer or for two neighbours, the likeliest to help first.
    pub fn changes(&self, picks: &[usize]) -> Vec<(Vec<usize>, Vec<usize>)> {
        let options = |layer: usize| 0..self.cuts[layer].len();
        let single =
            (0..picks.len()).flat_map(|it| options(it).map(move |pick| (vec![it], vec![pick])));
        let mut changes: Vec<_> = single.collect();
        // Their number grows with the square of the placements.
        for pair in self.pairs.iter().filter(|it| it.costs.len() <= 64) {
            let both =
                options(pair.first).flat_map(|a| options(pair.second).map(move |b| vec![a, b]));
            changes.extend(both.map(|picks| (vec![pair.first, pair.second], picks)));
        }
        let rise = |(layers, changed): &(Vec<usize>, Vec<usize>)| {
            let total = |pick: &dyn Fn(usize) -> usize| {
                let own = layers.iter().map(|&it| self.costs[it][pick(it)]);
                let pairs = self
                    .pairs
                    .iter()
                    .filter(|it| layers.contains(&it.first) || layers.contains(&it.second));
                own.map(|it| it.seconds + it.background_seconds / 2.0).sum::<f64>()
                    + pairs
                        .map(|it| {
                            it.costs[pick(it.first) * self.cuts[it.second].len() + pick(it.second)]
                        })
                        .sum::<f64>()
            };
            let after = |layer| {
                layers.iter().position(|&it| it == layer).map_or(picks[layer], |it| changed[it])
            };
            total(&after) - total(&|layer| picks[layer])
        };
        let mut ranked: Vec<_> =
            changes.into_iter().map(|change| (rise(&change), change)).collect();
        ranked.sort_by(|a, b| a.0.total_cmp(&b.0));
        ranked.into_iter().map(|(_, change)| change).collect()
    }
}

/// The largest part of `size` in so many `parts`, as a share of it.
fn largest(size: usize, parts: usize) -> f64 {
    size.div_ceil(parts) as f64 / size as f64
}

/// Sending `bytes` in all to `peers` workers whose ranks are `apart`.
fn sending(cluster: &Cluster, bytes: f64, peers: usize, apart: usize) -> f64 {
    cluster.exchange(0, 1, (1..=peers).map(|it| (it * apart, bytes / peers as f64))).seconds
}

/// Summing `bytes` over a group of workers whose ranks are `apart`.
fn summing(cluster: &Cluster, bytes: f64, group: usize, apart: usize) -> f64 {
    match group {
        2 => sending(cluster, bytes, 1, apart),
        _ => 2.0 * sending(cluster, bytes * (group - 1) as f64 / group as f64, group - 1, apart),
    }
}

fn cost(layer: &Layer, cut: Cut, simulator: &Simulator) -> Cost {
    let (Simulator { kernels, cluster, .. }, size) = (simulator, layer.size);
    let row_share = largest(size.n, cut.n) * largest(size.h, cut.h);
    let (c_share, k_share) = (largest(size.c, cut.c), largest(size.k, cut.k));
    // The result is cut along one of `c` and `k`, and summed over the workers along the other.
    let (result_share, summed, apart) = match layer.writes_k {
        false => (row_share * c_share, cut.k, 1),
        true => (row_share * k_share, cut.c, cut.k),
    };
    let result_bytes = layer.result_bytes * result_share;
    let weight_bytes = layer.weight_bytes * c_share * k_share;

    let mut seconds = kernels.stream(layer.follower_bytes * result_share);
    for (is_backward, passes) in [(false, 1.0), (true, 2.0)] {
        let flops = passes * layer.flops * row_share * c_share * k_share;
        if let Some((kind, Contraction { rows, channels: [k, c] })) = Kind::of(layer.role) {
            let part = |size: usize, share: f64| (size as f64 * share) as usize;
            let channels = [part(k, k_share), part(c, c_share)];
            let tile = Contraction { rows: part(rows, row_share), channels };
            seconds += kernels.contraction(kind, tile, is_backward, flops);
        }
        let attention_flops = passes * layer.attention_flops * result_share;
        seconds += kernels.attention(layer.attention_length, is_backward, attention_flops);
    }
    // A gradient that is summed over workers is stored, and read again for its update.
    let replicas = cut.n * cut.h;
    let copies = layer.copies as f64;
    seconds += kernels
        .update(weight_bytes * (2.0 * copies + if replicas > 1 { 1.0 } else { -1.0 }).max(0.0));
    seconds += summing(cluster, result_bytes, summed, apart);
    seconds += 2.0 * layer.norms as f64 * summing(cluster, 0.0, replicas, 1);
    if cut.h > 1 {
        let operand_bytes = layer.operand_bytes * largest(size.n, cut.n) * k_share;
        seconds += 2.0
            * (sending(cluster, operand_bytes * layer.halo, 1, 1)
                + kernels.stream(4.0 * operand_bytes / cut.h as f64));
    }
    let mut memory_bytes = layer.kept_bytes * result_share
        + weight_bytes * (copies + copies.min(1.0) * (replicas > 1) as u8 as f64);
    if matches!(layer.role, Role::OutputLayer(_)) && cut.c * cut.k > 1 {
        // Its softmax is no longer fused.
        seconds += kernels.stream(24.0 * result_bytes) + 3.0 * summing(cluster, 0.0, cut.c, 1);
        memory_bytes += 3.0 * result_bytes;
    }
    let gradient_bytes = weight_bytes * copies.min(1.0);
    if replicas < cluster.workers {
        seconds += summing(cluster, gradient_bytes, replicas, cut.c * cut.k);
        return Cost { seconds, background_seconds: 0.0, memory_bytes };
    }
    // Small gradients share a bucket, and so its latency.
    let [full, empty] = [gradient_bytes * simulator.compressed_share / simulator.parts as f64, 0.0]
        .map(|it| cluster.all_reduce(0, it));
    let (busy, all) = (full.busy - empty.busy, full.seconds - empty.seconds);
    Cost { seconds: seconds + busy, background_seconds: all - busy, memory_bytes }
}

impl Grid {
    /// The workers that have the same box.
    fn copies(self) -> usize {
        if self.by_k { self.cut.c } else { self.cut.k }
    }

    /// The box of `worker` as shares of the samples, the channels and the rows.
    fn share_of(self, worker: usize, samples: usize) -> Option<[[f64; 2]; 3]> {
        let Cut { n, c, h, k, .. } = self.cut;
        let part =
            |index: usize, parts: usize| [index, index + 1].map(|it| it as f64 / parts as f64);
        let sample = worker / (c * h * k);
        let samples = [sample, sample + 1].map(|it| (samples * it / n) as f64 / samples as f64);
        let channels = if self.by_k { part(worker % k, k) } else { part(worker / (h * k) % c, c) };
        (worker < self.cut.tiles()).then_some([samples, channels, part(worker / k % h, h)])
    }

    fn cuts_channels(self) -> bool {
        (if self.by_k { self.cut.k } else { self.cut.c }) > 1
    }
}

/// The seconds in which a tensor goes `from` one grid `to` another, and its gradient back.
fn moving(edge: &Edge, from: Grid, to: Grid, samples: usize, cluster: &Cluster) -> f64 {
    let by_sample = Grid { cut: Cut { n: cluster.workers, ..Cut::NONE }, by_k: false };
    if (edge.loses_channels && from.cuts_channels()) || (edge.loses_rows && from.cut.h > 1) {
        return moving(edge, by_sample, to, samples, cluster)
            + moving(
                &Edge { loses_channels: false, loses_rows: false, ..*edge },
                from,
                by_sample,
                samples,
                cluster,
            );
    }
    let volume = |it: Option<[[f64; 2]; 3]>| {
        it.map_or(0.0, |it| it.iter().map(|[a, b]| (b - a).max(0.0)).product())
    };
    // A reader that sums over its copies has a gradient of its own on each.
    let partials = if edge.is_operand { to.copies() } else { 1 } as f64;
    let (mut forward, mut backward) = (0.0f64, 0.0f64);
    let most = from.cut.tiles().max(to.cut.tiles());
    for worker in [0, from.cut.tiles() - 1, to.cut.tiles() - 1, most / 2] {
        let [held, wanted] = [from, to].map(|it| it.share_of(worker, samples));
        let both = held
            .zip(wanted)
            .map(|(a, b)| [0, 1, 2].map(|it| [a[it][0].max(b[it][0]), a[it][1].min(b[it][1])]));
        let (held, wanted, both, copies) =
            (volume(held), volume(wanted), volume(both), from.copies() as f64);
        // The holders of a box share its sending, and more than two share its summing too.
        forward = forward.max(wanted - both).max(held * to.copies() as f64 / copies - both);
        let gathered = if copies > 2.0 && partials > 1.0 {
            held * (partials / copies + 1.0 - 2.0 / copies)
        } else {
            held * partials - both
        };
        backward = backward
            .max(gathered)
            .max(wanted * copies.min(2.0) * partials / to.copies() as f64 - both * copies.min(2.0));
    }
    let way = |share: f64| {
        if share > 1e-9 { sending(cluster, share * edge.bytes, most - 1, 1) } else { 0.0 }
    };
    way(forward) + if edge.has_gradient { way(backward) } else { 0.0 }
}
