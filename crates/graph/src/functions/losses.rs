//! Softmax and the losses, composed from the ops.

use crate::{DType, Expr};

/// How a loss combines its samples.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reduction {
    /// Their average: a scalar.
    #[default]
    Mean,
    /// Their total: a scalar.
    Sum,
    /// One loss for each sample.
    None,
}

impl Expr {
    /// The logarithm of the softmax over the last axis.
    pub fn log_softmax(&self) -> Expr {
        let shifted = self.below_maximum();
        &shifted - shifted.exp().sum_last().log().unsqueeze_last()
    }

    /// Probabilities over the last axis.
    pub fn softmax(&self) -> Expr {
        let weights = self.below_maximum().exp();
        &weights / weights.sum_last().unsqueeze_last()
    }

    /// Turns integer labels into rows of `classes` numbers, with 1 at the label and 0 elsewhere.
    /// A run refuses labels outside `0..classes`.
    pub fn one_hot(&self, classes: usize) -> Expr {
        if !self.dtype().is_integer() || classes > 1 << 24 {
            return self.graph.fail("one_hot", "needs integer labels and at most 2^24 classes");
        }
        let labels = self.cast(DType::I32).checked("one_hot", classes);
        labels.unsqueeze_last().equal(&self.graph.arange(classes)).real()
    }

    /// Cross-entropy of these logits, whose last axis is the class. `targets` holds an integer
    /// label for each row, or probabilities in the shape of the logits.
    pub fn cross_entropy(&self, targets: &Expr, reduction: Reduction) -> Expr {
        let (logits, given) = (self.shape(), targets.shape());
        let are_labels = targets.dtype().is_integer();
        let rank = logits.len() - usize::from(are_labels && !logits.is_empty());
        if logits.is_empty() || given != logits[..rank] {
            let cause =
                format!("logits {logits:?} need targets {:?}, not {given:?}", &logits[..rank]);
            return self.graph.fail("cross_entropy", cause);
        }
        let terms = if !are_labels {
            self.log_softmax() * targets
        } else {
            // Selecting, where a product would turn a masked logit of −∞ into NaN.
            self.log_softmax().where_positive(&targets.one_hot(self.channels()))
        };
        let losses = -terms.sum_last();
        match reduction {
            Reduction::Mean => losses.mean(),
            Reduction::Sum => losses.sum(),
            Reduction::None => losses,
        }
    }

    /// The sum of squared differences over the last axis.
    pub fn squared_distance(&self, other: &Expr) -> Expr {
        (self - other).square().sum_last()
    }

    /// Softmax ignores a shift of its row, so no gradient needs to flow through the maximum.
    fn below_maximum(&self) -> Expr {
        self - self.detach().max_over(&[self.last_axis()]).unsqueeze_last()
    }

    pub(crate) fn last_axis(&self) -> usize {
        self.shape().len().saturating_sub(1)
    }

    pub(crate) fn sum_last(&self) -> Expr {
        self.sum_over(&[self.last_axis()])
    }

    pub(crate) fn unsqueeze_last(&self) -> Expr {
        self.reshape([self.shape(), vec![1]].concat())
    }
}
