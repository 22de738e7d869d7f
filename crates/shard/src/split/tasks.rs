//! Adds the tasks of a node whose tiling is chosen, with those that bring it its operands.

use shardwise_graph::Node;
use shardwise_graph::axes::Combine;
use shardwise_graph::ops::{Linearity, ReduceKind, Role, Share};

use super::forms::{Splitter, Task, Work};
use super::memo::memo;
use super::sharding::Sharding;
use super::span::Span;
use super::tiling::{Space, Tile, Tiling};

impl Splitter<'_, '_> {
    pub(super) fn compute(&mut self, index: usize, tiling: Tiling) {
        let (node, space) = (&self.program.nodes[index], &self.prepared.spaces[index]);
        // A gradient is smaller than all that its update makes, so that is what workers agree on.
        let is_update = matches!(self.prepared.roles[index], Role::Update { .. });
        let operand = |operand: usize| {
            let form = self.operand(node, space, &tiling, operand);
            if is_update { self.agreed(form) } else { form }
        };
        let operands = (0..node.inputs.len()).map(operand).collect();
        let shardings: Vec<_> =
            (0..node.outputs.len()).map(|it| space.written(&tiling, space.output(it))).collect();
        let pools = space.axes.combine == Combine::Moments && shardings[0].partial.is_some();
        let shares = pools.then(|| row_shares(space, &tiling, &shardings[0]));
        let results = self.add_task(index, tiling, operands, shardings);
        if let Some(shares) = shares {
            let pooled = results.iter().map(|&form| {
                let (value, sharding) =
                    (self.forms[form].value, self.forms[form].sharding.completed());
                // The tiles' own moments are of no use to any reader.
                self.homes[value.0].clear();
                self.add_form(value, sharding)
            });
            let (operands, results) = (results.clone(), pooled.collect());
            self.tasks.push(Task { work: Work::PoolMoments { shares }, operands, results });
        }
    }

    fn operand(&mut self, node: &Node, space: &Space, tiling: &Tiling, index: usize) -> usize {
        let wanted = space.read(tiling, space.input(index));
        self.fetch_with(node.inputs[index], &wanted, Some(space.axes.padding), None)
    }

    /// Applies a linear node to each worker's partial sum.
    pub(super) fn compute_partial(&mut self, index: usize, tiling: Tiling, partial: &Sharding) {
        let (node, space) = (&self.program.nodes[index], &self.prepared.spaces[index]);
        let adds = self.prepared.roles[index].linearity() == Linearity::Joint;
        // Of a product, only one factor stays a partial sum.
        let is_open = |&it: &usize| {
            self.home(node.inputs[it]) == Some(partial)
                && self.prepared.uses.only_reader(node.inputs[it]).is_some()
        };
        let open = (0..node.inputs.len()).find(is_open);
        let operands = (0..node.inputs.len()).map(|it| match node.inputs[it] {
            value if self.home(value) == Some(partial) && (adds || Some(it) == open) => {
                self.homes[value.0][0]
            }
            value if adds => self.fetch(value, partial),
            _ => self.operand(node, space, &tiling, it),
        });
        let operands = operands.collect();
        self.add_task(index, tiling, operands, vec![partial.clone()]);
    }

    pub(super) fn reshape(&mut self, index: usize, sharding: &Sharding) {
        let (from, to) =
            (self.program.nodes[index].inputs[0], self.program.nodes[index].outputs[0]);
        let operand = if sharding.partial.is_some() {
            self.homes[from.0][0]
        } else {
            self.fetch(from, sharding)
        };
        let result = sharding.reshaped(self.shape(from), self.shape(to)).expect("it was chosen so");
        let tiles = (0..self.workers()).map(|it| result.region(it).map(|_| Tile::default()));
        let tiling = memo(result.clone(), || Tiling(tiles.collect()));
        self.add_task(index, tiling, vec![operand], vec![result]);
    }

    /// Brings a micro-batch's rows of a tensor, from `first` on, straight to where they are `wanted`.
    pub(super) fn rows(&mut self, node: &Node, first: usize, wanted: &Sharding) {
        let (from, to) = (node.inputs[0], node.outputs[0]);
        let among_all = wanted.map(|region| {
            let rows = region[0]
                .runs()
                .iter()
                .map(|it| it.start + first as isize..it.end + first as isize);
            [&[rows.collect()], &region[1..]].concat()
        });
        // That form lacks the other rows, so it can serve no other reader.
        let forms = self.homes[from.0].clone();
        let operands = vec![self.fetch(from, &among_all)];
        self.homes[from.0] = forms;
        let results = vec![self.add_form(to, wanted.clone())];
        let work = Work::AsPartial { counts: vec![true; self.workers()].into() };
        self.tasks.push(Task { work, operands, results });
    }

    pub(super) fn share(&mut self, Share { sums, feedback }: &Share, node: &Node) {
        let (from, to) = (node.inputs[0], node.outputs[0]);
        let wanted =
            self.natural_sharding(from).filter(|it| !sums && !it.is_uncut(self.shape(from)));
        let wanted = wanted.unwrap_or_else(|| self.replicated(from));
        let is_open =
            self.home(from).is_some_and(|it| it.partial.is_some()) && !self.deferred[from.0];
        let (operand, sharding) = match (sums, is_open) {
            (true, _) => (self.fetch(from, &wanted), wanted.as_partial(ReduceKind::Sum)),
            (false, true) => {
                (self.fetch_with(from, &wanted, None, feedback.as_ref()), wanted.clone())
            }
            (false, false) => {
                let natural = self.natural_sharding(from).unwrap_or(wanted.clone());
                (self.fetch(from, &natural), natural)
            }
        };
        let results = vec![self.add_form(to, sharding)];
        let work = Work::AsPartial { counts: vec![true; self.workers()].into() };
        self.tasks.push(Task { work, operands: vec![operand], results });
        if *sums {
            self.fetch_with(to, &wanted, None, feedback.as_ref());
            self.homes[to.0].remove(0);
        }
    }

    fn add_task(
        &mut self,
        node: usize,
        tiling: Tiling,
        operands: Vec<usize>,
        shardings: Vec<Sharding>,
    ) -> Vec<usize> {
        let values = self.program.nodes[node].outputs.iter();
        let results: Vec<_> = values
            .zip(shardings)
            .map(|(&value, sharding)| self.add_form(value, sharding))
            .collect();
        self.computed[node].get_or_insert(self.tasks.len());
        self.tasks.push(Task {
            work: Work::Compute { node, tiling },
            operands,
            results: results.clone(),
        });
        results
    }
}

/// The share of the rows in each partial result of moments.
fn row_shares(space: &Space, tiling: &Tiling, moments: &Sharding) -> Vec<f32> {
    let (read, side) = (space.read(tiling, space.input(0)), space.input(0));
    let rows = |sizes: &mut dyn Iterator<Item = usize>| {
        sizes.take(side.shape.len() - 1).product::<usize>() as f64
    };
    let (all, mut shares) = (rows(&mut side.shape.iter().copied()), Vec::new());
    for (shard, region) in moments.shards.iter().flatten().zip(read.regions().flatten()) {
        shares.resize(shares.len().max(shard.partial_index + 1), 0.0);
        shares[shard.partial_index] = (rows(&mut region.iter().map(Span::len)) / all) as f32;
    }
    shares
}
