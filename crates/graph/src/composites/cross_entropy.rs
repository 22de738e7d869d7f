//! Cross-entropy of logits, with label smoothing: Szegedy et al., "Rethinking the Inception Architecture for
//! Computer Vision" (2016).

use crate::axes::Axes;
use crate::ops::{Backward, Composite, Gradients, Inferred, Role, Rounding, Rules, Softmax};
use crate::{DType, Expr, Reduction, TensorType};

/// Each row's `−weight · Σ target · log softmax(logits)`, where the last axis is the class.
///
/// The operands are the logits, the targets, and optionally a weight for each row, which has no gradient. Targets
/// are an i32 label for each row, or real numbers that broadcast to the logits. A row whose weight is zero has no
/// loss, whatever its logits are.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CrossEntropy {
    /// The share of a label that is spread evenly over all classes. It is zero for real targets.
    pub smoothing: f32,
}

impl Rules for CrossEntropy {
    fn name(&self) -> &'static str {
        "cross_entropy"
    }

    fn infer(&self, inputs: &[&TensorType]) -> Inferred {
        let (_, rows) = inputs[0].shape.split_last().ok_or("a scalar has no classes")?;
        Ok(vec![TensorType::f32(rows)])
    }

    fn gradient(&self, node: &Backward) -> Gradients {
        node.through_decomposition(self)
    }

    fn passes_gradient(&self, input: usize) -> bool {
        input < 2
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

    fn axes(&self, _: &[&TensorType], _: &TensorType) -> Option<Axes> {
        None
    }
}

impl Composite for CrossEntropy {
    fn decompose(&self, inputs: &[Expr]) -> Vec<Expr> {
        let (logits, targets, axis) = (&inputs[0], &inputs[1], inputs[0].last_axis());
        let zero = logits.graph.scalar(0.0);
        let losses = if targets.dtype().is_real() {
            // As its parts, since those can be cut by class.
            -(Softmax { axis, log: true }.decompose(&inputs[..1]).remove(0) * targets).sum_last()
        } else {
            // The comparison runs inside the row's formula, in both passes, so no one-hot matrix is stored. It
            // selects, where a product would turn a masked logit of −∞ into NaN.
            let is_label = targets.unsqueeze_last().equal(&logits.graph.arange(logits.channels()));
            let shifted = logits.below_maximum(axis);
            let mut expected = is_label.select(&shifted, &zero).sum_last();
            if self.smoothing > 0.0 {
                expected =
                    expected * (1.0 - self.smoothing) + shifted.mean_over(&[axis]) * self.smoothing;
            }
            shifted.exp().sum_last().log() - expected
        };
        vec![match inputs.get(2).map(Expr::detach) {
            Some(weights) => weights.select(&(losses * &weights), &zero),
            None => losses,
        }]
    }

    fn stays_whole(&self) -> bool {
        false
    }
}

/// The settings of [`Expr::cross_entropy_with`]. The defaults are those of PyTorch's `cross_entropy`: the mean,
/// over the rows whose label is not −100.
#[derive(Clone, Debug)]
#[must_use]
pub struct CrossEntropyOptions {
    reduction: Reduction,
    ignored: Option<i32>,
    class_weights: Option<Expr>,
    smoothing: f32,
}

impl Default for CrossEntropyOptions {
    fn default() -> Self {
        Self {
            reduction: Reduction::Mean,
            ignored: Some(-100),
            class_weights: None,
            smoothing: 0.0,
        }
    }
}

impl CrossEntropyOptions {
    /// Sets how the rows combine. With integer labels, a mean divides by the total weight of the labels that are
    /// not ignored. If there is none, the loss is NaN and its gradients are zero.
    pub fn reduction(self, reduction: Reduction) -> Self {
        Self { reduction, ..self }
    }

    /// Sets the label whose rows have no loss and no gradient, such as padding's. It need not be a class.
    pub fn ignore(self, label: impl Into<Option<i32>>) -> Self {
        Self { ignored: label.into(), ..self }
    }

    /// Multiplies each class's term by its element of the vector `weights`, which gets no gradient.
    pub fn class_weights(self, weights: &Expr) -> Self {
        Self { class_weights: Some(weights.clone()), ..self }
    }

    /// Spreads this share of each target evenly over all classes.
    pub fn smoothing(self, smoothing: f32) -> Self {
        Self { smoothing, ..self }
    }

