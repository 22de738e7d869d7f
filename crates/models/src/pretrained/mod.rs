//! Trained models in a folder or on Hugging Face: a `config.json` and safetensors weights.

mod encoder;
mod files;
mod generation;
mod timm;
mod transformers;

use std::path::Path;

use serde_json::Value;

pub use self::encoder::PretrainedEncoder;
pub(crate) use self::files::{Files, field, is_set, optional, require};
pub use self::generation::GenerationConfig;
pub use self::timm::{Preprocessing, Pretrained, imagenet_classes, imagenet_synsets};
pub use self::transformers::PretrainedLanguageModel;
pub(crate) use self::transformers::{decimal, end_of_text};
use crate::hub::CONFIG;
use crate::{Architecture, Encoder, LanguageModel, PretrainedModel, image};

/// Each class gets a name before any weights show that it exists.
const MAX_CLASSES: usize = 1_000_000;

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

impl PretrainedModel {
    /// Opens the folder `model` or, if there is none, the Hugging Face model with that id. What
    /// the standard cache lacks is downloaded into it.
    pub fn open(model: impl AsRef<Path>) -> Result<Self, PretrainedError> {
        open(model.as_ref(), Self::from_files)
    }
}

fn unsupported(name: &str) -> String {
    let of_timm = Architecture::ALL.iter().filter(|it| it.spec().timm_arguments.is_some());
    format!(
        "the architecture `{}` is not supported; use a transformers checkpoint of {}, or a timm \
         checkpoint of {}",
        name.escape_debug(),
        [LanguageModel::MODEL_TYPES, Encoder::MODEL_TYPES].concat().concat().join(", "),
        image::names(of_timm)
    )
}

/// Finds `model` and its config, and has `read` make sense of them.
fn open<T>(
    model: &Path,
    read: impl Fn(&Files, &Value) -> Result<T, String>,
) -> Result<T, PretrainedError> {
    let whole = |files: &Files| {
        if files.find(CONFIG)?.is_none() {
            transformers::refuse_adapter(files)?;
        }
        read(files, &files.json(CONFIG)?)
    };
    Files::read(model, whole)
        .map_err(|cause| PretrainedError { model: model.display().to_string(), cause })
}
