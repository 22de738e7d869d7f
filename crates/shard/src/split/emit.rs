//! Writes out one worker's program.

use std::cell::Cell;
use std::sync::Arc;

use shardwise_graph::axes::Part;
use shardwise_graph::ops::{Op, ReduceKind, Route, Source, Transfer};
use shardwise_graph::{Expr, Graph, GraphError, Origin, Program, TensorType};

use super::Splitting;
use super::forms::{Task, Work};
use super::memo::{memo, remembering};
use super::order::Group;
use super::route::Rerouting;
use super::sharding::Sharding;
use super::tiling::Tile;

struct Worker<'a> {
    all: &'a Splitting<'a>,
    rank: usize,
    graph: Graph,
    /// What it holds of each form. A partial result that it had no work for is missing.
    held: Vec<Option<Expr>>,
    transfers: Cell<usize>,
}

impl Splitting<'_> {
    /// The program of one worker. It lacks the inputs, outputs and states that the worker has
    /// nothing of.
    pub fn program_of(&self, rank: usize) -> Result<Program, GraphError> {
        Ok(self.numbered_program_of(rank)?.0)
    }

    /// The same, with a number for each of its transfers that is the same on all who take part.
    pub(crate) fn numbered_program_of(
        &self,
        rank: usize,
    ) -> Result<(Program, Vec<usize>), GraphError> {
        let held = vec![None; self.forms.len()];
        let mut worker =
            Worker { all: self, rank, graph: Graph::new(), held, transfers: Cell::new(0) };
        let graph = worker.graph.clone();
        let mut numbers = Vec::new();
        remembering(|| {
            for (number, group) in self.order.iter().enumerate() {
                graph.with_origin(self.origin(&self.tasks[group.tasks[0]]), || worker.run(group));
                numbers.resize(worker.transfers.get(), number);
            }
        });
        for ((name, _), &form) in self.program.outputs.iter().zip(&self.outputs) {
            worker.value(form).inspect(|value| graph.output(name, value));
        }
        for &(state, next) in &self.assignments {
            worker
                .value(state)
                .zip(worker.value(next))
                .inspect(|(state, next)| graph.assign(state, next));
        }
        Ok((graph.finish()?, numbers))
    }

    /// The layer of each tensor in the transfer with this number.
    pub(crate) fn layers_of(&self, number: usize) -> Vec<Arc<str>> {
        self.order[number].tasks.iter().map(|&task| self.origin(&self.tasks[task]).layer).collect()
    }

    /// Whether only the update waits for the transfer with this number.
    pub(crate) fn is_for_update(&self, number: usize) -> bool {
        self.order[number].is_for_update
    }

    fn origin(&self, task: &Task) -> Origin {
        self.program.producer(self.forms[task.results[0]].value).origin.clone()
    }
}

