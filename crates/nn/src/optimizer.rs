//! Optimisers, recorded as nodes of the step's graph so that the planner can fuse each update.
//!
//! Momentum and Nesterov's rule are those of Sutskever et al., "On the importance of initialization
//! and momentum in deep learning" (2013). Adam is from Kingma and Ba, "Adam: a method for
//! stochastic optimization" (2014), and AdamW from Loshchilov and Hutter, "Decoupled weight decay
//! regularization" (2017).

use serde::{Deserialize, Serialize};
use shardwise_graph::ops::Update;
use shardwise_graph::{Expr, Graph};

use crate::{Init, Parameter, Schedule, StepInputs, loss_scale};

type Gradients<'p> = Vec<(&'p Parameter, Expr)>;

/// The rule of an [`Optimizer`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum OptimizerKind {
    /// Stochastic gradient descent, with momentum unless that is 0.
    Sgd,
    /// Adam, whose weight decay is added to the gradient.
    Adam,
    /// Adam, with weight decay that shrinks the parameter itself.
    AdamW,
}

/// How parameters follow their gradients, by the formulas of `torch.optim`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Optimizer {
    /// The rule.
    pub kind: OptimizerKind,
    /// The learning rate at the schedule's peak.
    pub learning_rate: f64,
    /// How the learning rate changes.
    pub schedule: Schedule,
    /// SGD's momentum or Adam's first beta. Unless it is 0, a one-cycle schedule overrides it.
    pub momentum: f64,
    /// Whether SGD uses Nesterov's momentum.
    pub nesterov: bool,
    /// Adam's second beta.
    pub beta2: f64,
    /// What Adam adds to its denominator.
    pub epsilon: f64,
    /// The weight decay. It skips parameters of fewer than two axes: biases and norms.
    pub weight_decay: f64,
    /// The limit of the norm of all gradients together, as in `clip_grad_norm_`, or 0 for none.
    pub clip: f64,
    /// Whether the loss is scaled dynamically, as f16 needs. A step whose gradients overflow is
    /// then skipped. A `Learner` turns this on for f16.
    #[serde(skip)]
    pub scales_loss: bool,
}

impl Optimizer {
    /// The state that counts the steps that [loss scaling](Self::scales_loss) has skipped.
    #[doc(hidden)]
    pub const SKIPPED_STEPS: &str = loss_scale::SKIPPED_STEPS;

    /// A constant rate, momentum 0.9, second beta 0.999, and neither weight decay nor clipping.
    pub fn new(kind: OptimizerKind, learning_rate: f64) -> Self {
        Self {
            kind,
            learning_rate,
            schedule: Schedule::Constant,
            momentum: 0.9,
            nesterov: false,
            beta2: 0.999,
            epsilon: 1e-8,
            weight_decay: 0.0,
            clip: 0.0,
            scales_loss: false,
        }
    }

    /// SGD with momentum 0.9.
    pub fn sgd(learning_rate: f64) -> Self {
        Self::new(OptimizerKind::Sgd, learning_rate)
    }

    /// Adam with PyTorch's defaults.
    pub fn adam(learning_rate: f64) -> Self {
        Self::new(OptimizerKind::Adam, learning_rate)
    }

    /// AdamW with PyTorch's defaults, among them a weight decay of 0.01.
    pub fn adamw(learning_rate: f64) -> Self {
        Self { weight_decay: 0.01, ..Self::new(OptimizerKind::AdamW, learning_rate) }
    }

    /// Makes each run of the graph take one step down the gradient of `loss`.
    ///
    /// Parameters that are not trainable, or that the loss does not depend on, are left alone.
    /// Returns the optimiser's own states, which start at zero and which resuming needs:
    /// `fc.weight.momentum_buffer`, or `fc.weight.exp_avg` and `fc.weight.exp_avg_sq`.
    pub fn minimize(&self, loss: &Expr, parameters: &[Parameter]) -> Vec<Parameter> {
        let (gradients, unscale) = self.scaled_gradients(loss, parameters);
        self.descend(loss.graph(), &gradients, unscale)
    }

