//! Makes a stage of any elementwise arithmetic on an epilogue's running value, such as a user's own
//! activation or its gradient.

use std::collections::BTreeSet;

use shardwise_graph::ValueId;
use shardwise_graph::formula::Formula;
use shardwise_graph::fused::Stage;

use super::epilogue::Candidate;
use super::formulas::reduces_rows;
use super::terms::{Extent, Terms, term_bound};
use super::{Fate, Fuser};

/// The nodes of a stage, while they are being gathered.
struct Members<'a> {
    fuser: &'a Fuser<'a>,
    head: usize,
    running: ValueId,
    nodes: BTreeSet<usize>,
}

impl Fuser<'_> {
    /// The formula that follows `running` in the unit at `head`, unless the plain stages will do, or its
    /// nodes are better off in a formula of their own.
    pub(super) fn formula_stage(&self, head: usize, running: ValueId) -> Option<Candidate> {
        let mut members = Members { fuser: self, head, running, nodes: BTreeSet::new() };
        members.gather();
        members.take_private_operands();
        if members.nodes.is_empty() || members.adds_stores() {
            return None;
        }
        Some(members.into_stage())
    }

    /// A formula of the elementwise stage `first` and of the earlier nodes that only it needs, if there are any,
    /// with the tensor that it starts from. As the start of a pass, it saves storing their results.
    pub(super) fn formula_ending_in(&self, first: &Candidate) -> Option<(ValueId, Candidate)> {
        let (program, head) = (self.program, first.nodes[0]);
        let running = first.next.filter(|_| program.nodes[head].op.is_elementwise())?;
        let nodes = first.nodes.iter().copied().collect();
        let mut members = Members { fuser: self, head, running, nodes };
        members.take_private_operands();
        let can_start = |input: &ValueId| {
            let ty = program.ty(*input);
            let is_member = members.nodes.contains(&program.values[input.0].node);
            ty.dtype.is_real() && ty.shape == program.ty(running).shape && !is_member
        };
        let inputs = || members.nodes.iter().flat_map(|&node| program.nodes[node].inputs.clone());
        let are_stored = inputs().all(|input| self.activations.folded(input).is_none());
        let start = inputs().find(can_start).filter(|_| are_stored)?;
        let is_longer = members.nodes.len() > first.nodes.len();
        is_longer.then(|| (start, Members { running: start, ..members }.into_stage()))
    }
}

