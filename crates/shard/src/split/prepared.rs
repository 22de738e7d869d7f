//! What splitting knows of a program before it looks at any strategy.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use shardwise_graph::ops::{Op, Role, Source};
use shardwise_graph::{Node, Program, Uses, ValueId};

use super::factor::Factor;
use super::tiling::{Side, Space};

/// No attention is further than this many ops from the products around it.
const MOST_STEPS_TO_HEADS: usize = 64;

/// A differentiated program, with the place of the samples in each of its tensors.
///
/// Nodes are named by their index.
pub struct Prepared {
    /// The program.
    pub program: Program,
    pub(crate) uses: Uses,
    pub(crate) roles: Vec<Role>,
    pub(crate) spaces: Vec<Arc<Space>>,
    /// For each value, whether it depends on an input that is per sample. A weight does not.
    is_data: Vec<bool>,
    /// For each value, the factor that tells its samples apart.
    samples: Vec<Option<Factor>>,
    /// See [`is_in_plain_layer`](Self::is_in_plain_layer).
    pub(super) plain_layers: HashSet<Arc<str>>,
    batch_size: usize,
    /// The micro-batch of each node that has one, if the step is unrolled.
    micro_batches: Vec<Option<usize>>,
}

impl Prepared {
    /// `by_sample` names the inputs whose first dimension is the samples.
    pub(super) fn new(program: Program, by_sample: &[String]) -> Self {
        let mut prepared = Self::without_samples(program);
        let Self { program, is_data, samples, batch_size, .. } = &mut prepared;
        for Node { op, inputs, outputs, .. } in &program.nodes {
            let mut depends = inputs.iter().any(|input| is_data[input.0]);
            if let Op::Source(Source::Input { name, ty, .. }) = op
                && by_sample.contains(name)
                && !ty.shape.is_empty()
            {
                (depends, samples[outputs[0].0]) = (true, Some(Factor::of_dim(&ty.shape, 0)));
                *batch_size = ty.shape[0];
            }
            outputs.iter().for_each(|output| is_data[output.0] = depends);
        }
        // Forwards from the inputs, back to what meets them without being made of them, such as noise
        // or a loss's gradient, and forwards again from that.
        let nodes = 0..program.nodes.len();
        for index in nodes.clone().chain(nodes.clone().rev()).chain(nodes) {
            prepared.propagate_samples(index);
        }
        prepared.find_plain_layers();
        prepared
    }

    /// An unrolled `program`. Of the values that are `known`, it is told whether they are data, and their samples.
    pub(super) fn of_micro_batches(
        program: Program,
        batch_size: usize,
        known: impl Iterator<Item = (ValueId, bool, Option<Factor>)>,
        micro_batches: Vec<Option<usize>>,
    ) -> Self {
        let mut prepared = Self { batch_size, micro_batches, ..Self::without_samples(program) };
        let Self { program, is_data, samples, .. } = &mut prepared;
        known.for_each(|(value, data, own)| (is_data[value.0], samples[value.0]) = (data, own));
        for Node { inputs, outputs, .. } in &program.nodes {
            let depends = inputs.iter().any(|input| is_data[input.0]);
            outputs.iter().for_each(|output| is_data[output.0] |= depends);
        }
        prepared.find_plain_layers();
        prepared
    }

    fn without_samples(program: Program) -> Self {
        // Like layers share one space, and so all that is worked out for it.
        let mut distinct = HashMap::new();
        let space = |node| {
            let space = Space::of(&program, node, distinct.len());
            Arc::clone(distinct.entry(space.likeness()).or_insert_with(|| Arc::new(space)))
        };
        Self {
            uses: Uses::of(&program),
            roles: program.nodes.iter().map(|node| program.role(node)).collect(),
            spaces: program.nodes.iter().map(space).collect(),
            is_data: vec![false; program.values.len()],
            samples: vec![None; program.values.len()],
            plain_layers: HashSet::new(),
            batch_size: 0,
            micro_batches: Vec::new(),
            program,
        }
    }

    pub(crate) fn batch_size(&self) -> usize {
        self.batch_size
    }

    pub(super) fn is_unrolled(&self) -> bool {
        !self.micro_batches.is_empty()
    }

    pub(super) fn micro_batch(&self, index: usize) -> Option<usize> {
        *self.micro_batches.get(index)?
    }

    /// Finds the samples in those tensors of a node where they are not known yet.
    fn propagate_samples(&mut self, index: usize) {
        let Node { inputs, outputs, .. } = &self.program.nodes[index];
        if self.roles[index] == Role::Reshape {
            let [from, to] = [inputs[0].0, outputs[0].0];
            self.samples[to] = self.samples[to].or(self.samples[from]);
            self.samples[from] = self.samples[from].or(self.samples[to]);
            return;
        }
        if inputs.iter().chain(outputs).all(|value| self.samples[value.0].is_some()) {
            return;
        }
        let Some((axis, factor)) = self.sample_axis(index) else { return };
        let space = &self.spaces[index];
        for (value, side) in inputs.iter().chain(outputs).zip(space.sides()) {
            // A single sample is a factor of any axis, and would spread to the weights.
            if self.samples[value.0].is_none() && (factor.count > 1 || self.is_data[value.0]) {
                let found = space.place(side, axis, factor);
                self.samples[value.0] = found.filter(|it| it.count == factor.count);
            }
        }
    }

