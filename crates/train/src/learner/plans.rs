//! Records and compiles a learner's graphs, and keeps the plans that were used last.

use shardwise_graph::{Expr, Graph};
use shardwise_nn::{Mode, Net, Parameter, StepInputs};
use shardwise_runtime::Plan;

use super::Learner;
use super::states::gradient_name;
use crate::{Error, Result};

/// A model whose shape changes with every sample must not fill the memory with plans.
const MAX_PLANS: usize = 64;

/// Records the model for a shape and, if asked to, returns its loss.
pub(super) type Model<S> = Box<dyn Fn(&Net, S, bool) -> Option<Expr> + Send>;

/// What one plan computes.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Pass<S> {
    Step(S),
    Gradients(S),
    /// The set of parameters that have a gradient only grows, so its size names it.
    Apply {
        with_gradient: usize,
    },
    Evaluate(S),
    Infer(S),
}

impl<S: Copy + PartialEq> Learner<S> {
    /// The plan of a training step, for its sizes.
    pub(crate) fn step_plan(&mut self, shape: S) -> Result<&Plan> {
        self.prepare(Pass::Step(shape)).map(|plan| &*plan)
    }

    /// The plan of inference, for its sizes.
    pub(crate) fn inference_plan(&mut self, shape: S) -> Result<&Plan> {
        self.prepare(Pass::Infer(shape)).map(|plan| &*plan)
    }

    /// The plan of inference with the loss, for its sizes.
    pub(crate) fn evaluation_plan(&mut self, shape: S) -> Result<&Plan> {
        self.prepare(Pass::Evaluate(shape)).map(|plan| &*plan)
    }

    /// Brings the plan of `pass` to the front.
    pub(super) fn prepare(&mut self, pass: Pass<S>) -> Result<&mut Plan> {
        if let Some(place) = self.plans.iter().position(|(known, _)| *known == pass) {
            self.plans[..=place].rotate_right(1);
        } else {
            let graph = self.record(pass)?;
            let plan = self.engine.compile(&graph, self.options.precision)?;
            self.plans.truncate(MAX_PLANS - 1);
            self.plans.insert(0, (pass, plan));
        }
        Ok(&mut self.plans[0].1)
    }

    /// Builds the graph of `pass`, and takes on any state that it is the first to name.
    pub(super) fn record(&mut self, pass: Pass<S>) -> Result<Graph> {
        let graph = Graph::new();
        let build = |mode, shape, with_loss| {
            let (loss, mut parameters) =
                Net::build(&graph, mode, |net| (self.model)(net, shape, with_loss));
            let frozen: Vec<_> = self.parameters.iter().filter(|it| !it.trainable).collect();
            for parameter in parameters.iter_mut().filter(|it| it.trainable) {
                parameter.trainable = frozen.iter().all(|it| it.name != parameter.name);
            }
            loss.iter().for_each(|loss| graph.output("loss", loss));
            (loss, parameters)
        };
        let (loss, parameters) = match pass {
            Pass::Step(shape) | Pass::Gradients(shape) => build(Mode::Training, shape, true),
            Pass::Evaluate(shape) => build(Mode::Inference, shape, true),
            Pass::Infer(shape) => build(Mode::Inference, shape, false),
            Pass::Apply { .. } => {
                (Some(self.loss_with_kept_gradients(&graph)?), self.parameters.clone())
            }
        };
        let mut moments = Vec::new();
        match (pass, loss) {
            (Pass::Step(_) | Pass::Apply { .. }, Some(loss)) => {
                moments = self.options.optimizer.minimize(&loss, &parameters);
            }
            (Pass::Gradients(_), Some(loss)) => keep_gradients(&loss, &parameters),
            _ => {}
        }
        graph.finish()?;
        self.parameters
            .extend(parameters.into_iter().filter(|it| self.known.insert(it.name.clone())));
        self.moments.extend(moments.into_iter().filter(|it| self.known.insert(it.name.clone())));
        Ok(graph)
    }

    /// The sum of each parameter times its kept gradient, whose derivatives are those gradients.
    fn loss_with_kept_gradients(&self, graph: &Graph) -> Result<Expr> {
        let kept = self.parameters.iter().filter(|it| self.has_gradient(&it.name));
        let terms = kept.map(|it| (it.state(graph) * gradient_state(it, graph)).sum());
        terms.reduce(|sum, term| sum + term).ok_or_else(|| {
            Error::Usage("there are no gradients to apply; compute or set them first".into())
        })
    }
}

fn keep_gradients(loss: &Expr, parameters: &[Parameter]) {
    let graph = loss.graph();
    // Declared even without dropout, so that every such plan takes the same inputs.
    StepInputs::random_counter(graph);
    let trainable: Vec<_> = parameters.iter().filter(|it| it.trainable).collect();
    let states: Vec<_> = trainable.iter().map(|it| it.state(graph)).collect();
    for (parameter, gradient) in trainable.iter().zip(graph.gradients(loss, &states)) {
        if let Some(gradient) = gradient {
            graph.assign(&gradient_state(parameter, graph), &gradient);
        }
    }
}

fn gradient_state(parameter: &Parameter, graph: &Graph) -> Expr {
    graph.state(&gradient_name(&parameter.name), &parameter.shape[..])
}