impl Worker<'_> {
    fn run(&mut self, group: &Group) {
        let Task { work, operands, results } = &self.all.tasks[group.tasks[0]];
        let made = match work {
            Work::Compute { node, tiling } => {
                let tile = tiling.0[self.rank].as_ref().filter(|tile| !tile.is_empty());
                tile.map(|tile| self.compute(*node, tile, operands, results[0])).unwrap_or_default()
            }
            Work::PoolMoments { shares } => self.pool_moments(shares, operands),
            Work::AsPartial { counts } => {
                self.held[operands[0]].iter().filter(|_| counts[self.rank]).cloned().collect()
            }
            Work::AllReduce { .. } if self.all.forms[results[0]].sharding.shards.len() == 1 => {
                for task in group.tasks.iter().map(|&task| &self.all.tasks[task]) {
                    self.held[task.results[0]] = self.value(task.operands[0]);
                }
                return;
            }
            Work::AllReduce { feedback: Some(name) } => {
                let partial = self.partial(operands[0]);
                let kept = self.graph.state(name, partial.shape());
                let made = self.transfer(Transfer::CompressedSum, &[&partial, &kept]);
                made.get(1).inspect(|next| self.graph.assign(&kept, next));
                made
            }
            Work::AllReduce { .. } => return self.all_reduce(group),
            Work::Route => {
                let (from, to) = (&self.all.forms[operands[0]], &self.all.forms[results[0]]);
                let (ty, padding) = (self.all.program.ty(to.value), to.padding.unwrap_or(0.0));
                let held = self.value(operands[0]);
                let shardings = [&from.sharding, &to.sharding];
                self.route(held, shardings, ty, padding, group.background).into_iter().collect()
            }
        };
        results.iter().zip(made).for_each(|(&form, value)| self.held[form] = Some(value));
    }

    /// What this worker holds of a form, unless its region is empty.
    fn value(&self, form: usize) -> Option<Expr> {
        let sharding = &self.all.forms[form].sharding;
        let shape = sharding.local_shape(self.rank)?;
        let neutral = || Some(self.graph.scalar(sharding.partial?.neutral()).broadcast_to(shape));
        self.held[form].clone().or_else(neutral)
    }

    fn transfer(&self, op: Transfer, operands: &[&Expr]) -> Vec<Expr> {
        self.transfers.update(|count| count + 1);
        self.graph.record_node(op.into(), operands)
    }

    fn partial(&self, form: usize) -> Expr {
        self.value(form).expect("every worker has an operand of an all-reduce")
    }

    fn compute(&self, node: usize, tile: &Tile, operands: &[usize], result: usize) -> Vec<Expr> {
        let Some(shape) = self.all.forms[result].sharding.local_shape(self.rank) else {
            return Vec::new();
        };
        let op = match &self.all.program.nodes[node].op {
            Op::Source(Source::State { name, ty }) => {
                return vec![self.graph.typed_state(name, shape, ty.dtype)];
            }
            Op::Source(Source::Input { name, ty, classes }) => {
                let ty = TensorType { shape, ..*ty };
                Source::Input { name: name.clone(), ty, classes: *classes }.into()
            }
            op => op.for_part(Part { shape: &shape, cuts: &tile.cuts() }),
        };
        let operands: Vec<_> = operands
            .iter()
            .map(|&form| self.value(form).expect("a tile has its operands"))
            .collect();
        self.graph.record_node(op, &operands.iter().collect::<Vec<_>>())
    }

    fn all_reduce(&mut self, Group { tasks, background, .. }: &Group) {
        let tasks = || tasks.iter().map(|&task| &self.all.tasks[task]);
        let partials: Vec<_> = tasks().map(|task| self.partial(task.operands[0])).collect();
        let kind = tasks().find_map(|task| self.all.forms[task.operands[0]].sharding.partial);
        let op =
            Transfer::AllReduce { kind: kind.unwrap_or(ReduceKind::Sum), background: *background };
        let totals = self.transfer(op, &partials.iter().collect::<Vec<_>>());
        tasks().zip(totals).for_each(|(task, total)| self.held[task.results[0]] = Some(total));
    }

    fn route(
        &self,
        held: Option<Expr>,
        [from, to]: [&Sharding; 2],
        ty: &TensorType,
        padding: f32,
        background: bool,
    ) -> Option<Expr> {
        let wants = to.region(self.rank).is_some();
        let question = (from.clone(), to.clone(), ty.clone(), padding.to_bits());
        let route = memo(question, || Rerouting::new(from, to).route(self.rank, ty, padding));
        let Some(route) = route else { return held.filter(|_| wants) };
        if let ([own], [_], None) = (&route.sends[..], &route.receives[..], route.fill)
            && [own, &route.receives[0]].iter().all(|it| it.worker == self.rank)
        {
            // A part of what it has needs no transfer, and often no copy.
            let part = |whole: Expr, (axis, range): (usize, &std::ops::Range<usize>)| {
                if range.len() == whole.shape()[axis] {
                    whole
                } else {
                    whole.slice(axis, range.clone())
                }
            };
            return held.map(|whole| own.ranges.iter().enumerate().fold(whole, part));
        }
        let route = Route { background, ..route };
        let operand = held.unwrap_or_else(|| self.graph.scalar(0.0));
        self.transfer(Transfer::Route(route), &[&operand]).pop().filter(|_| wants)
    }

    /// Gathers every tile's moments as `[tiles, 2, c]`. They are pooled as in Chan, Golub and
    /// LeVeque, "Algorithms for Computing the Sample Variance" (1983), since summing squares would lose a
    /// variance that is small beside its mean.
    fn pool_moments(&self, shares: &[f32], tiles: &[usize]) -> Vec<Expr> {
        let (graph, count, form) = (&self.graph, shares.len(), &self.all.forms[tiles[0]]);
        let stacked = |rows: &dyn Fn(usize) -> std::ops::Range<usize>| {
            Sharding::complete(form.sharding.shards.iter().map(|shard| {
                let shard = shard.as_ref()?;
                Some(vec![rows(shard.partial_index).into(), (0..2).into(), shard.region[0].clone()])
            }))
        };
        let shardings = [stacked(&|tile| tile..tile + 1), stacked(&|_| 0..count)];
        let own = self.value(tiles[0]).zip(self.value(tiles[1])).map(|(mean, variance)| {
            let channels = mean.channels();
            graph.concat(&[mean, variance], 0).reshape([1, 2, channels])
        });
        let ty = TensorType::f32([count, 2, self.all.program.ty(form.value).columns()]);
        let Some(all) = self.route(own, shardings.each_ref(), &ty, 0.0, false) else {
            return Vec::new();
        };
        let channels = all.channels();
        let all = all.reshape([count, 2 * channels]);
        let [means, variances] = [0, channels].map(|start| all.slice(1, start..start + channels));
        let shares = graph.constant([count, 1], shares);
        let mean = (&means * &shares).sum_over(&[0]);
        let variance = ((variances + (means - &mean).square()) * shares).sum_over(&[0]);
        vec![mean, variance]
    }
}
