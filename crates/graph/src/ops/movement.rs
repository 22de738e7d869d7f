//! Ops that move elements and compute nothing.

use std::ops::Range;

use super::elementwise::{broadcast_shapes, broadcasting};
use super::source::fills;
use super::{Inferred, Op, Rules, require_real};
use crate::autodiff::{Backward, Gradients};
use crate::axes::{Axes, Part, elements};
use crate::{Expr, Graph, TensorType};

/// The same elements in the same order, in this shape.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reshape(pub Vec<usize>);

/// Repeats elements to fill this shape.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Broadcast(pub Vec<usize>);

/// Reorders axes: axis `i` of the result is axis `self.0[i]` of the operand.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Permute(pub Vec<usize>);

/// A part of one axis.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Slice {
    /// The axis.
    pub axis: usize,
    /// The positions that are kept.
    pub range: Range<usize>,
}

/// Joins its operands along an axis.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Concat {
    /// The axis.
    pub axis: usize,
}

fn whole_along(axis: usize, inputs: &[&TensorType]) -> Axes {
    let mut word = elements(inputs[0].shape.len());
    word.replace_range(axis..=axis, ".");
    Axes::new(vec![&word; inputs.len()], [&word])
}

/// It has no axes of its own: its result lies wherever its operand does.
impl Rules for Reshape {
    fn name(&self) -> &'static str {
        "reshape"
    }

    fn infer(&self, inputs: &[&TensorType]) -> Inferred {
        if !fills(&self.0, inputs[0].elements()) {
            return Err(format!("{:?} and {:?} differ in size", inputs[0].shape, self.0));
        }
        Ok(vec![TensorType { shape: self.0.clone(), dtype: inputs[0].dtype }])
    }

    fn gradient(&self, node: &Backward) -> Gradients {
        Ok(vec![Some(node.dy().reshape(node.inputs[0].shape()))])
    }

    fn for_part(&self, part: Part) -> Option<Op> {
        Some(Self(part.shape.into()).into())
    }
}

impl Rules for Broadcast {
    fn name(&self) -> &'static str {
        "broadcast"
    }

    fn infer(&self, inputs: &[&TensorType]) -> Inferred {
        if broadcast_shapes(&inputs[0].shape, &self.0)? != self.0 {
            return Err(format!("{:?} does not stretch to {:?}", inputs[0].shape, self.0));
        }
        Ok(vec![TensorType::f32(&self.0[..])])
    }

    fn gradient(&self, node: &Backward) -> Gradients {
        Ok(vec![Some(node.dy().sum_to(&node.inputs[0].shape()))])
    }

    fn axes(&self, inputs: &[&TensorType], result: &TensorType) -> Option<Axes> {
        Some(broadcasting(inputs, result))
    }

    fn for_part(&self, part: Part) -> Option<Op> {
        Some(Self(part.shape.into()).into())
    }
}

impl Rules for Permute {
    fn name(&self) -> &'static str {
        "permute"
    }

    fn infer(&self, inputs: &[&TensorType]) -> Inferred {
        require_real(inputs)?;
        let shape = &inputs[0].shape;
        if self.0.len() != shape.len() || (0..shape.len()).any(|axis| !self.0.contains(&axis)) {
            return Err(format!("{:?} is not an order of the axes of {shape:?}", self.0));
        }
        Ok(vec![TensorType::f32(self.0.iter().map(|&axis| shape[axis]).collect::<Vec<_>>())])
    }

    fn gradient(&self, node: &Backward) -> Gradients {
        let mut inverse = vec![0; self.0.len()];
        self.0.iter().enumerate().for_each(|(to, &from)| inverse[from] = to);
        Ok(vec![Some(node.dy().permute(inverse))])
    }

    fn axes(&self, _: &[&TensorType], _: &TensorType) -> Option<Axes> {
        let from = elements(self.0.len());
        let to = self.0.iter().map(|&axis| &from[axis..=axis]).collect();
        Some(Axes::new([from], [to]))
    }
}

