//! The settings that fit a table well when the user names none.

use shardwise_models::Tabular;
use shardwise_nn::{Optimizer, OptimizerKind, Schedule};

use super::TableModel;
use crate::{Keep, ScheduleKind, TrainOptions};

/// Decorrelating more would cost more than training does.
pub(super) const MAX_DECORRELATED_INPUTS: usize = 256;
/// The steps in which a line settles.
const SETTLING_STEPS: usize = 300;

/// `linear` should end at the optimum itself, so it takes large batches, which have little noise.
/// They are of equal size, as the rows of a short one would weigh more. Few `epochs` call for
/// smaller ones, to leave enough steps.
pub(super) fn batch_size(model: &TableModel, rows: usize, epochs: Option<u64>) -> usize {
    let widest = model.schema.inputs.len().max(model.outputs());
    let most = match model.architecture {
        Tabular::Linear => ((1 << 20) / widest).clamp(256, 16_384),
        _ => (rows / 64).clamp(32, 256),
    };
    let for_steps = epochs.map_or(1, |epochs| SETTLING_STEPS.div_ceil(epochs as usize));
    rows.div_ceil(rows.div_ceil(most).max(for_steps))
}

/// Enough for a number of steps, within bounds.
pub(super) fn epochs(model: &TableModel, rows: usize) -> u64 {
    let (steps, most) =
        if model.architecture == Tabular::Linear { (1000, SETTLING_STEPS) } else { (4000, 200) };
    (steps * batch_size(model, rows, None) / rows.max(1)).clamp(10, most) as u64
}

/// A line ends at that of least squares. An earlier one can beat it only by the luck of the split.
pub(super) fn keep(model: &TableModel) -> Keep {
    let is_line = model.architecture == Tabular::Linear && model.classes().is_none();
    if is_line { Keep::Last } else { Keep::Best }
}

/// Adam on a cosine, unless the options say or imply otherwise.
pub(super) fn optimizer(options: &TrainOptions, model: &TableModel, steps: u64) -> Optimizer {
    let is_linear = model.architecture == Tabular::Linear;
    let kind = options.implied_optimizer().unwrap_or(OptimizerKind::AdamW);
    let rate = match (kind, is_linear) {
        (OptimizerKind::Sgd, false) => 1e-2,
        (_, false) => 3e-3,
        (_, true) => 5e-2,
    };
    let mut optimizer = Optimizer::new(kind, rate);
    // Decay would pull a line away from that of least squares.
    optimizer.weight_decay = if kind == OptimizerKind::AdamW && !is_linear { 0.1 } else { 0.0 };
    optimizer.schedule = Schedule::cosine(steps / 20);
    // Naming the schedule that is the default must not lose its warm-up.
    let schedule = options.schedule.filter(|&it| it != ScheduleKind::Cosine);
    TrainOptions { schedule, ..options.clone() }.adjust(optimizer)
}
