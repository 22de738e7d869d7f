//! Elementwise formulas, and the box copies that are formulas of one line.

use std::ops::Range;

use shardwise_graph::formula::{Formula, Term};
use shardwise_graph::fused::Fused;
use shardwise_graph::ops::{Concat, Function, Op, Permute, ReduceKind, Slice};

use super::{Lowering, THREADS};
use crate::launch::{Instance, Tensor};

/// A tensor, with its stride along each axis of the shape that a formula runs over.
struct View<'a> {
    tensor: &'a Tensor,
    start: usize,
    strides: Vec<usize>,
}

impl<'a> View<'a> {
    fn whole(tensor: &'a Tensor) -> Self {
        Self { tensor, start: 0, strides: tensor.strides() }
    }

    /// From `position` along `axis` on.
    fn from(tensor: &'a Tensor, axis: usize, position: usize) -> Self {
        Self { start: position * tensor.strides()[axis], ..Self::whole(tensor) }
    }

    /// From the corner of a box on.
    fn within(tensor: &'a Tensor, ranges: &[Range<usize>]) -> Self {
        let starts =
            ranges.iter().zip(tensor.strides()).map(|(range, stride)| range.start * stride);
        Self { start: starts.sum(), ..Self::whole(tensor) }
    }

    fn stretched(tensor: &'a Tensor, rank: usize) -> Self {
        let own = tensor.strides().into_iter().zip(&tensor.shape);
        let mut strides = vec![0; rank - tensor.shape.len()];
        strides.extend(own.map(|(stride, &size)| if size == 1 { 0 } else { stride }));
        Self { tensor, start: 0, strides }
    }

    /// The elements that it touches, as one row.
    fn extent(&self, shape: &[usize]) -> Tensor {
        let last: usize =
            shape.iter().zip(&self.strides).map(|(size, stride)| (size - 1) * stride).sum();
        let offset = self.tensor.offset + self.start * self.tensor.dtype.size();
        Tensor { offset, shape: vec![last + 1], pitch: last + 1, ..self.tensor.clone() }
    }

    fn takes(&self, lanes: usize, shape: &[usize]) -> bool {
        let (&along, outer) = self.strides.split_last().expect("there is an axis");
        let size = self.tensor.dtype.size();
        let is_aligned = |bytes: usize| bytes.is_multiple_of((lanes * size).min(16));
        let rows_are_aligned = outer.iter().all(|stride| is_aligned(stride * size));
        along == 0 || (along == 1 && rows_are_aligned && is_aligned(self.extent(shape).offset))
    }
}

impl Lowering {
    pub(super) fn formula(&mut self, formula: &Formula, work: &Fused<Tensor>) {
        let terms = &formula.terms;
        let operands = work.inputs.iter().map(|input| View::stretched(input, work.shape.len()));
        self.evaluate(terms, &work.shape, operands.collect(), View::whole(&work.outputs[0]));
    }

    pub(super) fn rearrange(&mut self, op: &Op, work: &Fused<Tensor>) {
        let (from, to) = (&work.inputs[0], &work.outputs[0]);
        match op {
            Op::Permute(Permute(order)) => {
                let strides = order.iter().map(|&axis| from.strides()[axis]).collect();
                self.copy_box(&to.shape, View { strides, ..View::whole(from) }, View::whole(to));
            }
            Op::Slice(Slice { axis, range, .. }) => {
                self.copy_box(&to.shape, View::from(from, *axis, range.start), View::whole(to));
            }
            Op::Concat(Concat { axis }) => {
                let mut position = 0;
                for part in &work.inputs {
                    let place = View::from(to, *axis, position);
                    // The planner has had some parts written where they belong.
                    if place.extent(&part.shape).region() != part.region() {
                        self.copy_box(&part.shape, View::whole(part), place);
                    }
                    position += part.shape[*axis];
                }
            }
            _ => {
                assert!(to.is_dense(), "a reshape that is no view has a buffer of its own");
                self.copy(
                    from,
                    &Tensor { shape: from.shape.clone(), pitch: from.columns(), ..to.clone() },
                );
            }
        }
    }

    /// Between tensors of one shape, and any types and pitches.
    pub(super) fn copy(&mut self, from: &Tensor, to: &Tensor) {
        self.copy_box(&to.shape, View::whole(from), View::whole(to));
    }

    /// Copies, unless the two are one.
    pub(super) fn deliver(&mut self, from: &Tensor, to: &Tensor) {
        if from != to {
            self.copy(from, to);
        }
    }