impl Rules for Slice {
    fn name(&self) -> &'static str {
        "slice"
    }

    fn infer(&self, inputs: &[&TensorType]) -> Inferred {
        require_real(inputs)?;
        let mut shape = inputs[0].shape.clone();
        match shape.get_mut(self.axis) {
            Some(size) if self.range.end <= *size => *size = self.range.len(),
            _ => {
                return Err(format!(
                    "axis {} of {shape:?} has no part {:?}",
                    self.axis, self.range
                ));
            }
        }
        Ok(vec![TensorType::f32(shape)])
    }

    fn gradient(&self, node: &Backward) -> Gradients {
        let (graph, shape) = (node.dy().graph(), node.inputs[0].shape());
        let zeros = |size: usize| {
            let mut shape = shape.clone();
            shape[self.axis] = size;
            (size > 0).then(|| graph.scalar(0.0).broadcast_to(shape))
        };
        let after = shape[self.axis] - self.range.end;
        let parts = [zeros(self.range.start), Some(node.dy().clone()), zeros(after)];
        Ok(vec![Some(graph.concat(&parts.into_iter().flatten().collect::<Vec<_>>(), self.axis))])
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
        require_real(inputs)?;
        let mut joined = inputs.first().ok_or("there is nothing to join")?.shape.clone();
        if self.axis >= joined.len() {
            return Err(format!("the shape {joined:?} has no axis {}", self.axis));
        }
        for TensorType { shape, .. } in &inputs[1..] {
            let agrees = |axis: usize| axis == self.axis || shape[axis] == joined[axis];
            if shape.len() != joined.len() || !(0..shape.len()).all(agrees) {
                let first = &inputs[0].shape;
                return Err(format!("{first:?} and {shape:?} differ outside axis {}", self.axis));
            }
            joined[self.axis] += shape[self.axis];
        }
        Ok(vec![TensorType::f32(joined)])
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

    fn axes(&self, inputs: &[&TensorType], _: &TensorType) -> Option<Axes> {
        Some(whole_along(self.axis, inputs))
    }
}

impl Graph {
    /// Joins `parts` along `axis`. Images are joined by channel along axis 3.
    pub fn concat(&self, parts: &[Expr], axis: usize) -> Expr {
        match parts {
            [only] if axis < only.shape().len() => only.clone(),
            _ => self.apply(Concat { axis }, &parts.iter().collect::<Vec<_>>()),
        }
    }
}

impl Expr {
    /// The same elements in another shape.
    pub fn reshape(&self, shape: impl Into<Vec<usize>>) -> Expr {
        let shape = shape.into();
        if shape == self.shape() { self.clone() } else { self.graph.apply(Reshape(shape), &[self]) }
    }

    /// Repeats the elements to fill `shape`, by NumPy's rules.
    pub fn broadcast_to(&self, shape: impl Into<Vec<usize>>) -> Expr {
        let shape = shape.into();
        if shape == self.shape() {
            self.clone()
        } else {
            self.graph.apply(Broadcast(shape), &[self])
        }
    }

    /// Reorders the axes: axis `i` of the result is axis `order[i]` of this expression.
    pub fn permute(&self, order: impl Into<Vec<usize>>) -> Expr {
        self.graph.apply(Permute(order.into()), &[self])
    }

    /// Swaps the last two axes.
    pub fn transpose(&self) -> Expr {
        let rank = self.shape().len().max(2);
        let mut order: Vec<_> = (0..rank).collect();
        order.swap(rank - 2, rank - 1);
        self.permute(order)
    }

    /// The positions `range` of `axis`.
    pub fn slice(&self, axis: usize, range: Range<usize>) -> Expr {
        self.graph.apply(Slice { axis, range }, &[self])
    }

    /// One row for each sample. Images are flattened channel by channel, as in PyTorch, so that
    /// its linear layers' weights fit.
    pub fn flatten(&self) -> Expr {
        let shape = self.shape();
        let samples = shape.first().copied().unwrap_or(1);
        let ordered = match shape[..] {
            [_, h, w, c] if h * w > 1 && c > 1 => self.permute([0, 3, 1, 2]),
            _ => self.clone(),
        };
        ordered.reshape([samples, self.elements() / samples])
    }
}
