//! The environment variables of `huggingface_hub`.

use std::path::PathBuf;
use std::{env, fs};

pub(super) struct Settings {
    pub cache: PathBuf,
    /// `None` when offline.
    pub endpoint: Option<String>,
    pub token: Option<String>,
}

impl Settings {
    pub fn from_env() -> Result<Self, String> {
        let caches = path(&["XDG_CACHE_HOME"])?.or_else(|| Some(env::home_dir()?.join(".cache")));
        let home = path(&["HF_HOME"])?.or_else(|| Some(caches?.join("huggingface")));
        let in_home = |name: &str| home.as_ref().map(|home| home.join(name));
        let cache = path(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"])?.or_else(|| in_home("hub"));
        let token_file = path(&["HF_TOKEN_PATH"])?.or_else(|| in_home("token"));
        let token = variable(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"])
            .or_else(|| fs::read_to_string(token_file?).ok())
            .map(|token| token.trim().to_owned())
            .filter(|token| !token.is_empty() && !is_on(&["HF_HUB_DISABLE_IMPLICIT_TOKEN"]));
        let endpoint =
            variable(&["HF_ENDPOINT"]).unwrap_or_else(|| "https://huggingface.co".into());
        Ok(Self {
            cache: cache.ok_or("there is no home folder for the cache; set HF_HOME")?,
            endpoint: (!is_on(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"])).then_some(endpoint),
            token,
        })
    }
}

/// The value of the first of `names` that has one.
fn variable(names: &[&str]) -> Option<String> {
    names.iter().find_map(|name| env::var(name).ok().filter(|value| !value.is_empty()))
}

fn is_on(names: &[&str]) -> bool {
    variable(names).is_some_and(|it| ["1", "on", "yes", "true"].contains(&&it.to_lowercase()[..]))
}

/// A Dockerfile or an `.env` file leaves `~` and `$NAME` in a value, where a shell would not.
fn path(names: &[&str]) -> Result<Option<PathBuf>, String> {
    let Some(value) = variable(names) else { return Ok(None) };
    let home = || env::home_dir()?.into_os_string().into_string().ok();
    match shellexpand::full_with_context_no_errors(&value, home, |name| env::var(name).ok()) {
        path if path.starts_with('~') => {
            Err(format!("{} is {value:?}; spell out that home folder", names[0]))
        }
        path => Ok(Some(path.into_owned().into())),
    }
}
