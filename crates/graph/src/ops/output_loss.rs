use super::{Inferred, Rules, require_real};
use crate::autodiff::{Backward, Gradients};
use crate::axes::{Axes, rows};
use crate::{DType, Expr, Reduction, TensorType};

/// An output layer and its cross-entropy, which holds the logits of only some rows at a time.
///
/// The operands are `x [..., c]`, a weight `[classes, c]` and integer labels `[...]`. The results
/// are the sum of the rows' losses, and that sum's gradients for `x` and for the weight. A unit
/// whose gradients nothing reads has the first result alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OutputLoss;

impl Rules for OutputLoss {
    fn name(&self) -> &'static str {
        "output loss"
    }

    fn infer(&self, inputs: &[&TensorType]) -> Inferred {
        let (x, weight, labels) = (inputs[0], inputs[1], inputs[2]);
        require_real(&[x, weight])?;
        let (&channels, rows) = x.shape.split_last().ok_or("a scalar has no channels")?;
        if weight.shape.len() != 2 || weight.columns() != channels {
            return Err(format!("{x} needs a weight [classes, {channels}], not {weight}"));
        }
        if labels.shape != rows || labels.dtype != DType::I32 {
            return Err(format!("{x} needs integer labels {rows:?}, not {labels}"));
        }
        Ok(vec![TensorType::f32([]), x.clone(), weight.clone()])
    }

    fn gradient(&self, node: &Backward) -> Gradients {
        if node.gradients[1..].iter().any(Option::is_some) {
            return Err("gradients cannot be differentiated again".into());
        }
        let dx = node.input(0, || &node.outputs[1] * node.dy());
        // With a factor for each channel, the product can join a sum in another op's epilogue.
        let factors = || node.dy().broadcast_to([node.inputs[1].channels()]);
        Ok(vec![dx, node.input(1, || &node.outputs[2] * factors()), None])
    }

    /// One product for each result.
    fn flops(&self, inputs: &[&TensorType], _: &TensorType) -> u64 {
        (inputs[0].elements() as u64).saturating_mul(6 * inputs[1].rows() as u64)
    }

    fn axes(&self, inputs: &[&TensorType], _: &TensorType) -> Option<Axes> {
        let labels = rows(inputs[2].shape.len());
        let x = &format!("{labels}.")[..];
        Some(Axes::new([x, "..", labels], ["", x, ".."]))
    }
}

impl Expr {
    /// The cross-entropy of the logits `self · weightᵀ` against integer `labels`, where `weight` is
    /// `[classes, c]`. A mean or a sum never holds the logits of a whole batch. A run refuses an
    /// input whose labels fall outside `0..classes`.
    pub fn output_loss(&self, weight: &Expr, labels: &Expr, reduction: Reduction) -> Expr {
        if reduction == Reduction::None || self.graph.is_composing() {
            return self.matmul(&weight.transpose()).cross_entropy(labels, reduction);
        }
        let sum = self.graph.apply(OutputLoss, &[self, weight, labels]);
        if sum.id.is_some() {
            labels.limit_to_classes(weight.shape()[0]);
        }
        if reduction == Reduction::Mean { sum / labels.elements() as f32 } else { sum }
    }
}
