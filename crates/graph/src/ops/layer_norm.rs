use super::{Inferred, Rules, require_real};
use crate::autodiff::{Backward, Gradients};
use crate::axes::{Axes, rows};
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
        require_real(inputs)?;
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

    fn axes(&self, _: &[&TensorType], result: &TensorType) -> Option<Axes> {
        let x = &format!("{}.", rows(result.shape.len() - 1))[..];
        Some(Axes::new([x, x, "."], [x, ".", "."]))
    }
}

impl Expr {
    /// Gives each row (the last axis) a mean of 0 and a variance of 1, and then applies a weight and
    /// a bias for each channel. `epsilon` is added to the variance.
    pub fn layer_norm(&self, weight: &Expr, bias: &Expr, epsilon: f32) -> Expr {
        self.graph.apply(LayerNorm { epsilon }, &[self, weight, bias])
    }
}
