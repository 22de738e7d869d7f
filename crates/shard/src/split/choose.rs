//! Chooses each node's tiling.
//!
//! A layer that the strategy names is cut as it says. The backward pass mirrors the forward one, and
//! any other node follows its operands. That is the propagation of Xu et al., "GSPMD: General and
//! Scalable Parallelization for ML Computation Graphs" (2021), in one pass.

use std::cmp::Reverse;
use std::ops::Range;

use shardwise_graph::ops::{Linearity, Op, ReduceKind, Role, Slice};
use shardwise_graph::{Mirror, Node, ValueId};

use super::factor::Factor;
use super::forms::Splitter;
use super::memo::memo;
use super::sharding::Sharding;
use super::span::{Span, even_part, whole};
use super::tiling::{Space, Tiling};
use super::{AXES, Placement};

/// Wide layers are cut at multiples of this many channels, which suits vectors and tensor cores.
const LANES: usize = 16;

/// The cutting of one axis of a node.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Cut {
    /// What a strategy calls the axis, and what the node does.
    letter: char,
    axis: char,
    size: usize,
    parts: usize,
    /// The samples or heads, if it has any that must stay whole.
    units: Option<Factor>,
}

impl Splitter<'_, '_> {
    pub(super) fn node(&mut self, index: usize) {
        let (node, space) = (&self.program.nodes[index], &self.prepared.spaces[index]);
        if let Op::Share(share) = &node.op {
            return self.share(share, node);
        }
        if self.is_deferred(index) || self.first_row(index).is_some() {
            self.deferred[node.outputs[0].0] = true;
            return;
        }
        let partial = self.partial_sharding(index);
        if self.prepared.roles[index] == Role::Reshape {
            let (from, to) = (node.inputs[0], node.outputs[0]);
            let choices = [partial, self.preferred(index, from), self.samples_of(from)];
            let fits = |it: &Sharding| {
                (it.partial.is_some() || self.is_partition(it, from))
                    && it.reshaped(self.shape(from), self.shape(to)).is_some()
            };
            let sharding = choices.into_iter().flatten().find(fits);
            return self.reshape(index, &sharding.unwrap_or_else(|| self.replicated(from)));
        }
        if let Some(partial) = partial
            && let Some((tiling, true)) = space.follow(space.output(0), &partial, false)
        {
            return self.compute_partial(index, tiling, &partial);
        }
        let sharded =
            self.update_sharding(index).and_then(|it| space.follow(space.output(0), &it, false));
        let tiling = sharded.map(|(tiling, _)| tiling).or_else(|| self.named(index));
        let tiling = tiling.unwrap_or_else(|| self.followed(index));
        self.compute(index, tiling);
    }

    /// Computes a deferred node so that its result lies as `wanted`, or includes that.
    pub(super) fn node_for(&mut self, index: usize, wanted: &Sharding) {
        let (node, space) = (&self.program.nodes[index], &self.prepared.spaces[index]);
        if self.prepared.roles[index] == Role::Reshape {
            let (from, to) = (node.inputs[0], node.outputs[0]);
            let before = wanted.reshaped(self.shape(to), self.shape(from));
            let before = before.filter(|it| self.is_partition(it, from));
            return self.reshape(index, &before.unwrap_or_else(|| self.replicated(from)));
        }
        if let Some(first) = self.first_row(index) {
            return self.rows(node, first, wanted);
        }
        let followed = space.follow(space.output(0), wanted, false).map(|(tiling, _)| tiling);
        self.compute(index, followed.unwrap_or_else(|| Tiling::replicated(self.workers())));
    }

    /// Where a node takes a micro-batch's rows from a tensor that has a home, the first of them.
    fn first_row(&self, index: usize) -> Option<usize> {
        let node = &self.program.nodes[index];
        let Op::Slice(Slice { axis: 0, range, step: 1 }) = &node.op else { return None };
        let (whole, [all, own]) =
            (node.inputs[0], [node.inputs[0], node.outputs[0]].map(|it| self.prepared.samples(it)));
        let takes_samples =
            self.prepared.micro_batch(index).is_some() && all.is_some() && all != own;
        (takes_samples && !self.deferred[whole.0] && self.home(whole).is_some())
            .then_some(range.start)
    }

    /// Whether a node is better computed wherever it is needed than moved there: it is cheap, and its
    /// operands are smaller than its result or have no home either.
    fn is_deferred(&self, index: usize) -> bool {
        let node = &self.program.nodes[index];
        let elements = self.program.ty(node.outputs[0]).elements();
        let is_light = |&operand: &ValueId| {
            self.deferred[operand.0]
                || self.home(operand).is_none()
                || self.program.ty(operand).elements() < elements
        };
        self.prepared.roles[index].is_cheap() && elements > 1 && node.inputs.iter().all(is_light)
    }

