//! Chooses each node's tiling.
//!
//! A layer that the strategy names is cut as it says. The backward pass mirrors the forward one,
//! and any other node follows its operands.

use shardwise_graph::axes::Dim;
use shardwise_graph::ops::{CenteredSums, Function, Op, ReduceKind, Update};
use shardwise_graph::{Mirror, Node, ValueId};

use super::forms::Splitter;
use super::layout::Layout;
use super::span::{Span, even_part};
use super::tiling::{Space, Tile, Tiling};
use super::{AXES, Placement};

/// Wide layers are cut at multiples of this many channels, which suits vectors and tensor cores.
const LANES: usize = 16;

/// Whether `op` is what a layer is about, so that a strategy cuts it.
pub(super) fn is_principal(op: &Op) -> bool {
    matches!(op, Op::MatMul(_) | Op::Gather(_))
        || op.composite().is_some() && !op.is::<Update>() && !op.is::<CenteredSums>()
}

impl Splitter<'_, '_> {
    pub(super) fn node(&mut self, index: usize) {
        let node = &self.program.nodes[index];
        if let Op::Share(share) = &node.op {
            return self.share(share, node);
        }
        if self.can_wait(node) {
            self.cheap[node.outputs[0].0] = true;
            return;
        }
        let terms = self.open_terms(node);
        if let Op::Reshape(_) = node.op {
            let (from, to) = (node.inputs[0], node.outputs[0]);
            let choices = [
                terms,
                self.preferred(node, from),
                self.by_rows(from),
                Some(self.everywhere(from)),
            ];
            let fits = |it: &Layout| {
                (it.partial.is_some() || self.is_partition(it, from))
                    && it.reshaped(self.shape(from), self.shape(to)).is_some()
            };
            let layout = choices.into_iter().flatten().find(fits).expect("a whole tensor reshapes");
            return self.reshape(index, &layout);
        }
        let space = Space::of(self.program, node);
        if let Some(terms) = terms
            && let Some((tiling, true)) = space.follow(space.output(0), &terms, false)
        {
            return self.compute_terms(index, &space, tiling, &terms);
        }
        let tiling = self.named(node, &space).unwrap_or_else(|| self.followed(node, &space));
        self.compute(index, &space, tiling);
    }

    /// Computes a cheap node so that its result lies as `wanted`, or includes that.
    pub(super) fn node_for(&mut self, index: usize, wanted: &Layout) {
        let node = &self.program.nodes[index];
        if let Op::Reshape(_) = node.op {
            let (from, to) = (node.inputs[0], node.outputs[0]);
            let before = wanted.reshaped(self.shape(to), self.shape(from));
            let before = before.filter(|it| self.is_partition(it, from));
            return self.reshape(index, &before.unwrap_or_else(|| self.everywhere(from)));
        }
        let space = Space::of(self.program, node);
        let followed = space.follow(space.output(0), wanted, false).map(|(tiling, _)| tiling);
        self.compute(index, &space, followed.unwrap_or_else(|| Tiling::everywhere(self.workers())));
    }

    /// Whether `node` is better computed wherever it is needed than moved there: it is simple, and
    /// its operands are smaller or have no home either.
    fn can_wait(&self, node: &Node) -> bool {
        let elements = self.program.ty(node.outputs[0]).elements();
        let stretches = match node.op {
            Op::Function(function) => function.arity() > 1,
            Op::Broadcast(_) | Op::Uniform(_) => true,
            Op::Reshape(_) | Op::Slice(_) | Op::Permute(_) => false,
            _ => return false,
        };
        let is_light = |&operand: &ValueId| {
            self.cheap[operand.0]
                || self.home(operand).is_none()
                || (stretches && self.program.ty(operand).elements() < elements)
        };
        elements > 1 && node.inputs.iter().all(is_light)
    }

    /// The layout in which `node` can work on the terms of a sum, so that they meet later and once.
    fn open_terms(&self, node: &Node) -> Option<Layout> {
        let result = node.outputs[0];
        let terms = |operand: usize| {
            let value = node.inputs[operand];
            let layout = self.home(value).filter(|it| it.partial == Some(ReduceKind::Sum))?;
            let is_like =
                matches!(node.op, Op::Reshape(_)) || self.shape(value) == self.shape(result);
            let is_free =
                self.uses.only_reader(value).is_some() && !layout.is_padded(self.shape(value));
            (is_like && is_free).then_some(layout)
        };
        let is_state = |operand: usize| {
            matches!(self.program.producer(node.inputs[operand]).op, Op::Source(_))
        };
        match node.op {
            Op::Reshape(_) | Op::Function(Function::Neg) => terms(0).cloned(),
            _ if node.inputs.first() == node.inputs.get(1) => None,
            Op::Function(Function::Div) => terms(0).cloned(),
            Op::Function(Function::Mul) => terms(0).or(terms(1)).cloned(),
            Op::Function(Function::Add | Function::Sub) => match (terms(0), terms(1)) {
                _ if self.shape(node.inputs[0]) != self.shape(node.inputs[1]) => None,
                (Some(first), Some(second)) if first == second => Some(first.clone()),
                (Some(kept), _) if is_state(0) => Some(kept.clone()),
                (None, None) => None,
                _ => (self.program.ty(result).elements() == 1)
                    .then(|| self.everywhere(result).as_terms(ReduceKind::Sum)),
            },
            _ => None,
        }
    }