    pub(super) fn fill(&mut self, to: &Tensor, value: f32) {
        self.evaluate(&[Term::Constant(value.to_bits())], &to.shape, Vec::new(), View::whole(to));
    }

    pub(super) fn add(&mut self, terms: [&Tensor; 2], to: &Tensor) {
        self.combine(Function::Add, &to.shape, terms.map(View::whole), View::whole(to));
    }

    /// Copies a box of `from`.
    pub(super) fn pack(&mut self, from: &Tensor, ranges: &[Range<usize>], to: &Tensor) {
        self.copy_box(&to.shape, View::within(from, ranges), View::whole(to));
    }

    /// Writes a box of `to`, or combines it with what is there.
    pub(super) fn unpack(
        &mut self,
        from: &Tensor,
        to: &Tensor,
        ranges: &[Range<usize>],
        combine: Option<ReduceKind>,
    ) {
        let place = || View::within(to, ranges);
        let function = match combine {
            None => return self.copy_box(&from.shape, View::whole(from), place()),
            Some(ReduceKind::Sum) => Function::Add,
            Some(ReduceKind::Max) => Function::Max,
        };
        self.combine(function, &from.shape, [place(), View::whole(from)], place());
    }

    fn combine<'a>(
        &mut self,
        function: Function,
        shape: &[usize],
        from: [View<'a>; 2],
        to: View<'a>,
    ) {
        let terms = [Term::Input(0), Term::Input(1), Term::apply(function, &[0, 1])];
        self.evaluate(&terms, shape, from.into(), to);
    }

    fn copy_box(&mut self, shape: &[usize], from: View, to: View) {
        self.evaluate(&[Term::Input(0)], shape, vec![from], to);
    }

    fn evaluate<'a>(
        &mut self,
        terms: &[Term],
        shape: &[usize],
        mut views: Vec<View<'a>>,
        to: View<'a>,
    ) {
        views.push(to);
        let shape = merge_axes(shape, &mut views);
        let (rank, elements) = (shape.len(), shape.iter().product::<usize>());
        let widest = if views.iter().any(|view| view.tensor.dtype.size() == 2) { 8 } else { 4 };
        // A small tensor is done soonest with a thread for each element.
        let fits = |&lanes: &usize| {
            elements > THREADS * self.target.multiprocessors
                && shape[rank - 1].is_multiple_of(lanes)
                && views.iter().all(|view| view.takes(lanes, &shape))
        };
        let lanes = [widest, 4].into_iter().find(fits).unwrap_or(1);

        let line = |term: &Term| match *term {
            Term::Input(index) => {
                let view = &views[index];
                let kind =
                    if lanes > 1 && view.strides[rank - 1] == 0 { "Stretched" } else { "Operand" };
                Instance::new(format!("{kind}<{}, {rank}>", view.tensor.element()))
                    .reads(&view.extent(&shape))
                    .integers(view.strides.iter().copied())
            }
            Term::Constant(value) => Instance::new("Number").real(f32::from_bits(value)),
            _ => todo!(),
        };
        let to = views.last().expect("the result was added");
        let result =
            Instance::new(format!("Result<{}, {rank}, {}>", to.tensor.element(), terms.len() - 1))
                .writes(&to.extent(&shape))
                .integers(to.strides.iter().copied());
        let lines: Vec<_> = terms.iter().map(line).chain([result]).collect();
        let instance =
            Instance::new(format!("Formula<{lanes}, {rank}, {}>", Instance::types(&lines)))
                .integers([elements])
                .integers(shape)
                .holding(&lines);
        self.kernel("formula.cuh", instance, [elements.div_ceil(lanes * THREADS), 1]);
    }
}

/// Drops axes of size 1, and merges neighbours that every view steps through evenly. One is left.
fn merge_axes(shape: &[usize], views: &mut [View]) -> Vec<usize> {
    let mut merged: Vec<(usize, Vec<usize>)> = Vec::new();
    for (axis, &size) in shape.iter().enumerate().filter(|(_, size)| **size > 1) {
        let strides: Vec<_> = views.iter().map(|view| view.strides[axis]).collect();
        match merged.last_mut() {
            Some(outer)
                if outer.1.iter().zip(&strides).all(|(outer, inner)| *outer == inner * size) =>
            {
                *outer = (outer.0 * size, strides);
            }
            _ => merged.push((size, strides)),
        }
    }
    if merged.is_empty() {
        merged.push((1, vec![1; views.len()]));
    }
    for (index, view) in views.iter_mut().enumerate() {
        view.strides = merged.iter().map(|(_, strides)| strides[index]).collect();
    }
    merged.into_iter().map(|(size, _)| size).collect()
}
