//! The settings that fit a table well when the user names none.

use shardwise_data::Split;
use shardwise_data::tables::{Scaling, Table};
use shardwise_models::{Ensemble, Tabular};
use shardwise_nn::{Optimizer, OptimizerKind, Schedule};

use super::TableModel;
use super::model::EMBEDDING_WIDTH;
use crate::{Keep, ScheduleKind, TrainOptions};

/// Decorrelating more would cost more than training does.
const MAX_DECORRELATED_INPUTS: usize = 256;
/// The steps in which a model settles.
const SETTLING_STEPS: usize = 300;

/// An ensemble on fewer training rows than these learns slowly and with dropout, as it could memorise them.
const FEW_ROWS: usize = 2000;
/// The multiplications of all its forward passes. It has as many members as that allows, within bounds.
const ENSEMBLE_WORK: f64 = 1.2e11;
const MOST_RAMPS_OF_A_FEATURE: usize = 32;
const MOST_RAMPS: usize = 512;
/// With fewer validation rows, the lowest loss is mostly luck.
const LEAST_ROWS_TO_CHOOSE: usize = 100;

/// The sizes of a model for `table`, and the scaling that it takes.
pub(super) fn fitted(architecture: Tabular, table: &Table) -> (Tabular, Scaling) {
    if let Tabular::TabM(small) = architecture {
        let scaling = Scaling::robust(table, |features| {
            (MOST_RAMPS / features.max(1)).min(MOST_RAMPS_OF_A_FEATURE)
        });
        let rows = table.rows(Split::Train).len();
        let inputs = scaling.width() + EMBEDDING_WIDTH * scaling.features().embedded.len();
        let of_a_row = small.width * (inputs + small.width + table.schema().classes.len());
        let members =
            ENSEMBLE_WORK / (ensemble_epochs(rows) as f64 * rows as f64 * of_a_row as f64);
        let members = (members as usize).clamp(2, small.members);
        let pace = if rows < FEW_ROWS { small.pace } else { 10 };
        return (Tabular::TabM(Ensemble { members, pace, ..small }), scaling);
    }
    let scaling = Scaling::standardising(table);
    let is_line = architecture == Tabular::Linear && scaling.target().is_some();
    let decorrelates = is_line && scaling.width() <= MAX_DECORRELATED_INPUTS;
    (architecture, if decorrelates { scaling.decorrelated(table) } else { scaling })
}

pub(super) fn dropout(architecture: Tabular, rows: usize) -> f32 {
    if matches!(architecture, Tabular::TabM(_)) && rows < FEW_ROWS { 0.1 } else { 0.0 }
}

/// The time of a run grows with the square root of its rows.
fn ensemble_epochs(rows: usize) -> u64 {
    ((4000.0 / (rows as f64).sqrt()) as u64).clamp(2, 60)
}

/// `linear` should end at the optimum itself, so it takes large batches, which have little noise.
/// They are of equal size, as the rows of a short one would weigh more. Few `epochs` call for
/// smaller ones, to leave enough steps.
pub(super) fn batch_size(model: &TableModel, rows: usize, epochs: Option<u64>) -> usize {
    let widest = model.scaling.width().max(model.outputs());
    let most = match model.architecture {
        Tabular::Linear => ((1 << 20) / widest).clamp(256, 16_384),
        Tabular::TabM(_) => (rows / 40).clamp(32, 256).max((rows / 1000).min(1024)),
        _ => (rows / 64).clamp(32, 256),
    };
    let for_steps = epochs.map_or(1, |epochs| SETTLING_STEPS.div_ceil(epochs as usize));
    rows.div_ceil(rows.div_ceil(most).max(for_steps))
}

/// Enough for a number of steps, within bounds.
pub(super) fn epochs(model: &TableModel, rows: usize) -> u64 {
    if let Tabular::TabM(_) = model.architecture {
        let batches = rows.div_ceil(batch_size(model, rows, None).max(1)).max(1);
        return ensemble_epochs(rows).max(SETTLING_STEPS.div_ceil(batches) as u64);
    }
    let (steps, most) =
        if model.architecture == Tabular::Linear { (1000, SETTLING_STEPS) } else { (4000, 200) };
    (steps * batch_size(model, rows, None) / rows.max(1)).clamp(10, most) as u64
}

/// A line ends at that of least squares, and an ensemble's usual length is made to end well. An earlier
/// step beats the first only by the luck of the split, and mostly so the second where few rows validate.
pub(super) fn keep(model: &TableModel, validation_rows: usize, epochs: Option<u64>) -> Keep {
    match model.architecture {
        Tabular::Linear if model.classes().is_none() => Keep::Last,
        Tabular::TabM(_) if validation_rows < LEAST_ROWS_TO_CHOOSE && epochs.is_none() => {
            Keep::Last
        }
        _ => Keep::Best,
    }
}

/// Adam on a cosine, unless the options say or imply otherwise.
pub(super) fn optimizer(
    options: &TrainOptions,
    model: &TableModel,
    rows: usize,
    steps: u64,
) -> Optimizer {
    let is_linear = model.architecture == Tabular::Linear;
    let is_ensemble = matches!(model.architecture, Tabular::TabM(_));
    let kind = options.implied_optimizer().unwrap_or(OptimizerKind::AdamW);
    let rate = match (kind, is_linear) {
        (OptimizerKind::Sgd, false) => 1e-2,
        _ if is_ensemble && rows >= FEW_ROWS => 1e-2,
        (_, false) => 3e-3,
        (_, true) => 5e-2,
    };
    let mut optimizer = Optimizer::new(kind, rate);
    // Decay would pull a line away from that of least squares.
    optimizer.weight_decay = match kind {
        OptimizerKind::AdamW if is_ensemble => 0.3,
        OptimizerKind::AdamW if !is_linear => 0.1,
        _ => 0.0,
    };
    optimizer.schedule = Schedule::cosine(steps / 20);
    // Naming the schedule that is the default must not lose its warm-up.
    let schedule = options.schedule.filter(|&it| it != ScheduleKind::Cosine);
    TrainOptions { schedule, ..options.clone() }.adjust(optimizer)
}
