//! Batch normalisation, as two ops with a gradient each: the statistics, and their use.
//!
//! All that passes between the two is a vector per channel, so frozen statistics, or statistics
//! over several workers, need no other op.

use super::{Concat, Inferred, Op, Rules, require_real};
use crate::autodiff::{Backward, Gradients};
use crate::axes::{Axes, Combine, elements};
use crate::{Expr, TensorType};

/// The mean and the biased variance of each channel (the last axis).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Moments;

/// `(x − mean) · scale + shift`, where the last three have one value for each channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Normalize;

/// From `dy`, `x` and `mean`, each channel's `Σ dy` and `Σ dy · (x − mean)`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CenteredSums;

fn two_per_channel(x: &TensorType) -> Inferred {
    Ok(vec![TensorType::f32([x.columns()]); 2])
}

impl Rules for Moments {
    fn name(&self) -> &'static str {
        "moments"
    }

    fn infer(&self, inputs: &[&TensorType]) -> Inferred {
        require_real(inputs)?;
        two_per_channel(inputs[0])
    }

    fn gradient(&self, node: &Backward) -> Gradients {
        let (x, mean) = (&node.inputs[0], &node.outputs[0]);
        let count = (x.elements() / x.channels()) as f32;
        let [for_mean, for_variance] = [0, 1].map(|output| {
            let zeros = || x.graph.scalar(0.0).broadcast_to(mean.shape());
            node.gradients[output].clone().unwrap_or_else(zeros)
        });
        Ok(vec![Some(x.normalize(mean, &(for_variance * (2.0 / count)), &(for_mean / count)))])
    }

    fn axes(&self, inputs: &[&TensorType], _: &TensorType) -> Option<Axes> {
        let x = &elements(inputs[0].shape.len())[..];
        (!x.is_empty()).then(|| Axes { combine: Combine::Moments, ..Axes::new([x], ["c", "c"]) })
    }
}

impl Rules for Normalize {
    fn name(&self) -> &'static str {
        "normalize"
    }

    fn infer(&self, inputs: &[&TensorType]) -> Inferred {
        require_real(inputs)?;
        let x = inputs[0];
        match inputs[1..].iter().find(|vector| vector.shape != [x.columns()]) {
            Some(other) => {
                Err(format!("{:?} is not one value per channel of {:?}", other.shape, x.shape))
            }
            None if x.shape.is_empty() => Err("a scalar has no channels".into()),
            None => Ok(vec![x.clone()]),
        }
    }

    fn gradient(&self, node: &Backward) -> Gradients {
        let (x, mean, scale, dy) = (&node.inputs[0], &node.inputs[1], &node.inputs[2], node.dy());
        let [sum, centered_sum] = dy.graph.apply_many(CenteredSums, &[dy, x, mean]);
        Ok(vec![
            node.input(0, || dy * scale),
            node.input(1, || -(&sum * scale)),
            node.input(2, || centered_sum),
            node.input(3, || sum),
        ])
    }

    fn axes(&self, _: &[&TensorType], result: &TensorType) -> Option<Axes> {
        let x = &elements(result.shape.len())[..];
        Some(Axes::new([x, "c", "c", "c"], [x]))
    }
}

impl Rules for CenteredSums {
    fn name(&self) -> &'static str {
        "centered sums"
    }

    fn infer(&self, inputs: &[&TensorType]) -> Inferred {
        two_per_channel(inputs[0])
    }

    fn axes(&self, inputs: &[&TensorType], _: &TensorType) -> Option<Axes> {
        let x = &elements(inputs[0].shape.len())[..];
        Some(Axes::new([x, x, "c"], ["c", "c"]))
    }
}

impl Expr {
    /// The mean and the biased variance of each channel (the last axis), over all other axes.
    pub fn moments(&self) -> (Expr, Expr) {
        let known = self.id.and_then(|id| self.graph.0.borrow().moments.get(&id).copied());
        let [mean, variance] =
            known.map_or_else(|| self.new_moments(), |ids| ids.map(|id| self.graph.expr(id)));
        if let (Some(id), Some(mean), Some(variance)) = (self.id, mean.id, variance.id) {
            self.graph.0.borrow_mut().moments.insert(id, [mean, variance]);
        }
        (mean, variance)
    }

    /// `(self − mean) · scale + shift`, with one value of each for each channel. Batch norm's
    /// `scale` is its weight over the standard deviation.
    pub fn normalize(&self, mean: &Expr, scale: &Expr, shift: &Expr) -> Expr {
        self.graph.apply(Normalize, &[self, mean, scale, shift])
    }

    /// Channels that were joined keep their own moments. A dense block, which normalises the same
    /// channels in layer after layer, then sums them once, and differentiates the sums once.
    fn new_moments(&self) -> [Expr; 2] {
        let by_channel = Op::Concat(Concat { axis: self.shape().len().saturating_sub(1) });
        let Some(node) = self.producer().filter(|node| node.op == by_channel) else {
            return self.graph.apply_many(Moments, &[self]);
        };
        self.bypass();
        let parts = node.inputs.iter().map(|&part| self.graph.expr(part).moments());
        let (means, variances): (Vec<_>, Vec<_>) = parts.unzip();
        [self.graph.concat(&means, 0), self.graph.concat(&variances, 0)]
    }
}
