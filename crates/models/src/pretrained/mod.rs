//! Trained models in a folder or on Hugging Face: a `config.json` and safetensors weights.

mod files;
mod generation;
mod timm;
mod transformers;

use std::path::Path;

use serde_json::Value;

use self::files::Files;
pub use self::generation::GenerationConfig;
pub use self::timm::{Preprocessing, Pretrained, imagenet_classes};
pub use self::transformers::PretrainedGpt2;
use crate::hub::CONFIG;

/// Why a checkpoint cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("cannot load the model `{model}`: {cause}")]
#[non_exhaustive]
pub struct PretrainedError {
    /// The folder or the Hugging Face id.
    pub model: String,
    /// What went wrong.
    pub cause: String,
}

/// A trained model of any kind that can be loaded.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum PretrainedModel {
    /// A checkpoint of timm.
    Classifier(Pretrained),
    /// A GPT-2 of transformers.
    Gpt2(PretrainedGpt2),
}

impl PretrainedModel {
    /// Opens the folder `model` or, if there is none, the Hugging Face model with that id. What
    /// the standard cache lacks is downloaded into it.
    pub fn open(model: impl AsRef<Path>) -> Result<Self, PretrainedError> {
        open(model.as_ref(), |files, config| match transformers::is_gpt2(config) {
            true => PretrainedGpt2::from_files(files, config).map(Self::Gpt2),
            false => Pretrained::from_files(files, config).map(Self::Classifier),
        })
    }

    /// The keys of its config that ask for a kind of dropout which training here does not have.
    /// They change nothing in inference.
    pub fn unapplied_dropout(&self) -> &[&'static str] {
        match self {
            Self::Classifier(model) => &model.unapplied_dropout,
            Self::Gpt2(model) => &model.unapplied_dropout,
        }
    }
}

/// Finds `model` and its config, and has `read` make sense of them.
fn open<T>(
    model: &Path,
    read: impl Fn(&Files, &Value) -> Result<T, String>,
) -> Result<T, PretrainedError> {
    Files::read(model, |files| read(files, &files.json(CONFIG)?))
        .map_err(|cause| PretrainedError { model: model.display().to_string(), cause })
}
