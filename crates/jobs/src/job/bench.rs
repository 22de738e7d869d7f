//! Times training steps on random data.

use std::time::Duration;

use serde::Serialize;
use serde_json::json;
use shardwise_data::spelling::{LR, SYNC_EVERY};
use shardwise_learner::Pass;
use shardwise_nn::{Optimizer, OptimizerKind};
use shardwise_runtime::Device;

use super::overview::{Preflight, first_weights};
use super::workload::share_evenly;
use crate::run::{Origin, WorkerSettings};
use crate::task::{Feed, FineTuning, Model, Objective, Parts, Purpose, Requests, Setup};
use crate::team::{agree, check_alike, gather_one};
use crate::{
    Error, Learner, LearnerOptions, Monitor, Profile, Result, SyncInterval, TrainOptions, memory,
};

const DEFAULT_STEPS: u64 = 10;
/// The first step takes its memory from the system. Short ones go on until the clock speed settles.
const WARM_UP: Duration = Duration::from_millis(200);

/// How fast a model trains.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Benchmark {
    /// The median time of a whole step: forward, backward and update.
    pub step_seconds: f64,
    /// The batch size over that time.
    pub samples_per_second: f64,
    /// The same in tokens, for a model of text.
    pub tokens_per_second: Option<f64>,
    /// The step's rate, with convolutions counted as direct ones.
    pub gflops: f64,
    /// The rate of the innermost kernel alone, measured after the steps.
    pub peak_gflops: f64,
    /// The peak resident size of the largest worker, where the system tells it.
    pub peak_memory_bytes: Option<u64>,
    /// What worker 0 sends in a step.
    pub bytes_sent: u64,
    /// The steps that were timed.
    pub steps: u64,
    /// The samples in each.
    pub batch_size: usize,
    /// The number of workers.
    pub workers: usize,
    /// The kind of device.
    pub device: String,
    /// The threads, if they were [simulated](simulate_threads). No time or rate above was then measured whole.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub simulated_threads: Option<usize>,
    /// The time of each layer, if it was asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub profile: Option<Profile>,
}

/// Times the step that [`train`](crate::train) would take with these options, on random data.
///
/// A data set only lends its shapes, and nothing is written. The defaults differ from training's:
/// SGD with momentum for images, no dropout, no clipping, and the classes that the model was designed for.
pub fn bench(options: &TrainOptions, monitor: &mut dyn Monitor) -> Result<Benchmark> {
    time_steps(options, false, monitor)
}

/// Predicts what [`bench()`] would report on so many `threads`, each with a core like this one.
///
/// One thread does the tasks of all and times each, and those times are replayed side by side. That
/// leaves out competition for memory, and the caches of the other cores.
pub fn simulate_threads(
    options: &TrainOptions,
    threads: usize,
    monitor: &mut dyn Monitor,
) -> Result<Benchmark> {
    if options.team.size() > 1 || options.device != Device::Cpu {
        let cause = "threads can be simulated only for one worker on the CPU";
        return agree(&options.team, Err(Error::Usage(cause.into())));
    }
    time_steps(&TrainOptions { threads: Some(threads), ..options.clone() }, true, monitor)
}

