use std::ops::Range;

use crate::axes::{Axes, Combine, elements};
use crate::ops::{Backward, Gradients, Inferred, Role, Rounding, Rules};
use crate::{DType, Expr, TensorType};

/// How a [`Reduce`] combines elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ReduceKind {
    /// Their total.
    Sum,
    /// The largest, or NaN if any is.
    Max,
}

impl ReduceKind {
    /// The value that changes no result.
    pub fn neutral(self) -> f32 {
        match self {
            Self::Sum => 0.0,
            Self::Max => f32::NEG_INFINITY,
        }
    }
}

/// Combines real elements along neighbouring axes, which the result lacks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reduce {
    /// How they combine.
    pub kind: ReduceKind,
    /// The axes.
    pub axes: Range<usize>,
}

impl Rules for Reduce {
    fn name(&self) -> &'static str {
        match self.kind {
            ReduceKind::Sum => "sum",
            ReduceKind::Max => "max",
        }
    }

    fn infer(&self, inputs: &[&TensorType]) -> Inferred {
        let mut shape = inputs[0].shape.clone();
        shape.drain(self.axes.clone());
        Ok(vec![TensorType::f32(shape)])
    }

    fn gradient(&self, node: &Backward) -> Gradients {
        let x = &node.inputs[0];
        let mut kept = x.shape();
        kept[self.axes.clone()].fill(1);
        Ok(vec![Some(match self.kind {
            ReduceKind::Sum => node.dy().reshape(kept).broadcast_to(x.shape()),
            ReduceKind::Max => {
                // Ties share the gradient, as in PyTorch's `amax`.
                let winners = x.equal(&node.outputs[0].reshape(&kept[..]));
                let count = winners.sum_over(&self.axes.clone().collect::<Vec<_>>());
                winners * (node.dy() / count).reshape(kept)
            }
        })])
    }

    fn rounding(&self) -> Rounding {
        Rounding::Wide(1)
    }

    fn role(&self, _: &[&TensorType], _: &TensorType) -> Role {
        Role::Plain
    }

    fn flops(&self, _: &[&TensorType], _: &TensorType) -> u64 {
        0
    }

    fn axes(&self, inputs: &[&TensorType], _: &TensorType) -> Option<Axes> {
        let from = elements(inputs[0].shape.len());
        let to = [&from[..self.axes.start], &from[self.axes.end..]].concat();
        Some(Axes { combine: Combine::Reduce(self.kind), ..Axes::new([from], [to]) })
    }
}

impl Expr {
    /// The total of all elements. Like every reduction but `argmax`, it is real whatever they are.
    pub fn sum(&self) -> Expr {
        self.sum_over(&(0..self.shape().len()).collect::<Vec<_>>())
    }

    /// The average of all elements.
    pub fn mean(&self) -> Expr {
        self.sum() / self.elements() as f32
    }

    /// The total of all elements' squares. The squares of a matrix are never stored: its moments
    /// give their total, and those are summed while it is being computed.
    pub fn sum_of_squares(&self) -> Expr {
        let rows = self.elements() / self.channels();
        if rows == 1 {
            return self.real().square().sum();
        }
        let (mean, variance) = self.moments();
        ((variance + mean.square()) * rows as f32).sum()
    }

    /// Totals along `axes`, which the result lacks.
    pub fn sum_over(&self, axes: &[usize]) -> Expr {
        self.reduce(ReduceKind::Sum, axes)
    }

    /// Averages along `axes`, which the result lacks.
    pub fn mean_over(&self, axes: &[usize]) -> Expr {
        let sums = self.sum_over(axes);
        &sums / (self.elements() / sums.elements()) as f32
    }

    /// The largest elements along `axes`, which the result lacks.
    pub fn max_over(&self, axes: &[usize]) -> Expr {
        self.reduce(ReduceKind::Max, axes)
    }

    /// The smallest elements along `axes`, which the result lacks.
    pub fn min_over(&self, axes: &[usize]) -> Expr {
        -(-self.real()).max_over(axes)
    }

    /// The position of the largest element along `axis`, which the result lacks. Of equal ones it is
    /// the first, and NaN counts as the largest.
    pub fn argmax(&self, axis: usize) -> Expr {
        let Some(size) = self.size("argmax", axis) else { return self.graph.placeholder() };
        let x = self.real().detach();
        let wins = x.equal(&x.max_over(&[axis]).unsqueeze(axis)) | x.not_equal(&x);
        let mut along = vec![1; x.shape().len().saturating_sub(axis + 1)];
        along.insert(0, size);
        let positions = self.graph.arange(size).reshape(along).real();
        wins.select(&positions, &self.graph.scalar(size as f32)).min_over(&[axis]).cast(DType::I32)
    }

    /// As [`argmax`](Self::argmax), for the smallest element.
    pub fn argmin(&self, axis: usize) -> Expr {
        (-self.real()).argmax(axis)
    }

    /// Undoes a broadcast from `shape`.
    pub(crate) fn sum_to(&self, shape: &[usize]) -> Expr {
        let own = self.shape();
        let added = own.len().saturating_sub(shape.len());
        let stretched = |&axis: &usize| axis < added || shape[axis - added] != own[axis];
        self.sum_over(&(0..own.len()).filter(stretched).collect::<Vec<_>>()).reshape(shape)
    }

    fn reduce(&self, kind: ReduceKind, axes: &[usize]) -> Expr {
        let (shape, mut sorted) = (self.shape(), axes.to_vec());
        sorted.sort_unstable();
        sorted.dedup();
        if sorted.len() != axes.len() || sorted.last().is_some_and(|&last| last >= shape.len()) {
            let cause = format!("{axes:?} are not distinct axes of the shape {shape:?}");
            return self.graph.fail(Reduce { kind, axes: 0..0 }.name(), cause);
        }
        // From the back, so that earlier axes keep their numbers.
        sorted.chunk_by(|a, b| a + 1 == *b).rev().fold(self.real(), |x, run| {
            self.graph.apply(Reduce { kind, axes: run[0]..run[0] + run.len() }, &[&x])
        })
    }
}
