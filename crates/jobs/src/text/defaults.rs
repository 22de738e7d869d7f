//! The settings that train a language model well when the user names none.

use shardwise_models::Gpt2;
use shardwise_nn::{Optimizer, OptimizerKind, Schedule};

use super::TextModel;
use crate::{ScheduleKind, TrainOptions};

const MAX_WARMUP: u64 = 2000;

fn is_small(gpt2: &Gpt2) -> bool {
    gpt2.width <= 256
}

pub(super) fn seq_len(gpt2: &Gpt2) -> usize {
    gpt2.context.min(if is_small(gpt2) { 64 } else { 256 })
}

/// About a thousand tokens.
pub(crate) fn batch_size(model: &TextModel) -> usize {
    1024usize.div_ceil(model.seq_len).min(64)
}

pub(super) fn epochs(gpt2: &Gpt2, is_trained: bool) -> u64 {
    if is_small(gpt2) && !is_trained { 3 } else { 1 }
}

/// AdamW with clipping, on a cosine after a warm-up, unless the options say or imply otherwise.
pub(super) fn optimizer(
    options: &TrainOptions,
    gpt2: &Gpt2,
    is_trained: bool,
    steps: u64,
) -> Optimizer {
    let kind = options.implied_optimizer().unwrap_or(OptimizerKind::AdamW);
    // GPT-3's rate at the width of `gpt2`, and in inverse proportion to the width elsewhere.
    let adam_rate = (6e-4 * 768.0 / gpt2.width as f64).min(3e-3);
    let rate = if kind == OptimizerKind::Sgd { 0.1 } else { adam_rate };
    let rate = format!("{:.1e}", if is_trained { rate / 6.0 } else { rate }).parse();
    let mut optimizer = Optimizer::new(kind, rate.expect("it was printed from a number"));
    optimizer.beta2 = if is_small(gpt2) { 0.99 } else { 0.95 };
    optimizer.weight_decay = if kind == OptimizerKind::AdamW { 0.1 } else { 0.0 };
    optimizer.clip = 1.0;
    optimizer.schedule = Schedule::cosine((steps / 20).min(MAX_WARMUP));
    // Naming the schedule that is the default must not lose its warm-up.
    let schedule = options.schedule.filter(|&it| it != ScheduleKind::Cosine);
    TrainOptions { schedule, ..options.clone() }.adjust(optimizer)
}
