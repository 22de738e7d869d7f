//! Where a checkpoint's files are: in a folder, or on the hub.

use std::fs;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::Value;
use shardwise_nn::{is_plain_name, shard_names};

use crate::hub::{self, Repository, Snapshot};

const WEIGHTS: &str = "model.safetensors";
const SHARD_INDEX: &str = "model.safetensors.index.json";
const PICKLED_WEIGHTS: &str = "pytorch_model.bin";
/// Far above a config that names each of ImageNet's 21,843 classes.
const MAX_CONFIG_BYTES: u64 = 64 << 20;

pub(crate) enum Files<'a> {
    Folder(&'a Path),
    Hub(&'a Snapshot<'a>),
}

impl Files<'_> {
    /// Has `read` make sense of the folder `model` or, if there is none, of the model with that id.
    pub fn read<T>(model: &Path, read: impl Fn(&Files) -> Result<T, String>) -> Result<T, String> {
        let id = match model.to_str() {
            _ if model.is_dir() => return read(&Files::Folder(model)),
            Some(id) if !model.exists() && hub::is_model_id(id) => id,
            _ => {
                return Err("it is neither a folder nor a Hugging Face id like `owner/name`".into());
            }
        };
        let repository = Repository::new(id).map_err(hub::no_folder)?;
        // The name of a mistyped run is nothing to send to a server.
        let owner = id.split('/').next().unwrap_or_default();
        if Path::new(owner).is_dir() && !repository.is_cached() {
            return Err(format!(
                "there is no such folder in `{owner}`; if it is a Hugging Face id, download it \
                 from a working directory that has no `{owner}`"
            ));
        }
        repository.read(|snapshot| read(&Files::Hub(snapshot)))
    }

    pub fn folder(&self) -> PathBuf {
        match self {
            Self::Folder(folder) => folder.into(),
            Self::Hub(snapshot) => snapshot.folder(),
        }
    }

    /// The path of `file`, if the model has it.
    pub fn find(&self, file: &str) -> Result<Option<PathBuf>, String> {
        match self {
            Self::Folder(folder) => Ok(Some(folder.join(file)).filter(|path| path.exists())),
            Self::Hub(snapshot) => snapshot.fetch(file),
        }
    }

    /// The path of `file`. If a folder lacks it, that shows when it is read.
    pub fn require(&self, file: &str) -> Result<PathBuf, String> {
        match self {
            Self::Folder(folder) => Ok(folder.join(file)),
            Self::Hub(snapshot) => snapshot.fetch(file)?.ok_or_else(|| snapshot.lacks(file)),
        }
    }

    /// Whether the model has `file`, which is not downloaded.
    pub fn has(&self, file: &str) -> Result<bool, String> {
        match self {
            Self::Folder(folder) => Ok(folder.join(file).exists()),
            Self::Hub(snapshot) => snapshot.has(file),
        }
    }

    /// The one file of weights or else, with its shards beside it, their index. A config may have
    /// `named` another file than the usual.
    pub fn weights(&self, named: Option<&str>) -> Result<PathBuf, String> {
        let file = match named {
            Some(file) => file,
            None if self.find(WEIGHTS)?.is_some() => WEIGHTS,
            None if self.has(SHARD_INDEX)? => SHARD_INDEX,
            None if self.has(PICKLED_WEIGHTS)? => {
                return Err(format!(
                    "it has {PICKLED_WEIGHTS} but no {WEIGHTS}; convert that with \
                     `safetensors.torch.save_model`"
                ));
            }
            None => WEIGHTS,
        };
        let path = self.require(file)?;
        if file.ends_with(".index.json") {
            for shard in shard_names(&path).map_err(|error| error.to_string())? {
                self.require(&shard)?;
            }
        }
        Ok(path)
    }

    /// The content of `file`, a JSON object.
    pub fn json(&self, file: &str) -> Result<Value, String> {
        read_object(&self.require(file)?).map_err(|cause| self.in_file(file, cause))
    }

    /// A message that places `cause` in `file`.
    pub fn in_file(&self, file: &str, cause: String) -> String {
        format!("{}: {cause}", self.folder().join(file).display())
    }
}

fn read_object(path: &Path) -> Result<Value, String> {
    let file = fs::metadata(path).map_err(|error| error.to_string())?;
    if !file.is_file() || file.len() > MAX_CONFIG_BYTES {
        return Err(format!("it is not a file of at most {} MB", MAX_CONFIG_BYTES >> 20));
    }
    let text = fs::read_to_string(path).map_err(|error| error.to_string())?;
    serde_json::from_str(text.trim_start_matches('\u{feff}')).map(Value::Object).map_err(|error| {
        format!("it is not the config of a timm model or of transformers: {error}")
    })
}

/// The value of `key`, unless it is absent or null.
pub(crate) fn field<'a, T: Deserialize<'a>>(
    config: &'a Value,
    key: &str,
) -> Result<Option<T>, String> {
    Option::deserialize(&config[key]).map_err(|error| format!("`{key}`: {error}"))
}

/// For a key whose null means nothing, and which is `usual` only where it is absent.
pub(crate) fn optional<'a, T: Deserialize<'a>>(
    config: &'a Value,
    key: &str,
    usual: Option<T>,
) -> Result<Option<T>, String> {
    config.get(key).map_or(Ok(usual), |_| field(config, key))
}

/// Refuses a config that gives `key` another value than the one that is `supported`.
pub(crate) fn require(
    config: &Value,
    key: &str,
    supported: impl Into<Value>,
) -> Result<(), String> {
    let supported = supported.into();
    match &config[key] {
        found if found.is_null() || *found == supported => Ok(()),
        found if found.is_number() && found.as_f64() == supported.as_f64() => Ok(()),
        found => Err(format!("`{key}` is {found}, which is not supported")),
    }
}

/// Whether `value` asks for anything, as Python would judge it: it is not null, false, 0 or empty.
pub(crate) fn is_set(value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::Bool(flag) => *flag,
        Value::Number(number) => number.as_f64() != Some(0.0),
        Value::String(text) => !text.is_empty(),
        Value::Array(items) => !items.is_empty(),
        Value::Object(entries) => !entries.is_empty(),
    }
}

/// Checks the name that `key` gives to the file of weights.
pub(super) fn check_weights_name(key: &str, name: &str) -> Result<(), String> {
    let endings = [".safetensors", ".safetensors.index.json"];
    match is_plain_name(name) && endings.iter().any(|ending| name.ends_with(ending)) {
        true => Ok(()),
        false => {
            Err(format!("`{key}` is {name:?}, which is no safetensors file beside the config"))
        }
    }
}
