//! Ops that keep all elements, and compute nothing.

use super::elementwise::{broadcast_shapes, broadcasting};
use super::source::fills;
use crate::axes::{Axes, Part, elements};
use crate::ops::{Backward, Gradients, Inferred, Linearity, Op, Role, Rounding, Rules};
use crate::{Expr, TensorType};

/// The same elements in the same order, in this shape.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reshape(pub Vec<usize>);

/// Repeats elements to fill this shape.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Broadcast(pub Vec<usize>);

/// Reorders axes: axis `i` of the result is axis `self.0[i]` of the operand.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Permute(pub Vec<usize>);

impl Permute {
    /// The order that undoes this one.
    pub fn inverse(&self) -> Vec<usize> {
        let mut inverse = vec![0; self.0.len()];
        self.0.iter().enumerate().for_each(|(to, &from)| inverse[from] = to);
        inverse
    }
}

impl Rules for Reshape {
    fn name(&self) -> &'static str {
        "reshape"
    }

    fn infer(&self, inputs: &[&TensorType]) -> Inferred {
        if !fills(&self.0, inputs[0].elements()) {
            return Err(format!("{:?} and {:?} differ in size", inputs[0].shape, self.0));
        }
        Ok(vec![inputs[0].with_shape(&self.0[..])])
    }

    fn gradient(&self, node: &Backward) -> Gradients {
        Ok(vec![Some(node.dy().reshape(node.inputs[0].shape()))])
    }

    fn rounding(&self) -> Rounding {
        Rounding::View
    }

    fn role(&self, _: &[&TensorType], _: &TensorType) -> Role {
        Role::Reshape
    }

    fn flops(&self, _: &[&TensorType], _: &TensorType) -> u64 {
        0
    }

    /// Its result lies wherever its operand does.
    fn axes(&self, _: &[&TensorType], _: &TensorType) -> Option<Axes> {
        None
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
        Ok(vec![inputs[0].with_shape(&self.0[..])])
    }

    fn gradient(&self, node: &Backward) -> Gradients {
        Ok(vec![Some(node.dy().sum_to(&node.inputs[0].shape()))])
    }

    fn rounding(&self) -> Rounding {
        Rounding::Narrowest(1)
    }

    fn role(&self, _: &[&TensorType], _: &TensorType) -> Role {
        Role::Elementwise(Linearity::None)
    }

    fn flops(&self, _: &[&TensorType], _: &TensorType) -> u64 {
        0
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
        let shape = &inputs[0].shape;
        if self.0.len() != shape.len() || (0..shape.len()).any(|axis| !self.0.contains(&axis)) {
            return Err(format!("{:?} is not an order of the axes of {shape:?}", self.0));
        }
        Ok(vec![inputs[0].with_shape(self.0.iter().map(|&axis| shape[axis]).collect::<Vec<_>>())])
    }

    fn gradient(&self, node: &Backward) -> Gradients {
        Ok(vec![Some(node.dy().permute(self.inverse()))])
    }

    fn rounding(&self) -> Rounding {
        Rounding::Narrowest(1)
    }

    fn role(&self, _: &[&TensorType], _: &TensorType) -> Role {
        Role::Reorder
    }

    fn flops(&self, _: &[&TensorType], _: &TensorType) -> u64 {
        0
    }

    fn axes(&self, _: &[&TensorType], _: &TensorType) -> Option<Axes> {
        let from = elements(self.0.len());
        let to = self.0.iter().map(|&axis| &from[axis..=axis]).collect();
        Some(Axes::new([from], [to]))
    }
}

impl Expr {
    /// The same elements in another shape.
    pub fn reshape(&self, shape: impl Into<Vec<usize>>) -> Expr {
        let shape = shape.into();
        if shape == self.shape() { self.clone() } else { self.graph.apply(Reshape(shape), &[self]) }
    }

    /// Inserts an axis of size 1, which becomes axis number `axis`.
    pub fn unsqueeze(&self, axis: usize) -> Expr {
        let mut shape = self.shape();
        if axis > shape.len() {
            return self.graph.fail("unsqueeze", format!("{shape:?} has no place for axis {axis}"));
        }
        shape.insert(axis, 1);
        self.reshape(shape)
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

    /// Swaps two axes.
    pub fn swap_axes(&self, first: usize, second: usize) -> Expr {
        let mut order: Vec<_> = (0..self.shape().len()).collect();
        if self.size("transpose", first.max(second)).is_none() {
            return self.graph.placeholder();
        }
        order.swap(first, second);
        if first == second { self.clone() } else { self.permute(order) }
    }

    /// Swaps the last two axes.
    pub fn transpose(&self) -> Expr {
        let rank = self.shape().len().max(2);
        self.swap_axes(rank - 2, rank - 1)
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
