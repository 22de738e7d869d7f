//! Copies of boxes, which are formulas of one line.

use std::ops::Range;

use shardwise_graph::DType;
use shardwise_graph::formula::Term;
use shardwise_graph::ops::{Concat, Function, Pad, Permute, ReduceKind, Slice};

use super::Lowering;
use super::formula::Bound;
use super::view::View;
use crate::launch::Tensor;

impl Lowering {
    pub(super) fn reshape(&mut self, from: &Tensor, to: &Tensor) {
        assert!(to.is_dense(), "a reshape that is no view has a buffer of its own");
        self.copy(from, &Tensor { shape: from.shape.clone(), pitch: from.columns(), ..to.clone() });
    }

    pub(super) fn permute(&mut self, Permute(order): &Permute, from: &Tensor, to: &Tensor) {
        self.copy_box(View::whole(from).permute(order), View::whole(to));
    }

    pub(super) fn slice(&mut self, slice: &Slice, from: &Tensor, to: &Tensor) {
        self.copy_box(View::whole(from).slice(slice), View::whole(to));
    }

    pub(super) fn pad(&mut self, pad: &Pad, from: &Tensor, to: &Tensor) {
        let inside = pad.slice(from.shape[pad.axis]);
        let filled = match pad.step {
            1 => [0..inside.range.start, inside.range.end..pad.size],
            _ => [0..pad.size, 0..0],
        };
        for range in filled.into_iter().filter(|range| !range.is_empty()) {
            self.fill_box(
                View::whole(to).slice(&Slice { axis: pad.axis, range, step: 1 }),
                pad.value,
            );
        }
        self.copy_box(View::whole(from), View::whole(to).slice(&inside));
    }

    pub(super) fn concat(&mut self, &Concat { axis }: &Concat, parts: &[Tensor], to: &Tensor) {
        let mut range = 0..0;
        for part in parts {
            range = range.end..range.end + part.shape[axis];
            let place = View::whole(to).slice(&Slice { axis, range: range.clone(), step: 1 });
            // The planner has had some parts written where they belong.
            if place.extent().region() != part.region() {
                self.copy_box(View::whole(part), place);
            }
        }
    }

    /// Between tensors of one shape and any pitches. Their types are the same, or both real.
    pub(super) fn copy(&mut self, from: &Tensor, to: &Tensor) {
        self.copy_box(View::whole(from), View::whole(to));
    }

    /// Copies, unless the two are one.
    pub(super) fn deliver(&mut self, from: &Tensor, to: &Tensor) {
        if from != to {
            self.copy(from, to);
        }
    }

    pub(super) fn fill(&mut self, to: &Tensor, value: f32) {
        self.fill_box(View::whole(to), value);
    }

    pub(super) fn add(&mut self, terms: [&Tensor; 2], to: &Tensor) {
        self.combine(Function::Add, terms.map(View::whole), View::whole(to));
    }

    /// Copies a box of `from`.
    pub(super) fn pack(&mut self, from: &Tensor, ranges: &[Range<usize>], to: &Tensor) {
        self.copy_box(View::within(from, ranges), View::whole(to));
    }

    /// Writes a box of `to`, or combines it with what is there.
    pub(super) fn unpack(
        &mut self,
        from: &Tensor,
        to: &Tensor,
        ranges: &[Range<usize>],
        combine: Option<ReduceKind>,
    ) {
        let (from, place) = (View::whole(from), View::within(to, ranges));
        match combine {
            None => self.copy_box(from, place),
            Some(ReduceKind::Sum) => self.combine(Function::Add, [place.clone(), from], place),
            Some(ReduceKind::Max) => self.combine(Function::Max, [place.clone(), from], place),
        }
    }

    fn combine(&mut self, function: Function, from: [View; 2], to: View) {
        let combined = Term::typed(function, to.extent().dtype, &[0, 1]);
        self.elementwise(Bound::storing(
            vec![Term::Input(0), Term::Input(1), combined],
            from.into(),
            to,
        ));
    }

    fn copy_box(&mut self, from: View, to: View) {
        self.elementwise(Bound::storing(vec![Term::Input(0)], vec![from], to));
    }

    fn fill_box(&mut self, to: View, value: f32) {
        let bits = match to.extent().dtype {
            DType::I32 => (value as i32).cast_unsigned(),
            _ => value.to_bits(),
        };
        self.elementwise(Bound::storing(vec![Term::Constant(bits)], Vec::new(), to));
    }
}
