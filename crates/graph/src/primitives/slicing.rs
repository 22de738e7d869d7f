//! Ops that cut, pad or join along one axis.

use std::ops::Range;

use super::elementwise::common_type;
use crate::axes::{Axes, elements};
use crate::ops::{Backward, Gradients, Inferred, Role, Rounding, Rules, require_f32};
use crate::{Expr, Graph, TensorType};

/// Evenly spaced positions of one axis.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Slice {
    /// The axis.
    pub axis: usize,
    /// The first position that is kept, and a bound on the last.
    pub range: Range<usize>,
    /// The distance between the positions.
    pub step: usize,
}

/// The reverse of a [`Slice`]: spaces its operand out along one axis, with a value around and between.
#[derive(Clone, Debug, PartialEq)]
pub struct Pad {
    /// The axis.
    pub axis: usize,
    /// The result's size along it.
    pub size: usize,
    /// Where the operand's first position goes.
    pub start: usize,
    /// The distance between the operand's positions.
    pub step: usize,
    /// What all other positions hold.
    pub value: f32,
}

/// Joins its operands along an axis.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Concat {
    /// The axis.
    pub axis: usize,
}

/// The axes of an op that needs all of `axis`, and is elementwise along the others.
pub(super) fn whole_along(axis: usize, inputs: &[&TensorType]) -> Axes {
    let mut word = elements(inputs[0].shape.len());
    word.replace_range(axis..=axis, ".");
    Axes::new(vec![&word; inputs.len()], [&word])
}

impl Rules for Slice {
    fn name(&self) -> &'static str {
        "slice"
    }

    fn infer(&self, inputs: &[&TensorType]) -> Inferred {
        let (Self { axis, range, step }, mut shape) = (self, inputs[0].shape.clone());
        match shape.get_mut(*axis) {
            _ if *step == 0 => return Err("the step must be positive".into()),
            Some(size) if range.end <= *size => *size = range.len().div_ceil(*step),
            _ => return Err(format!("axis {axis} of {shape:?} has no part {range:?}")),
        }
        Ok(vec![inputs[0].with_shape(shape)])
    }

    fn gradient(&self, node: &Backward) -> Gradients {
        let (Self { axis, range, step }, dy) = (self.clone(), node.dy());
        let size = node.inputs[0].shape()[axis];
        let pad = Pad { axis, size, start: range.start, step, value: 0.0 };
        Ok(vec![Some(dy.graph.apply(pad, &[dy]))])
    }

    fn rounding(&self) -> Rounding {
        Rounding::View
    }

    fn role(&self, _: &[&TensorType], _: &TensorType) -> Role {
        Role::View
    }

    fn flops(&self, _: &[&TensorType], _: &TensorType) -> u64 {
        0
    }

    fn axes(&self, inputs: &[&TensorType], _: &TensorType) -> Option<Axes> {
        Some(whole_along(self.axis, inputs))
    }
}

impl Pad {
    /// The part of the result that holds an operand with `count` positions.
    pub fn slice(&self, count: usize) -> Slice {
        let end = self.start + (count - 1) * self.step + 1;
        Slice { axis: self.axis, range: self.start..end, step: self.step }
    }
}

impl Rules for Pad {
    fn name(&self) -> &'static str {
        "pad"
    }

    fn infer(&self, inputs: &[&TensorType]) -> Inferred {
        require_f32(inputs)?;
        let mut shape = inputs[0].shape.clone();
        shape[self.axis] = self.size;
        Ok(vec![TensorType::f32(shape)])
    }

    fn gradient(&self, node: &Backward) -> Gradients {
        let slice = self.slice(node.inputs[0].shape()[self.axis]);
        Ok(vec![Some(node.dy().graph.apply(slice, &[node.dy()]))])
    }

    fn rounding(&self) -> Rounding {
        Rounding::Narrowest(1)
    }

    fn role(&self, _: &[&TensorType], _: &TensorType) -> Role {
        Role::Join
    }

    fn flops(&self, _: &[&TensorType], _: &TensorType) -> u64 {
        0
    }

    fn axes(&self, inputs: &[&TensorType], _: &TensorType) -> Option<Axes> {
        Some(whole_along(self.axis, inputs))
    }
}

