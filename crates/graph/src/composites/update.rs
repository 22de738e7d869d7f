use crate::axes::{Axes, elements};
use crate::ops::{Backward, Composite, Gradients, Inferred, Role, Rounding, Rules, no_gradient};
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
    /// Adam (Kingma and Ba, 2015) or AdamW (Loshchilov and Hutter, 2019).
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
    /// The index of the gradient's scale among the operands.
    pub const GRADIENT_SCALE: usize = 1;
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

    fn gradient(&self, _: &Backward) -> Gradients {
        no_gradient()
    }

    fn rounding(&self) -> Rounding {
        Rounding::Wide(0)
    }

    fn role(&self, _: &[&TensorType], _: &TensorType) -> Role {
        Role::Update { state: Self::PARAMETER }
    }

    fn flops(&self, _: &[&TensorType], _: &TensorType) -> u64 {
        0
    }

    fn axes(&self, inputs: &[&TensorType], _: &TensorType) -> Option<Axes> {
        let word = |ty: &&TensorType| elements(ty.shape.len());
        Some(Axes::new(inputs.iter().map(word), inputs[Self::PARAMETER..].iter().map(word)))
    }
}

impl Composite for Update {
    fn decompose(&self, inputs: &[Expr]) -> Vec<Expr> {
        let [gradient, scale, rate, beta, step] = std::array::from_fn(|index| &inputs[index]);
        let (graph, states) = (gradient.graph(), &inputs[Self::PARAMETER..]);
        let parameter = &states[0];
        let decayed = |decay: f64| gradient * scale + parameter * decay as f32;
        let next = match *self {
            Self::Sgd { momentum: false, weight_decay, .. } => {
                vec![parameter - rate * decayed(weight_decay)]
            }
            Self::Sgd { nesterov, weight_decay, .. } => {
                let gradient = decayed(weight_decay);
                let velocity = beta * &states[1] + &gradient;
                let direction =
                    if nesterov { gradient + beta * &velocity } else { velocity.clone() };
                vec![parameter - rate * direction, velocity]
            }
            Self::Adam { beta2, epsilon, weight_decay, decoupled } => {
                let [coupled, shrink] =
                    if decoupled { [0.0, weight_decay] } else { [weight_decay, 0.0] };
                let gradient = decayed(coupled);
                let mean = beta * &states[1] + (1.0 - beta) * &gradient;
                let square = &states[2] * beta2 as f32 + gradient.square() * (1.0 - beta2) as f32;
                // 1 − βᵗ, which a plain difference would cancel to few digits.
                let correction = |log_beta: Expr| -(log_beta * step).exp_m1();
                let deviation = (&square / correction(graph.scalar(beta2.ln() as f32))).sqrt();
                let direction = &mean / correction(beta.log()) / (deviation + epsilon as f32);
                vec![parameter - rate * (direction + parameter * shrink as f32), mean, square]
            }
        };
        let is_taken = scale.cast(DType::Bool) & scale.abs().less(&graph.scalar(f32::INFINITY));
        next.iter().zip(states).map(|(next, state)| is_taken.select(next, state)).collect()
    }

    fn stays_whole(&self) -> bool {
        true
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
