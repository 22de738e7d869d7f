//! Pipelines: runs of layers on groups of workers of their own, with micro-batches streaming through them.

use std::collections::HashMap;

use shardwise_graph::GraphError;

use super::{Candidate, Search};
use crate::cost::Simulation;
use crate::split::{Placement, Prepared, Strategy};

const MOST_STAGES: usize = 16;
/// More micro-batches for each stage would hardly shorten the time in which the pipeline fills and drains.
const MOST_PER_STAGE: usize = 8;
/// So many shapes of pipeline are simulated, and so many small changes of the best.
const FINALISTS: usize = 3;
const CHANGES: usize = 6;

/// The layers in the order of the forward pass.
struct Chain {
    names: Vec<String>,
    /// The bytes of activations that cross between workers if a stage starts at each layer.
    crossing: Vec<f64>,
    /// The layer that each stays with: the last that has its weight. An embedding that is tied to the output thus
    /// lies on the last stage, and only the rows that it looks up travel.
    owners: Vec<usize>,
}

/// A pipeline: the first layer of each stage but the first, and the micro-batches.
#[derive(Clone, PartialEq)]
struct Pipeline {
    starts: Vec<usize>,
    micro_batches: usize,
}

impl Chain {
    fn of(prepared: &Prepared) -> Self {
        let program = &prepared.program;
        let names: Vec<_> = prepared.layers().into_iter().map(|it| it.name).collect();
        let numbers: HashMap<_, _> = names.iter().map(|it| &it[..]).zip(0..).collect();
        // For each value, the layer that it follows, and the last that needs it.
        let mut spans = vec![None::<[usize; 2]>; program.values.len()];
        let mut weights = vec![None; names.len()];
        for (index, node) in program.nodes.iter().enumerate().filter(|it| !it.1.is_backward()) {
            let is_named =
                prepared.roles[index].layer().is_some() || prepared.is_in_plain_layer(index);
            let named = numbers.get(&*node.origin.layer).copied().filter(|_| is_named);
            let followed = node.inputs.iter().filter_map(|it| Some(spans[it.0]?[0])).max();
            let Some(layer) = named.or(followed) else { continue };
            for input in &node.inputs {
                spans[input.0].iter_mut().for_each(|[_, last]| *last = layer.max(*last));
            }
            node.outputs.iter().for_each(|it| spans[it.0] = Some([layer; 2]));
            weights[layer] = weights[layer].or(named.and(prepared.weight(index)));
        }
        let mut crossing = vec![0.0; names.len()];
        for (span, value) in spans.iter().zip(&program.values) {
            let Some([first, last]) = *span else { continue };
            crossing[first + 1..last + 1].iter_mut().for_each(|it| *it += value.ty.bytes() as f64);
        }
        let lasts: HashMap<_, _> =
            weights.iter().zip(0..).filter_map(|(it, layer)| Some(((*it)?, layer))).collect();
        let owner = |layer: usize| weights[layer].map_or(layer, |it| lasts[&it]);
        Self { owners: (0..names.len()).map(owner).collect(), names, crossing }
    }

    /// The starts that make the slowest of so many `stages` fastest. `step` has each layer's time, and a byte
    /// between stages takes `byte_seconds`.
    fn balance(&self, stages: usize, step: &Simulation, byte_seconds: f64) -> Vec<usize> {
        let count = self.names.len();
        let mut before = vec![0.0; count + 1];
        for (name, &owner) in self.names.iter().zip(&self.owners) {
            before[owner + 1] += step.layers.get(&name[..]).map_or(0.0, |it| it.compute_seconds);
        }
        (0..count).for_each(|layer| before[layer + 1] += before[layer]);
        let link =
            |start: usize| self.crossing.get(start).map_or(0.0, |bytes| bytes * byte_seconds);
        // For the first so many layers: their slowest stage's time, and their starts.
        let mut best: Vec<_> =
            (0..=count).map(|end| (before[end] + link(end), Vec::new())).collect();
        for earlier in 1..stages {
            let with_stage = |end: usize| {
                let time = |start: usize| {
                    best[start].0.max(before[end] - before[start] + link(start) + link(end))
                };
                let start = (earlier..end).min_by(|&a, &b| time(a).total_cmp(&time(b)));
                start.map_or((f64::INFINITY, Vec::new()), |it| {
                    (time(it), [&best[it].1[..], &[it]].concat())
                })
            };
            best = (0..=count).map(with_stage).collect();
        }
        best.swap_remove(count).1
    }

