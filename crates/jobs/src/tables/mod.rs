//! The task of predicting one column of a table from the others.

mod columns;
mod data;
mod defaults;
mod export;
mod fit;
mod model;
mod predict;
mod setup;

use shardwise_data::InMemory;
use shardwise_data::inputs::is_table;
use shardwise_data::spelling::{IGNORE, INPUTS, TARGET, TASK};
use shardwise_models::Tabular;
use shardwise_nn::OptimizerKind;

use self::data::TableData;
pub use self::fit::{Coefficients, LinearFit};
pub(crate) use self::model::TableModel;
use crate::task::{Kind, has_extension};

pub(crate) const KIND: Kind = Kind {
    name: "table",
    subject: "tables",
    unit: "rows",
    speed_label: "Rows per second",
    flags: &[TARGET, TASK, INPUTS, IGNORE],
    models: || Tabular::ALL.iter().map(|it| it.name()).collect(),
    default_model: || "tabm",
    recognises: |options| {
        let dataset = options.dataset.as_deref();
        matches!(options.data, Some(InMemory::Table(_)))
            || dataset.is_some_and(|it| is_table(it) || has_extension(it, &["xls", "xlsm", "ods"]))
            || (options.column_flag().is_some() && !dataset.is_some_and(|it| it.is_dir()))
    },
    start: setup::start,
    of_checkpoint: |_, _| Ok(None),
    peft_task: None,
    timed_optimizer: OptimizerKind::AdamW,
    has_examples: true,
    divergence_hint: "",
};
