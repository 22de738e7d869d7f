//! Records and compiles a learner's graphs, and keeps the plans that were used last.

use shardwise_comm::Compression;
use shardwise_graph::{Expr, Graph};
use shardwise_nn::{Mode, Net, Optimizer, Parameter, StepInputs};
use shardwise_runtime::Plan;

use super::states::gradient_name;
use super::teamwork::WORKER_WEIGHT;
use super::{Coupling, Learner};
use crate::{Error, Result};

/// A model whose shape changes with every sample must not fill the memory with plans.
const MAX_PLANS: usize = 64;

/// The input that multiplies the gradients that are kept.
pub(super) const GRADIENT_WEIGHT: &str = "gradient_weight";

/// Records the model for a shape and, if asked to, returns its loss.
pub(super) type Model<S> = Box<dyn Fn(&Net, S, bool) -> Option<Expr> + Send>;

/// What one plan computes.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Pass<S> {
    Step(S),
    /// It adds to the kept gradients, or replaces them.
    Gradients {
        shape: S,
        adds: bool,
    },
    /// The set of parameters that have a gradient only grows, so its size names it.
    Apply {
        with_gradient: usize,
    },
    Evaluate(S),
    Infer(S),
    /// The workers' weights become their mean.
    Average,
}

pub(super) struct Compiled<S> {
    pub pass: Pass<S>,
    /// The shares and the compression that it was split for.
    teamwork: Option<(Vec<usize>, Compression)>,
    pub plan: Plan,
}

impl<S: Copy + PartialEq> Learner<S> {
    /// The plan of inference, for its sizes.
    pub fn inference_plan(&mut self, shape: S) -> Result<&Plan> {
        self.prepare(Pass::Infer(shape)).map(|plan| &*plan)
    }

    /// The plan of inference with the loss, for its sizes.
    pub fn evaluation_plan(&mut self, shape: S) -> Result<&Plan> {
        self.prepare(Pass::Evaluate(shape)).map(|plan| &*plan)
    }

    /// Brings the plan of `pass` to the front.
    pub(super) fn prepare(&mut self, pass: Pass<S>) -> Result<&mut Plan> {
        let key = self.teamwork.as_ref().map(|it| it.key(&pass));
        let is_it = |known: &Compiled<S>| {
            known.pass == pass && known.teamwork.as_ref().map(|it| (&it.0[..], it.1)) == key
        };
        if let Some(place) = self.plans.iter().position(is_it) {
            self.plans[..=place].rotate_right(1);
        } else {
            let teamwork = key.map(|(shares, compression)| (shares.to_vec(), compression));
            let plan = self.compile(pass)?;
            self.plans.truncate(MAX_PLANS - 1);
            self.plans.insert(0, Compiled { pass, teamwork, plan });
        }
        Ok(&mut self.plans[0].plan)
    }

    fn compile(&mut self, pass: Pass<S>) -> Result<Plan> {
        let (graph, precision) = (self.record(pass)?, self.options.precision);
        let Some((mut split, teamwork)) =
            self.teamwork.as_mut().and_then(|it| Some((it.split_for(&pass)?, it)))
        else {
            return Ok(self.engine.compile(&graph, precision)?);
        };
        let plan =
            self.engine.compile_split(&graph, precision, &mut split, teamwork.compression)?;
        teamwork.split.states.extend(split.states);
        Ok(plan)
    }

