//! Batch normalisation (Ioffe and Szegedy, 2015), as two ops with a gradient each: the statistics,
//! and their use.
//!
//! All that passes between the two is a vector per channel, so frozen statistics, or statistics
//! over several workers, need no other op.

use super::layer_norm::check_norm;
use crate::axes::{Axes, Combine, elements};
use crate::ops::{
    Backward, Composite, Gradients, Inferred, Role, Rounding, Rules, no_gradient, require_f32,
};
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
        require_f32(inputs)?;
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

    fn rounding(&self) -> Rounding {
        Rounding::Wide(1)
    }

    fn role(&self, _: &[&TensorType], _: &TensorType) -> Role {
        Role::Statistics
    }

    fn flops(&self, _: &[&TensorType], _: &TensorType) -> u64 {
        0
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
        check_norm(inputs, 0.0)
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

    fn rounding(&self) -> Rounding {
        Rounding::Narrowest(1)
    }

    fn role(&self, _: &[&TensorType], _: &TensorType) -> Role {
        Role::ChannelNorm
    }

    fn flops(&self, _: &[&TensorType], _: &TensorType) -> u64 {
        0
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

    fn gradient(&self, _: &Backward) -> Gradients {
        no_gradient()
    }

    fn rounding(&self) -> Rounding {
        Rounding::Wide(2)
    }

    fn role(&self, _: &[&TensorType], _: &TensorType) -> Role {
        Role::ChannelNorm
    }

    fn flops(&self, _: &[&TensorType], _: &TensorType) -> u64 {
        0
    }

    fn axes(&self, inputs: &[&TensorType], _: &TensorType) -> Option<Axes> {
        let x = &elements(inputs[0].shape.len())[..];
        Some(Axes::new([x, x, "c"], ["c", "c"]))
    }
}

/// Each channel's total.
fn channel_sums(x: &Expr) -> Expr {
    x.sum_over(&(0..x.last_axis()).collect::<Vec<_>>()).reshape([x.channels()])
}

impl Composite for Moments {
    fn decompose(&self, inputs: &[Expr]) -> Vec<Expr> {
        let x = &inputs[0];
        let count = (x.elements() / x.channels()) as f32;
        let mean = channel_sums(x) / count;
        let variance = channel_sums(&(x - &mean).square()) / count;
        vec![mean, variance]
    }

    fn stays_whole(&self) -> bool {
        true
    }
}

impl Composite for Normalize {
    fn decompose(&self, inputs: &[Expr]) -> Vec<Expr> {
        vec![(&inputs[0] - &inputs[1]) * &inputs[2] + &inputs[3]]
    }

    fn stays_whole(&self) -> bool {
        true
    }
}

impl Composite for CenteredSums {
    fn decompose(&self, inputs: &[Expr]) -> Vec<Expr> {
        let (dy, x, mean) = (&inputs[0], &inputs[1], &inputs[2]);
        vec![channel_sums(dy), channel_sums(&(dy * (x - mean)))]
    }

    fn stays_whole(&self) -> bool {
        true
    }
}

impl Expr {
    /// The mean and the biased variance of each channel (the last axis), over all other axes.
    pub fn moments(&self) -> (Expr, Expr) {
        self.graph.apply_many(Moments, &[&self.real()]).into()
    }

    /// `(self − mean) · scale + shift`, with one value of each for each channel. Batch norm's
    /// `scale` is its weight over the standard deviation.
    pub fn normalize(&self, mean: &Expr, scale: &Expr, shift: &Expr) -> Expr {
        self.graph.apply_real(Normalize, &[self, mean, scale, shift])
    }
}
