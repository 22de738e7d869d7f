use crate::axes::{Axes, rows};
use crate::ops::{
    Backward, Composite, Contraction, Gradients, Inferred, Op, Role, Rounding, Rules, no_gradient,
    require_f32,
};
use crate::{DType, Expr, Reduction, TensorType};

/// An output layer and its cross-entropy, which holds the logits of only some rows at a time.
///
/// The operands are `x [..., c]`, a weight `[classes, c]` and integer labels `[...]`. The results
/// are the sum of the rows' losses, and that sum's gradients for `x` and for the weight.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OutputLoss {
    /// Whether it has the last two results.
    pub gradients: bool,
}

impl Rules for OutputLoss {
    fn name(&self) -> &'static str {
        "output loss"
    }

    fn infer(&self, inputs: &[&TensorType]) -> Inferred {
        let (x, weight, labels) = (inputs[0], inputs[1], inputs[2]);
        require_f32(&[x, weight])?;
        let (&channels, rows) = x.shape.split_last().ok_or("a scalar has no channels")?;
        if weight.shape.len() != 2 || weight.columns() != channels {
            return Err(format!("{x} needs a weight [classes, {channels}], not {weight}"));
        }
        if labels.shape != rows || labels.dtype != DType::I32 {
            return Err(format!("{x} needs integer labels {rows:?}, not {labels}"));
        }
        let gradients = [x, weight].into_iter().filter(|_| self.gradients).cloned();
        Ok([TensorType::f32([])].into_iter().chain(gradients).collect())
    }

    fn gradient(&self, node: &Backward) -> Gradients {
        if node.gradients[1..].iter().any(Option::is_some) {
            return no_gradient();
        }
        let dx = node.input(0, || &node.outputs[1] * node.dy());
        // With a factor for each channel, the product can join a sum in another op's epilogue.
        let factors = || node.dy().broadcast_to([node.inputs[1].channels()]);
        Ok(vec![dx, node.input(1, || &node.outputs[2] * factors()), None])
    }

    fn rounding(&self) -> Rounding {
        Rounding::WideProduct(1)
    }

    fn role(&self, inputs: &[&TensorType], _: &TensorType) -> Role {
        let (x, weight) = (inputs[0], inputs[1]);
        Role::OutputLayer(Contraction { rows: x.rows(), channels: [x.columns(), weight.rows()] })
    }

    /// One product for each result.
    fn flops(&self, inputs: &[&TensorType], _: &TensorType) -> u64 {
        let products = if self.gradients { 3 } else { 1 };
        (inputs[0].elements() as u64).saturating_mul(2 * products * inputs[1].rows() as u64)
    }

    fn axes(&self, inputs: &[&TensorType], _: &TensorType) -> Option<Axes> {
        let labels = rows(inputs[2].shape.len());
        let x = &format!("{labels}.")[..];
        Some(Axes::new([x, "..", labels], ["", x, ".."]))
    }
}

impl Composite for OutputLoss {
    fn decompose(&self, inputs: &[Expr]) -> Vec<Expr> {
        let (x, weight, labels) = (&inputs[0], &inputs[1], &inputs[2]);
        let as_rows = |x: &Expr| x.reshape([labels.elements(), x.channels()]);
        // A product needs a matrix, and one label has none.
        let (x_rows, labels) = match x.shape().len() {
            1 => (as_rows(x), labels.reshape([1])),
            _ => (x.clone(), labels.clone()),
        };
        let logits = x_rows.matmul(&weight.transpose());
        let mut results = vec![logits.cross_entropy(&labels, Reduction::Sum)];
        if self.gradients {
            let errors = logits.softmax() - labels.one_hot(logits.channels());
            results.push(errors.matmul(weight).reshape(x.shape()));
            results.push(as_rows(&errors).transpose().matmul(&as_rows(x)));
        }
        results
    }

    fn stays_whole(&self) -> bool {
        true
    }

    fn axes_of_parts(&self) -> &'static [char] {
        &['c', 'k']
    }

    fn for_first_result(&self) -> Option<Op> {
        self.gradients.then(|| Self { gradients: false }.into())
    }
}

impl Expr {
    /// The cross-entropy of the logits `self · weightᵀ` against integer `labels`, where `weight` is
    /// `[classes, c]`. A mean or a sum never holds the logits of a whole batch. A run refuses
    /// labels outside `0..classes`.
    pub fn output_loss(&self, weight: &Expr, labels: &Expr, reduction: Reduction) -> Expr {
        if reduction == Reduction::None {
            return self.matmul(&weight.transpose()).cross_entropy(labels, reduction);
        }
        let labels = labels.checked("output loss", weight.shape().first().copied().unwrap_or(1));
        let sum = self
            .graph
            .apply(OutputLoss { gradients: true }, &[&self.real(), &weight.real(), &labels]);
        if reduction == Reduction::Mean { sum / labels.elements() as f32 } else { sum }
    }
}
