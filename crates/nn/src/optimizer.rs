use serde::{Deserialize, Serialize};
use shardwise_graph::ops::Update;
use shardwise_graph::{Expr, Graph};

use crate::{Init, Parameter, Schedule, StepInputs};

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
}

impl Optimizer {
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
        let graph = loss.graph();
        if let Some(cause) = self.mistake() {
            graph.fail("optimizer", cause);
            return Vec::new();
        }
        let trainable: Vec<_> = parameters.iter().filter(|parameter| parameter.trainable).collect();
        let states: Vec<_> = trainable.iter().map(|parameter| parameter.state(graph)).collect();
        let gradients = graph.gradients(loss, &states);
        let scalars = StepInputs::declare(graph, self.gradient_scale(graph, &gradients));

        let mut all_moments = Vec::new();
        for (parameter, gradient) in trainable.into_iter().zip(gradients) {
            let Some(gradient) = gradient else { continue };
            let rule = self.rule(parameter);
            let moments = moments_of(parameter, rule);
            let moment_states: Vec<_> = moments.iter().map(|moment| moment.state(graph)).collect();
            graph.update(rule, &scalars, &parameter.state(graph), &gradient, &moment_states);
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

    /// What is wrong with these settings, if anything. [`minimize`](Self::minimize) refuses them.
    pub fn mistake(&self) -> Option<String> {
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
            return Some(format!("{name} must be at least 0 and {bound}, not {value}"));
        }
        (self.nesterov && (self.kind != OptimizerKind::Sgd || self.momentum == 0.0))
            .then(|| "Nesterov's rule needs SGD with a momentum above 0".into())
    }

    /// Without clipping this is a constant, so that no update waits for another's gradient.
    fn gradient_scale(&self, graph: &Graph, gradients: &[Option<Expr>]) -> Expr {
        let one = graph.scalar(1.0);
        if self.clip == 0.0 {
            return one;
        }
        graph.in_layer("clip", || {
            let squares = gradients.iter().flatten().map(Expr::sum_of_squares);
            match squares.reduce(|total, part| total + part) {
                Some(total) => (self.clip as f32 / (total.sqrt() + 1e-6)).minimum(&one),
                None => one,
            }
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
