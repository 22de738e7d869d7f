//! Merges the elementwise nodes and row reductions that no epilogue took into formulas.
//!
//! Nodes come in the order in which they would run. A group of them runs in the place of its last, and is
//! *open* to more until anything outside it needs one of its results. So no path leads out of an open
//! group, and merging open groups can make no cycle.

use std::collections::HashSet;

use shardwise_graph::formula::Formula;
use shardwise_graph::fused::{Fused, Head};
use shardwise_graph::ops::Op;
use shardwise_graph::{Node, Program, Uses, ValueId};

use super::stages::sums_columns;
use super::terms::{Extent, Terms, term_bound};

/// A formula runs in the place of its last node, and all that it reads must last until then. So it takes
/// only this many computed tensors of its own size.
const MOST_HELD: usize = 8;

/// The nodes of one formula.
pub(super) struct Group {
    /// The shape that it runs over.
    shape: Vec<usize>,
    /// Each comes after those that it reads.
    members: Vec<(usize, Extent)>,
    is_open: bool,
}

pub(super) struct Formulas<'a> {
    program: &'a Program,
    /// A group that was merged into another has no members.
    groups: Vec<Group>,
    /// For each node that is in a group, that group's index and the node's extent there.
    places: Vec<Option<(usize, Extent)>>,
    /// For each value, the latest node of any group that reads it.
    latest_readers: Vec<Option<usize>>,
}

/// Whether `node` reduces just the last axis, and that is short enough for a formula.
pub(super) fn reduces_rows(program: &Program, node: &Node) -> bool {
    let Op::Reduce(reduce) = &node.op else { return false };
    let ty = program.ty(node.inputs[0]);
    reduce.axes.start + 1 == ty.shape.len() && ty.columns() <= Formula::MAX_COLUMNS
}

impl<'a> Formulas<'a> {
    pub fn new(program: &'a Program) -> Self {
        let (places, latest_readers) =
            (vec![None; program.nodes.len()], vec![None; program.values.len()]);
        Self { program, groups: Vec::new(), places, latest_readers }
    }

    /// Notes that a unit which runs now reads `value` from memory.
    pub fn require_stored(&mut self, value: ValueId) {
        if let Some((group, _)) = self.place(value) {
            self.groups[group].is_open = false;
        }
    }

    /// Puts node `index` into a group, if it can be in one.
    pub fn add(&mut self, index: usize) -> bool {
        let node = &self.program.nodes[index];
        // With an operand in a group, a node that works on each row's one value stays with those rows.
        let feeding = || node.inputs.iter().filter_map(|&input| self.open_group(input));
        let host = feeding().find(|&index| {
            let group = &self.groups[index];
            self.extent(node, &group.shape) == Some(Extent::Rows)
                && self.can_read(node, index)
                && group.term_bound(self.program) + term_bound(node) <= Formula::MAX_TERMS
        });
        let hosted = host.map(|group| (self.groups[group].shape.clone(), Extent::Rows));
        let Some((shape, extent)) = hosted.or_else(|| self.own_shape(node)) else { return false };

        // Groups that read the same tensor merge too, and then read it once.
        let beside = node.inputs.iter().filter(|&&input| self.program.ty(input).shape == shape);
        let beside = beside.filter_map(|input| self.latest_readers[input.0]);
        let beside =
            beside.filter(|&it| self.program.nodes[it].is_backward() == node.is_backward());
        let beside = beside.filter_map(|it| Some(self.places[it]?.0));
        let candidates: Vec<_> = host.into_iter().chain(feeding()).chain(beside).collect();

        let (own, mut members) = (self.groups.len(), Vec::new());
        let (mut terms, mut held) = (term_bound(node), 0);
        for group in candidates {
            let size = self.groups[group].term_bound(self.program);
            let Group { shape: theirs, is_open, .. } = &self.groups[group];
            let fits = *theirs == shape && terms + size <= Formula::MAX_TERMS;
            if !(*is_open && fits && self.can_read(node, group)) {
                continue;
            }
            let operands = self.groups[group].held(self.program);
            if host == Some(group) || held + operands < MOST_HELD {
                members.append(&mut self.groups[group].members);
                (terms, held) = (terms + size, held + operands);
            }
        }
        members.push((index, extent));
        members.iter().for_each(|&(member, extent)| self.places[member] = Some((own, extent)));
        self.groups.push(Group { shape, members, is_open: true });
        for &input in &node.inputs {
            self.latest_readers[input.0] = Some(index);
            if self.place(input).is_some_and(|(group, _)| group != own) {
                self.require_stored(input);
            }
        }
        true
    }

    pub fn finish(self) -> impl Iterator<Item = Group> + use<> {
        self.groups.into_iter().filter(|group| !group.members.is_empty())
    }