    /// Builds the graph of `pass`, and takes on any state that it is the first to name.
    pub(super) fn record(&mut self, pass: Pass<S>) -> Result<Graph> {
        let graph = Graph::new();
        for (layer, placement) in self.teamwork.iter().flat_map(|it| &it.split.strategy) {
            if placement.cuts().any(|(axis, _)| matches!(axis, 'c' | 'k')) {
                graph.compose(layer);
            }
        }
        let build = |mode, shape, with_loss| {
            let (loss, mut parameters) =
                Net::build(&graph, mode, |net| (self.model)(net, shape, with_loss));
            let averages = mode == Mode::Training && self.coupling() == Coupling::Gradients;
            if let Some(teamwork) = self.teamwork.as_ref().filter(|_| averages) {
                teamwork.average_buffers(&graph, parameters.iter().filter(|it| !it.trainable));
            }
            let frozen: Vec<_> = self.parameters.iter().filter(|it| !it.trainable).collect();
            for parameter in parameters.iter_mut().filter(|it| it.trainable) {
                parameter.trainable = frozen.iter().all(|it| it.name != parameter.name);
            }
            loss.iter().for_each(|loss| graph.output("loss", loss));
            let weighted =
                |loss: Expr| if averages { loss * graph.input(WORKER_WEIGHT, []) } else { loss };
            (loss.map(weighted), parameters)
        };
        let (loss, parameters) = match pass {
            Pass::Step(shape) | Pass::Gradients { shape, .. } => build(Mode::Training, shape, true),
            Pass::Evaluate(shape) => build(Mode::Inference, shape, true),
            Pass::Infer(shape) => build(Mode::Inference, shape, false),
            Pass::Apply { .. } | Pass::Average => (None, Vec::new()),
        };
        let (optimizer, mut moments) = (&self.options.optimizer, Vec::new());
        let marking = self.teamwork.as_ref().filter(|it| it.marks_gradients());
        let apply = |mut gradients: Vec<(&Parameter, Expr)>| {
            for (parameter, gradient) in &mut gradients {
                marking.inspect(|it| *gradient = it.shared(parameter, gradient));
            }
            optimizer.apply(&graph, &gradients)
        };
        match (pass, loss) {
            (Pass::Step(_), Some(loss)) if marking.is_some() => {
                moments = apply(optimizer.gradients(&loss, &parameters))
            }
            (Pass::Step(_), Some(loss)) => moments = optimizer.minimize(&loss, &parameters),
            (Pass::Gradients { adds, .. }, Some(loss)) => {
                keep_gradients(optimizer, &loss, &parameters, adds)
            }
            (Pass::Apply { with_gradient }, _) => {
                moments = apply(self.kept_gradients(&graph, with_gradient)?)
            }
            (Pass::Average, _) => {
                self.teamwork.iter().for_each(|it| it.average(&graph, &self.parameters))
            }
            _ => {}
        }
        graph.finish()?;
        self.parameters
            .extend(parameters.into_iter().filter(|it| self.known.insert(it.name.clone())));
        self.moments.extend(moments.into_iter().filter(|it| self.known.insert(it.name.clone())));
        Ok(graph)
    }

    /// The parameters that the optimiser updates.
    pub fn trainable(&self) -> impl Iterator<Item = &Parameter> {
        self.parameters.iter().filter(|it| it.trainable)
    }

    /// Where `count` is that of all trainable parameters, their gradients need not exist yet.
    fn kept_gradients(&self, graph: &Graph, count: usize) -> Result<Vec<(&Parameter, Expr)>> {
        let is_all = count == self.trainable().count();
        let kept = self.trainable().filter(|it| is_all || self.has_gradient(&it.name));
        let gradients: Vec<_> = kept.map(|it| (it, gradient_state(it, graph))).collect();
        if gradients.is_empty() {
            let cause = "there are no gradients to apply; compute or set them first";
            return Err(Error::Usage(cause.into()));
        }
        Ok(gradients)
    }
}

fn keep_gradients(optimizer: &Optimizer, loss: &Expr, parameters: &[Parameter], adds: bool) {
    let graph = loss.graph();
    // Declared even without dropout, so that every such plan takes the same inputs.
    StepInputs::random_counter(graph);
    let weighted = loss * graph.input(GRADIENT_WEIGHT, []);
    for (parameter, gradient) in optimizer.gradients(&weighted, parameters) {
        let kept = gradient_state(parameter, graph);
        graph.assign(&kept, &if adds { &kept + gradient } else { gradient });
    }
}

fn gradient_state(parameter: &Parameter, graph: &Graph) -> Expr {
    graph.state(&gradient_name(&parameter.name), &parameter.shape[..])
}
