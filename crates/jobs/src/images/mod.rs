//! The task of classifying images.

mod data;
mod defaults;
mod export;
mod model;
mod predict;
mod setup;

use shardwise_data::spelling::{AUGMENT, IMAGE_SIZE};
use shardwise_models::Architecture;
use shardwise_nn::OptimizerKind;

use self::data::ImageData;
pub(crate) use self::model::ImageModel;
use crate::task::Kind;

pub(crate) const KIND: Kind = Kind {
    name: "images",
    subject: "images",
    unit: "images",
    speed_label: "Images per second",
    flags: &[IMAGE_SIZE, AUGMENT],
    models: || Architecture::ALL.iter().map(|it| it.name()).collect(),
    default_model: || Architecture::ALL[0].name(),
    // Images come in many forms, and are what no other task recognises.
    recognises: |_| true,
    start: setup::start,
    of_checkpoint: model::of_checkpoint,
    peft_task: None,
    timed_optimizer: OptimizerKind::Sgd,
    has_examples: false,
    divergence_hint: " If the images are floats, check that they are of ordinary size.",
};
