//! Which tensors share a buffer: reshapes and slices are views, the parts of a concat are written
//! where they belong, and a result overwrites an operand that dies with it.

use std::collections::HashMap;

use shardwise_graph::fused::{Access, Fused, Head};
use shardwise_graph::ops::{Concat, Op, Slice, Source, Transfer};
use shardwise_graph::{Program, TensorType, ValueId};

use super::arena::Lifetime;
use super::concats::{Concats, extent};
use crate::Step;

/// A tensor's place in a buffer, in elements. A buffer is named by the value that fills it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct View {
    pub buffer: ValueId,
    pub start: usize,
    pub pitch: usize,
}

const AFTER_THE_RUN: usize = usize::MAX;

pub(super) struct Sharing<'a> {
    program: &'a Program,
    types: &'a [TensorType],
    views: Vec<View>,
    /// For each buffer, the other values in it.
    guests: Vec<Vec<ValueId>>,
    /// The last step that touches each value.
    last_use: Vec<usize>,
    /// Values whose rows must follow each other without a gap.
    stays_dense: Vec<bool>,
}

impl<'a> Sharing<'a> {
    pub fn new(
        program: &'a Program,
        types: &'a [TensorType],
        steps: &[Step<ValueId>],
        results: impl Iterator<Item = ValueId>,
    ) -> Self {
        let own = |(id, ty): (usize, &TensorType)| View {
            buffer: ValueId(id),
            start: 0,
            pitch: ty.columns(),
        };
        let mut last_use = vec![0; types.len()];
        // Kernels take indices as plain slices.
        let mut stays_dense: Vec<_> = types.iter().map(|ty| !ty.dtype.is_real()).collect();
        for (index, Step { work, .. }) in steps.iter().enumerate() {
            work.accesses().iter().for_each(|(value, _)| last_use[value.0] = index);
            if matches!(work.head, Head::Op(Op::Reshape(_))) && !keeps_rows(types, work) {
                stays_dense[work.inputs[0].0] = true;
            }
            if let Head::Op(Op::Transfer(_)) = work.head {
                work.outputs.iter().for_each(|result| stays_dense[result.0] = true);
            }
        }
        hold_for_background(steps, &mut last_use);
        for result in results {
            (last_use[result.0], stays_dense[result.0]) = (AFTER_THE_RUN, true);
        }
        let views = types.iter().enumerate().map(own).collect();
        Self { program, types, views, guests: vec![Vec::new(); types.len()], last_use, stays_dense }
    }

    pub fn view(&self, value: ValueId) -> View {
        self.views[value.0]
    }

    /// Decides all views, and returns for each step whether it still has work to do.
    pub fn share(
        &mut self,
        steps: &[Step<ValueId>],
        assignments: &[(ValueId, ValueId)],
    ) -> Vec<bool> {
        let (concats, mut needed) = (Concats::new(self.program, steps), vec![true; steps.len()]);
        // From the back, so that a concat knows its own place before its parts get theirs.
        for (index, step) in steps.iter().enumerate().rev() {
            if let Head::Op(Op::Concat(concat)) = &step.work.head {
                needed[index] = !self.place_parts(&concats, concat, &step.work);
            }
        }
        let states: HashMap<_, _> =
            assignments.iter().map(|&(state, next)| (next, state)).collect();
        let gathers: HashMap<_, _> = (steps.iter().map(|step| &step.work))
            .filter_map(|work| {
                let Transfer::Route(route) = work.transfer()? else { return None };
                let (part, whole) = (work.inputs[0], work.outputs[0]);
                Some((part, (route.own_offset(&self.types[part.0])?, whole, *states.get(&whole)?)))
            })
            .collect();
        for (index, Step { work, .. }) in steps.iter().enumerate() {
            if let Some(view) = self.as_view(work) {
                self.move_in(work.outputs[0], view);
                needed[index] = false;
            } else if let Head::Op(Op::Transfer(_)) = work.head {
                self.reduce_in_place(index, work, &states);
            } else {
                self.update_part_in_place(index, &work.accesses(), &gathers);
                self.overwrite_operands(index, &work.accesses(), &states);
            }
        }
        needed
    }

