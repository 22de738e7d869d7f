//! Grows an epilogue behind a head, by following the readers of its running value.
//!
//! A unit runs where its head stands in the program. A reader may join only if its other operands
//! exist by then, which also rules out cycles between units.

use shardwise_graph::fused::{Fused, Head, Stage};
use shardwise_graph::ops::{Binary, Op, Reduce, ReduceKind, Unary, Update};
use shardwise_graph::{DType, Node, ValueId};

use super::{Fate, Fuser};

/// Long chains of arithmetic are better off as formulas.
const MAX_STAGES: usize = 12;
/// How far to follow small arithmetic, such as a frozen batch norm's scale, to its sources.
const MAX_HOIST_DEPTH: usize = 6;

/// A reader of the running value, as a stage.
struct Match {
    stage: Stage<ValueId>,
    /// The reader, and a product that the stage takes over.
    nodes: Vec<usize>,
    /// The operands besides the running value.
    operands: Vec<ValueId>,
}

impl Fuser<'_> {
    /// Makes node `head` the start of a unit with an epilogue, if it is of a kind that has one.
    pub(super) fn start_epilogue(&mut self, head: usize) {
        let node = &self.program.nodes[head];
        if let Op::Conv(_)
        | Op::MatMul(_)
        | Op::PoolGradient(_)
        | Op::LayerNormGradient(_)
        | Op::LookupGradient(_) = node.op
        {
            let mut unit = self.alone(head);
            self.fates[head] = Fate::Joined(head);
            let first = unit.outputs.remove(0);
            self.grow(head, first, &mut unit.stages);
            if unit.stages.is_empty() {
                // Only its other results are read, but a back end may count on a stage.
                unit.stages.push(Stage::Store(first));
            }
            self.units[head] = Some(unit);
        } else if self.wants_own_pass(node) {
            let matched = |&value: &ValueId| Some((value, self.as_stage(head, value)?));
            let Some((value, first)) = node.inputs.iter().take(2).find_map(matched) else { return };
            let mut stages = Vec::new();
            if let Some(next) = self.join(head, first, &mut stages) {
                self.grow(head, next, &mut stages);
            }
            let shape = self.program.ty(value).shape.clone();
            let (inputs, outputs) = (vec![value], Vec::new());
            self.units[head] =
                Some(Fused { head: Head::Read, inputs, activation: None, outputs, shape, stages });
        }
    }

    /// Whether `node` exists only as a stage, or is likely to have further stages behind it.
    fn wants_own_pass(&self, node: &Node) -> bool {
        let on_images = self.program.ty(node.outputs[0]).shape.len() == 4;
        match node.op {
            Op::Normalize(_) | Op::Moments(_) | Op::CenteredSums(_) | Op::Update(_) => true,
            Op::Binary(Binary::Gate) => {
                on_images || self.activations.folded(node.inputs[1]).is_some()
            }
            Op::Unary(Unary::Relu) | Op::Binary(Binary::Add) => on_images,
            Op::Reduce(_) => self.program.ty(node.inputs[0]).shape.len() > 1,
            _ => false,
        }
    }

    fn grow(&mut self, head: usize, mut value: ValueId, stages: &mut Vec<Stage<ValueId>>) {
        loop {
            let mut onward = Vec::new();
            let mut others =
                usize::from(self.uses.is_result(value) || self.activations.is_base(value));
            for reader in self.uses.readers(value).to_vec() {
                match self.joinable(head, reader, value).filter(|_| stages.len() < MAX_STAGES) {
                    Some(found) if is_reduction(&found.stage) => {
                        self.join(head, found, stages);
                    }
                    found => {
                        onward.extend(found);
                        others += 1;
                    }
                }
            }
            // A product on its way to a sum costs nothing there, and here a second store.
            let next = onward.into_iter().find(|found| others == 1 || !self.is_addend(found));
            if others > usize::from(next.is_some()) {
                stages.push(Stage::Store(value));
            }
            match next.and_then(|found| self.join(head, found, stages)) {
                Some(next) => value = next,
                None => return,
            }
        }
    }

    fn is_addend(&self, found: &Match) -> bool {
        let product = self.program.nodes[found.nodes[0]].outputs[0];
        let is_sum = |reader: usize| self.program.nodes[reader].op == Op::Binary(Binary::Add);
        matches!(found.stage, Stage::Scale(_)) && self.uses.only_reader(product).is_some_and(is_sum)
    }

    /// Adds `found` to the unit at `head`, and returns the next running value if it makes one.
    fn join(
        &mut self,
        head: usize,
        found: Match,
        stages: &mut Vec<Stage<ValueId>>,
    ) -> Option<ValueId> {
        found.nodes.iter().for_each(|&node| self.fates[node] = Fate::Joined(head));
        found.operands.iter().for_each(|&operand| self.hoist(head, operand));
        let ends = is_reduction(&found.stage) || matches!(found.stage, Stage::Update { .. });
        stages.push(found.stage);
        (!ends).then(|| self.program.nodes[found.nodes[0]].outputs[0])
    }

    fn joinable(&self, head: usize, reader: usize, value: ValueId) -> Option<Match> {
        if self.fates[reader] != Fate::Open {
            return None;
        }
        let found = self.as_stage(reader, value)?;
        if let Stage::Update { states, .. } = &found.stage {
            // A parameter that is still to be read cannot be overwritten here.
            let mut readers = self.uses.readers(states[0]).iter();
            if readers.any(|&other| other != reader && self.position(other) >= head) {
                return None;
            }
        }
        let ready = |&operand: &ValueId| self.exists_before(head, operand, MAX_HOIST_DEPTH);
        found.operands.iter().all(ready).then_some(found)
    }

    /// The stage that node `reader` is to `value`, if any.
    fn as_stage(&self, reader: usize, value: ValueId) -> Option<Match> {
        let Node { op, inputs, outputs, .. } = &self.program.nodes[reader];
        let ty = self.program.ty(value);
        let is_like = |other: ValueId| self.program.ty(other) == ty;
        let mut nodes = vec![reader];
        let other = match (op, &inputs[..]) {
            _ if ty.dtype != DType::F32 => return None,
            (Op::Binary(Binary::Add | Binary::Mul), &[first, second]) if first != value => {
                debug_assert_eq!(second, value);
                Some(first)
            }
            (_, &[first, ..]) if first == value => inputs.get(1).copied(),
            _ => return None,
        };
        let stage = match (op, other) {
            (Op::Unary(Unary::Relu), _) => Stage::Relu,
            (Op::Unary(Unary::Gelu), _) => Stage::Gelu,
            (Op::Binary(Binary::GeluGradient), Some(other)) if is_like(other) => {
                Stage::GeluGradient(other)
            }
            (Op::Normalize(_), _) => Stage::Normalize([inputs[1], inputs[2], inputs[3]]),
            (Op::Binary(Binary::Add), Some(other)) if is_like(other) => {
                match self.scaled_tensor(other).filter(|_| other != value) {
                    Some((product, tensor, scale)) => {
                        nodes.push(product);
                        Stage::Add(tensor, Some(scale))
                    }
                    None => Stage::Add(other, None),
                }
            }
            (Op::Binary(Binary::Add), Some(other)) if self.is_per_channel(other, value) => {
                Stage::Shift(other)
            }
            (Op::Binary(Binary::Mul), Some(other)) if self.is_per_channel(other, value) => {
                Stage::Scale(other)
            }
            (Op::Binary(Binary::Gate), Some(other)) if is_like(other) => {
                match self.activations.of(other) {
                    Some(activation) => Stage::Gate(activation.x, Some(activation.norm)),
                    None => Stage::Gate(other, None),
                }
            }
            (Op::Reduce(Reduce { kind: ReduceKind::Sum, axes }), _)
                if *axes == (0..ty.shape.len() - 1) =>
            {
                Stage::Sum(outputs[0])
            }
            (Op::Moments(_), _) => Stage::Moments([outputs[0], outputs[1]]),
            (Op::CenteredSums(_), _) => Stage::CenteredSums {
                x: inputs[1],
                mean: inputs[2],
                sums: [outputs[0], outputs[1]],
            },
            (Op::Update(rule), _) => Stage::Update {
                rule: *rule,
                scalars: [inputs[1], inputs[2], inputs[3], inputs[4]],
                states: inputs[Update::PARAMETER..].to_vec(),
                next: outputs.clone(),
            },
            _ => return None,
        };
        Some(Match { operands: stage.operands(), stage, nodes })
    }

    fn is_per_channel(&self, vector: ValueId, tensor: ValueId) -> bool {
        let (vector, tensor) = (self.program.ty(vector), self.program.ty(tensor));
        let real = vector.dtype == DType::F32 && tensor.dtype == DType::F32;
        real && tensor.shape.len() > 1 && vector.shape == [tensor.columns()]
    }

    /// The node, tensor and vector of a per-channel product that only one node reads.
    fn scaled_tensor(&self, value: ValueId) -> Option<(usize, ValueId, ValueId)> {
        let product = self.program.values[value.0].node;
        let node = &self.program.nodes[product];
        let (Op::Binary(Binary::Mul), &[tensor, scale]) = (&node.op, &node.inputs[..]) else {
            return None;
        };
        let free = self.fates[product] == Fate::Open && self.uses.only_reader(value).is_some();
        (free && self.is_per_channel(scale, tensor)).then_some((product, tensor, scale))
    }

    /// Where in the program `node` runs.
    fn position(&self, node: usize) -> usize {
        if let Fate::Joined(head) = self.fates[node] { head } else { node }
    }

    /// Whether `value` is made before `head`, or cheaply could be.
    fn exists_before(&self, head: usize, value: ValueId, depth: usize) -> bool {
        let index = self.program.values[value.0].node;
        let node = &self.program.nodes[index];
        let cheap = match node.op {
            Op::Source(_) => return true,
            Op::Reshape(_) | Op::Slice(_) => true,
            Op::Unary(_) | Op::Binary(_) | Op::Broadcast(_) | Op::Concat(_) => {
                self.program.ty(value).shape.len() <= 1
            }
            _ => false,
        };
        let movable = cheap && depth > 0 && matches!(self.fates[index], Fate::Open | Fate::Hoisted);
        let ready = |&input: &ValueId| self.exists_before(head, input, depth - 1);
        (self.position(index) < head && self.fates[index] != Fate::Gone)
            || (movable && node.inputs.iter().all(ready))
    }

    fn hoist(&mut self, head: usize, value: ValueId) {
        let index = self.program.values[value.0].node;
        if index > head && self.fates[index] == Fate::Open {
            self.fates[index] = Fate::Hoisted;
            self.program.nodes[index].inputs.iter().for_each(|&input| self.hoist(head, input));
        }
    }
}

fn is_reduction(stage: &Stage<ValueId>) -> bool {
    matches!(stage, Stage::Sum(_) | Stage::Moments(_) | Stage::CenteredSums { .. })
}
