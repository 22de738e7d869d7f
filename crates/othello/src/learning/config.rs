//! `config.json`, which marks a folder as a run of Othello and gives the version of all its files.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::settings::{Goal, Settings};
use crate::{Error, Result};

/// Version 1 had no checkpoints, only one `learner.safetensors`.
pub(super) const VERSION: u32 = 2;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Config {
    /// Other kinds of run lack this key.
    pub othello_version: u32,
    pub settings: Settings,
    pub goal: Goal,
}

impl Config {
    pub const FILE: &str = "config.json";

    pub fn new(settings: Settings, goal: Goal) -> Self {
        Self { othello_version: VERSION, settings, goal }
    }

    /// The outer error is that of a later version, and the inner one that of a file that is absent or
    /// damaged.
    pub fn read(run: &Path) -> Result<Result<Self>> {
        let path = run.join(Self::FILE);
        let (version, json) = match read_json(run, &path) {
            Ok(read) => read,
            Err(failure) => return Ok(Err(failure)),
        };
        if version > VERSION.into() {
            let cause = format!(
                "it has format version {version}, and this shardwise reads up to {VERSION}; \
                 update shardwise"
            );
            return Err(Error::file(&path, cause));
        }
        let config = Self::deserialize(json).map_err(|cause| Error::file(&path, cause));
        Ok(config.and_then(|config| match config.settings.check() {
            Ok(()) => Ok(config),
            Err(cause) => Err(Error::file(&path, cause)),
        }))
    }
}

/// The file's version, and all that it holds.
fn read_json(run: &Path, path: &Path) -> Result<(u64, serde_json::Value)> {
    let not_a_run =
        || Error::file(run, "it is not the folder of a run of `shardwise othello train`");
    let text = fs::read_to_string(path).map_err(|cause| match cause.kind() {
        ErrorKind::NotFound | ErrorKind::NotADirectory => not_a_run(),
        _ => Error::file(path, cause),
    })?;
    let json: serde_json::Value = serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .map_err(|cause| Error::file(path, cause))?;
    Ok((json["othello_version"].as_u64().ok_or_else(not_a_run)?, json))
}