    /// `pipeline` with one start moved to the next layer at which no more would cross.
    fn neighbours(&self, pipeline: &Pipeline) -> Vec<Pipeline> {
        let ends = [&[0], &pipeline.starts[..], &[self.names.len()]].concat();
        let moved = ends.windows(3).enumerate().flat_map(|(stage, around)| {
            let is_narrow = |it: &usize| self.crossing[*it] <= self.crossing[around[1]];
            let starts = [
                (around[0] + 1..around[1]).rfind(is_narrow),
                (around[1] + 1..around[2]).find(is_narrow),
            ];
            starts.into_iter().flatten().map(move |start| {
                let mut moved = pipeline.clone();
                moved.starts[stage] = start;
                moved
            })
        });
        moved.collect()
    }

    fn strategy(
        &self,
        Pipeline { starts, micro_batches }: &Pipeline,
        workers: usize,
        like: &Strategy,
    ) -> Strategy {
        let group = workers / (starts.len() + 1);
        let place = |(name, &owner): (&String, &usize)| {
            let first = group * starts.partition_point(|&start| start <= owner);
            (
                name.clone(),
                Placement { parts: [group, 1, 1, 1, 1], workers: (first..first + group).collect() },
            )
        };
        let placements = self.names.iter().zip(&self.owners).map(place).collect();
        Strategy { placements, micro_batches: *micro_batches, ..like.clone() }
    }
}

impl Search<'_> {
    /// The best pipeline, unless none could be faster than `best` or fit where that does not. `plain` is the step
    /// under data parallelism.
    pub(super) fn pipeline(
        &mut self,
        plain: &Candidate,
        best: &Candidate,
    ) -> Result<Option<Candidate>, GraphError> {
        let (cluster, chain) = (self.simulator.cluster, Chain::of(&self.prepared));
        let layers = || plain.simulation.layers.values();
        let computing: f64 = layers().map(|it| it.compute_seconds).sum();
        let summing = cluster
            .all_reduce(0, layers().map(|it| it.bytes_sent as f64).sum::<f64>() / 2.0)
            .seconds;
        let mut shapes = Vec::new();
        for stages in (2..=MOST_STAGES.min(chain.names.len()))
            .filter(|it| cluster.workers.is_multiple_of(*it))
        {
            let group = cluster.workers / stages;
            let most = (self.prepared.batch_size() / group).min(MOST_PER_STAGE * stages);
            let counts = std::iter::successors(Some(most), |it| Some(it / 2))
                .take(2)
                .filter(|&it| it >= stages);
            // The gradients of weights fill a third of the time in which a stage would wait.
            let waiting = |count: usize| computing * (stages - 1) as f64 / count as f64 / 1.5;
            let summing = if group > 1 { summing / stages as f64 } else { 0.0 };
            shapes
                .extend(counts.map(|count| (computing + waiting(count) + summing, stages, count)));
        }
        let is_roomy = self.is_roomy(best);
        // These estimates are rough.
        shapes.retain(|it| !is_roomy || it.0 < 1.15 * best.simulation.seconds);
        if shapes.is_empty() || !self.prepared.can_stream() {
            return Ok(None);
        }
        shapes.sort_by(|a, b| a.0.total_cmp(&b.0));

        let (mut tried, mut found) = (Vec::new(), None::<(Pipeline, Candidate)>);
        let mut attempt =
            |search: &mut Self, pipeline: Pipeline, found: &mut Option<(Pipeline, Candidate)>| {
                if tried.contains(&pipeline) || (found.is_some() && search.is_spent()) {
                    return Ok(false);
                }
                tried.push(pipeline.clone());
                let candidate =
                    search.price(chain.strategy(&pipeline, cluster.workers, &plain.strategy))?;
                let is_best =
                    found.as_ref().is_none_or(|it| search.score(&candidate) < search.score(&it.1));
                *found = if is_best { Some((pipeline, candidate)) } else { found.take() };
                Ok::<_, GraphError>(is_best)
            };
        // A worker of a stage has `stages` times the samples that it has under data parallelism.
        let byte_seconds = |stages: usize| {
            let group = cluster.workers / stages;
            cluster.exchange(0, 0, [(group, 1.0 / group as f64)].into_iter()).seconds
        };
        for &(_, stages, micro_batches) in shapes.iter().take(FINALISTS) {
            let starts =
                chain.balance(stages, &plain.simulation, byte_seconds(stages) / stages as f64);
            attempt(self, Pipeline { starts, micro_batches }, &mut found)?;
        }
        let Some((first, candidate)) = found.clone() else { return Ok(None) };
        let stages = first.starts.len() + 1;
        let starts = chain.balance(stages, &candidate.simulation, byte_seconds(stages));
        let mut changes = [chain.neighbours(&first), vec![Pipeline { starts, ..first }]].concat();
        for _ in 0..CHANGES {
            let Some(change) = changes.pop() else { break };
            if attempt(self, change.clone(), &mut found)? {
                changes = chain.neighbours(&change);
            }
        }
        found.map(|(_, candidate)| self.fit(candidate)).transpose()
    }
}