    fn validate(&self, logits: &[usize], targets: &Expr) -> Result<(), String> {
        let (&classes, rows) = logits.split_last().ok_or("a scalar has no classes")?;
        let (wanted, given) =
            (if targets.dtype().is_integer() { rows } else { logits }, targets.shape());
        if given != wanted {
            return Err(format!("logits {logits:?} need targets {wanted:?}, not {given:?}"));
        }
        if !(0.0..=1.0).contains(&self.smoothing) {
            return Err(format!("a smoothing of {} is not in [0, 1]", self.smoothing));
        }
        match self.class_weights.as_ref().map(Expr::shape).filter(|shape| *shape != [classes]) {
            Some(shape) => {
                Err(format!("{classes} classes need weights [{classes}], not {shape:?}"))
            }
            None => Ok(()),
        }
    }
}

impl Expr {
    /// Cross-entropy of these logits, whose last axis is the class. `targets` holds an integer
    /// label for each row, or probabilities in the shape of the logits. A run refuses labels that are no class.
    ///
    /// Many logits that come straight from a linear layer, and that nothing else needs, are never all held for a
    /// mean or a sum over labels.
    pub fn cross_entropy(&self, targets: &Expr, reduction: Reduction) -> Expr {
        self.cross_entropy_with(
            targets,
            CrossEntropyOptions::default().reduction(reduction).ignore(None),
        )
    }

    /// [`cross_entropy`](Self::cross_entropy) with an ignored label, class weights or smoothing.
    pub fn cross_entropy_with(&self, targets: &Expr, options: CrossEntropyOptions) -> Expr {
        let graph = self.graph();
        if let Err(cause) = options.validate(&self.shape(), targets) {
            return graph.fail("cross_entropy", cause);
        }
        let CrossEntropyOptions { reduction, ignored, class_weights, smoothing } = options;
        let (logits, classes) = (self.real(), self.channels());
        let class_weights = class_weights.map(|weights| weights.real().detach());
        let record = |targets: &Expr, row_weights: Option<&Expr>, smoothing: f32| {
            let operands: Vec<_> = [&logits, targets].into_iter().chain(row_weights).collect();
            graph.apply(CrossEntropy { smoothing }, &operands)
        };
        if !targets.dtype().is_integer() {
            let mut targets = targets.real();
            if smoothing > 0.0 {
                targets = targets * (1.0 - smoothing) + smoothing / classes as f32;
            }
            let weighted = class_weights.iter().fold(targets, |targets, weights| targets * weights);
            return reduction.apply(record(&weighted, None, 0.0));
        }

        let labels = targets.cast(DType::I32);
        let counts = ignored.map(|ignored| labels.not_equal(&graph.integer(ignored)));
        let labels =
            counts.iter().fold(labels, |labels, counts| counts.select(&labels, &graph.integer(0)));
        let (labels, counts) =
            (labels.checked("cross_entropy", classes), counts.map(|it| it.real()));
        let of_labels = class_weights
            .as_ref()
            .map(|weights| weights.unsqueeze_last().gather_rows(&labels).reshape(labels.shape()));
        let row_weights = counts.iter().cloned().chain(of_labels).reduce(|a, b| a * b);
        let losses = match class_weights.filter(|_| smoothing > 0.0) {
            // What is spread counts by the weight of the class that it lands on, and not by the label's.
            Some(weights) => {
                let spread =
                    record(&(weights * (smoothing / classes as f32)), counts.as_ref(), 0.0);
                record(&labels, row_weights.as_ref(), 0.0) * (1.0 - smoothing) + spread
            }
            None => record(&labels, row_weights.as_ref(), smoothing),
        };
        match row_weights.filter(|_| reduction == Reduction::Mean).map(|weights| weights.sum()) {
            // With nothing to count, the second term is the NaN, which so stays out of the gradients.
            Some(total) => losses.sum() / (&total + !&total) + 0.0 / total,
            None => reduction.apply(losses),
        }
    }

    /// The [`cross_entropy`](Self::cross_entropy) of the logits `self · weightᵀ` against integer `labels`, where
    /// `weight` is `[classes, c]`.
    pub fn output_loss(&self, weight: &Expr, labels: &Expr, reduction: Reduction) -> Expr {
        let logits = match self.shape().len() {
            1 => self
                .unsqueeze(0)
                .matmul(&weight.transpose())
                .reshape([weight.elements() / weight.channels()]),
            _ => self.matmul(&weight.transpose()),
        };
        logits.cross_entropy(labels, reduction)
    }
}
