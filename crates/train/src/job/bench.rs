//! Times training steps on random data.

use std::time::{Duration, Instant};

use serde::Serialize;
use shardwise_nn::{Optimizer, OptimizerKind};
use shardwise_runtime::Device;

use super::overview::{Proposal, first_weights};
use crate::task::{Feed, Model, Parts, Purpose, Setup};
use crate::{Error, Learner, LearnerOptions, Monitor, Profile, Result, TrainOptions, memory};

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
    /// The peak resident size of the process, where the system tells it.
    pub peak_memory_bytes: Option<u64>,
    /// The steps that were timed.
    pub steps: u64,
    /// The samples in each.
    pub batch_size: usize,
    /// The number of workers.
    pub workers: usize,
    /// The kind of device.
    pub device: String,
    /// The time of each layer, if it was asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub profile: Option<Profile>,
}

/// Times the step that [`train`](crate::train) would take with these options, on random data.
///
/// A data set only lends its shapes, and nothing is written. The defaults differ from training's:
/// SGD with momentum for images, no dropout, no clipping, and 1,000 classes (10 for `convnet`).
pub fn bench(options: &TrainOptions, monitor: &mut dyn Monitor) -> Result<Benchmark> {
    options.check()?;
    let Setup { task, origin, .. } = Setup::new(options, Purpose::Timing, monitor)?;
    let (model, usual_batch) = (task.model(), task.defaults(origin.as_ref(), None, 1).batch_size);
    drop(task);
    let (batch_size, steps) =
        (options.batch_size.unwrap_or(usual_batch), options.steps.unwrap_or(DEFAULT_STEPS));

    let mut setting = LearnerOptions::new(optimizer(options, &model), steps);
    (setting.seed, setting.precision) = (options.seed, options.precision);
    (setting.engine.device, setting.engine.threads) = (options.device, options.threads);
    let mut learner = model.learner(setting)?;
    let parts = Parts { batch_size, most: options.accumulate.unwrap_or(1) };
    let (data, length) = ("random samples".into(), format!("steps {steps}"));
    Proposal { model: &model, origin: origin.as_ref(), parts, buffers: 1, data, length }
        .announce(&mut learner, monitor)?;
    first_weights(&mut learner, &model, origin.as_ref())?;

    let batches = model.random_batches(batch_size, options.seed.wrapping_add(1));
    let mut feed = Feed::new(batches, parts, &model, &learner);
    let mut timed_step = |learner: &mut Learner| {
        if monitor.should_stop() {
            return Err(Error::Interrupted);
        }
        let began = Instant::now();
        match feed.step(learner, true, monitor)?.loss_sum {
            loss if loss.is_finite() => Ok(began.elapsed()),
            loss => Err(Error::Diverged {
                step: learner.steps(),
                advice: format!("the loss is {loss}, which would falsify the timing; lower --lr"),
            }),
        }
    };

    let mut warmed = Duration::ZERO;
    if options.device != Device::Cpu {
        // This one also compiles and tunes, which says nothing of how warm the GPU is.
        timed_step(&mut learner)?;
    }
    while warmed < WARM_UP {
        warmed += timed_step(&mut learner)?;
    }
    if options.profile {
        learner.start_profile(batch_size)?;
    }
    let mut times = (0..steps).map(|_| timed_step(&mut learner)).collect::<Result<Vec<_>>>()?;
    times.sort_unstable();
    let step_seconds = (times[(times.len() - 1) / 2] + times[times.len() / 2]).as_secs_f64() / 2.0;
    let samples_per_second = batch_size as f64 / step_seconds;
    let part = learner.step_cost(parts.size(), parts.count() > 1)?;
    let flops = part.flops as f64 * (batch_size as f64 / parts.size() as f64);
    Ok(Benchmark {
        step_seconds,
        samples_per_second,
        tokens_per_second: model.tokens_per_sample().map(|it| it as f64 * samples_per_second),
        gflops: flops / step_seconds / 1e9,
        peak_gflops: learner.measure_peak_gflops(),
        peak_memory_bytes: memory::peak_bytes(),
        steps,
        batch_size,
        workers: 1,
        device: learner.engine().device().to_string(),
        profile: learner.profile(batch_size),
    })
}

/// At a rate that keeps any model finite on random data.
fn optimizer(options: &TrainOptions, model: &Model) -> Optimizer {
    let usual = match model {
        Model::Images(_) => OptimizerKind::Sgd,
        Model::Text(_) | Model::Table(_) => OptimizerKind::AdamW,
    };
    options.adjust(match options.implied_optimizer().unwrap_or(usual) {
        OptimizerKind::Sgd => Optimizer::sgd(1e-3),
        OptimizerKind::AdamW => Optimizer::adamw(1e-4),
        other => Optimizer::new(other, 1e-4),
    })
}
