//! transformers' checkpoints of language models: what is read alike for every family.

use std::path::{Path, PathBuf};

use serde_json::Value;
use shardwise_nn::WeightFile;

use super::files::{check_weights_name, field, is_set, require};
use super::generation::{GenerationConfig, token_ids};
use super::{CONFIG, Files, PretrainedError, unsupported};
use crate::LanguageFamily;
use crate::language::Family;

/// Keys that transformers heeds in the config of any model, and that change what it computes.
const REFUSED_UNLESS_FOLLOWED: [&str; 8] = [
    "attention_chunk_size",
    "auto_map",
    "configuration_files",
    "layer_types",
    "per_layer_config",
    "pruned_heads",
    "quantization_config",
    "sliding_window",
];
/// transformers adds the adapter that this file describes to the weights beside it.
const ADAPTER_CONFIG: &str = "adapter_config.json";
/// What may add to a tokenizer's vocabulary, or change how it is applied.
const TOKENIZER_SETTINGS: [&str; 5] = [
    CONFIG,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
];

/// A trained language model from Hugging Face, or from a folder of the same form.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct PretrainedLanguageModel<Config> {
    /// The model.
    pub model: Config,
    /// Its weights, for [`WeightFile::open`].
    pub weights: PathBuf,
    /// The folder that holds them, and its tokenizer if it has one.
    pub folder: PathBuf,
    /// How it asks for text to be generated.
    pub generation: GenerationConfig,
    pub(crate) unapplied_dropout: Vec<&'static str>,
}

impl<Config> PretrainedLanguageModel<Config> {
    /// The folder in which to look for the tokenizer of `model`, a folder or a Hugging Face id.
    /// Of the latter only the tokenizer is downloaded.
    pub fn tokenizer_folder(model: impl AsRef<Path>) -> Result<PathBuf, PretrainedError> {
        let model = model.as_ref();
        let found = Files::read(model, |files| match files {
            Files::Hub(snapshot) if !fetch_tokenizer(files)? => {
                Err(snapshot.lacks("tokenizer.json"))
            }
            _ => Ok(files.folder()),
        });
        found.map_err(|cause| PretrainedError { model: model.display().to_string(), cause })
    }

    pub(crate) fn map<T>(self, convert: impl FnOnce(Config) -> T) -> PretrainedLanguageModel<T> {
        let Self { model, weights, folder, generation, unapplied_dropout } = self;
        let model = convert(model);
        PretrainedLanguageModel { model, weights, folder, generation, unapplied_dropout }
    }
}

impl<Config: LanguageFamily> Family<Config> {
    pub(crate) fn is_described_by(&self, config: &Value) -> bool {
        match config["model_type"].as_str() {
            Some(model_type) => self.model_types.contains(&model_type),
            None => config["architectures"][0] == self.classes[0],
        }
    }

    /// The weights are asked for last, so that a model that will be refused is not downloaded.
    pub(crate) fn open(
        &self,
        files: &Files,
        config: &Value,
    ) -> Result<PretrainedLanguageModel<Config>, String> {
        let in_config = |cause| files.in_file(CONFIG, cause);
        let vocabulary = self.read(config).map_err(in_config)?.sizes().vocabulary;
        let named = weights_name(config).map_err(in_config)?;
        let mut unapplied_dropout = Vec::new();
        for &(key, usual) in self.other_dropout {
            if field(config, key).map_err(in_config)?.unwrap_or(usual) > 0.0 {
                unapplied_dropout.push(key);
            }
        }
        refuse_adapter(files)?;
        let generation = GenerationConfig::read(files, config, vocabulary)?;
        fetch_tokenizer(files)?;
        let weights = files.weights(named)?;

        // transformers believes these two files over the config. Damaged weights are refused later,
        // when they are loaded.
        let mut config = config.clone();
        if let Some(&end) = generation.end_tokens.first() {
            config["eos_token_id"] = end.into();
        }
        if WeightFile::open(&weights).is_ok_and(|it| it.has_untied_head(self.checkpoint_names)) {
            config["tie_word_embeddings"] = false.into();
        }
        let (model, folder) = (self.read(&config).map_err(in_config)?, files.folder());
        Ok(PretrainedLanguageModel { model, weights, folder, generation, unapplied_dropout })
    }

    fn read(&self, config: &Value) -> Result<Config, String> {
        let class = config["architectures"][0].as_str();
        if let Some(class) = class.filter(|class| !self.classes.contains(class)) {
            return Err(unsupported(class));
        }
        require(config, "is_causal", true)?;
        refuse_unfollowed(config, self.follows)?;
        let model = (self.parse)(config)?;
        model.validate().map(|()| model)
    }
}

/// Refuses the keys that any model of transformers may have, apart from those that its family `follows`.
pub(super) fn refuse_unfollowed(config: &Value, follows: &[&str]) -> Result<(), String> {
    require(config, "add_cross_attention", false)?;
    let is_refused = |key: &&str| is_set(&config[key]) && !follows.contains(key);
    let refused = REFUSED_UNLESS_FOLLOWED.into_iter().find(is_refused);
    refused.map_or(Ok(()), |key| Err(format!("it sets `{key}`, which is not supported")))
}

pub(super) fn refuse_adapter(files: &Files) -> Result<(), String> {
    let cause = "an adapter is not a whole model; name the run that it lies in, or merge it with PEFT's `merge_and_unload`";
    if files.has(ADAPTER_CONFIG)? {
        Err(files.in_file(ADAPTER_CONFIG, cause.into()))
    } else {
        Ok(())
    }
}

/// The first `eos_token_id` of `config`, or the family's `usual` one if the key is absent.
pub(crate) fn end_of_text(
    config: &Value,
    usual: Option<u32>,
    vocabulary: usize,
) -> Result<Option<u32>, String> {
    Ok(match config.get("eos_token_id") {
        // A model with a small vocabulary often keeps the default, which it can never produce.
        None => usual.filter(|&id| (id as usize) < vocabulary),
        Some(_) => token_ids(config, "eos_token_id", vocabulary)?.first().copied(),
    })
}

/// For a config: the decimal that was written, which a plain widening to f64 would not give.
pub(crate) fn decimal(value: f32) -> Option<f64> {
    value.to_string().parse().ok()
}

/// Whether there is a tokenizer. The file that marks one comes last, so that it is never seen
/// without the others.
pub(super) fn fetch_tokenizer(files: &Files) -> Result<bool, String> {
    for file in TOKENIZER_SETTINGS {
        files.find(file)?;
    }
    let found = |file| files.find(file).map(|path| path.is_some());
    Ok(found("tokenizer.json")?
        || (found("merges.txt")? && found("vocab.json")?)
        || found("vocab.txt")?)
}

pub(super) fn weights_name(config: &Value) -> Result<Option<&str>, String> {
    const KEY: &str = "transformers_weights";
    field(config, KEY)?.map(|name| check_weights_name(KEY, name).map(|()| name)).transpose()
}