    /// When each buffer is in use.
    pub fn lifetimes(&self, steps: &[Step<ValueId>]) -> Vec<Option<Lifetime>> {
        let mut lifetimes = vec![None; self.types.len()];
        let mut touch = |value: ValueId, first: usize| {
            let buffer = self.view(value).buffer;
            let bytes = self.types[buffer.0].bytes();
            let lifetime: &mut Lifetime =
                lifetimes[buffer.0].get_or_insert(Lifetime { bytes, first, last: 0 });
            lifetime.last = lifetime.last.max(self.last_use[value.0]);
        };
        for (index, step) in steps.iter().enumerate() {
            step.work.accesses().into_iter().for_each(|(value, _)| touch(value, index));
        }
        // An input or a constant may be a result that no step touches.
        let results = (0..self.types.len()).filter(|&id| self.last_use[id] == AFTER_THE_RUN);
        results.for_each(|id| touch(ValueId(id), 0));
        lifetimes
    }

    /// Has the parts of a concat written straight into it. Returns whether all are.
    fn place_parts(&mut self, concats: &Concats, concat: &Concat, work: &Fused<ValueId>) -> bool {
        let (mut view, mut all) = (self.view(work.outputs[0]), true);
        for &part in &work.inputs {
            let is_free = |it: &ValueId| self.view(*it).buffer == *it && !self.stays_dense[it.0];
            match concats.written(concat, work.outputs[0], part).filter(is_free) {
                Some(written) => self.move_in(written, view),
                None => all = false,
            }
            view.start += extent(concat, &self.types[part.0], view.pitch);
        }
        all
    }

    /// The view that makes `work` unnecessary, if it is a reshape or a slice that can be one.
    fn as_view(&self, work: &Fused<ValueId>) -> Option<View> {
        let (Head::Op(op), &[from], &[to]) = (&work.head, &work.inputs[..], &work.outputs[..])
        else {
            return None;
        };
        let (view, source, target) = (self.view(from), &self.types[from.0], &self.types[to.0]);
        let view = match op {
            _ if source.dtype != target.dtype => return None,
            Op::Reshape(_) if keeps_rows(self.types, work) => view,
            Op::Reshape(_) if is_dense(source, view) => View { pitch: target.columns(), ..view },
            Op::Slice(Slice { axis, range, step: 1 }) if axis + 1 == work.shape.len() => {
                View { start: view.start + range.start, ..view }
            }
            Op::Slice(Slice { axis: 0, range, step: 1 }) => View {
                start: view.start + range.start * (source.rows() / source.shape[0]) * view.pitch,
                ..view
            },
            _ => return None,
        };
        (is_dense(target, view) || !self.stays_dense[to.0]).then_some(view)
    }

    /// Puts each result of step `index` over the state that it is for, or over a dying operand.
    fn overwrite_operands(
        &mut self,
        index: usize,
        accesses: &[(ValueId, Access)],
        states: &HashMap<ValueId, ValueId>,
    ) {
        for (order, &(result, access)) in accesses.iter().enumerate() {
            let alone = self.view(result).buffer == result && self.guests[result.0].is_empty();
            if access != Access::Write || !alone {
                continue;
            }
            let is_free = |&old: &ValueId| {
                self.types[old.0] == self.types[result.0]
                    && (is_dense(&self.types[old.0], self.view(old)) || !self.stays_dense[result.0])
                    && self.is_dead_after(old, index, accesses, order)
            };
            let target = match states.get(&result) {
                Some(state) => Some(*state).filter(is_free),
                None => (accesses[..order].iter())
                    .filter(|&&(old, access)| access == Access::ReadInStep && self.is_in_arena(old))
                    .map(|&(old, _)| old)
                    .find(is_free),
            };
            if let Some(old) = target {
                self.move_in(result, self.view(old));
            }
        }
    }

    /// Where step `index` makes a part of a state's next value from that same part, and a route gathers the rest, has
    /// both write straight to the state. `gathers` has each such part's offset, the whole, and the state.
    fn update_part_in_place(
        &mut self,
        index: usize,
        accesses: &[(ValueId, Access)],
        gathers: &HashMap<ValueId, (usize, ValueId, ValueId)>,
    ) {
        for (order, &(part, access)) in accesses.iter().enumerate() {
            let Some(&(start, whole, state)) =
                gathers.get(&part).filter(|_| access == Access::Write)
            else {
                continue;
            };
            let view = View { start, ..self.view(state) };
            let is_same =
                |old: &ValueId| self.view(*old) == view && self.types[old.0] == self.types[part.0];
            let Some(old) = accesses[..order].iter().map(|it| it.0).find(is_same) else { continue };
            let is_done = |it: &ValueId| *it == old || self.last_use[it.0] < index;
            let is_alone = |it: ValueId| self.view(it).buffer == it && self.guests[it.0].is_empty();
            if self.guests[state.0].iter().chain([&state]).all(is_done)
                && self.is_dead_after(old, index, accesses, order)
                && is_alone(part)
                && is_alone(whole)
                && !self.stays_dense[part.0]
            {
                self.move_in(part, view);
                self.move_in(whole, self.view(state));
            }
        }
    }

