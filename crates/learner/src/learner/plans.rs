//! Records and compiles a learner's graphs, and keeps the plans that were used last.

use std::collections::HashSet;

use shardwise_comm::Compression;
use shardwise_data::Share;
use shardwise_graph::{Expr, Graph};
use shardwise_nn::{Mode, Net, Optimizer, Parameter, StepInputs};
use shardwise_runtime::split::Split;
use shardwise_runtime::{Engine, Plan};
use smallvec::SmallVec;

use super::Learner;
use super::states::gradient_name;
use super::teamwork::WORKER_WEIGHT;
use crate::{Coupling, Result};

/// A model whose shape changes with every sample must not fill the memory with plans.
const MAX_PLANS: usize = 64;

/// The input that multiplies the gradients that are kept.
pub(super) const GRADIENT_WEIGHT: &str = "gradient_weight";

/// Records the model for a shape and, if asked to, returns its loss.
pub(super) type Model<S> = Box<dyn Fn(&Net, S, bool) -> Option<Expr> + Send>;

/// What one plan computes: the call of a [`Learner`] by that name, with its shape.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pass<S = usize> {
    /// Forward, backward and update.
    Step(S),
    /// Forward and backward, for the first batch since an update.
    ComputeGradients(S),
    /// The same for a later batch, whose gradients are added.
    AccumulateGradients(S),
    /// The update alone.
    ApplyGradients,
    /// The model and its loss, in inference mode.
    Evaluate(S),
    /// The model alone, in inference mode.
    Infer(S),
    /// [`Evaluate`](Self::Evaluate) on this worker alone, unless the weights are sharded.
    EvaluateOwn(S),
    /// [`Infer`](Self::Infer) on this worker alone, unless the weights are sharded.
    InferOwn(S),
    /// The workers' weights become their mean.
    AverageWeights,
}

/// What tells plans apart.
#[derive(PartialEq)]
pub(super) struct Key<S> {
    pub pass: Pass<S>,
    /// For an update, the number of parameters that have a gradient. That set only grows, so its
    /// size names it.
    with_gradient: usize,
    /// Each worker's samples, or nothing if they are even or the plan does not depend on them.
    shares: SmallVec<[usize; 16]>,
    compression: Compression,
}

pub(super) struct Compiled<S> {
    pub key: Key<S>,
    pub plan: Plan,
}

impl<S: Copy + PartialEq> Learner<S> {
    /// This worker's plan of `pass`, for its memory and its operations. It is compiled now, if it is
    /// new, and kept for the call to come. Nothing runs, and nothing large is allocated.
    pub fn plan(&mut self, pass: Pass<S>) -> Result<&Plan> {
        self.prepare(pass, None).map(|plan| &*plan)
    }

    /// Brings the plan of `pass` to the front. `shares` take the place of those that are set.
    pub(super) fn prepare(&mut self, pass: Pass<S>, shares: Option<&[usize]>) -> Result<&mut Plan> {
        let key = self.key(pass, shares);
        if let Some(place) = self.plans.iter().position(|known| known.key == key) {
            self.plans[..=place].rotate_right(1);
        } else {
            let plan = self.record(key.pass).and_then(|graph| self.compile(&graph, &key))?;
            self.plans.truncate(MAX_PLANS - 1);
            self.plans.insert(0, Compiled { key, plan });
        }
        Ok(&mut self.plans[0].plan)
    }

    fn key(&self, pass: Pass<S>, shares: Option<&[usize]>) -> Key<S> {
        let is_exact = self.teamwork.as_ref().is_some_and(|it| it.coupling == Coupling::Exact);
        let has_own_plans = is_exact && !self.is_sharded();
        let pass = match pass {
            Pass::EvaluateOwn(shape) if !has_own_plans => Pass::Evaluate(shape),
            Pass::InferOwn(shape) if !has_own_plans => Pass::Infer(shape),
            other => other,
        };
        let is_update = pass == Pass::ApplyGradients;
        let teamwork = self.teamwork.as_ref();
        let shares = teamwork.filter(|it| it.divides(&pass)).map(|it| shares.unwrap_or(&it.shares));
        // Even shares have one key, whether or not they are spelled out.
        let shares = shares.filter(|shares| {
            let (samples, workers) = (shares.iter().sum(), shares.len());
            let even = (0..workers).map(|rank| Share { rank, workers }.rows(samples).len());
            !even.eq(shares.iter().copied())
        });
        Key {
            pass,
            with_gradient: if is_update { self.with_gradient().count() } else { 0 },
            shares: shares.unwrap_or_default().into(),
            compression: teamwork.map_or(Compression::None, |it| it.compression),
        }
    }

