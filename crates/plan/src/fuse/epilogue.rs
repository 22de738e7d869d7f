//! Grows an epilogue behind a head, by following the readers of its running value.
//!
//! A unit runs where its head stands in the program. A reader may join only if its other operands
//! exist by then, which also rules out cycles between units.

use shardwise_graph::fused::{Fused, Head, Stage, is_stage};
use shardwise_graph::ops::{Function, Op, Rounding, Source};
use shardwise_graph::{Node, ValueId};

use super::formulas::reduces_rows;
use super::stages::{FUSIONS, Fusion, Site};
use super::{Fate, Fuser};

/// Bounds the code that a GPU compiles for one unit.
const MAX_STAGES: usize = 12;
/// How far to follow small arithmetic, such as a frozen batch norm's scale, to its sources.
const MAX_HOIST_DEPTH: usize = 6;
/// How many elementwise nodes to look through for what lies behind them.
const LOOKAHEAD: usize = 4;

/// Readers of the running value, as a stage.
pub(super) struct Candidate {
    pub stage: Stage<ValueId>,
    /// The nodes that the stage takes over.
    pub nodes: Vec<usize>,
    /// The next running value, unless the epilogue ends here or keeps the one it has.
    pub next: Option<ValueId>,
}

impl Fuser<'_> {
    /// Makes node `head` the start of a unit with an epilogue, if it is of a kind that has one.
    pub(super) fn start_epilogue(&mut self, head: usize) {
        if self.support(head).is_some_and(|support| support.epilogue) {
            let mut unit = self.alone(head);
            self.fates[head] = Fate::Joined(head);
            let first = unit.outputs.remove(0);
            self.grow(head, first, &mut unit.stages);
            if unit.stages.is_empty() {
                // Only its other results are read, but a kernel may count on a stage.
                unit.stages.push(Stage::Store(first));
            }
            self.units[head] = Some(unit);
        } else if let Some((mut unit, mut first)) =
            self.own_pass(head).filter(|it| self.pays(&it.1))
        {
            if let Some(longer) = self.formula_ending_in(&first) {
                (unit.inputs[0], first) = longer;
            }
            if let Some(next) = self.join(head, first, &mut unit.stages) {
                self.grow(head, next, &mut unit.stages);
            }
            self.units[head] = Some(unit);
        }
    }

    /// A pass over memory with `node` as its only stage, if it is one that ends an epilogue.
    pub(super) fn stage_alone(&self, node: usize) -> Option<Fused<ValueId>> {
        let (unit, Candidate { stage, .. }) = self.own_pass(node)?;
        Some(Fused { stages: vec![stage], ..unit })
    }

    /// A unit that only reads an operand of `node`, and `node` as its first stage.
    fn own_pass(&self, node: usize) -> Option<(Fused<ValueId>, Candidate)> {
        let as_stage = |&value: &ValueId| Some((value, self.as_stage(node, value)?));
        let (value, first) = self.program.nodes[node].inputs.iter().take(2).find_map(as_stage)?;
        let (shape, inputs) = (self.program.ty(value).shape.clone(), vec![value]);
        let (outputs, stages) = (Vec::new(), Vec::new());
        Some((Fused { head: Head::Read, inputs, activation: None, outputs, shape, stages }, first))
    }

    /// Whether a pass that starts with `first` does what no formula could.
    fn pays(&self, first: &Candidate) -> bool {
        let node = &self.program.nodes[first.nodes[0]];
        let is_staged = |reader: &Node, value| is_stage(&reader.op) && reader.inputs[0] == value;
        let leads_to_stage =
            || !self.is_addend(first) && self.leads_to(node, LOOKAHEAD, &is_staged);
        is_stage(&node.op)
            || node.inputs.iter().any(|&input| self.activations.folded(input).is_some())
            || (node.op.is_elementwise() && leads_to_stage())
    }

    fn grow(&mut self, head: usize, mut value: ValueId, stages: &mut Vec<Stage<ValueId>>) {
        loop {
            let has_room = stages.len() < MAX_STAGES;
            let (mut onward, mut others) = (Vec::new(), Vec::new());
            for reader in self.uses.readers(value).to_vec() {
                match self.joinable(head, reader, value).filter(|_| has_room) {
                    Some(found) if is_reduction(&found.stage) => _ = self.join(head, found, stages),
                    found => {
                        onward.extend(found);
                        others.push(reader);
                    }
                }
            }
            let is_kept = self.uses.is_result(value) || self.activations.is_base(value);
            let is_shared = is_kept || others.len() > 1;
            // With the value stored anyway, a product costs nothing in the sum or the row formula that it
            // leads to, and here it costs a second store.
            let is_better_later = |found: &Candidate| {
                let reduces = |reader: &Node, _| reduces_rows(self.program, reader);
                let node = &self.program.nodes[found.nodes[0]];
                self.is_addend(found) || self.leads_to(node, LOOKAHEAD, &reduces)
            };
            onward.retain(|found| !self.is_early_addend(head, found));
            let next = (self.formula_stage(head, value).filter(|_| has_room))
                .or_else(|| onward.into_iter().find(|found| !is_shared || !is_better_later(found)));
            let is_taken = |reader| next.as_ref().is_some_and(|next| next.nodes.contains(reader));
            if is_kept || !others.iter().all(is_taken) {
                stages.push(Stage::Store(value));
            }
            match next.and_then(|found| self.join(head, found, stages)) {
                Some(next) => value = next,
                None => return,
            }
        }
    }

    /// Whether `found` is a product that a stage could take over together with the sum behind it.
    fn is_addend(&self, found: &Candidate) -> bool {
        let is_sum = |reader: usize| self.program.nodes[reader].op == Function::Add.into();
        let reader = found.next.and_then(|product| self.uses.only_reader(product));
        matches!(found.stage, Stage::Scale(_)) && reader.is_some_and(is_sum)
    }

    /// Whether `found` is such a product, and the sum's other term comes after `head`. The product would be
    /// stored meanwhile, and once it is rounded to 16 bits, a small term is lost in it. Batch norm's gradient
    /// has such a term, which takes out its mean.
    fn is_early_addend(&self, head: usize, found: &Candidate) -> bool {
        let Some(product) = found.next.filter(|_| self.is_addend(found)) else { return false };
        let terms = &self.program.nodes[self.uses.readers(product)[0]].inputs;
        terms.iter().any(|&term| term != product && !self.exists_before(head, term))
    }

    /// Whether the result of `node`, or of up to `depth` elementwise nodes behind it, has a reader in
    /// the same direction for which `is_goal` holds.
    fn leads_to(
        &self,
        node: &Node,
        depth: usize,
        is_goal: &dyn Fn(&Node, ValueId) -> bool,
    ) -> bool {
        let value = node.outputs[0];
        let readers = self.uses.readers(value).iter().map(|&reader| &self.program.nodes[reader]);
        readers.filter(|reader| node.is_backward() || !reader.is_backward()).any(|reader| {
            let goes_on = reader.op.is_elementwise()
                && self.program.ty(reader.outputs[0]).shape == self.program.ty(value).shape;
            is_goal(reader, value)
                || (goes_on && depth > 0 && self.leads_to(reader, depth - 1, is_goal))
        })
    }

    /// Adds `found` to the unit at `head`, and returns the next running value if it makes one.
    fn join(
        &mut self,
        head: usize,
        found: Candidate,
        stages: &mut Vec<Stage<ValueId>>,
    ) -> Option<ValueId> {
        found.nodes.iter().for_each(|&node| self.fates[node] = Fate::Joined(head));
        found.stage.operands().into_iter().for_each(|operand| self.hoist(head, operand));
        stages.push(found.stage);
        found.next
    }

    /// The stage that `reader` is to `value`, if the unit at `head` can take it.
    pub(super) fn joinable(&self, head: usize, reader: usize, value: ValueId) -> Option<Candidate> {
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
        found.stage.operands().iter().all(|&it| self.exists_before(head, it)).then_some(found)
    }

    /// The stage that node `reader` is to `value`, if any.
    fn as_stage(&self, reader: usize, value: ValueId) -> Option<Candidate> {
        let (program, result) = (self.program, self.program.nodes[reader].outputs[0]);
        if !program.ty(value).dtype.is_real() {
            return None;
        }
        let is_free = |&node: &usize| {
            let is_private = self.uses.only_reader(program.nodes[node].outputs[0]).is_some();
            self.fates[node] == Fate::Open && is_private && program.nodes[node].outputs[0] != value
        };
        FUSIONS.iter().find_map(|Fusion(pattern, stage)| {
            let mut ways = pattern.matches(program, result).into_iter();
            ways.find_map(|found| {
                let fits = found.value("v") == value && found.nodes[1..].iter().all(is_free);
                let site = Site { program, activations: &self.activations, found: &found };
                let stage = fits.then(|| stage(&site))??;
                let ends = is_reduction(&stage) || matches!(stage, Stage::Update { .. });
                Some(Candidate { stage, nodes: found.nodes, next: (!ends).then_some(result) })
            })
        })
    }

    /// Whether `value` is made before `head`, or cheaply could be.
    pub(super) fn exists_before(&self, head: usize, value: ValueId) -> bool {
        self.can_hoist(head, value, MAX_HOIST_DEPTH)
    }

    fn can_hoist(&self, head: usize, value: ValueId, depth: usize) -> bool {
        let index = self.program.values[value.0].node;
        let node = &self.program.nodes[index];
        if matches!(node.op, Op::Source(Source::Input { .. })) {
            return index < self.pause || head > self.pause;
        }
        if node.inputs.is_empty()
            || (self.position(index) < head && self.fates[index] != Fate::Gone)
        {
            return true;
        }
        let is_small = self.program.ty(value).rows() == 1
            && (node.op.is_elementwise() || matches!(node.op, Op::Concat(_)));
        let is_cheap = is_small || node.op.rules().rounding() == Rounding::View;
        let is_free = matches!(self.fates[index], Fate::Open | Fate::Hoisted(_));
        let is_ready = |&input: &ValueId| self.can_hoist(head, input, depth - 1);
        is_cheap && is_free && depth > 0 && node.inputs.iter().all(is_ready)
    }

    fn hoist(&mut self, head: usize, value: ValueId) {
        let index = self.program.values[value.0].node;
        if index > head && self.fates[index] == Fate::Open {
            self.fates[index] = Fate::Hoisted(head);
            self.program.nodes[index].inputs.iter().for_each(|&input| self.hoist(head, input));
        }
    }
}

fn is_reduction(stage: &Stage<ValueId>) -> bool {
    matches!(stage, Stage::Sum(_) | Stage::Moments(_) | Stage::CenteredSums { .. })
}
