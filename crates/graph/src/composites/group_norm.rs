//! Group normalisation: Wu and He (2018).

use super::layer_norm::check_norm;
use crate::axes::Axes;
use crate::ops::{Backward, Composite, Gradients, Inferred, Role, Rounding, Rules};
use crate::{Expr, TensorType};

/// From `x [n, .., c]`, a weight and a bias: `(x − mean) / √(variance + ε) · weight + bias`, with the mean and
/// the biased variance of each sample's runs of `c / groups` channels, over all positions.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct GroupNorm {
    /// The number of runs.
    pub groups: usize,
    /// Added to the variance.
    pub epsilon: f32,
}

impl GroupNorm {
    /// The mean of each channel's group, as `[n, 1.., c]`. Only its first sum reads a whole image.
    fn mean(&self, x: &Expr) -> Expr {
        let (mut shape, last) = (x.shape(), x.last_axis());
        let by_group = [shape[0], self.groups, x.channels() / self.groups];
        let sums = x.sum_over(&(1..last).collect::<Vec<_>>()).reshape(by_group).sum_last();
        let count = x.elements() / sums.elements();
        shape[1..last].fill(1);
        (sums / count as f32).unsqueeze_last().broadcast_to(by_group).reshape(shape)
    }
}

impl Rules for GroupNorm {
    fn name(&self) -> &'static str {
        "group norm"
    }

    fn infer(&self, inputs: &[&TensorType]) -> Inferred {
        let (x, groups) = (inputs[0], self.groups);
        if x.shape.len() < 2 || !x.columns().is_multiple_of(groups) {
            return Err(format!(
                "{:?} is not [n, .., c] with {groups} equal groups of channels",
                x.shape
            ));
        }
        check_norm(inputs, self.epsilon)
    }

    fn gradient(&self, node: &Backward) -> Gradients {
        node.through_decomposition(self)
    }

    fn rounding(&self) -> Rounding {
        Rounding::Narrowest(1)
    }

    fn role(&self, _: &[&TensorType], _: &TensorType) -> Role {
        Role::SampleNorm
    }

    fn flops(&self, _: &[&TensorType], _: &TensorType) -> u64 {
        0
    }

    fn axes(&self, _: &[&TensorType], _: &TensorType) -> Option<Axes> {
        None
    }
}

impl Composite for GroupNorm {
    fn decompose(&self, inputs: &[Expr]) -> Vec<Expr> {
        let (x, weight, bias) = (&inputs[0], &inputs[1], &inputs[2]);
        // The variance is flat in the mean, and the rest of the mean's gradient goes through the small tensor
        // `mean − center`, which is zero. So the backward pass sums two images, where it would sum three.
        let mean = self.mean(x);
        let center = mean.detach();
        let (centered, offset) = (x - &center, mean - center);
        // With the second term this is the variance for any center, as second derivatives need.
        let variance = self.mean(&centered.square()) - offset.square();
        let scale = (variance + self.epsilon).rsqrt() * weight;
        let shift = bias - offset * &scale;
        vec![centered * scale + shift]
    }

    fn stays_whole(&self) -> bool {
        false
    }
}

impl Expr {
    /// Divides the channels (the last axis) into `groups` runs, gives each a mean of 0 and a variance of 1 within
    /// each sample (the first axis), and then applies any weight and bias for each channel. `epsilon` is added
    /// to the variance. With a group for each channel it is instance norm.
    pub fn group_norm(
        &self,
        groups: usize,
        weight: Option<&Expr>,
        bias: Option<&Expr>,
        epsilon: f32,
    ) -> Expr {
        let operands = [self, &self.per_channel(weight, 1.0), &self.per_channel(bias, 0.0)];
        self.graph.apply_real(GroupNorm { groups, epsilon }, &operands)
    }
}