    /// The first half of [`minimize`](Self::minimize): each trainable one of `parameters` that
    /// `loss` depends on, with its gradient.
    pub fn gradients<'p>(&self, loss: &Expr, parameters: &'p [Parameter]) -> Gradients<'p> {
        let (mut gradients, unscale) = self.scaled_gradients(loss, parameters);
        if let Some(unscale) = unscale {
            gradients.iter_mut().for_each(|(_, gradient)| *gradient = &*gradient * &unscale);
        }
        gradients
    }

    /// The second half, along `gradients` from anywhere.
    pub fn apply(&self, graph: &Graph, gradients: &[(&Parameter, Expr)]) -> Vec<Parameter> {
        self.descend(graph, gradients, None)
    }

    /// The gradients, and what undoes their scaling if there is any.
    fn scaled_gradients<'p>(
        &self,
        loss: &Expr,
        parameters: &'p [Parameter],
    ) -> (Gradients<'p>, Option<Expr>) {
        let graph = loss.graph();
        let scale = self.scales_loss.then(|| loss_scale::value(graph));
        let scaled = scale.as_ref().map_or(loss.clone(), |scale| loss * scale);
        let trainable = parameters.iter().filter(|parameter| parameter.trainable);
        let states: Vec<_> = trainable.clone().map(|parameter| parameter.state(graph)).collect();
        let gradients = trainable.zip(graph.gradients(&scaled, &states));
        let gradients = gradients.filter_map(|(parameter, gradient)| Some((parameter, gradient?)));
        (gradients.collect(), scale.map(|scale| 1.0 / scale))
    }

    fn descend(
        &self,
        graph: &Graph,
        gradients: &[(&Parameter, Expr)],
        unscale: Option<Expr>,
    ) -> Vec<Parameter> {
        if let Err(cause) = self.validate() {
            graph.fail("optimizer", cause);
            return Vec::new();
        }
        let (gradient_scale, mut all_moments) = self.gradient_scale(graph, gradients, unscale);
        let scalars = StepInputs::declare(graph, gradient_scale);
        for (parameter, gradient) in gradients {
            let rule = self.rule(parameter);
            let moments = moments_of(parameter, rule);
            let moment_states: Vec<_> = moments.iter().map(|moment| moment.state(graph)).collect();
            graph.update(rule, &scalars, &parameter.state(graph), gradient, &moment_states);
            all_moments.extend(moments);
        }
        all_moments
    }

    /// The inputs for `step` (from 0) of a run of `total` steps. `seed` keys dropout.
    pub fn step_inputs(&self, step: u64, total: u64, seed: u64) -> StepInputs {
        let learning_rate = self.learning_rate * self.schedule.rate(step, total);
        let scheduled = self.schedule.momentum(step, total).filter(|_| self.momentum != 0.0);
        StepInputs::new(learning_rate as f32, scheduled.unwrap_or(self.momentum) as f32, step, seed)
    }

    /// Says what is wrong with these settings. [`minimize`](Self::minimize) refuses them.
    #[doc(hidden)]
    pub fn validate(&self) -> Result<(), String> {
        let limits = [
            ("the learning rate", self.learning_rate, f64::INFINITY),
            ("the weight decay", self.weight_decay, f64::INFINITY),
            ("the clipping norm", self.clip, f64::INFINITY),
            ("epsilon", self.epsilon, f64::INFINITY),
            ("the momentum or first beta", self.momentum, 1.0),
            ("the second beta", self.beta2, 1.0),
        ];
        let outside = limits.into_iter().find(|(_, value, end)| !(0.0..*end).contains(value));
        if let Some((name, value, end)) = outside {
            let bound = if end.is_finite() { format!("below {end}") } else { "finite".into() };
            return Err(format!("{name} must be at least 0 and {bound}, not {value}"));
        }
        if self.nesterov && (self.kind != OptimizerKind::Sgd || self.momentum == 0.0) {
            return Err("Nesterov's rule needs SGD with a momentum above 0".into());
        }
        Ok(())
    }

    /// What multiplies every gradient, and the states that deciding it takes. Without clipping or
    /// loss scaling it is a constant, so that no update waits for another's gradient.
    fn gradient_scale(
        &self,
        graph: &Graph,
        gradients: &[(&Parameter, Expr)],
        unscale: Option<Expr>,
    ) -> (Expr, Vec<Parameter>) {
        let one = graph.scalar(1.0);
        if (self.clip == 0.0 && !self.scales_loss) || gradients.is_empty() {
            return (one, Vec::new());
        }
        graph.in_layer("clip", || {
            let squares = gradients.iter().map(|(_, gradient)| gradient.sum_of_squares());
            let total = squares.reduce(|total, part| total + part).expect("there are gradients");
            let unscaled = |x: Expr| unscale.iter().fold(x, |x, unscale| x * unscale);
            let scale = unscaled(match self.clip as f32 {
                0.0 => one,
                clip => (clip / (unscaled(total.sqrt()) + 1e-6)).minimum(&one),
            });
            if !self.scales_loss {
                return (scale, Vec::new());
            }
            let finite = graph.scalar(f32::MAX).greater(&total);
            (scale.where_positive(&finite), loss_scale::adapt(graph, &finite).into())
        })
    }

    fn rule(&self, parameter: &Parameter) -> Update {
        let Self { kind, momentum, nesterov, beta2, epsilon, .. } = *self;
        let weight_decay = if parameter.shape.len() < 2 { 0.0 } else { self.weight_decay };
        match kind {
            OptimizerKind::Sgd => Update::Sgd { momentum: momentum != 0.0, nesterov, weight_decay },
            OptimizerKind::Adam | OptimizerKind::AdamW => {
                let decoupled = kind == OptimizerKind::AdamW;
                Update::Adam { beta2, epsilon, weight_decay, decoupled }
            }
        }
    }
}

fn moments_of(parameter: &Parameter, rule: Update) -> Vec<Parameter> {
    let names: &[&str] = match rule {
        Update::Sgd { .. } => &["momentum_buffer"],
        Update::Adam { .. } => &["exp_avg", "exp_avg_sq"],
    };
    let moment = |name| Parameter {
        name: format!("{}.{name}", parameter.name),
        init: Init::ZEROS,
        trainable: false,
        ..parameter.clone()
    };
    names[..rule.moments()].iter().map(moment).collect()
}