    /// Compiles `graph`, with some of it recomputed if it is too large otherwise.
    fn compile(&mut self, graph: &Graph, key: &Key<S>) -> Result<Plan> {
        // Only the step that is compiled while the learner is being split places parameters.
        if self.options.parallelism.is_some() {
            self.teamwork.iter_mut().for_each(|it| it.replicate_unplaced(&self.parameters));
        }
        let split = self.teamwork.as_ref().map(|it| it.split_for(&key.pass, &key.shares, graph));
        let (mut split, precision) = (split.transpose()?.flatten(), self.options.precision);
        let compile = |engine: &Engine, split: Option<&mut Split>| match split {
            Some(split) => engine.compile_split(graph, precision, split, key.compression),
            None => engine.compile(graph, precision),
        };
        let plan = compile(&self.engine, split.as_mut())?;
        if let (Some(split), Some(teamwork)) = (&split, &mut self.teamwork)
            && split.shares.len() == teamwork.split.shares.len()
        {
            teamwork.split.states.extend(split.states.clone());
        }
        self.state_bytes
            .extend(plan.state_sizes().map(|(name, bytes)| (name.into(), bytes as u64)));
        let room = self.room();
        Ok(self.engine.fit(plan, room, |engine| compile(engine, split.as_mut()))?)
    }

    /// Builds the graph of `pass`, and takes on any state that it is the first to name.
    pub(super) fn record(&mut self, pass: Pass<S>) -> Result<Graph> {
        let graph = Graph::new();
        let build = |mode, shape, with_loss| {
            let (loss, mut parameters) =
                Net::build_adapted(&graph, mode, &self.options.adaptation, |net| {
                    (self.model)(net, shape, with_loss)
                });
            let averages = mode == Mode::Training && self.coupling() == Coupling::Gradients;
            if let Some(teamwork) = self.teamwork.as_ref().filter(|_| averages) {
                teamwork.average_buffers(&graph, parameters.iter().filter(|it| !it.trainable));
            }
            let frozen = self.parameters.iter().filter(|it| !it.trainable);
            let frozen: HashSet<_> = frozen.map(|it| &it.name).collect();
            for parameter in parameters.iter_mut().filter(|it| it.trainable) {
                parameter.trainable = !frozen.contains(&parameter.name);
            }
            loss.iter().for_each(|loss| graph.output("loss", loss));
            let weighted =
                |loss: Expr| if averages { loss * graph.input(WORKER_WEIGHT, []) } else { loss };
            (loss.map(weighted), parameters)
        };
        let (loss, parameters) = match pass {
            Pass::Step(shape)
            | Pass::ComputeGradients(shape)
            | Pass::AccumulateGradients(shape) => build(Mode::Training, shape, true),
            Pass::Evaluate(shape) | Pass::EvaluateOwn(shape) => build(Mode::Inference, shape, true),
            Pass::Infer(shape) | Pass::InferOwn(shape) => build(Mode::Inference, shape, false),
            Pass::ApplyGradients | Pass::AverageWeights => (None, Vec::new()),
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
            (Pass::ComputeGradients(_) | Pass::AccumulateGradients(_), Some(loss)) => {
                let adds = matches!(pass, Pass::AccumulateGradients(_));
                keep_gradients(optimizer, &loss, &parameters, adds)
            }
            (Pass::ApplyGradients, _) => {
                let kept = self.with_gradient().map(|it| (it, gradient_state(it, &graph)));
                moments = apply(kept.collect())
            }
            (Pass::AverageWeights, _) => {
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

    /// Those that an update would change. Before there are weights, that is planned to be all.
    fn with_gradient(&self) -> impl Iterator<Item = &Parameter> {
        self.trainable().filter(|it| !self.has_weights() || self.has_gradient(&it.name))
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
