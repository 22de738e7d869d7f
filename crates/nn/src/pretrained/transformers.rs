//! GPT-2 as transformers describes it in `config.json`.

use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::{Value, json};

use super::timm::unsupported;
use super::{Files, PretrainedError};
use crate::Gpt2;
use crate::hub::Hub;

/// The classes whose weights are those of a language model.
const CLASSES: [&str; 2] = ["GPT2LMHeadModel", "GPT2Model"];
/// The names of GELU's approximation by tanh.
const ACTIVATIONS: [&str; 3] = ["gelu_new", "gelu_pytorch_tanh", "gelu_fast"];
/// Switches that change what is computed but no shape, each with the value that is supported.
const SWITCHES: [(&str, bool); 3] = [
    ("scale_attn_weights", true),
    ("scale_attn_by_inverse_layer_idx", false),
    ("add_cross_attention", false),
];

/// A trained GPT-2 from Hugging Face, or from a folder of the same form.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct PretrainedGpt2 {
    /// The model.
    pub model: Gpt2,
    /// Its weights, for [`WeightFile::open`](crate::WeightFile::open).
    pub weights: PathBuf,
}

impl PretrainedGpt2 {
    /// The folder in which to look for the tokenizer of `model`, a folder or a Hugging Face id.
    /// Of the latter only the tokenizer is downloaded.
    pub fn tokenizer_folder(model: impl AsRef<Path>) -> Result<PathBuf, PretrainedError> {
        let model = model.as_ref();
        let found = Files::find(model).and_then(|files| match files {
            Files::Folder(folder) => Ok(folder.into()),
            Files::Hub(hub, id) => fetch_tokenizer(&hub, id),
        });
        found.map_err(|cause| PretrainedError { model: model.display().to_string(), cause })
    }

    pub(super) fn from_files(files: &Files, config: &Value) -> Result<Self, String> {
        let model = parse(config).map_err(|cause| files.in_config(cause))?;
        Ok(Self { model, weights: files.weights()? })
    }
}

fn fetch_tokenizer(hub: &Hub, id: &str) -> Result<PathBuf, String> {
    let in_two_files = || hub.fetch(id, "merges.txt").and_then(|_| hub.fetch(id, "vocab.json"));
    let file = hub.fetch(id, "tokenizer.json").or_else(|cause| in_two_files().or(Err(cause)))?;
    Ok(file.parent().expect("the file is within the cache").into())
}

pub(super) fn is_gpt2(config: &Value) -> bool {
    match config["model_type"].as_str() {
        Some(kind) => kind == "gpt2",
        None => config["architectures"][0] == CLASSES[0],
    }
}

fn parse(config: &Value) -> Result<Gpt2, String> {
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

    // What is left out has transformers' default.
    let usual = Gpt2::SMALL;
    let width = field(config, "n_embd")?.unwrap_or(usual.width);
    let vocabulary = field(config, "vocab_size")?.unwrap_or(usual.vocabulary);
    let end_of_text = match config.get("eos_token_id") {
        None => usual.end_of_text,
        Some(ids) => ids.get(0).unwrap_or(ids).as_u64().and_then(|id| id.try_into().ok()),
    };
    let model = Gpt2 {
        vocabulary,
        context: field(config, "n_positions")?.unwrap_or(usual.context),
        width,
        inner_width: field(config, "n_inner")?.unwrap_or(width.saturating_mul(4)),
        layers: field(config, "n_layer")?.unwrap_or(usual.layers),
        heads: field(config, "n_head")?.unwrap_or(usual.heads),
        epsilon: field(config, "layer_norm_epsilon")?.unwrap_or(usual.epsilon),
        dropout: field(config, "resid_pdrop")?.unwrap_or(0.1),
        tied: field(config, "tie_word_embeddings")?.unwrap_or(true),
        // A model with a small vocabulary often keeps the default, which it can never produce.
        end_of_text: end_of_text.filter(|&id| (id as usize) < vocabulary),
    };
    model.mistake().map_or(Ok(model), Err)
}

fn field<'a, T: Deserialize<'a>>(config: &'a Value, key: &str) -> Result<Option<T>, String> {
    Option::deserialize(&config[key]).map_err(|error| format!("`{key}`: {error}"))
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
            "embd_pdrop": decimal(self.dropout),
            "resid_pdrop": decimal(self.dropout),
            "attn_pdrop": 0.0,
            "tie_word_embeddings": self.tied,
            "bos_token_id": self.end_of_text,
            "eos_token_id": self.end_of_text,
        })
    }
}
