use super::{Inferred, Rules};
use crate::axes::{Axes, elements};
use crate::{DType, Expr, Graph, TensorType};

/// An optimiser's step for one parameter, by PyTorch's formulas.
///
/// The operands are the gradient, the four scalars of [`UpdateInputs`] in their order there, the
/// parameter, and the rule's [`moments`](Self::moments). The results are the next parameter and
/// moments. A gradient scale that is 0, infinite or NaN skips the step: they are then unchanged.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Update {
    /// Stochastic gradient descent.
    Sgd {
        /// Whether a velocity is kept.
        momentum: bool,
        /// Whether the step looks ahead along the velocity.
        nesterov: bool,
        /// The multiple of the parameter that is added to its gradient.
        weight_decay: f64,
    },
    /// Adam or AdamW.
    Adam {
        /// The decay of the second moment.
        beta2: f64,
        /// Added to the denominator.
        epsilon: f64,
        /// The strength of weight decay.
        weight_decay: f64,
        /// Whether decay shrinks the parameter itself (AdamW), not through its gradient.
        decoupled: bool,
    },
}

/// The scalars of an [`Update`] that change from step to step.
#[derive(Clone, Debug)]
pub struct UpdateInputs {
    /// Multiplies the gradient first: for clipping or loss scaling, and otherwise 1. If it is 0 or
    /// not finite, the step is skipped.
    pub gradient_scale: Expr,
    /// The learning rate.
    pub learning_rate: Expr,
    /// SGD's momentum or Adam's first beta, which a one-cycle schedule varies.
    pub momentum: Expr,
    /// The number of this step as an integer, from 1.
    pub step: Expr,
}

impl Update {
    /// The index of the parameter among the operands. The moments follow it.
    pub const PARAMETER: usize = 5;

    /// How many tensors of the parameter's shape the rule keeps. They start at zero.
    pub fn moments(&self) -> usize {
        match self {
            Self::Sgd { momentum, .. } => usize::from(*momentum),
            Self::Adam { .. } => 2,
        }
    }
}

impl Rules for Update {
    fn name(&self) -> &'static str {
        "update"
    }

    fn infer(&self, inputs: &[&TensorType]) -> Inferred {
        let (scalars, states) = (&inputs[1..Self::PARAMETER], &inputs[Self::PARAMETER..]);
        let dtypes = [DType::F32, DType::F32, DType::F32, DType::I32];
        if scalars.iter().zip(dtypes).any(|(ty, dtype)| ty.elements() != 1 || ty.dtype != dtype) {
            return Err(
                "needs a real scale, rate and momentum and an integer step, all scalars".into()
            );
        }
        if states.len() != 1 + self.moments() {
            return Err(format!("needs {} moments, not {}", self.moments(), states.len() - 1));
        }
        match states.iter().find(|&&state| state != inputs[0]) {
            Some(state) => Err(format!("the gradient is {}, but a state is {state}", inputs[0])),
            None => Ok(states.iter().map(|&state| state.clone()).collect()),
        }
    }

    fn axes(&self, inputs: &[&TensorType], _: &TensorType) -> Option<Axes> {
        let word = |ty: &&TensorType| elements(ty.shape.len());
        Some(Axes::new(inputs.iter().map(word), inputs[Self::PARAMETER..].iter().map(word)))
    }
}

impl Graph {
    /// Assigns the states `parameter` and `moments` their values after one step of `rule`.
    #[doc(hidden)]
    pub fn update(
        &self,
        rule: Update,
        scalars: &UpdateInputs,
        parameter: &Expr,
        gradient: &Expr,
        moments: &[Expr],
    ) {
        let UpdateInputs { gradient_scale, learning_rate, momentum, step } = scalars;
        // An image of one element could be stored as bf16, but a scalar never is.
        let scalars = [gradient_scale, learning_rate, momentum, step]
            .map(|x| if x.elements() == 1 { x.reshape([]) } else { x.clone() });
        let mut inputs: Vec<_> =
            [gradient].into_iter().chain(&scalars).chain([parameter]).collect();
        inputs.extend(moments);
        let origin = gradient.producer().map(|node| node.origin).unwrap_or_default();
        let next: [Expr; 3] = self.with_origin(origin, || self.apply_many(rule, &inputs));
        for (state, next) in inputs[Update::PARAMETER..].iter().zip(&next) {
            self.assign(state, next);
        }
    }
}
