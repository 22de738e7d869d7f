//! The settings that train a language model well when the user names none.

use shardwise_models::{LanguageModel, LanguageRecipe};
use shardwise_nn::{Optimizer, OptimizerKind, Schedule};

use crate::{ScheduleKind, TrainOptions};

const MAX_WARMUP: u64 = 2000;

pub(super) fn seq_len(network: &LanguageModel, is_trained: bool) -> usize {
    network.sizes().context.min(network.recipe(is_trained).seq_len)
}

/// AdamW with clipping, on a cosine after a warm-up, unless the options say or imply otherwise.
pub(super) fn optimizer(options: &TrainOptions, recipe: LanguageRecipe, steps: u64) -> Optimizer {
    let kind = options.implied_optimizer().unwrap_or(OptimizerKind::AdamW);
    let rate = if kind == OptimizerKind::Sgd { recipe.rates.sgd } else { recipe.rates.adam };
    // Two digits, so that the rate that is printed is the one in use.
    let rate = format!("{rate:.1e}").parse();
    let mut optimizer = Optimizer::new(kind, rate.expect("it was printed from a number"));
    optimizer.beta2 = recipe.beta2;
    optimizer.weight_decay = if kind == OptimizerKind::AdamW { 0.1 } else { 0.0 };
    optimizer.clip = 1.0;
    optimizer.schedule = Schedule::cosine((steps / 20).min(MAX_WARMUP));
    // Naming the schedule that is the default must not lose its warm-up.
    let schedule = options.schedule.filter(|&it| it != ScheduleKind::Cosine);
    TrainOptions { schedule, ..options.clone() }.adjust(optimizer)
}