    /// The sharding in which a node can work on partial sums, so that they are added later and once.
    fn partial_sharding(&self, index: usize) -> Option<Sharding> {
        let (node, role) = (&self.program.nodes[index], self.prepared.roles[index]);
        let result = node.outputs[0];
        let partial = |operand: usize| {
            let value = node.inputs[operand];
            let sharding = self.home(value).filter(|it| it.partial == Some(ReduceKind::Sum))?;
            let is_like = role == Role::Reshape || self.shape(value) == self.shape(result);
            let is_free = self.prepared.uses.only_reader(value).is_some()
                && !sharding.is_padded(self.shape(value));
            (is_like && is_free).then_some(sharding)
        };
        let is_source = |value| matches!(self.program.producer(value).op, Op::Source(_));
        match role.linearity() {
            Linearity::None => None,
            // A square is not linear, though a product is in each factor.
            _ if node.inputs.first() == node.inputs.get(1) => None,
            Linearity::Separate(operands) => (0..operands).find_map(partial).cloned(),
            Linearity::Joint => match (partial(0), partial(1)) {
                _ if self.shape(node.inputs[0]) != self.shape(node.inputs[1]) => None,
                (Some(first), Some(second)) if first == second => Some(first.clone()),
                // Gradients that accumulate over several runs.
                (Some(kept), _) if is_source(node.inputs[0]) => Some(kept.clone()),
                (None, None) => None,
                _ => (self.program.ty(result).elements() == 1)
                    .then(|| self.replicated(result).as_partial(ReduceKind::Sum)),
            },
        }
    }

    /// The tiling that the strategy asks for, if the node has all its axes.
    fn named(&self, index: usize) -> Option<Tiling> {
        let (node, space) = (&self.program.nodes[index], &self.prepared.spaces[index]);
        let role = self.prepared.roles[index];
        let is_plain = self.prepared.is_in_plain_layer(index);
        if node.is_backward() || (role.layer().is_none() && role != Role::Statistics && !is_plain) {
            return None;
        }
        let Placement { parts, workers } =
            self.split.strategy.placements.get(&*node.origin.layer)?;
        let cuts = AXES.into_iter().zip(*parts).rev().filter(|&(_, parts)| parts > 1);
        // An op of a plain layer may mix its samples.
        let allows = |(axis, samples)| space.allows(axis, samples);
        if is_plain
            && cuts
                .clone()
                .any(|it| it.0 != 'n' || !self.prepared.sample_axis(index).is_some_and(allows))
        {
            return None;
        }
        let cuts: Vec<_> =
            cuts.map(|(letter, parts)| self.cut(index, letter, parts)).collect::<Option<_>>()?;
        Some(memo((space.id, cuts.clone(), workers.clone()), || self.tiling(space, &cuts, workers)))
    }

    /// A tile for each of `workers`, over which the first of `cuts` varies fastest.
    fn tiling(&self, space: &Space, cuts: &[Cut], workers: &[usize]) -> Tiling {
        let mut tiles = vec![None; self.workers()];
        for (mut number, &worker) in workers.iter().enumerate() {
            tiles[worker] = Some(space.tile(cuts.iter().map(|cut| {
                let span = self.span(cut, number % cut.parts);
                number /= cut.parts;
                (cut.axis, span)
            })));
        }
        Tiling(tiles.into_iter().collect())
    }

    /// The axis of a node that a strategy calls `letter`, in so many `parts`.
    fn cut(&self, index: usize, letter: char, parts: usize) -> Option<Cut> {
        let (space, axis) = (&self.prepared.spaces[index], self.prepared.axis(index, letter));
        let units = match letter {
            'n' => self.prepared.sample_axis(index).map(|(_, samples)| samples),
            'c' | 'k' => self.prepared.heads(index, axis),
            _ => None,
        };
        let units = units.filter(|&units| space.allows(axis, units));
        Some(Cut { letter, axis, size: space.size(axis)?, parts, units })
    }

    fn span(&self, &Cut { letter, size, parts, units, .. }: &Cut, part: usize) -> Span {
        match units {
            Some(samples) if letter == 'n' => {
                samples.span(self.share_of(samples, part, parts), size)
            }
            Some(heads) => heads.span(even_part(heads.count, part, parts), size),
            None => {
                let is_wide = matches!(letter, 'c' | 'k') && size >= 8 * LANES * parts;
                let grain = if is_wide { LANES } else { 1 };
                let grains = even_part(size.div_ceil(grain), part, parts);
                (grains.start * grain..size.min(grains.end * grain)).into()
            }
        }
    }

    /// One of so many `parts` of the samples. With a part for each worker, it is that worker's own.
    fn share_of(&self, samples: Factor, part: usize, parts: usize) -> Range<usize> {
        let shares = &self.split.shares;
        if parts != shares.len() || samples.count != shares.iter().sum() {
            return even_part(samples.count, part, parts);
        }
        let start = shares[..part].iter().sum();
        start..start + shares[part]
    }

