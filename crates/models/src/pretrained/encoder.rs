//! transformers' checkpoints of text encoders: what is read alike for every family.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde_json::Value;

use super::files::{field, require};
use super::transformers::{fetch_tokenizer, refuse_adapter, refuse_unfollowed, weights_name};
use super::{CONFIG, Files, MAX_CLASSES};
use crate::Encoder;
use crate::encoder::CLASSIFIER_ENDING;

/// A trained text encoder from Hugging Face, or from a folder of the same form.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct PretrainedEncoder {
    /// The model.
    pub model: Encoder,
    /// The name of each class. There is none unless it has been trained to classify texts.
    pub class_names: Vec<String>,
    /// Its weights, for [`WeightFile::open`](shardwise_nn::WeightFile::open).
    pub weights: PathBuf,
    /// The folder that holds them and its tokenizer.
    pub folder: PathBuf,
}

impl PretrainedEncoder {
    /// The weights are asked for last, so that a model that will be refused is not downloaded.
    pub(crate) fn from_files(
        files: &Files,
        config: &Value,
        parse: impl Fn(&Value) -> Result<Encoder, String>,
    ) -> Result<Self, String> {
        let read = || {
            refuse_unfollowed(config, &[])?;
            require(config, "is_decoder", false)?;
            require(config, "is_causal", false)?;
            let model = parse(config)?;
            model.validate()?;
            Ok((model, class_names(config)?, weights_name(config)?))
        };
        let (model, class_names, named) = read().map_err(|cause| files.in_file(CONFIG, cause))?;
        refuse_adapter(files)?;
        if !fetch_tokenizer(files)? {
            return Err("it has no tokenizer: neither a tokenizer.json nor a vocabulary".into());
        }
        Ok(Self { model, class_names, weights: files.weights(named)?, folder: files.folder() })
    }
}

/// A head for any other task, such as filling in masked words, giving a score or choosing several classes, is of no use here.
fn class_names(config: &Value) -> Result<Vec<String>, String> {
    if !config["architectures"][0].as_str().is_some_and(|it| it.ends_with(CLASSIFIER_ENDING)) {
        return Ok(Vec::new());
    }
    let named = field::<BTreeMap<&str, Value>>(config, "id2label")?.unwrap_or_default();
    let count = Some(named.len()).filter(|&it| it > 0).or(field(config, "num_labels")?);
    let count = count.unwrap_or(2);
    if count == 1 || require(config, "problem_type", "single_label_classification").is_err() {
        return Ok(Vec::new());
    } else if !(2..=MAX_CLASSES).contains(&count) {
        return Err(format!("`id2label` must have 2 to {MAX_CLASSES} classes, and has {count}"));
    }
    let name = |class: usize| match named.get(&class.to_string()[..]) {
        Some(Value::String(name)) => Ok(name.clone()),
        Some(number) => Ok(number.to_string()),
        None if named.is_empty() => Ok(format!("LABEL_{class}")),
        None => Err(format!("`id2label` has no name for class {class}")),
    };
    (0..count).map(name).collect()
}
