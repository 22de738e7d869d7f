//! Layer normalisation (Ba, Kiros and Hinton, 2016), and its form without centring: Zhang and Sennrich,
//! "Root Mean Square Layer Normalization" (2019).

use crate::autodiff::pull_back;
use crate::axes::{Axes, rows};
use crate::ops::{
    Backward, Composite, Gradients, Inferred, Role, Rounding, Rules, no_gradient, require_f32,
};
use crate::{Expr, TensorType};

/// From `x`, a weight and any bias: `(x − mean) / √(variance + ε) · weight + bias`, with the mean and
/// the biased variance of each row (the last axis).
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LayerNorm {
    /// Added to the variance.
    pub epsilon: f32,
    /// Without it the mean counts as zero, which gives RMS norm.
    pub centered: bool,
    /// Whether it has a bias.
    pub biased: bool,
}

/// From `dy`, `x` and the weight, the gradient for each operand of this [`LayerNorm`]. It computes each
/// row's statistics again.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LayerNormGradient(pub LayerNorm);

/// The result of a norm whose operands are `x` and then vectors with a value for each channel.
pub(super) fn check_norm(inputs: &[&TensorType], epsilon: f32) -> Inferred {
    require_f32(inputs)?;
    let x = inputs[0];
    if !(0.0..f32::INFINITY).contains(&epsilon) {
        return Err(format!("epsilon must be at least 0 and finite, not {epsilon}"));
    }
    match inputs[1..].iter().find(|vector| vector.shape != [x.columns()]) {
        Some(other) => {
            Err(format!("{:?} is not one value per channel of {:?}", other.shape, x.shape))
        }
        None if x.shape.is_empty() => Err("a scalar has no channels".into()),
        None => Ok(vec![x.clone()]),
    }
}

impl LayerNorm {
    /// The words for the axes of its operands.
    fn words(&self, x: &TensorType) -> Vec<String> {
        let mut words = vec![".".into(); 2 + usize::from(self.biased)];
        words[0] = format!("{}.", rows(x.shape.len() - 1));
        words
    }
}

impl Rules for LayerNorm {
    fn name(&self) -> &'static str {
        if self.centered { "layer norm" } else { "rms norm" }
    }

    fn infer(&self, inputs: &[&TensorType]) -> Inferred {
        check_norm(inputs, self.epsilon)
    }

    fn gradient(&self, node: &Backward) -> Gradients {
        let (x, weight) = (&node.inputs[0], &node.inputs[1]);
        let gradients =
            x.graph.record_node(LayerNormGradient(*self).into(), &[node.dy(), x, weight]);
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
        let words = self.words(result);
        Some(Axes::new(&words, &words[..1]))
    }
}

impl Rules for LayerNormGradient {
    fn name(&self) -> &'static str {
        if self.0.centered { "layer norm gradient" } else { "rms norm gradient" }
    }

    fn infer(&self, inputs: &[&TensorType]) -> Inferred {
        let bias = self.0.biased.then_some(inputs[2]);
        Ok(inputs[1..].iter().copied().chain(bias).cloned().collect())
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
        let words = self.0.words(result);
        Some(Axes::new([&words[0], &words[0], &words[1]], &words))
    }
}

impl Composite for LayerNorm {
    fn decompose(&self, inputs: &[Expr]) -> Vec<Expr> {
        let (x, weight) = (&inputs[0], &inputs[1]);
        let row_mean = |x: &Expr| x.mean_over(&[x.last_axis()]).unsqueeze_last();
        let centered = if self.centered { x - row_mean(x) } else { x.clone() };
        let y = &centered * (row_mean(&centered.square()) + self.epsilon).rsqrt() * weight;
        vec![if self.biased { y + &inputs[2] } else { y }]
    }

    fn stays_whole(&self) -> bool {
        true
    }
}

impl Composite for LayerNormGradient {
    fn decompose(&self, inputs: &[Expr]) -> Vec<Expr> {
        let mut operands = inputs[1..].to_vec();
        // No gradient depends on the bias, so the weight stands in for it.
        operands.extend(self.0.biased.then(|| inputs[2].clone()));
        pull_back(&self.0, &operands, &[Some(inputs[0].clone())])
    }

    fn stays_whole(&self) -> bool {
        true
    }
}

impl Expr {
    /// Gives each row (the last axis) a mean of 0 and a variance of 1, and then applies a weight and
    /// a bias for each channel. `epsilon` is added to the variance.
    pub fn layer_norm(&self, weight: &Expr, bias: &Expr, epsilon: f32) -> Expr {
        self.layer_norm_with(Some(weight), Some(bias), epsilon)
    }

    /// [`layer_norm`](Self::layer_norm) whose weight and bias may be left out.
    pub fn layer_norm_with(
        &self,
        weight: Option<&Expr>,
        bias: Option<&Expr>,
        epsilon: f32,
    ) -> Expr {
        let weight = self.per_channel(weight, 1.0);
        let operands: Vec<_> = [self, &weight].into_iter().chain(bias).collect();
        self.graph
            .apply_real(LayerNorm { epsilon, centered: true, biased: bias.is_some() }, &operands)
    }

    /// Divides each row (the last axis) by the root of its mean square plus `epsilon`, and then applies any
    /// weight for each channel.
    pub fn rms_norm(&self, weight: Option<&Expr>, epsilon: f32) -> Expr {
        let op = LayerNorm { epsilon, centered: false, biased: false };
        self.graph.apply_real(op, &[self, &self.per_channel(weight, 1.0)])
    }

    /// The `given` vector, or else `value` for each of this expression's channels.
    pub(super) fn per_channel(&self, given: Option<&Expr>, value: f32) -> Expr {
        given.cloned().unwrap_or_else(|| self.graph.scalar(value).broadcast_to([self.channels()]))
    }
}