    /// The tiling that moves the least: that of the largest operand, cut further by the others.
    fn followed(&self, index: usize) -> Tiling {
        let (node, space) = (&self.program.nodes[index], &self.prepared.spaces[index]);
        let (role, is_forward) = (self.prepared.roles[index], !node.is_backward());
        let mut operands: Vec<_> = match role {
            Role::Update { state } => vec![state],
            _ => (0..node.inputs.len()).collect(),
        };
        operands.sort_by_key(|&it| {
            // A weight may be larger than what feeds its layer.
            let is_weight =
                is_forward && role.layer().is_some() && !self.prepared.is_data(node.inputs[it]);
            (is_weight, Reverse(self.program.ty(node.inputs[it]).elements()))
        });
        let tilings = operands.into_iter().filter_map(|operand| {
            let sharding = self.preferred(index, node.inputs[operand])?;
            let (tiling, is_exact) = space.follow(space.input(operand), &sharding, is_forward)?;
            Some((tiling, is_exact, node.inputs[operand]))
        });
        let merged = tilings.reduce(|first, second| {
            // A residual sum moves on to the stage of a pipeline that its later term is on.
            let is_later = is_forward && second.2 > first.2 && self.prepared.is_data(second.2);
            match is_later && first.0.is_apart_from(&second.0) {
                true => second,
                false => (space.merge(first.0, &second.0), first.1, first.2),
            }
        });
        match merged.map(|(tiling, is_exact, _)| (tiling, is_exact)) {
            Some((tiling, _)) if !is_forward => tiling,
            Some((tiling, true)) if !(tiling.repeats_work() && self.must_not_repeat(node)) => {
                tiling
            }
            other => (self.by_sample(index).or(other.map(|(tiling, _)| tiling)))
                .unwrap_or_else(|| Tiling::replicated(self.workers())),
        }
    }

    /// Whether a node is costly, or has followed only its weights since all its data is deferred.
    fn must_not_repeat(&self, node: &Node) -> bool {
        let mut data = node.inputs.iter().filter(|&&it| self.prepared.is_data(it)).peekable();
        self.program.flops(node) > 0
            || (data.peek().is_some() && data.all(|it| self.deferred[it.0]))
    }

    /// The tiling in which each worker computes its own samples. Where they have been mixed, as by a
    /// concat of two batches, costly work is still divided by its rows.
    fn by_sample(&self, index: usize) -> Option<Tiling> {
        let (node, space) = (&self.program.nodes[index], &self.prepared.spaces[index]);
        let divides = match self.prepared.sample_axis(index) {
            _ if matches!(self.prepared.roles[index], Role::Update { .. }) => false,
            Some((axis, samples)) => space.allows(axis, samples),
            None => {
                let is_costly = !node.is_backward() && self.program.flops(node) > 0;
                is_costly && self.prepared.is_data(node.outputs[0])
            }
        };
        let cut = divides.then(|| self.cut(index, 'n', self.workers()))??;
        Some(memo((space.id, cut), || {
            self.tiling(space, &[cut], &Vec::from_iter(0..self.workers()))
        }))
    }

    /// Each worker's own samples of `value`, if they lie within one of its dimensions.
    fn samples_of(&self, value: ValueId) -> Option<Sharding> {
        let (shape, samples) = (self.shape(value), self.prepared.samples(value)?);
        let dim = samples.dim_in(shape)?;
        let samples = samples.within(Factor::of_dim(shape, dim))?;
        let own = |worker| {
            let mut region = whole(shape);
            region[dim] = samples.span(self.share_of(samples, worker, self.workers()), shape[dim]);
            Some(region)
        };
        Some(memo((shape.to_vec(), dim, samples), || {
            Sharding::complete((0..self.workers()).map(own))
        }))
    }

    /// Where a node would like its operand `value`. A gradient lies as its value does, and a value of
    /// the forward pass as it was read there.
    fn preferred(&self, index: usize, value: ValueId) -> Option<Sharding> {
        let own = || self.home(value).filter(|_| !self.deferred[value.0]).map(Sharding::completed);
        let is_update = matches!(self.prepared.roles[index], Role::Update { .. });
        match self.program.nodes[index].origin.mirror.filter(|_| !is_update) {
            None | Some(Mirror::Pending) => own(),
            Some(Mirror::Sum(primal)) => {
                // Terms that are all on a later stage of a pipeline travel back as one.
                let is_away = |home: &Sharding| {
                    let terms =
                        self.program.nodes[index].inputs.iter().filter(|it| !self.deferred[it.0]);
                    terms.filter_map(|&it| self.home(it)).all(|it| it.is_apart_from(home))
                };
                self.natural_sharding(primal).filter(|it| !is_away(it)).or_else(own)
            }
            Some(mirror @ Mirror::Rule(forward)) => {
                let Some(task) = self.computed[forward].map(|task| &self.tasks[task]) else {
                    return own();
                };
                let forms =
                    |forms: &[usize]| forms.iter().map(|&it| &self.forms[it]).collect::<Vec<_>>();
                let (operands, results) = (forms(&task.operands), forms(&task.results));
                let is_incoming = self.program.producer(value).origin.mirror != Some(mirror);
                let same = operands.iter().chain(&results).find(|form| form.value == value);
                let primal = || {
                    results
                        .iter()
                        .find(|it| is_incoming && self.shape(it.value) == self.shape(value))
                };
                same.or_else(primal).map(|form| form.sharding.completed()).or_else(own)
            }
        }
    }
}
