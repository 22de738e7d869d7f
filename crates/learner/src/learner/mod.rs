//! A model with its parameters, its optimiser and its compiled plans.

mod budget;
mod files;
mod plans;
mod scoring;
mod search;
mod shards;
mod split;
mod states;
mod teamwork;

use std::collections::{HashMap, HashSet};
use std::fmt;

use shardwise_graph::{Expr, Precision};
use shardwise_nn::{Adaptation, Generator, Net, Optimizer, Parameter, StepInputs};
use shardwise_runtime::{Engine, EngineOptions, Input, Outputs, Team};
use smallvec::SmallVec;

pub use self::budget::Fit;
pub use self::plans::Pass;
use self::plans::{Compiled, GRADIENT_WEIGHT, Model};
use self::teamwork::{Teamwork, WORKER_WEIGHT};
use crate::memory::budget_for_plan;
use crate::strategy::{Explanation, Strategy, StrategyChoice};
use crate::team::agree;
use crate::{Coupling, Error, Parallelism, Profile, Result};

/// How to set up a [`Learner`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LearnerOptions {
    /// How parameters follow their gradients.
    pub optimizer: Optimizer,
    /// The steps that the optimiser's schedule spans. A constant schedule needs none.
    pub steps: u64,
    /// Decides the first weights and dropout.
    pub seed: u64,
    /// The arithmetic.
    pub precision: Precision,
    /// The device, the threads and the instruction set.
    pub engine: EngineOptions,
    /// How the workers of the engine's team share the model. Without it, each has a model of its own.
    pub parallelism: Option<Parallelism>,
    /// Frozen layers and adapters, for fine-tuning.
    pub adaptation: Adaptation,
    /// The bytes that each worker may take on its device for weights, the optimiser's state, gradients and
    /// activations. By default, most of its share of what is free. A step that needs more recomputes activations.
    /// With [`parallelism`](Self::parallelism), even on one worker, it may also run in micro-batches or shard its states.
    /// A call that cannot meet a figure that is given here is refused.
    pub memory: Option<u64>,
}

impl LearnerOptions {
    /// `optimizer` over `steps` steps, in f32 on every core, with seed 0.
    pub fn new(optimizer: Optimizer, steps: u64) -> Self {
        Self {
            optimizer,
            steps,
            seed: 0,
            precision: Precision::F32,
            engine: EngineOptions::default(),
            parallelism: None,
            adaptation: Adaptation::default(),
            memory: None,
        }
    }

    /// Has the workers of `team` train one model together, with the result that one would get.
    /// `per_sample` names the inputs and outputs whose first axis is the batch's samples.
    ///
    /// Every worker then makes the same calls in the same order: with the shape of the whole batch,
    /// its own [share](Learner::share) of those inputs, and the whole of any others.
    pub fn split(mut self, team: &Team, per_sample: &[&str], strategy: StrategyChoice) -> Self {
        self.engine.team = team.clone();
        self.parallelism = Some(Parallelism::new(per_sample, strategy));
        self
    }
}

