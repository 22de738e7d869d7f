//! The task of classifying texts, such as sentences or reviews, with a trained encoder.

mod data;
mod export;
mod model;
mod predict;
mod setup;

use shardwise_data::spelling::{IGNORE, INPUTS, SEQ_LEN, TARGET, TASK};
use shardwise_nn::OptimizerKind;

use self::data::SentenceData;
pub(crate) use self::model::SentenceModel;
use crate::task::Kind;

pub(crate) const KIND: Kind = Kind {
    name: "sentences",
    subject: "sentences",
    unit: "texts",
    speed_label: "Texts per second",
    flags: &[SEQ_LEN, TARGET, TASK, INPUTS, IGNORE],
    // An encoder is of use only once it has read far more text than any table has.
    models: Vec::new,
    default_model: || "distilbert/distilbert-base-uncased",
    recognises: |_| false,
    start: setup::start,
    of_checkpoint: |checkpoint, _| Ok(model::of_checkpoint(checkpoint)),
    peft_task: Some("SEQ_CLS"),
    timed_optimizer: OptimizerKind::AdamW,
    has_examples: false,
    divergence_hint: "",
};
