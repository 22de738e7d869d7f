//! Which step makes and reads each value, which values share a buffer, and what can be computed again.

use std::collections::{HashMap, HashSet};

use shardwise_graph::fused::{Access, Head, Stage};
use shardwise_graph::ops::{Op, Slice, Source, Transfer};
use shardwise_graph::{Program, ValueId};

use crate::Step;
use crate::place::concats::Concats;

/// A byte to or from memory takes about as long as this many operations.
const OPERATIONS_PER_BYTE: f64 = 10.0;
/// A value this many times smaller than the largest is not worth dropping.
const SMALL: usize = 512;

/// Steps are named by their index, and a buffer by the value that fills it.
pub(crate) struct Dataflow<'a> {
    pub(super) steps: &'a [Step<ValueId>],
    pub(super) reads: Vec<Vec<ValueId>>,
    pub(super) writes: Vec<Vec<ValueId>>,
    /// The work of all steps before each, in operations, and lastly that of all.
    pub(super) work_before: Vec<f64>,
    pub(super) inputs: Vec<ValueId>,
    pub(super) writer: Vec<Option<usize>>,
    readers: Vec<Vec<usize>>,
    buffers: Vec<ValueId>,
    /// The values in each buffer, the steps that touch any, and its bytes in the arena.
    pub(super) members: Vec<Vec<ValueId>>,
    uses: Vec<Vec<usize>>,
    bytes: Vec<usize>,
    small_bytes: usize,
    /// For each large state that is assigned, the step that overwrites it.
    overwritten: HashMap<ValueId, usize>,
    /// For a weight that was gathered from other workers, the results of the later steps that gather it again.
    twins: HashMap<ValueId, Vec<ValueId>>,
}

impl<'a> Dataflow<'a> {
    pub fn new(program: &Program, steps: &'a [Step<ValueId>]) -> Self {
        let count = program.values.len();
        let (mut reads, mut writes, mut work_before) = (Vec::new(), Vec::new(), vec![0.0]);
        let (mut writer, mut readers) = (vec![None; count], vec![Vec::new(); count]);
        let buffers = buffers(program, steps);
        let mut uses = vec![Vec::new(); count];
        for (index, step) in steps.iter().enumerate() {
            let (mut read, mut written, mut touched) = (Vec::new(), Vec::new(), 0);
            for (value, access) in step.work.accesses() {
                uses[buffers[value.0].0].push(index);
                touched += program.ty(value).bytes();
                if access == Access::Write {
                    writer[value.0] = Some(index);
                    written.push(value);
                } else {
                    readers[value.0].push(index);
                    read.push(value);
                }
            }
            let is_view =
                read.iter().chain(&written).all(|it| buffers[it.0] == buffers[written[0].0]);
            let moving = if is_view { 0.0 } else { OPERATIONS_PER_BYTE * touched as f64 };
            work_before.push(work_before[index] + step.flops as f64 + moving);
            reads.push(read);
            writes.push(written);
        }
        let (mut members, mut inputs) = (vec![Vec::new(); count], Vec::new());
        let mut bytes: Vec<_> = program.values.iter().map(|it| it.ty.bytes()).collect();
        for value in (0..count).map(ValueId) {
            members[buffers[value.0].0].push(value);
            match program.producer(value).op {
                Op::Source(Source::Input { .. }) => inputs.push(value),
                Op::Source(_) => bytes[value.0] = 0,
                _ => {}
            }
        }
        program.results().for_each(|result| uses[buffers[result.0].0].push(steps.len()));
        program.assignments.iter().for_each(|(_, next)| bytes[next.0] = 0);
        let forward = steps.iter().zip(&writes).filter(|(step, _)| step.origin.mirror.is_none());
        let largest = forward.flat_map(|it| it.1).filter(|it| !readers[it.0].is_empty());
        let small_bytes = largest.map(|it| bytes[it.0]).max().unwrap_or(0) / SMALL;
        let overwritten = (program.assignments.iter())
            .filter(|&&(state, _)| program.ty(state).bytes() > small_bytes)
            .filter_map(|&(state, next)| Some((state, writer[next.0]?)));
        Self {
            overwritten: overwritten.collect(),
            twins: twins(program, steps),
            steps,
            reads,
            writes,
            work_before,
            inputs,
            writer,
            readers,
            buffers,
            members,
            uses,
            bytes,
            small_bytes,
        }
    }

    pub(super) fn buffer(&self, value: ValueId) -> ValueId {
        self.buffers[value.0]
    }

    pub(super) fn bytes(&self, buffer: ValueId) -> usize {
        self.bytes[buffer.0]
    }

    /// Whether `value` is simply kept for any repeat that reads it.
    pub(super) fn is_small(&self, value: ValueId) -> bool {
        self.bytes(self.buffer(value)) <= self.small_bytes
    }

    pub(super) fn work(&self, step: usize) -> f64 {
        self.work_before[step + 1] - self.work_before[step]
    }

    /// The first step from `first` on that touches `buffer`. A result is used after the last step.
    pub(super) fn next_use(&self, buffer: ValueId, first: usize) -> Option<usize> {
        let uses = &self.uses[buffer.0];
        uses.get(uses.partition_point(|&it| it < first)).copied()
    }