/// Trains and runs one model, in a loop of your own.
///
/// The model is two functions. `forward` declares its inputs and outputs for a batch of some
/// shape, and `loss` declares the targets and scores what `forward` returned. The shape `S` is
/// whatever the graph depends on: a batch size, or that and a sequence length. Each shape is
/// compiled when it first comes, and all share the parameters. With [`LearnerOptions::split`], the
/// same model and the same loop run on several workers.
///
/// ```
/// # use shardwise_graph::Expr;
/// # use shardwise_nn::{Net, Optimizer};
/// # use shardwise_runtime::Input;
/// # use shardwise_learner::{Learner, LearnerOptions};
/// fn forward(net: &Net, batch: usize) -> Expr {
///     let y = net.linear("line", &net.graph().input("x", [batch, 1]), 1);
///     net.graph().output("y", &y);
///     y
/// }
///
/// fn loss(net: &Net, y: Expr) -> Expr {
///     y.squared_distance(&net.graph().input("target", y.shape())).mean()
/// }
///
/// let mut learner = Learner::new(forward, loss, 2, LearnerOptions::new(Optimizer::sgd(0.1), 200))?;
/// for _ in 0..200 {
///     learner.step(2, &[("x", Input::F32(&[0.0, 1.0])), ("target", Input::F32(&[1.0, 3.0]))])?;
/// }
/// let y = learner.infer(1, &[("x", Input::F32(&[2.0]))])?.get("y")?;
/// assert!((y[0] - 5.0).abs() < 1e-2);
/// # Ok::<(), shardwise_learner::Error>(())
/// ```
pub struct Learner<S = usize> {
    engine: Engine,
    model: Model<S>,
    /// The one that it was first built for.
    shape: S,
    options: LearnerOptions,
    /// The most recently used comes first.
    plans: Vec<Compiled<S>>,
    parameters: Vec<Parameter>,
    /// The optimiser's states.
    moments: Vec<Parameter>,
    /// The names in `parameters` and `moments`.
    known: HashSet<String>,
    /// How many of `parameters`, from the first, have their first values.
    initialised: usize,
    generator: Generator,
    steps: u64,
    /// The batches whose gradients have been summed since the last update.
    accumulated: u64,
    /// What its plans may take, and the bytes of each state that they have named.
    memory: u64,
    state_bytes: HashMap<String, u64>,
    /// Present once it is one of several workers, or runs in micro-batches.
    teamwork: Option<Teamwork>,
    strategy: Strategy,
    /// What the search found, on the worker that searched.
    explanation: Option<Explanation>,
}

impl<S: Copy + PartialEq> Learner<S> {
    /// Builds the model for `shape`, which shows any mistake in it, and draws its first weights.
    pub fn new<H>(
        forward: impl Fn(&Net, S) -> H + Send + 'static,
        loss: impl Fn(&Net, H) -> Expr + Send + 'static,
        shape: S,
        options: LearnerOptions,
    ) -> Result<Self> {
        let mut learner = Self::lazy(forward, loss, shape, options)?;
        learner.initialise()?;
        Ok(learner)
    }

    /// As [`new`](Self::new), but with no weights until they are loaded, [drawn](Self::initialise) or
    /// first needed. It takes no memory to speak of, so its [plans](Self::plan) can be checked first.
    pub fn lazy<H>(
        forward: impl Fn(&Net, S) -> H + Send + 'static,
        loss: impl Fn(&Net, H) -> Expr + Send + 'static,
        shape: S,
        mut options: LearnerOptions,
    ) -> Result<Self> {
        let (team, parallelism) = (options.engine.team.clone(), options.parallelism.take());
        let alone = Self::alone(forward, loss, shape, options);
        let Some(parallelism) = parallelism else { return alone };
        let mut learner = agree(&team, alone)?;
        learner.split(shape, parallelism)?;
        Ok(learner)
    }

    fn alone<H>(
        forward: impl Fn(&Net, S) -> H + Send + 'static,
        loss: impl Fn(&Net, H) -> Expr + Send + 'static,
        shape: S,
        mut options: LearnerOptions,
    ) -> Result<Self> {
        options.optimizer.scales_loss |= options.precision == Precision::F16;
        let engine = Engine::new(options.engine.clone())?;
        let free = || budget_for_plan(&engine, engine.team().on_machine());
        let mut learner = Self {
            memory: options.memory.unwrap_or_else(free),
            state_bytes: HashMap::new(),
            engine,
            model: Box::new(move |net, shape, with_loss| {
                let heads = forward(net, shape);
                with_loss.then(|| loss(net, heads))
            }),
            shape,
            generator: Generator::new(options.seed),
            options,
            plans: Vec::new(),
            parameters: Vec::new(),
            moments: Vec::new(),
            known: HashSet::new(),
            initialised: 0,
            steps: 0,
            accumulated: 0,
            teamwork: None,
            strategy: Strategy::default(),
            explanation: None,
        };
        learner.record(Pass::Step(shape))?;
        learner.options.adaptation.check(&learner.parameters).map_err(Error::Usage)?;
        Ok(learner)
    }