fn time_steps(
    options: &TrainOptions,
    simulates_threads: bool,
    monitor: &mut dyn Monitor,
) -> Result<Benchmark> {
    let team = &options.team;
    let simulated_threads = options.threads.filter(|_| simulates_threads);
    if options.sync_every == Some(SyncInterval::Epoch) {
        let cause = format!("bench has no epochs; give {SYNC_EVERY} a number of steps");
        return agree(team, Err(Error::Usage(cause)));
    }
    let BenchSetup { model, origin, parts, mut setting, objective } =
        BenchSetup::new(options, monitor)?;
    setting.engine.simulates_threads = simulates_threads;
    let (batch_size, steps, teamwork) =
        (parts.batch_size, setting.steps, &mut WorkerSettings::new(options));
    let mut learner = agree(team, model.learner(setting, &objective))?;
    let (data, length) = ("random samples".into(), format!("steps {steps}"));
    let preflight = Preflight {
        model: &model,
        origin: origin.as_ref(),
        is_resumed: false,
        parts,
        teamwork,
        strategy: Some(&options.strategy.clone().unwrap_or_default()),
        epochs: None,
        data,
        length,
    };
    agree(team, preflight.check(&mut learner, monitor))?;
    agree(team, first_weights(&mut learner, &model, origin.as_ref()))?;
    learner.set_compression(options.compress)?;

    let own = parts.shares(batch_size, team.size())[team.rank()];
    let batches = model.random_batches(own, options.seed.wrapping_add(1 + team.rank() as u64));
    let mut feed = Feed::new(batches, parts, (&model, &objective), &learner);
    let interval = options.sync_every.filter(|_| team.size() > 1);
    let mut taken = 0;
    // Each worker goes by the slowest one's time, so that all take the same number of steps.
    let mut timed_step = |learner: &mut Learner| {
        if feed.synchronise(Requests { save: false, stop: monitor.should_stop() }, Ok(()))?.stop {
            return Err(Error::Interrupted);
        }
        let began = learner.engine().now();
        let loss = feed.step(learner, true, monitor)?.loss_sum;
        taken += 1;
        if interval.is_some_and(|it| it.ends_at(taken)) {
            learner
                .average_weights(&feed.shares().iter().map(|&it| it as u64).collect::<Vec<_>>())?;
        }
        let time = learner.engine().now() - began;
        let times = gather_one(team, (time + feed.waited()).as_secs_f64())?;
        if !loss.is_finite() {
            let advice = format!("the loss is {loss}, which would falsify the timing; lower {LR}");
            return agree(team, Err(Error::diverged(learner.steps(), advice)));
        }
        Ok(Duration::from_secs_f64(times.into_iter().fold(0.0, f64::max)))
    };

    let mut warmed = Duration::ZERO;
    if options.device != Device::Cpu {
        // This one also compiles and tunes, which says nothing of how warm the GPU is.
        timed_step(&mut learner)?;
    }
    while warmed < WARM_UP / simulated_threads.unwrap_or(1) as u32 {
        warmed += timed_step(&mut learner)?;
    }
    if options.profile {
        let shape = model.shape(share_evenly(&mut learner, batch_size)?);
        learner.start_profile(shape)?;
    }
    let sent_before = team.counters().bytes_sent;
    let mut times = (0..steps).map(|_| timed_step(&mut learner)).collect::<Result<Vec<_>>>()?;
    let bytes_sent = (team.counters().bytes_sent - sent_before) / steps;
    times.sort_unstable();
    let step_seconds = match interval {
        // The median would miss the steps that average.
        Some(_) => times.iter().sum::<Duration>().as_secs_f64() / steps as f64,
        None => (times[(times.len() - 1) / 2] + times[times.len() / 2]).as_secs_f64() / 2.0,
    };
    let samples_per_second = batch_size as f64 / step_seconds;
    let shape = model.shape(share_evenly(&mut learner, parts.size())?);
    let pass = if parts.count() > 1 { Pass::AccumulateGradients } else { Pass::Step };
    let flops_of_part = learner.plan(pass(shape))?.flops();
    let flops = flops_of_part as f64 * (batch_size as f64 / parts.size() as f64);
    // Simulated threads share their scratch memory.
    let peak_memory = memory::peak_bytes().filter(|_| simulated_threads.is_none());
    let own_peak = learner.engine_mut().measure_peak_gflops(options.precision);
    let all = gather_one(team, [flops, own_peak, peak_memory.unwrap_or(0) as f64])?;
    let [flops, peak_gflops] = [0, 1].map(|column| all.iter().map(|row| row[column]).sum::<f64>());
    let whole = model.shape(share_evenly(&mut learner, batch_size)?);
    Ok(Benchmark {
        step_seconds,
        samples_per_second,
        tokens_per_second: model.tokens_per_sample().map(|it| it as f64 * samples_per_second),
        gflops: flops / step_seconds / 1e9,
        peak_gflops,
        peak_memory_bytes: peak_memory.and(all.iter().map(|row| row[2] as u64).max()),
        bytes_sent,
        steps,
        batch_size,
        workers: team.size(),
        device: learner.engine().device().to_string(),
        simulated_threads,
        profile: learner.profile(whole),
    })
}

/// The step that is timed or planned.
pub(super) struct BenchSetup {
    pub model: Model,
    pub origin: Option<Origin>,
    pub parts: Parts,
    pub setting: LearnerOptions,
    pub objective: Objective,
}

impl BenchSetup {
    pub fn new(options: &TrainOptions, monitor: &mut dyn Monitor) -> Result<Self> {
        let team = &options.team;
        let setup = options.check().and_then(|()| Setup::new(options, Purpose::Timing, monitor));
        let Setup { task, origin, .. } = agree(team, setup)?;
        let (model, usual) = (task.model(), task.defaults(origin.as_ref(), None, 1));
        let batch_size = options.batch_size.unwrap_or(usual.batch_size);
        let parts = Parts { batch_size, most: options.accumulate.unwrap_or(1) };
        let mut setting =
            LearnerOptions::new(optimizer(options, &model), options.steps.unwrap_or(DEFAULT_STEPS));
        (setting.seed, setting.precision) = (options.seed, options.precision);
        (setting.engine.device, setting.engine.threads) = (options.device, options.threads);
        setting.engine.team = team.clone();
        setting.adaptation =
            agree(team, FineTuning::new(options).adaptation(&model, origin.as_ref()))?;
        let objective = agree(team, Objective::new(options, &*task))?;
        let (batch, workers) = (parts.to_string(), WorkerSettings::new(options));
        check_alike(
            team,
            json!({ "model": model, "batch": batch, "steps": setting.steps, "workers": workers }),
        )?;
        Ok(Self { model, origin, parts, setting, objective })
    }
}

/// At a rate that keeps any model finite on random data.
fn optimizer(options: &TrainOptions, model: &Model) -> Optimizer {
    options.adjust(match options.implied_optimizer().unwrap_or(model.kind().timed_optimizer) {
        OptimizerKind::Sgd => Optimizer::sgd(1e-3),
        OptimizerKind::AdamW => Optimizer::adamw(1e-4),
        other => Optimizer::new(other, 1e-4),
    })
}
