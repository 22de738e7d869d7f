//! Layer normalisation: Ba, Kiros and Hinton (2016).

use crate::autodiff::pull_back;
use crate::axes::{Axes, rows};
use crate::ops::{
    Backward, Composite, Gradients, Inferred, Role, Rounding, Rules, no_gradient, require_f32,
};
use crate::{Expr, TensorType};

/// From `x`, a weight and a bias: `(x − mean) / √(variance + ε) · weight + bias`, with the mean and
/// the biased variance of each row (the last axis).
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LayerNorm {
    /// Added to the variance.
    pub epsilon: f32,
}

/// From `dy`, `x` and the weight, the gradients for `x`, the weight and the bias. It computes each
/// row's statistics again.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LayerNormGradient {
    /// As in the forward op.
    pub epsilon: f32,
}

impl Rules for LayerNorm {
    fn name(&self) -> &'static str {
        "layer norm"
    }

    fn infer(&self, inputs: &[&TensorType]) -> Inferred {
        require_f32(inputs)?;
        let x = inputs[0];
        if !(0.0..f32::INFINITY).contains(&self.epsilon) {
            return Err(format!("epsilon must be at least 0 and finite, not {}", self.epsilon));
        }
        match inputs[1..].iter().find(|vector| vector.shape != [x.columns()]) {
            Some(other) => {
                Err(format!("{:?} is not one value per channel of {:?}", other.shape, x.shape))
            }
            None if x.shape.is_empty() => Err("a scalar has no channels".into()),
            None => Ok(vec![x.clone()]),
        }
    }

    fn gradient(&self, node: &Backward) -> Gradients {
        let (x, weight) = (&node.inputs[0], &node.inputs[1]);
        let op = LayerNormGradient { epsilon: self.epsilon };
        let gradients: [Expr; 3] = x.graph.apply_many(op, &[node.dy(), x, weight]);
        Ok(gradients.into_iter().enumerate().map(|(i, it)| node.input(i, || it)).collect())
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

    fn axes(&self, _: &[&TensorType], result: &TensorType) -> Option<Axes> {
        let x = &format!("{}.", rows(result.shape.len() - 1))[..];
        Some(Axes::new([x, ".", "."], [x]))
    }
}

impl Rules for LayerNormGradient {
    fn name(&self) -> &'static str {
        "layer norm gradient"
    }

    fn infer(&self, inputs: &[&TensorType]) -> Inferred {
        Ok(vec![inputs[1].clone(), inputs[2].clone(), inputs[2].clone()])
    }

    fn gradient(&self, _: &Backward) -> Gradients {
        no_gradient()
    }

    /// It feeds the gradient of a residual stream.
    fn rounding(&self) -> Rounding {
        Rounding::Widest(2)
    }

    fn role(&self, _: &[&TensorType], _: &TensorType) -> Role {
        Role::SampleNorm
    }

    fn flops(&self, _: &[&TensorType], _: &TensorType) -> u64 {
        0
    }

    fn axes(&self, _: &[&TensorType], result: &TensorType) -> Option<Axes> {
        let x = &format!("{}.", rows(result.shape.len() - 1))[..];
        Some(Axes::new([x, x, "."], [x, ".", "."]))
    }
}

impl Composite for LayerNorm {
    fn decompose(&self, inputs: &[Expr]) -> Vec<Expr> {
        let (x, weight, bias) = (&inputs[0], &inputs[1], &inputs[2]);
        let row_mean = |x: &Expr| x.mean_over(&[x.last_axis()]).unsqueeze_last();
        let centered = x - row_mean(x);
        vec![&centered * (row_mean(&centered.square()) + self.epsilon).rsqrt() * weight + bias]
    }

    fn stays_whole(&self) -> bool {
        true
    }
}

impl Composite for LayerNormGradient {
    fn decompose(&self, inputs: &[Expr]) -> Vec<Expr> {
        let (dy, x, weight) = (&inputs[0], &inputs[1], &inputs[2]);
        // No gradient depends on the bias, so the weight stands in for it.
        let operands = [x, weight, weight].map(Expr::clone);
        pull_back(&LayerNorm { epsilon: self.epsilon }, &operands, &[Some(dy.clone())])
    }

    fn stays_whole(&self) -> bool {
        true
    }
}

impl Expr {
    /// Gives each row (the last axis) a mean of 0 and a variance of 1, and then applies a weight and
    /// a bias for each channel. `epsilon` is added to the variance.
    pub fn layer_norm(&self, weight: &Expr, bias: &Expr, epsilon: f32) -> Expr {
        self.graph.apply_real(LayerNorm { epsilon }, &[self, weight, bias])
    }
}
