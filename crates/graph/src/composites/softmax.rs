//! Softmax and its logarithm. Their parts fuse into one row formula, so they need no kernel.

use crate::axes::{Axes, elements};
use crate::ops::{Backward, Composite, Gradients, Inferred, Role, Rounding, Rules, require_f32};
use crate::{Expr, TensorType};

/// `eˣ / Σ eˣ` along one axis. Its gradient keeps nothing but the result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Softmax {
    /// The axis.
    pub axis: usize,
    /// Whether the result is the logarithm of that.
    pub log: bool,
}

impl Softmax {
    /// The total along the axis, which stays with size 1.
    fn total(&self, x: &Expr) -> Expr {
        x.sum_over(&[self.axis]).unsqueeze(self.axis)
    }
}

impl Rules for Softmax {
    fn name(&self) -> &'static str {
        if self.log { "log softmax" } else { "softmax" }
    }

    fn infer(&self, inputs: &[&TensorType]) -> Inferred {
        require_f32(inputs)?;
        match self.axis < inputs[0].shape.len() {
            true => Ok(vec![inputs[0].clone()]),
            false => Err(format!("the shape {:?} has no axis {}", inputs[0].shape, self.axis)),
        }
    }

    fn gradient(&self, node: &Backward) -> Gradients {
        let (y, dy) = (&node.outputs[0], node.dy());
        Ok(vec![Some(match self.log {
            true => dy - y.exp() * self.total(dy),
            false => y * (dy - self.total(&(dy * y))),
        })])
    }

    fn rounding(&self) -> Rounding {
        Rounding::Narrowest(1)
    }

    fn role(&self, _: &[&TensorType], _: &TensorType) -> Role {
        Role::Plain
    }

    fn flops(&self, _: &[&TensorType], _: &TensorType) -> u64 {
        0
    }

    fn axes(&self, _: &[&TensorType], result: &TensorType) -> Option<Axes> {
        let mut word = elements(result.shape.len());
        word.replace_range(self.axis..=self.axis, ".");
        Some(Axes::new([&word], [&word]))
    }
}

impl Composite for Softmax {
    fn decompose(&self, inputs: &[Expr]) -> Vec<Expr> {
        let shifted = inputs[0].below_maximum(self.axis);
        let exponentials = shifted.exp();
        let total = self.total(&exponentials);
        vec![if self.log { shifted - total.log() } else { exponentials / total }]
    }

    fn stays_whole(&self) -> bool {
        true
    }
}

impl Expr {
    /// Probabilities over the last axis.
    pub fn softmax(&self) -> Expr {
        self.softmax_along(self.last_axis())
    }

    /// The logarithm of the softmax over the last axis.
    pub fn log_softmax(&self) -> Expr {
        self.log_softmax_along(self.last_axis())
    }

    /// Probabilities over `axis`.
    pub fn softmax_along(&self, axis: usize) -> Expr {
        self.graph.apply_real(Softmax { axis, log: false }, &[self])
    }

    /// The logarithm of the softmax over `axis`.
    pub fn log_softmax_along(&self, axis: usize) -> Expr {
        self.graph.apply_real(Softmax { axis, log: true }, &[self])
    }

    /// Softmax ignores a shift along its axis, so no gradient needs to flow through the maximum.
    pub(super) fn below_maximum(&self, axis: usize) -> Expr {
        self - self.detach().max_over(&[axis]).unsqueeze(axis)
    }
}