impl Rules for Concat {
    fn name(&self) -> &'static str {
        "concat"
    }

    fn infer(&self, inputs: &[&TensorType]) -> Inferred {
        let first = inputs.first().ok_or("there is nothing to join")?;
        let mut joined = first.shape.clone();
        if self.axis >= joined.len() {
            return Err(format!("the shape {joined:?} has no axis {}", self.axis));
        }
        for TensorType { shape, .. } in &inputs[1..] {
            let agrees = |axis: usize| axis == self.axis || shape[axis] == joined[axis];
            if shape.len() != joined.len() || !(0..shape.len()).all(agrees) {
                let first = &first.shape;
                return Err(format!("{first:?} and {shape:?} differ outside axis {}", self.axis));
            }
            joined[self.axis] += shape[self.axis];
        }
        Ok(vec![first.with_shape(joined)])
    }

    fn gradient(&self, node: &Backward) -> Gradients {
        let mut end = 0;
        let parts = node.inputs.iter().enumerate().map(|(index, part)| {
            let start = end;
            end += part.shape()[self.axis];
            node.input(index, || node.dy().slice(self.axis, start..end))
        });
        Ok(parts.collect())
    }

    fn rounding(&self) -> Rounding {
        Rounding::Widest(Rounding::ALL)
    }

    fn role(&self, _: &[&TensorType], _: &TensorType) -> Role {
        Role::Join
    }

    fn flops(&self, _: &[&TensorType], _: &TensorType) -> u64 {
        0
    }

    fn axes(&self, inputs: &[&TensorType], _: &TensorType) -> Option<Axes> {
        Some(whole_along(self.axis, inputs))
    }
}

impl Graph {
    /// Joins `parts` along `axis`. Images are joined by channel along axis 3.
    pub fn concat(&self, parts: &[Expr], axis: usize) -> Expr {
        let given: Vec<_> = parts.iter().collect();
        match parts {
            [only] if axis < only.shape().len() => only.clone(),
            _ if parts.iter().all(|part| part.dtype() == parts[0].dtype()) => {
                self.apply(Concat { axis }, &given)
            }
            _ => {
                let dtype = common_type(&given);
                self.concat(&parts.iter().map(|part| part.cast(dtype)).collect::<Vec<_>>(), axis)
            }
        }
    }

    /// Joins `parts` of one shape along a new axis.
    pub fn stack(&self, parts: &[Expr], axis: usize) -> Expr {
        self.concat(&parts.iter().map(|part| part.unsqueeze(axis)).collect::<Vec<_>>(), axis)
    }
}

impl Expr {
    /// The positions `range` of `axis`.
    pub fn slice(&self, axis: usize, range: Range<usize>) -> Expr {
        self.slice_by(axis, range, 1)
    }

    /// Every `step`th of the positions `range` of `axis`, from the first on.
    pub fn slice_by(&self, axis: usize, range: Range<usize>, step: usize) -> Expr {
        // A step past the end changes nothing, and could overflow a stride.
        let step = step.min(range.len().max(1));
        self.graph.apply(Slice { axis, range, step }, &[self])
    }

    /// Adds `before` and `after` positions at the two ends of `axis`, which hold `value`.
    pub fn pad(&self, axis: usize, [before, after]: [usize; 2], value: f32) -> Expr {
        let Some(count) = self.size("pad", axis) else { return self.graph.placeholder() };
        let size = count.saturating_add(before).saturating_add(after);
        if size == count {
            return self.clone();
        }
        if self.dtype().is_real() {
            return self
                .graph
                .apply_real(Pad { axis, size, start: before, step: 1, value }, &[self]);
        }
        let margin = |size: usize| {
            let mut shape = self.shape();
            shape[axis] = size;
            (size > 0).then(|| self.graph.scalar(value).cast(self.dtype()).broadcast_to(shape))
        };
        let parts = [margin(before), Some(self.clone()), margin(after)];
        self.graph.concat(&parts.into_iter().flatten().collect::<Vec<_>>(), axis)
    }
}
