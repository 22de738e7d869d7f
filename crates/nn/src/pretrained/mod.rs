//! Trained models in a folder or on Hugging Face: a `config.json` and safetensors weights.

mod timm;
mod transformers;

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;

pub use self::timm::{Preprocessing, Pretrained, imagenet_classes};
pub use self::transformers::PretrainedGpt2;
use crate::hub::{self, Hub};
use crate::weights::shard_names;

const CONFIG: &str = "config.json";
const WEIGHTS: &str = "model.safetensors";
const SHARD_INDEX: &str = "model.safetensors.index.json";
const PICKLED_WEIGHTS: &str = "pytorch_model.bin";
/// Far above a config that names each of ImageNet's 21,843 classes.
const MAX_CONFIG_BYTES: u64 = 64 << 20;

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
}

/// Finds `model` and its config, and has `read` make sense of them.
fn open<T>(
    model: &Path,
    read: impl FnOnce(&Files, &Value) -> Result<T, String>,
) -> Result<T, PretrainedError> {
    let opened = Files::find(model).and_then(|files| {
        let config = read_config(&files.locate(CONFIG)?).map_err(|cause| files.in_config(cause))?;
        read(&files, &config)
    });
    opened.map_err(|cause| PretrainedError { model: model.display().to_string(), cause })
}

/// Where a model's files are.
enum Files<'a> {
    Folder(&'a Path),
    Hub(Hub, &'a str),
}

impl<'a> Files<'a> {
    fn find(model: &'a Path) -> Result<Self, String> {
        let id = match model.to_str() {
            _ if model.is_dir() => return Ok(Self::Folder(model)),
            Some(id) if !model.exists() && hub::is_model_id(id) => id,
            _ => {
                return Err("it is neither a folder nor a Hugging Face id like `owner/name`".into());
            }
        };
        let hub = Hub::from_env().map_err(no_folder)?;
        // The name of a mistyped run is nothing to send to a server.
        let owner = id.split('/').next().unwrap_or_default();
        if Path::new(owner).is_dir() && hub.cached(id, CONFIG).is_none() {
            return Err(format!(
                "there is no such folder in `{owner}`; if it is a Hugging Face id, download it \
                 from a working directory that has no `{owner}`"
            ));
        }
        Ok(Self::Hub(hub, id))
    }

    fn locate(&self, file: &str) -> Result<PathBuf, String> {
        match self {
            Self::Folder(folder) => Ok(folder.join(file)),
            Self::Hub(hub, id) => hub.fetch(id, file).map_err(no_folder),
        }
    }

    /// Whether `file` is there without a download.
    fn has(&self, file: &str) -> bool {
        match self {
            Self::Folder(folder) => folder.join(file).exists(),
            Self::Hub(hub, id) => hub.cached(id, file).is_some(),
        }
    }

    /// The one file of weights or else, with its shards beside it, their index.
    fn weights(&self) -> Result<PathBuf, String> {
        if self.has(WEIGHTS) || !self.has(SHARD_INDEX) {
            match self.locate(WEIGHTS) {
                Ok(file) if !file.exists() && self.has(PICKLED_WEIGHTS) => {
                    return Err(format!(
                        "it has {PICKLED_WEIGHTS} but no {WEIGHTS}; convert that with \
                         `safetensors.torch.save_model`"
                    ));
                }
                Ok(file) => return Ok(file),
                Err(cause) => drop(self.locate(SHARD_INDEX).or(Err(cause))?),
            }
        }
        let index = self.locate(SHARD_INDEX)?;
        for shard in shard_names(&index).map_err(|error| error.to_string())? {
            self.locate(&shard)?;
        }
        Ok(index)
    }

    fn in_config(&self, cause: String) -> String {
        format!("{}: {cause}", self.locate(CONFIG).unwrap_or_else(|_| CONFIG.into()).display())
    }
}

fn no_folder(cause: String) -> String {
    format!("there is no such folder, and {cause}")
}

fn read_config(path: &Path) -> Result<Value, String> {
    let file = fs::metadata(path).map_err(|error| error.to_string())?;
    if !file.is_file() || file.len() > MAX_CONFIG_BYTES {
        return Err(format!("it is not a file of at most {} MB", MAX_CONFIG_BYTES >> 20));
    }
    let text = fs::read_to_string(path).map_err(|error| error.to_string())?;
    serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .map_err(|error| format!("it is not the config of a timm model or of GPT-2: {error}"))
}