    pub(super) fn can_drop(&self, buffer: ValueId) -> bool {
        !self.is_small(buffer) && self.uses[buffer.0].last() != Some(&self.steps.len())
    }

    /// What the step `when` or a repeat before it reads for `value`.
    pub(super) fn twin_at(&self, value: ValueId, when: usize) -> ValueId {
        let is_alive = |it: &ValueId| {
            self.writer[it.0] < Some(when) && self.next_use(self.buffer(*it), when).is_some()
        };
        let twins = self.twins.get(&value).filter(|_| !is_alive(&value));
        twins.into_iter().flatten().copied().find(is_alive).unwrap_or(value)
    }

    fn can_repeat(&self, step: usize) -> bool {
        let Step { work, origin, .. } = &self.steps[step];
        let is_view = self.work(step) == 0.0;
        (origin.mirror.is_none() || is_view)
            && work.transfer().is_none()
            && !work.stages.iter().any(|stage| matches!(stage, Stage::Update { .. }))
    }

    /// The [`makers`](Self::makers) of the operands of `step`.
    pub(super) fn ancestors(
        &self,
        step: usize,
        is_there: &dyn Fn(ValueId) -> bool,
    ) -> (Vec<usize>, bool) {
        self.makers(self.reads[step].iter().copied(), step, is_there)
    }

    /// The steps to repeat before the step `when` to have `values`, and whether that takes no value which is
    /// gone for good.
    pub(super) fn makers(
        &self,
        values: impl Iterator<Item = ValueId>,
        when: usize,
        is_there: &dyn Fn(ValueId) -> bool,
    ) -> (Vec<usize>, bool) {
        let (mut open, mut steps): (Vec<_>, _) = (values.collect(), Vec::new());
        let (mut seen, mut is_possible) = (HashSet::new(), true);
        while let Some(wanted) = open.pop() {
            let value = self.twin_at(wanted, when);
            is_possible &= self.overwritten.get(&self.buffer(value)).is_none_or(|&it| when <= it);
            if value != wanted || self.is_small(value) || is_there(value) {
                continue;
            }
            match self.writer[value.0].filter(|&step| self.can_repeat(step)) {
                Some(step) if seen.insert(step) => {
                    steps.push(step);
                    open.extend(&self.reads[step]);
                }
                Some(_) => {}
                None => is_possible = false,
            }
        }
        (steps, is_possible)
    }

    /// The steps before `now` whose results are gone, and were made from `values` or from each other.
    pub(super) fn dependents(
        &self,
        values: impl Iterator<Item = ValueId>,
        now: usize,
        is_there: &dyn Fn(ValueId) -> bool,
    ) -> Vec<usize> {
        let (mut open, mut steps): (Vec<_>, _) = (values.collect(), Vec::new());
        let mut seen = HashSet::new();
        while let Some(value) = open.pop() {
            for &step in self.readers[value.0].iter().take_while(|&&it| it < now) {
                let gone =
                    self.writes[step].iter().filter(|&&it| !self.is_small(it) && !is_there(it));
                if self.can_repeat(step) && gone.clone().next().is_some() && seen.insert(step) {
                    steps.push(step);
                    open.extend(gone);
                }
            }
        }
        steps
    }
}

/// The buffer of each value, as placing will most likely settle it: a view lies in its operand's, and a part of
/// a concat in that concat's.
fn buffers(program: &Program, steps: &[Step<ValueId>]) -> Vec<ValueId> {
    let mut buffers: Vec<_> = (0..program.values.len()).map(ValueId).collect();
    let is_like = |a: ValueId, b: ValueId| program.ty(a).dtype == program.ty(b).dtype;
    let concats = Concats::new(program, steps);
    for Step { work, .. } in steps.iter().rev() {
        let (Head::Op(Op::Concat(concat)), &[whole]) = (&work.head, &work.outputs[..]) else {
            continue;
        };
        for part in work.inputs.iter().filter_map(|&it| concats.written(concat, whole, it)) {
            if buffers[part.0] == part {
                buffers[part.0] = buffers[whole.0];
            }
        }
    }
    for Step { work, .. } in steps {
        let is_view = match work.head {
            Head::Op(Op::Slice(Slice { axis, step: 1, .. })) => {
                axis == 0 || axis + 1 == work.shape.len()
            }
            Head::Op(Op::Reshape(_)) => true,
            _ => false,
        };
        if let (true, &[from], &[to]) = (is_view, &work.inputs[..], &work.outputs[..])
            && is_like(from, to)
        {
            buffers[to.0] = buffers[from.0];
        }
    }
    buffers
}

/// For the result of each route of a state, those of later equal routes.
fn twins(program: &Program, steps: &[Step<ValueId>]) -> HashMap<ValueId, Vec<ValueId>> {
    let (mut twins, mut earlier) = (HashMap::<_, Vec<_>>::new(), HashMap::<_, Vec<_>>::new());
    for Step { work, .. } in steps {
        let Some(Transfer::Route(route)) = work.transfer() else { continue };
        if !program.is_state(work.inputs[0]) {
            continue;
        }
        let routes = earlier.entry(work.inputs[0]).or_default();
        for &(_, result) in routes.iter().filter(|(other, _)| *other == route) {
            twins.entry(result).or_default().push(work.outputs[0]);
        }
        routes.push((route, work.outputs[0]));
    }
    twins
}