    fn place(&self, value: ValueId) -> Option<(usize, Extent)> {
        self.places[self.program.values[value.0].node]
    }

    fn open_group(&self, value: ValueId) -> Option<usize> {
        self.place(value).map(|(group, _)| group).filter(|&group| self.groups[group].is_open)
    }

    /// The shape of a group that `node` would start, and its extent there.
    fn own_shape(&self, node: &Node) -> Option<(Vec<usize>, Extent)> {
        let is_reduction = matches!(node.op, Op::Reduce(_));
        let value = if is_reduction { node.inputs[0] } else { node.outputs[0] };
        let shape = self.program.ty(value).shape.clone();
        let extent =
            self.extent(node, &shape).filter(|_| is_reduction || node.op.is_elementwise())?;
        Some((shape, extent))
    }

    /// The extent that `node` would have in a group of this shape.
    fn extent(&self, node: &Node, shape: &[usize]) -> Option<Extent> {
        let result = &self.program.ty(node.outputs[0]).shape[..];
        let operand = || self.program.ty(node.inputs[0]);
        match node.op {
            Op::Reduce(_) if operand().shape != shape => None,
            Op::Reduce(_) if reduces_rows(self.program, node) => Some(Extent::Rows),
            Op::Reduce(_) => {
                let fits = operand().columns() <= Formula::MAX_COLUMNS;
                (fits && sums_columns(self.program, node)).then_some(Extent::Columns)
            }
            Op::Reshape(_) => {
                let is_of_rows = matches!(self.place(node.inputs[0]), Some((_, Extent::Rows)));
                (is_of_rows && has_rows_of(result, shape)).then_some(Extent::Rows)
            }
            _ if !node.op.is_elementwise() => None,
            _ if result == shape => Some(Extent::Full),
            _ => has_rows_of(result, shape).then_some(Extent::Rows),
        }
    }

    /// Whether `node` would find each operand that `group` makes in the right position.
    fn can_read(&self, node: &Node, group: usize) -> bool {
        let axes = |value: ValueId| self.program.ty(value).shape.len();
        node.inputs.iter().all(|&input| match self.place(input) {
            Some((own, extent)) if own == group => match extent {
                Extent::Full => true,
                // Without its last axis it would broadcast along the wrong ones.
                Extent::Rows => !node.op.is_elementwise() || axes(input) == axes(node.outputs[0]),
                Extent::Columns => false,
            },
            _ => true,
        })
    }
}

/// Whether `shape` is `full` with the last axis missing or of size 1.
fn has_rows_of(shape: &[usize], full: &[usize]) -> bool {
    let Some((_, rows)) = full.split_last() else { return false };
    matches!(shape.strip_prefix(rows), Some([] | [1]))
}

impl Group {
    pub fn last_node(&self) -> usize {
        self.members[self.members.len() - 1].0
    }

    /// A reduction alone has a kernel that is better at it.
    pub fn is_one_reduction(&self, program: &Program) -> bool {
        matches!(self.members[..], [(node, _)] if matches!(program.nodes[node].op, Op::Reduce(_)))
    }

    fn term_bound(&self, program: &Program) -> usize {
        let is_member = |value: &&ValueId| self.contains(program.values[value.0].node);
        let nodes = self.members.iter().map(|&(node, _)| &program.nodes[node]);
        nodes.map(|node| term_bound(node) - node.inputs.iter().filter(is_member).count()).sum()
    }

    /// How many tensors of its shape it reads from the arena.
    fn held(&self, program: &Program) -> usize {
        let inputs = self.members.iter().flat_map(|&(node, _)| &program.nodes[node].inputs);
        let held = inputs.filter(|&&input| {
            program.ty(input).shape == self.shape
                && !matches!(program.producer(input).op, Op::Source(_))
                && !self.contains(program.values[input.0].node)
        });
        held.collect::<HashSet<_>>().len()
    }

    fn contains(&self, node: usize) -> bool {
        self.members.iter().any(|&(member, _)| member == node)
    }

    pub fn unit(&self, program: &Program, uses: &Uses) -> Fused<ValueId> {
        let mut terms = Terms::new(program, &self.shape, None);
        for &(node, extent) in &self.members {
            terms.add(node, extent);
            let value = program.nodes[node].outputs[0];
            if uses.is_result(value) || !uses.readers(value).iter().all(|&it| self.contains(it)) {
                terms.store(value, extent);
            }
        }
        let Terms { formula, inputs, outputs, .. } = terms;
        let (head, shape) = (Head::Formula(formula), self.shape.clone());
        Fused { head, inputs, activation: None, outputs, shape, stages: Vec::new() }
    }
}
