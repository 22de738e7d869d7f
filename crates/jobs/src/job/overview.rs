//! What is checked and said before the first step.

use shardwise_comm::Compression;
use shardwise_data::Split;
use shardwise_data::spelling::{BATCH_SIZE, FREEZE};
use shardwise_graph::Precision;
use shardwise_learner::strategy::Shard;
use shardwise_nn::{Optimizer, OptimizerKind, Parameter, Schedule};
use shardwise_runtime::Device;

use super::workload::{Demand, Epochs, Workload};
use crate::memory::Footprint;
use crate::run::{Origin, WorkerSettings, precision_name};
use crate::task::{Model, Parts};
use crate::team::{agree, gather_one};
use crate::{Error, Event, Learner, Monitor, Overview, Result, StrategyChoice};

/// A training job whose learner has no weights yet.
pub(super) struct Preflight<'a> {
    pub model: &'a Model,
    pub origin: Option<&'a Origin>,
    pub is_resumed: bool,
    pub parts: Parts,
    pub teamwork: &'a mut WorkerSettings,
    /// Absent where the strategy of `teamwork` stays.
    pub strategy: Option<&'a StrategyChoice>,
    /// Absent where one batch is used again and again, and nothing is validated or saved.
    pub epochs: Option<Epochs<'a>>,
    pub data: String,
    pub length: String,
}

impl Preflight<'_> {
    /// Makes the learner one of the team. Refuses a job that is too large for memory, and else tells
    /// the monitor what it takes.
    pub fn check(self, learner: &mut Learner, monitor: &mut dyn Monitor) -> Result<Overview> {
        let Self { model, origin, is_resumed, parts, teamwork, strategy, epochs, data, length } =
            self;
        if learner.trainable().next().is_none() {
            return Err(Error::Usage(format!("{FREEZE} leaves nothing to train")));
        }
        let warning = parts.check(learner, teamwork.normalising_groups())?;
        let memory = Workload { model, parts, teamwork, epochs }.plan_bytes(learner);
        teamwork.split(learner, (model, parts), strategy, memory, monitor)?;
        let team = learner.team().clone();
        let Demand { needs, loader_bytes } =
            agree(&team, Workload { model, parts, teamwork, epochs }.check(learner))?;
        // The stages of a pipeline differ, and the one that takes most is told.
        let Footprint { arena_bytes, repeated_share, .. } = needs.footprint;
        let repeated = repeated_share.map_or(0, |share| (100.0 * share).ceil().max(1.0) as u64);
        let all =
            gather_one(&team, [needs.bytes, needs.footprint.state_bytes(), arena_bytes, repeated])?;
        let [memory_bytes, state_bytes, activation_bytes, _] =
            all.iter().copied().max().unwrap_or_default();
        let repeated = all.iter().map(|it| it[3]).max().unwrap_or(0);

        // Each step sets its own, as top-k warms up.
        learner.set_compression(Compression::None)?;

        let (engine, options) = (learner.engine(), learner.options());
        let start = match origin {
            None => String::new(),
            Some(Origin { name, new_head: true, .. }) => format!(" from {name}, with a new head"),
            Some(Origin { name, .. }) => format!(" from {name}"),
        };
        let count = |fits: fn(&&Parameter) -> bool| {
            learner.parameters().iter().filter(fits).map(|it| it.elements() as u64).sum()
        };
        let filled =
            epochs.map(|Epochs { task, .. }| task.size(Split::Train) / task.len(Split::Train));
        let overview = Overview {
            parameters: count(|it| it.trainable),
            frozen_parameters: count(|it| it.is_frozen()),
            state_bytes,
            activation_bytes,
            loader_bytes,
            memory_bytes,
            method: describe_method(teamwork, parts, repeated),
            tokens_per_sample: model.tokens_per_sample().map(|it| it.min(filled.unwrap_or(it))),
            model: format!("{}{start}", model.name()),
            is_untrained: origin.is_none() && !is_resumed,
            data: format!("{data}, {}", model.describe_samples()),
            columns: epochs.map(|it| it.task.describe_columns()).unwrap_or_default(),
            training: format!(
                "{length}, batch {parts}, {}",
                describe_optimizer(&options.optimizer)
            ),
            device: format!("{}, {}", engine.describe(), precision_name(options.precision)),
            workers: (teamwork.workers > 1).then(|| teamwork.to_string()),
        };
        monitor.observe(Event::Planned(&overview));
        note_slow_precision(learner, monitor);
        warning.iter().for_each(|it| monitor.observe(Event::Notice(it)));
        if parts.size() < teamwork.workers && !learner.is_sharded() {
            monitor.observe(Event::Notice(&format!(
                "{} workers share {} samples at a time, so some are idle; raise {BATCH_SIZE}",
                teamwork.workers,
                parts.size()
            )));
        }
        Ok(overview)
    }
}

/// How the step is run, beside the split of its layers. So many percent of its operations are `repeated`.
fn describe_method(teamwork: &WorkerSettings, parts: Parts, repeated: u64) -> String {
    let mut strategy = teamwork.strategy.clone();
    strategy.micro_batches = strategy.micro_batches.min(parts.size());
    strategy.shard = if teamwork.workers > 1 { strategy.shard } else { Shard::Nothing };
    let mut words = strategy.methods();
    words.extend(
        (repeated > 0).then(|| format!("activations recomputed, for {repeated}% more operations")),
    );
    words.join(", ")
}

pub(crate) fn note_slow_precision(learner: &Learner, monitor: &mut dyn Monitor) {
    let (engine, precision) = (learner.engine(), learner.options().precision);
    let is_slow = match precision {
        Precision::F32 => false,
        Precision::Bf16 => !engine.has_fast_bf16(),
        _ => true,
    };
    if is_slow && engine.device() == Device::Cpu {
        let (isa, name) = (engine.isa(), precision_name(precision));
        monitor.observe(Event::Notice(&format!(
            "the {isa} kernels do not multiply in {name}, so it saves memory here but brings no speed"
        )));
    }
}

pub(crate) fn describe_optimizer(optimizer: &Optimizer) -> String {
    let kind = match optimizer.kind {
        OptimizerKind::Sgd if optimizer.nesterov => "Nesterov SGD".into(),
        OptimizerKind::Sgd => "SGD".into(),
        other => format!("{other:?}"),
    };
    let schedule = match optimizer.schedule {
        Schedule::OneCycle => "one-cycle".into(),
        Schedule::Cosine { warmup_steps: 0, .. } => "cosine".into(),
        Schedule::Cosine { warmup_steps, .. } => {
            format!("cosine after {warmup_steps} steps of warm-up")
        }
        other => format!("{other:?}").to_lowercase(),
    };
    format!("{kind} at {:?} ({schedule})", optimizer.learning_rate)
}

/// Gives `learner` the weights that a run starts from.
pub(super) fn first_weights(
    learner: &mut Learner,
    model: &Model,
    origin: Option<&Origin>,
) -> Result<()> {
    let Some(Origin { weights, new_head, .. }) = origin else { return learner.initialise() };
    learner.load_weights(weights, model.head().pop().filter(|_| *new_head))
}