    /// Takes one training step: forward, backward and update. The outputs include `loss`.
    pub fn step(&mut self, shape: S, inputs: &[(&str, Input<'_>)]) -> Result<Outputs<'_>> {
        self.run(Pass::Step(shape), inputs)
    }

    /// Runs the model and its loss in inference mode. The outputs include `loss`.
    pub fn evaluate(&mut self, shape: S, inputs: &[(&str, Input<'_>)]) -> Result<Outputs<'_>> {
        self.run(Pass::Evaluate(shape), inputs)
    }

    /// Runs the model alone in inference mode, so `inputs` holds no targets.
    pub fn infer(&mut self, shape: S, inputs: &[(&str, Input<'_>)]) -> Result<Outputs<'_>> {
        self.run(Pass::Infer(shape), inputs)
    }

    /// The first half of a [`step`](Self::step): it keeps the [`gradient`](Self::gradient)s and
    /// updates nothing but running statistics. The outputs include `loss`.
    pub fn compute_gradients(
        &mut self,
        shape: S,
        inputs: &[(&str, Input<'_>)],
    ) -> Result<Outputs<'_>> {
        self.accumulated = 0;
        self.accumulate_gradients(shape, inputs, 1.0)
    }

    /// As [`compute_gradients`](Self::compute_gradients), but adds `weight` times the gradients to
    /// those computed since the last update. With each part's share of the samples as its weight,
    /// the parts of a batch give the gradients of its mean loss.
    pub fn accumulate_gradients(
        &mut self,
        shape: S,
        inputs: &[(&str, Input<'_>)],
        weight: f32,
    ) -> Result<Outputs<'_>> {
        let mut inputs = SmallVec::<[_; 16]>::from_slice(inputs);
        inputs.push((GRADIENT_WEIGHT, Input::F32(std::slice::from_ref(&weight))));
        let pass =
            if self.accumulated > 0 { Pass::AccumulateGradients } else { Pass::ComputeGradients };
        self.run(pass(shape), &inputs)
    }

    /// The second half of a [`step`](Self::step): clips and applies the gradients that were last
    /// computed or set.
    pub fn apply_gradients(&mut self) -> Result<()> {
        if !self.trainable().any(|it| self.has_gradient(&it.name)) {
            let cause = "there are no gradients to apply; compute or set them first";
            return Err(Error::Usage(cause.into()));
        }
        self.run(Pass::ApplyGradients, &[]).map(drop)
    }

    /// The number of updates so far, which is the optimiser's place in its schedule.
    pub fn steps(&self) -> u64 {
        self.steps
    }

    /// How many of those f16 has skipped, because their gradients overflowed.
    pub fn skipped_steps(&self) -> u64 {
        self.engine.state(Optimizer::SKIPPED_STEPS).map_or(0, |count| count[0] as u64)
    }

    /// Moves to another place in the schedule.
    pub fn set_steps(&mut self, steps: u64) {
        self.steps = steps;
    }

    /// Sets the learning rate at the schedule's peak. Nothing is compiled again.
    pub fn set_learning_rate(&mut self, learning_rate: f64) {
        self.options.optimizer.learning_rate = learning_rate;
    }

    /// The engine, for its device, threads and instruction set.
    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    /// Times the layers of each [`step`](Self::step) at `shape` from now on.
    pub fn start_profile(&mut self, shape: S) -> Result<()> {
        self.prepare(Pass::Step(shape), None)?.start_profile();
        Ok(())
    }

    /// The timings since [`start_profile`](Self::start_profile), if any step was timed.
    pub fn profile(&self, shape: S) -> Option<Profile> {
        let steps = self.plans.iter().filter(|it| it.key.pass == Pass::Step(shape));
        let mut timings = steps.map(|it| it.plan.profile());
        timings
            .find(|units| units.iter().any(|unit| unit.seconds > 0.0))
            .map(|it| Profile::new(&it))
    }

    /// The engine, for plans of your own on the same states.
    pub fn engine_mut(&mut self) -> &mut Engine {
        &mut self.engine
    }

    /// How it was set up.
    pub fn options(&self) -> &LearnerOptions {
        &self.options
    }

    fn step_inputs(&self) -> StepInputs {
        // Each part of a batch has dropout of its own, as has a worker with a graph of its own.
        let worker = if self.coupling() == Coupling::Exact { 0 } else { self.team().rank() as u64 };
        let part = self.accumulated + (worker << 32);
        let seed = self.options.seed ^ part.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        self.options.optimizer.step_inputs(self.steps, self.options.steps, seed)
    }

    fn run(&mut self, pass: Pass<S>, inputs: &[(&str, Input<'_>)]) -> Result<Outputs<'_>> {
        self.prepare(pass, None)?;
        self.run_prepared(inputs)
    }

    /// As [`run`](Self::run), where the workers have these `shares` of the samples for once.
    fn run_shared(
        &mut self,
        pass: Pass<S>,
        shares: &[usize],
        inputs: &[(&str, Input<'_>)],
    ) -> Result<Outputs<'_>> {
        self.prepare(pass, Some(shares))?;
        self.run_prepared(inputs)
    }

    /// Runs the plan at the front, with the inputs that the learner gives itself added to `inputs`.
    fn run_prepared(&mut self, inputs: &[(&str, Input<'_>)]) -> Result<Outputs<'_>> {
        self.initialise()?;
        let (pass, scalars) = (self.plans[0].key.pass, self.step_inputs());
        let weight = [self.teamwork.as_ref().map_or(1.0, |it| it.weight(self.team()))];
        let [step, random_counter] =
            scalars.step_and_counter().map(|(name, it)| (name, Input::I32(it)));
        let mut inputs = SmallVec::<[_; 16]>::from_slice(inputs);
        let updates = matches!(pass, Pass::Step(_) | Pass::ApplyGradients);
        if updates {
            inputs.extend(scalars.reals().map(|(name, it)| (name, Input::F32(it))));
            inputs.push(step);
        }
        let accumulates = matches!(pass, Pass::ComputeGradients(_) | Pass::AccumulateGradients(_));
        if updates || accumulates {
            inputs.push(random_counter);
        }
        if self.coupling() == Coupling::Gradients && (accumulates || matches!(pass, Pass::Step(_)))
        {
            inputs.push((WORKER_WEIGHT, Input::F32(&weight)));
        }
        self.agree_on_inputs(&inputs)?;
        let outputs = self.engine.run(&mut self.plans[0].plan, &inputs)?;
        self.steps += u64::from(updates);
        self.accumulated = if updates { 0 } else { self.accumulated + u64::from(accumulates) };
        Ok(outputs)
    }

    /// Has all who share the plan at the front refuse it if one's `inputs` or memory do not suit it. The others
    /// would otherwise start, and take that worker's next call for its part in this one.
    fn agree_on_inputs(&self, inputs: &[(&str, Input<'_>)]) -> Result<()> {
        let plan = &self.plans[0].plan;
        if !plan.is_joint() {
            return self.check_memory(plan);
        }
        let checked = self.check_memory(plan).and_then(|()| Ok(plan.check_inputs(inputs)?));
        let mut refusals = [i64::from(checked.is_err())];
        self.team().sum(&mut refusals)?;
        if refusals == [0] { Ok(()) } else { agree(self.team(), checked) }
    }
}

impl<S> fmt::Debug for Learner<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Learner of {} tensors at step {}", self.parameters.len(), self.steps)
    }
}
