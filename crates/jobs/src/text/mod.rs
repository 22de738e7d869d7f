//! The task of predicting the next token of a text, and of generating text with what was learnt.

mod chat;
mod data;
mod decoder;
mod defaults;
mod examples;
mod export;
mod generate;
mod generator;
mod model;
mod packed;
mod sampling;
mod setup;

use std::path::Path;

use shardwise_data::InMemory;
use shardwise_data::images::is_cifar;
use shardwise_data::spelling::SEQ_LEN;
use shardwise_models::LanguageModel;
use shardwise_nn::OptimizerKind;

pub use self::chat::Chat;
use self::data::TextData;
use self::decoder::Decoder;
pub(crate) use self::defaults::transformer_optimizer;
use self::generator::TextGenerator;
pub(crate) use self::model::TextModel;
use self::sampling::Sampler;
use crate::task::{Kind, Model, has_extension};

const EXTENSIONS: &[&str] = &["txt", "md", "bin"];
/// Those of a file of separate samples.
const OF_SAMPLES: &[&str] = &["jsonl", "ndjson", "json"];
/// What lies beside a text, as in nanoGPT's folders.
const BESIDE_TEXT: &[&str] = &["py", "pkl", "json", "sh"];

pub(crate) const KIND: Kind = Kind {
    name: "text",
    subject: "text",
    unit: "tokens",
    speed_label: "Tokens per second",
    flags: &[SEQ_LEN],
    models: || LanguageModel::named().iter().map(|it| it.name).collect(),
    default_model: || {
        let on_bytes = LanguageModel::named().into_iter().find(|it| it.tokenizer.is_none());
        on_bytes.expect("one model needs no download").name
    },
    recognises: |options| {
        matches!(options.data, Some(InMemory::Tokens(_)))
            || options
                .dataset
                .as_deref()
                .is_some_and(|it| (is_text(it) && !is_cifar(it)) || has_extension(it, OF_SAMPLES))
    },
    start: setup::start,
    of_checkpoint: |checkpoint, _| {
        Ok(checkpoint
            .language_model()
            .map(|it| Model::Text(TextModel::of_checkpoint(it.model, &it.generation))))
    },
    peft_task: Some("CAUSAL_LM"),
    timed_optimizer: OptimizerKind::AdamW,
    has_examples: true,
    divergence_hint: "",
};

/// Whether `path` is a file of text or tokens, or a folder of only such.
fn is_text(path: &Path) -> bool {
    let entries = std::fs::read_dir(path).into_iter().flatten().flatten();
    let visible = entries.filter(|it| !it.file_name().as_encoded_bytes().starts_with(b"."));
    let mut files =
        visible.map(|it| it.path()).filter(|it| !has_extension(it, BESIDE_TEXT)).peekable();
    has_extension(path, EXTENSIONS)
        || (files.peek().is_some()
            && files.all(|it| has_extension(&it, EXTENSIONS) && it.is_file()))
}