impl Members<'_> {
    fn into_stage(self) -> Candidate {
        let (program, running) = (self.fuser.program, self.running);
        let shape = &program.ty(running).shape;
        let mut terms = Terms::new(program, shape, Some(running));
        self.nodes.iter().for_each(|&node| terms.add(node, Extent::Full));
        let last = self.nodes.last().map(|&node| self.result(node));
        let next = last.filter(|&value| program.ty(value).dtype.is_real());
        for &node in &self.nodes {
            let value = self.result(node);
            if Some(value) != next && self.escapes(value) {
                terms.store(value, Extent::Full);
            }
        }
        terms.end_with(next.unwrap_or(running));
        let Terms { formula, inputs, outputs, .. } = terms;
        let stage = Stage::Formula { formula, shape: shape.clone(), inputs, outputs };
        Candidate { stage, nodes: self.nodes.into_iter().collect(), next }
    }

    fn result(&self, node: usize) -> ValueId {
        self.fuser.program.nodes[node].outputs[0]
    }

    /// The forward pass computes nothing ahead for the backward one, which would only have to be stored.
    fn is_due(&self, node: usize) -> bool {
        let nodes = &self.fuser.program.nodes;
        nodes[self.head].is_backward() || !nodes[node].is_backward()
    }

    /// Whether `node` is of the kind that the stage takes.
    fn suits(&self, node: usize) -> bool {
        let Fuser { program, fates, .. } = self.fuser;
        fates[node] == Fate::Open
            && program.nodes[node].op.is_elementwise()
            && program.ty(self.result(node)).shape == program.ty(self.running).shape
            && self.is_due(node)
    }

    fn suitable_readers(&self, value: ValueId) -> Vec<usize> {
        self.fuser.uses.readers(value).iter().copied().filter(|&it| self.suits(it)).collect()
    }

    /// Follows the running value through its readers in their order, up to a point where all that goes on
    /// passes through one value whose readers are plain stages.
    fn gather(&mut self) {
        let mut waiting = BTreeSet::new();
        let mut latest = Some(self.running);
        loop {
            if let Some(value) = latest {
                let readers = self.suitable_readers(value);
                let is_plain = |&reader: &usize| {
                    self.fuser.joinable(self.head, reader, value).is_some()
                        || self.with_operands(reader).is_none()
                };
                if waiting.is_empty() && readers.iter().all(is_plain) {
                    return;
                }
                waiting.extend(readers);
            }
            let Some(node) = waiting.pop_first() else { return };
            latest = self.with_operands(node).map(|nodes| {
                self.nodes = nodes;
                self.result(node)
            });
        }
    }

    /// The members with `node`, and with the later nodes that make its operands, if all can run here.
    fn with_operands(&self, node: usize) -> Option<BTreeSet<usize>> {
        let program = self.fuser.program;
        let (mut nodes, mut wanted) = (self.nodes.clone(), vec![node]);
        while let Some(node) = wanted.pop() {
            if !nodes.insert(node) {
                continue;
            }
            if !self.suits(node) || !self.fit(&nodes) {
                return None;
            }
            let is_missing = |&&input: &&ValueId| {
                let is_member = nodes.contains(&program.values[input.0].node);
                input != self.running && !is_member && !self.fuser.exists_before(self.head, input)
            };
            let missing = program.nodes[node].inputs.iter().filter(is_missing);
            wanted.extend(missing.map(|input| program.values[input.0].node));
        }
        Some(nodes)
    }

    fn fit(&self, nodes: &BTreeSet<usize>) -> bool {
        let nodes = nodes.iter().map(|&node| &self.fuser.program.nodes[node]);
        // The running value may take a term at either end.
        nodes.map(term_bound).sum::<usize>() + 2 <= Formula::MAX_TERMS
    }

    /// Takes in earlier elementwise nodes that only members read, so that their results are never stored.
    fn take_private_operands(&mut self) {
        let program = self.fuser.program;
        let mut before = usize::MAX;
        while let Some(&member) = self.nodes.range(..before).next_back() {
            for &input in &program.nodes[member].inputs {
                let node = program.values[input.0].node;
                if !self.escapes(input)
                    && let Some(nodes) = self.with_operands(node)
                {
                    self.nodes = nodes;
                }
            }
            before = member;
        }
    }

    fn outside_readers(&self, value: ValueId) -> impl Iterator<Item = usize> {
        self.fuser.uses.readers(value).iter().copied().filter(|it| !self.nodes.contains(it))
    }

    /// Whether anything but the stage needs `value`.
    fn escapes(&self, value: ValueId) -> bool {
        self.fuser.uses.is_result(value)
            || self.fuser.activations.is_base(value)
            || self.outside_readers(value).next().is_some()
    }

    /// Whether the stage would cut a larger formula in two, and store several tensors where storing the
    /// running value alone would let that formula do everything.
    fn adds_stores(&self) -> bool {
        let Fuser { program, fates, .. } = self.fuser;
        let values = || self.nodes.iter().map(|&node| self.result(node));
        let last = values().next_back();
        let is_for_formula = |value: ValueId| {
            let mut readers = self.outside_readers(value).filter(|&it| self.is_due(it)).peekable();
            let joins_formula = |reader: usize| {
                let node = &program.nodes[reader];
                let is_stage =
                    Some(value) == last && self.fuser.joinable(self.head, reader, value).is_some();
                let is_formula = node.op.is_elementwise() || reduces_rows(program, node);
                fates[reader] == Fate::Open && is_formula && !is_stage
            };
            readers.peek().is_some() && readers.all(joins_formula)
        };
        let stores = values().chain([self.running]).filter(|&value| self.escapes(value)).count();
        stores > 1 && values().any(is_for_formula)
    }
}
