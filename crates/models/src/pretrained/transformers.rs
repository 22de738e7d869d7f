//! GPT-2 as transformers describes it in `config.json`.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use shardwise_nn::WeightFile;

use super::files::{check_weights_name, field, is_set};
use super::generation::{GenerationConfig, token_ids};
use super::timm::unsupported;
use super::{CONFIG, Files, PretrainedError};
use crate::Gpt2;

/// The classes whose weights are those of a language model.
const CLASSES: [&str; 2] = ["GPT2LMHeadModel", "GPT2Model"];
/// The names of GELU's approximation by tanh.
const ACTIVATIONS: [&str; 5] =
    ["gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate"];
/// Switches that change what is computed but no shape, each with the value that is supported.
const SWITCHES: [(&str, bool); 4] = [
    ("scale_attn_weights", true),
    ("scale_attn_by_inverse_layer_idx", false),
    ("add_cross_attention", false),
    ("is_causal", true),
];
/// Keys that transformers heeds in the config of any model, and that make it another than GPT-2.
const UNSUPPORTED: [&str; 8] = [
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
const TOKENIZER_SETTINGS: [&str; 4] =
    [CONFIG, "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"];
const USUAL_DROPOUT: f32 = 0.1;

/// A trained GPT-2 from Hugging Face, or from a folder of the same form.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct PretrainedGpt2 {
    /// The model.
    pub model: Gpt2,
    /// Its weights, for [`WeightFile::open`].
    pub weights: PathBuf,
    /// The folder that holds them, and its tokenizer if it has one.
    pub folder: PathBuf,
    /// How it asks for text to be generated.
    pub generation: GenerationConfig,
    pub(super) unapplied_dropout: Vec<&'static str>,
}

impl PretrainedGpt2 {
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

    /// The weights are asked for last, so that a model that will be refused is not downloaded.
    pub(super) fn from_files(files: &Files, config: &Value) -> Result<Self, String> {
        let in_config = |cause| files.in_file(CONFIG, cause);
        let mut model = parse(config).map_err(in_config)?;
        let named = weights_name(config).map_err(in_config)?;
        let attention = field(config, "attn_pdrop").map_err(in_config)?.unwrap_or(USUAL_DROPOUT);
        if files.has(ADAPTER_CONFIG)? {
            let cause = "adapters are not supported; merge it with PEFT's `merge_and_unload`";
            return Err(files.in_file(ADAPTER_CONFIG, cause.into()));
        }
        let generation = GenerationConfig::read(files, config, model.vocabulary)?;
        model.end_of_text = generation.end_tokens.first().copied().or(model.end_of_text);
        fetch_tokenizer(files)?;
        let weights = files.weights(named)?;
        // transformers believes the weights over the config. A damaged file is refused on loading.
        model.tied &= !WeightFile::open(&weights).is_ok_and(|file| file.has_untied_head());
        let unapplied_dropout = Vec::from_iter((attention > 0.0).then_some("attn_pdrop"));
        Ok(Self { model, weights, folder: files.folder(), generation, unapplied_dropout })
    }
}

/// Whether there is a tokenizer. The file that marks one comes last, so that it is never seen
/// without the others.
fn fetch_tokenizer(files: &Files) -> Result<bool, String> {
    for file in TOKENIZER_SETTINGS {
        files.find(file)?;
    }
    let found = |file| files.find(file).map(|path| path.is_some());
    Ok(found("tokenizer.json")? || (found("merges.txt")? && found("vocab.json")?))
}

fn weights_name(config: &Value) -> Result<Option<&str>, String> {
    const KEY: &str = "transformers_weights";
    field(config, KEY)?.map(|name| check_weights_name(KEY, name).map(|()| name)).transpose()
}

pub(super) fn is_gpt2(config: &Value) -> bool {
    match config["model_type"].as_str() {
        Some(kind) => kind == "gpt2",
        None => config["architectures"][0] == CLASSES[0],
    }
}

fn parse(config: &Value) -> Result<Gpt2, String> {
    check_supported(config)?;
    // What is left out has transformers' default. Where a size has both its names, the alias wins.
    let usual = Gpt2::SMALL;
    let size = |key, alias, usual: usize| {
        Ok::<_, String>(field(config, alias)?.or(field(config, key)?).unwrap_or(usual))
    };
    let width = size("n_embd", "hidden_size", usual.width)?;
    let vocabulary = field(config, "vocab_size")?.unwrap_or(usual.vocabulary);
    let end_of_text = match config.get("eos_token_id") {
        // A model with a small vocabulary often keeps the default, which it can never produce.
        None => usual.end_of_text.filter(|&id| (id as usize) < vocabulary),
        Some(_) => token_ids(config, "eos_token_id", vocabulary)?.first().copied(),
    };
    let dropout = field(config, "resid_pdrop")?.unwrap_or(USUAL_DROPOUT);
    let embedding_dropout = field(config, "embd_pdrop")?.unwrap_or(USUAL_DROPOUT);
    let model = Gpt2 {
        vocabulary,
        context: size("n_positions", "max_position_embeddings", usual.context)?,
        width,
        inner_width: field(config, "n_inner")?.unwrap_or(width.saturating_mul(4)),
        layers: size("n_layer", "num_hidden_layers", usual.layers)?,
        heads: size("n_head", "num_attention_heads", usual.heads)?,
        epsilon: field(config, "layer_norm_epsilon")?.unwrap_or(usual.epsilon),
        dropout,
        embedding_dropout: Some(embedding_dropout).filter(|&it| it != dropout),
        tied: field(config, "tie_word_embeddings")?.unwrap_or(true),
        end_of_text,
    };
    model.mistake().map_or(Ok(model), Err)
}

fn check_supported(config: &Value) -> Result<(), String> {
    if let Some(class) = config["architectures"][0].as_str().filter(|it| !CLASSES.contains(it)) {
        return Err(unsupported(class));
    }
    let activation = field(config, "activation_function")?.unwrap_or(ACTIVATIONS[0]);
    if !ACTIVATIONS.contains(&activation) {
        return Err(format!(
            "`activation_function` is {activation:?}, and only \"gelu_new\" is supported"
        ));
    }
    for (key, supported) in SWITCHES {
        if field(config, key)? == Some(!supported) {
            return Err(format!("`{key}` is {}, which is not supported", !supported));
        }
    }
    match UNSUPPORTED.into_iter().find(|&key| is_set(&config[key])) {
        Some(key) => Err(format!("it sets `{key}`, which is not supported")),
        None => Ok(()),
    }
}

impl Gpt2 {
    /// The `config.json` with which transformers loads this model's weights.
    #[doc(hidden)]
    pub fn transformers_config(&self) -> Value {
        // As the decimals that were written, which a plain widening to f64 would not give.
        let decimal = |value: f32| value.to_string().parse::<f64>().ok();
        json!({
            "architectures": [CLASSES[0]],
            "model_type": "gpt2",
            "activation_function": ACTIVATIONS[0],
            "vocab_size": self.vocabulary,
            "n_positions": self.context,
            "n_embd": self.width,
            "n_inner": self.inner_width,
            "n_layer": self.layers,
            "n_head": self.heads,
            "layer_norm_epsilon": decimal(self.epsilon),
            "embd_pdrop": decimal(self.embedding_dropout.unwrap_or(self.dropout)),
            "resid_pdrop": decimal(self.dropout),
            "attn_pdrop": 0.0,
            "tie_word_embeddings": self.tied,
            "bos_token_id": self.end_of_text,
            "eos_token_id": self.end_of_text,
        })
    }
}