    pub(crate) fn is_data(&self, value: ValueId) -> bool {
        self.is_data[value.0]
    }

    pub(crate) fn samples(&self, value: ValueId) -> Option<Factor> {
        self.samples[value.0]
    }

    /// The axis of a node that has the samples, and the factor of it that they are. Of several, as in
    /// the similarities of all samples to all, it is the first that the result keeps.
    pub(crate) fn sample_axis(&self, index: usize) -> Option<(char, Factor)> {
        let (Node { inputs, outputs, .. }, space) =
            (&self.program.nodes[index], &self.spaces[index]);
        let found = inputs.iter().chain(outputs).zip(space.sides()).filter_map(|(value, side)| {
            let samples = self.samples[value.0]?;
            space.locate(side, samples).filter(|(_, factor)| factor.count == samples.count)
        });
        found.min_by_key(|&(axis, _)| !space.output(0).has(axis))
    }

    /// The axis of a node that a strategy calls `letter`. Ops name their axes by position, but to a
    /// strategy `n` is the samples wherever they are, so it trades letters with their axis.
    pub(crate) fn axis(&self, index: usize, letter: char) -> char {
        match self.sample_axis(index) {
            Some((samples, _)) if letter == 'n' => samples,
            Some((samples, _)) if letter == samples => 'n',
            _ => letter,
        }
    }

    /// What a factor of one operand of a node is in its first result, if the node can be cut along it.
    pub(crate) fn carry(&self, index: usize, operand: usize, factor: Factor) -> Option<Factor> {
        let space = &self.spaces[index];
        match self.roles[index] {
            Role::Reshape => Some(factor),
            _ => space.carry(space.input(operand), factor, space.output(0)),
        }
    }

    /// The state that is the weight of a node, if it contracts with one or looks rows up in one.
    pub(crate) fn weight(&self, index: usize) -> Option<ValueId> {
        let role = self.roles[index];
        role.contraction().map(drop).or((role == Role::Lookup).then_some(()))?;
        let state_behind = |mut value: ValueId| loop {
            let producer = self.program.values[value.0].node;
            match &self.program.nodes[producer] {
                Node { op: Op::Source(Source::State { .. }), .. } => return Some(value),
                Node { inputs, .. } if self.roles[producer].is_cheap() => value = inputs[0],
                _ => return None,
            }
        };
        let operands = self.program.nodes[index].inputs.iter().filter(|it| !self.is_data[it.0]);
        let states = operands.copied().filter_map(state_behind);
        states.max_by_key(|&state| self.program.ty(state).elements())
    }

    /// The heads among the channels `axis` of a product with a weight, if it feeds attention or follows
    /// it. Cut between heads, attention needs no transfer: Shoeybi et al., "Megatron-LM" (2019).
    pub(crate) fn heads(&self, index: usize, axis: char) -> Option<Factor> {
        self.roles[index].contraction().and(self.weight(index))?;
        let (node, space) = (&self.program.nodes[index], &self.spaces[index]);
        let (channels, is_forward) = (Factor::whole(space.size(axis)?), space.output(0).has(axis));
        let (value, side) = match is_forward {
            true => (node.outputs[0], space.output(0)),
            false => {
                node.inputs.iter().copied().zip(space.sides()).find(|it| self.is_data(it.0))?
            }
        };
        let factor = space.place(side, axis, channels)?;
        self.heads_within(value, factor, is_forward, MOST_STEPS_TO_HEADS)
            .filter(|it| *it != channels)
    }

    /// The first part of a `factor` of `value` along which all ops can be cut, from there to the next
    /// one that multiplies without a weight. The way leads through first readers, or else back through
    /// producers.
    fn heads_within(
        &self,
        value: ValueId,
        factor: Factor,
        is_forward: bool,
        steps: usize,
    ) -> Option<Factor> {
        let (steps, producer) = (steps.checked_sub(1)?, self.program.values[value.0].node);
        let index = if is_forward { *self.uses.readers(value).first()? } else { producer };
        let (node, space) = (&self.program.nodes[index], &self.spaces[index]);
        if node.is_backward() || self.weight(index).is_some() {
            return None;
        }
        let tensors: Vec<(&ValueId, Side)> =
            node.inputs.iter().chain(&node.outputs).zip(space.sides()).collect();
        let (operands, results) = tensors.split_at(node.inputs.len());
        let (near, far) = if is_forward { (operands, results) } else { (results, operands) };
        if self.roles[index] == Role::Reshape {
            return self.heads_within(*far[0].0, factor, is_forward, steps);
        }
        let &(_, side) = near.iter().find(|it| *it.0 == value)?;
        side.axes().filter_map(|(_, own)| factor.intersect(own)).find_map(|part| {
            let (next, carried) =
                far.iter().find_map(|&(&next, to)| Some((next, space.carry(side, part, to)?)))?;
            let heads = match self.program.flops(node) {
                _ if carried.count != part.count => return None,
                0 => self.heads_within(next, carried, is_forward, steps)?,
                _ => Factor::whole(part.count),
            };
            heads.placed_in(part).within(factor)
        })
    }
}
