//! The small files of settings that lie beside a tokenizer.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::Value;

use crate::storage::check_file;
use crate::text::read_text;
use crate::{Error, Result};

/// Several times the largest tokenizers there are.
const MAX_FILE_BYTES: u64 = 128 << 20;

/// A file of settings. One that is absent has none.
pub(super) struct Json {
    pub path: PathBuf,
    pub value: Value,
}

impl Json {
    pub fn open(path: PathBuf) -> Result<Self> {
        if !path.exists() {
            return Ok(Self { path, value: Value::Null });
        }
        match serde_json::from_str(&read(&path)?) {
            Ok(entries) => Ok(Self { path, value: Value::Object(entries) }),
            Err(cause) => Err(Error::file(&path, format!("it is no JSON object: {cause}"))),
        }
    }

    pub fn field<'a, T: Deserialize<'a>>(&'a self, key: &str) -> Result<Option<T>> {
        Option::deserialize(&self.value[key])
            .map_err(|cause| self.error(format!("`{}`: {cause}", key.escape_debug())))
    }

    pub fn flag(&self, key: &str) -> Result<bool> {
        Ok(self.field(key)?.unwrap_or(false))
    }

    pub fn error(&self, cause: impl Display) -> Error {
        Error::file(&self.path, cause.to_string())
    }
}

pub(super) fn read(path: &Path) -> Result<String> {
    match check_file(path).map_err(|cause| Error::file(path, cause))? {
        ..=MAX_FILE_BYTES => read_text(path).map_err(|cause| Error::file(path, cause)),
        _ => Err(Error::file(path, format!("it is past the limit of {} MB", MAX_FILE_BYTES >> 20))),
    }
}
