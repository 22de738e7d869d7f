//! The settings that train a language model well when the user names none.

use shardwise_data::images::Augmentation;
use shardwise_models::{LanguageModel, LanguageRecipe, LearningRates};
use shardwise_nn::{Optimizer, OptimizerKind, Schedule};

use super::TextModel;
use crate::task::{Defaults, Task};
use crate::{Keep, ScheduleKind, TrainOptions};

const MAX_WARMUP: u64 = 2000;

pub(super) fn seq_len(network: &LanguageModel, is_trained: bool) -> usize {
    network.sizes().context.min(network.recipe(is_trained).seq_len)
}

/// Those of a run of `model` whose samples are windows or rows of its length.
pub(super) fn of_run(model: &TextModel, is_trained: bool) -> Defaults {
    Defaults {
        batch_size: model.usual_batch_size(usize::MAX),
        epochs: model.network.recipe(is_trained).epochs,
        loaders: usize::from(!model.is_packed),
        augment: Augmentation::None,
        keep: Keep::Best,
    }
}

pub(super) fn optimizer(
    options: &TrainOptions,
    model: &TextModel,
    is_trained: bool,
    steps: u64,
) -> Optimizer {
    let LanguageRecipe { rates, beta2, .. } = model.network.recipe(is_trained);
    transformer_optimizer(options, rates, beta2, steps)
}

/// AdamW with clipping, on a cosine after a warm-up, unless the options say or imply otherwise.
pub(crate) fn transformer_optimizer(
    options: &TrainOptions,
    rates: LearningRates,
    beta2: f64,
    steps: u64,
) -> Optimizer {
    let kind = options.implied_optimizer().unwrap_or(OptimizerKind::AdamW);
    let rate = if kind == OptimizerKind::Sgd { rates.sgd } else { rates.adam };
    // Two digits, so that the rate that is printed is the one in use.
    let rate = format!("{rate:.1e}").parse();
    let mut optimizer = Optimizer::new(kind, rate.expect("it was printed from a number"));
    optimizer.beta2 = beta2;
    optimizer.weight_decay = if kind == OptimizerKind::AdamW { 0.1 } else { 0.0 };
    optimizer.clip = 1.0;
    optimizer.schedule = Schedule::cosine((steps / 20).min(MAX_WARMUP));
    // Naming the schedule that is the default must not lose its warm-up.
    let schedule = options.schedule.filter(|&it| it != ScheduleKind::Cosine);
    TrainOptions { schedule, ..options.clone() }.adjust(optimizer)
}