    /// The tiling that the strategy asks for, if the node has all its axes.
    fn named(&self, node: &Node, space: &Space) -> Option<Tiling> {
        let placement @ Placement { parts, workers } =
            self.split.strategy.get(&*node.origin.layer)?;
        let lacks_axis = placement.cuts().any(|(axis, _)| space.size(axis).is_none());
        if node.origin.mirror.is_some() || !is_principal(&node.op) || lacks_axis {
            return None;
        }
        let mut tiles = vec![None; self.workers()];
        for (number, &worker) in workers.iter().enumerate() {
            let mut rest = number;
            let spans =
                AXES.into_iter().zip(*parts).rev().filter(|it| it.1 > 1).map(|(axis, parts)| {
                    let index = rest % parts;
                    rest /= parts;
                    (axis, self.part(node, space, axis, index, parts))
                });
            tiles[worker] = Some(space.tile(spans));
        }
        Some(Tiling(tiles))
    }

    /// Part number `index` of `parts` along `axis`.
    fn part(&self, node: &Node, space: &Space, axis: char, index: usize, parts: usize) -> Span {
        let (size, shares) = (space.size(axis).expect("it has the axis"), &self.split.shares);
        if axis == 'n' && parts == shares.len() && size == shares.iter().sum() {
            let start: usize = shares[..index].iter().sum();
            return (start..start + shares[index]).into();
        }
        if let Some(dim @ Dim::Factored { repeats, width, .. }) = self.heads_beside(node, axis) {
            let heads = even_part(size / repeats / width, index, parts).into();
            return Tile([('c', heads)].into()).span(dim, size);
        }
        let grain = if matches!(axis, 'c' | 'k') && size >= 8 * LANES * parts { LANES } else { 1 };
        let grains = even_part(size.div_ceil(grain), index, parts);
        (grains.start * grain..size.min(grains.end * grain)).into()
    }

    /// How attention sees the channels that a product makes for it (`c`) or takes from it (`k`).
    fn heads_beside(&self, node: &Node, axis: char) -> Option<Dim> {
        let reader = |node: &Node| {
            self.uses.readers(node.outputs[0]).first().map(|&it| &self.program.nodes[it])
        };
        let dims = match (&node.op, axis) {
            (Op::MatMul(_), 'k') => {
                self.program.axes(self.program.producer(node.inputs[0]))?.outputs
            }
            (Op::MatMul(_), 'c') => {
                let next = reader(node)?;
                let next = if next.op == Function::Add.into() { reader(next)? } else { next };
                self.program
                    .axes(next)
                    .filter(|_| self.shape(next.inputs[0]) == self.shape(node.outputs[0]))?
                    .inputs
            }
            _ => return None,
        };
        dims.first()?.last().copied().filter(|dim| matches!(dim, Dim::Factored { .. }))
    }

    /// The tiling that moves the least: that of the largest operand, cut further by the others.
    fn followed(&self, node: &Node, space: &Space) -> Tiling {
        let is_forward = node.origin.mirror.is_none();
        let mut operands: Vec<_> = match node.op.is::<Update>() {
            true => vec![Update::PARAMETER],
            false => (0..node.inputs.len()).collect(),
        };
        operands.sort_by_key(|&it| std::cmp::Reverse(self.program.ty(node.inputs[it]).elements()));
        // A weight may be larger than what feeds its layer.
        if is_forward && is_principal(&node.op) {
            operands.sort_by_key(|&it| {
                matches!(self.program.producer(node.inputs[it]).op, Op::Source(_))
            });
        }
        let tilings = operands.into_iter().filter_map(|operand| {
            let layout = self.preferred(node, node.inputs[operand])?;
            space.follow(space.input(operand), &layout, is_forward)
        });
        let merged = tilings
            .reduce(|(first, is_exact), (second, _)| (space.merge(first, &second), is_exact));
        let is_costly = || is_forward && self.program.flops(node) > 0;
        match merged {
            Some((tiling, true)) if !(tiling.repeats_work() && is_costly()) => tiling,
            Some((tiling, _)) if !is_forward => tiling,
            other => self
                .by_sample(node, space)
                .or(other.map(|(tiling, _)| tiling))
                .unwrap_or_else(|| Tiling::everywhere(self.workers())),
        }
    }

    fn by_sample(&self, node: &Node, space: &Space) -> Option<Tiling> {
        let (side, layout) = match self.by_rows(node.inputs[0]) {
            Some(layout) => (space.input(0), layout),
            None => (space.output(0), self.by_rows(node.outputs[0])?),
        };
        let followed = space.follow(side, &layout, false);
        followed.filter(|_| !node.op.is::<Update>()).filter(|it| it.1).map(|it| it.0)
    }

    /// Each worker's samples of `value`, if it has as many rows as there are samples.
    fn by_rows(&self, value: ValueId) -> Option<Layout> {
        let (shape, shares) = (self.shape(value), &self.split.shares);
        let has_samples =
            !self.split.by_sample.is_empty() && shape.first() == Some(&shares.iter().sum());
        has_samples.then(|| Layout::by_rows(shape, shares))
    }

    /// Where `node` would like its operand `value`. A gradient lies as its value does, and a value
    /// of the forward pass as it was read there.
    fn preferred(&self, node: &Node, value: ValueId) -> Option<Layout> {
        let own = || self.home(value).filter(|_| !self.cheap[value.0]).map(Layout::completed);
        match node.origin.mirror.filter(|_| !node.op.is::<Update>()) {
            None | Some(Mirror::Pending) => own(),
            Some(Mirror::Sum(primal)) => self.natural_layout(primal).or_else(own),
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
                same.or_else(primal).map(|form| form.layout.completed()).or_else(own)
            }
        }
    }
}