    /// Lets each result of a transfer overwrite its own operand or its state, but nothing that the
    /// transfer reads for another result.
    fn reduce_in_place(
        &mut self,
        index: usize,
        work: &Fused<ValueId>,
        states: &HashMap<ValueId, ValueId>,
    ) {
        let accesses = work.accesses();
        for (own, &result) in work.outputs.iter().enumerate() {
            let read = |(at, &(value, access)): (usize, &(ValueId, Access))| {
                (value, if at == own { access } else { Access::Read })
            };
            let reads = accesses[..work.inputs.len()].iter().enumerate().map(read);
            let accesses: Vec<_> = reads.chain([(result, Access::Write)]).collect();
            self.overwrite_operands(index, &accesses, states);
        }
    }

    /// Whether nothing needs the memory of `old` once access `order` of step `index` is reached.
    fn is_dead_after(
        &self,
        old: ValueId,
        index: usize,
        accesses: &[(ValueId, Access)],
        order: usize,
    ) -> bool {
        let buffer = self.view(old).buffer;
        let mut sharers = self.guests[buffer.0]
            .iter()
            .chain([&buffer])
            .filter(|&&other| self.overlap(old, other));
        sharers.all(|&other| {
            let mut uses = accesses.iter().enumerate().filter(|(_, access)| access.0 == other);
            self.last_use[other.0] <= index
                && uses.all(|(when, access)| when < order && *access == (old, Access::ReadInStep))
        })
    }

    /// Whether two values of one buffer may have an element in common.
    fn overlap(&self, a: ValueId, b: ValueId) -> bool {
        let pitch = self.view(a).pitch;
        let [a, b] = [a, b].map(|value| {
            let (view, columns) = (self.view(value), self.types[value.0].columns());
            let first = view.start % pitch;
            if view.pitch == pitch && first + columns <= pitch {
                first..first + columns
            } else {
                0..pitch
            }
        });
        a.start < b.end && b.start < a.end
    }

    fn is_in_arena(&self, value: ValueId) -> bool {
        let buffer = self.view(value).buffer;
        buffer.0 >= self.program.values.len()
            || !matches!(
                self.program.producer(buffer).op,
                Op::Source(Source::State { .. } | Source::Constant { .. })
            )
    }

    fn move_in(&mut self, value: ValueId, view: View) {
        self.views[value.0] = view;
        self.guests[view.buffer.0].push(value);
    }
}

/// Keeps the tensors of each route in the background until a step waits for it anyway: the first that reads its
/// result or a later transfer's. Any step that took their memory sooner would have to wait too.
fn hold_for_background(steps: &[Step<ValueId>], last_use: &mut [usize]) {
    let (mut next_read, mut waited) = (HashMap::new(), steps.len());
    for (index, Step { work, .. }) in steps.iter().enumerate().rev() {
        if let Some(transfer) = work.transfer().filter(|it| it.is_background()) {
            let reads = work.outputs.iter().filter_map(|it| next_read.get(it));
            waited = reads.copied().fold(waited, usize::min);
            // A worker without samples reads none of the weights that it gathers, and must not keep them all.
            let results = work.outputs.iter().filter(|_| work.shape.is_empty());
            for value in
                work.inputs.iter().chain(results).filter(|_| transfer.reads_in_background())
            {
                last_use[value.0] = last_use[value.0].max(waited - 1);
            }
        }
        work.map(|&value, _| next_read.insert(value, index));
    }
}

/// Whether a reshape leaves the last axis alone, so that its rows may lie at any pitch.
fn keeps_rows(types: &[TensorType], reshape: &Fused<ValueId>) -> bool {
    types[reshape.inputs[0].0].columns() == types[reshape.outputs[0].0].columns()
}

fn is_dense(ty: &TensorType, view: View) -> bool {
    view.pitch == ty.columns() || ty.rows() == 1
}
