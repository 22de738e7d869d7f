//! The losses that are plain arithmetic.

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

impl Reduction {
    pub(crate) fn apply(self, losses: Expr) -> Expr {
        match self {
            Self::Mean => losses.mean(),
            Self::Sum => losses.sum(),
            Self::None => losses,
        }
    }
}

impl Expr {
    /// Turns integer labels into rows of `classes` numbers, with 1 at the label and 0 elsewhere.
    /// A run refuses labels outside `0..classes`.
    pub fn one_hot(&self, classes: usize) -> Expr {
        if !self.dtype().is_integer() || classes > 1 << 24 {
            return self.graph.fail("one_hot", "needs integer labels and at most 2^24 classes");
        }
        let labels = self.cast(DType::I32).checked("one_hot", classes);
        labels.unsqueeze_last().equal(&self.graph.arange(classes)).real()
    }

    /// The cross-entropy of each element's sigmoid against the probability beside it in `targets`, which has
    /// the same shape. It is finite for all finite logits.
    pub fn binary_cross_entropy_with_logits(&self, targets: &Expr, reduction: Reduction) -> Expr {
        let targets = self.beside("binary_cross_entropy_with_logits", targets);
        // The large terms cancel first, so that a small loss keeps its digits.
        let linear = self.maximum(&self.graph.scalar(0.0)) - self * targets;
        reduction.apply(linear + (-self.abs()).exp().log_1p())
    }

    /// The squared difference of each element from the one beside it in `targets`, which has the same shape.
    pub fn mean_squared_error(&self, targets: &Expr, reduction: Reduction) -> Expr {
        reduction.apply((self - self.beside("mean_squared_error", targets)).square())
    }

    /// The sum of squared differences over the last axis.
    pub fn squared_distance(&self, other: &Expr) -> Expr {
        (self - other).square().sum_last()
    }

    /// `targets` as reals. Broadcasting `[n]` against `[n, 1]` would train on all pairs, so it is refused.
    fn beside(&self, loss: &str, targets: &Expr) -> Expr {
        match (self.shape(), targets.shape()) {
            (own, theirs) if own == theirs => targets.real(),
            (own, theirs) => self
                .graph
                .fail(loss, format!("{own:?} needs targets of that shape, not {theirs:?}")),
        }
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
