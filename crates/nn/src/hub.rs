//! Files of Hugging Face models, through the cache that Python's `huggingface_hub` shares.

use std::env;
use std::path::PathBuf;

use hf_hub::Cache;
use hf_hub::api::sync::{ApiBuilder, ApiError};

/// Whether `text` has the form `owner/name`.
pub(crate) fn is_model_id(text: &str) -> bool {
    let is_name = |part: &str| {
        let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        part.starts_with(|c: char| c.is_ascii_alphanumeric()) && part.chars().all(allowed)
    };
    text.split_once('/').is_some_and(|(owner, name)| is_name(owner) && is_name(name))
}

/// The cached copy of `file` of the model `id`, downloaded first if there is none.
pub(crate) fn fetch(id: &str, file: &str) -> Result<PathBuf, String> {
    let home = home();
    let folder = variable("HF_HUB_CACHE").map(PathBuf::from);
    let folder = folder.or_else(|| Some(home.as_ref()?.join("hub")));
    let cache = Cache::new(folder.ok_or("there is no home folder for the cache; set HF_HOME")?);
    if let Some(path) = cache.model(id.into()).get(file) {
        return Ok(path);
    }
    if is_offline() {
        let folder = cache.path().display();
        return Err(format!("{file} is not in the cache at {folder}, and HF_HUB_OFFLINE is set"));
    }
    let stored_token = || Cache::new(home?.join("hub")).token();
    let mut builder = ApiBuilder::from_cache(cache)
        .with_token(variable("HF_TOKEN").or_else(stored_token))
        .with_progress(file.ends_with(".safetensors"))
        .with_retries(3);
    if let Some(endpoint) = variable("HF_ENDPOINT") {
        builder = builder.with_endpoint(endpoint.trim_end_matches('/').into());
    }
    let downloaded = builder.build().and_then(|api| api.model(id.into()).download(file));
    downloaded.map_err(|error| explain(file, &error))
}

fn explain(file: &str, error: &ApiError) -> String {
    match error {
        ApiError::RequestError(request) => match **request {
            // The hub answers 401 for a model that does not exist, too.
            ureq::Error::Status(status @ (401 | 403 | 404), _) => format!(
                "there is no such folder, and Hugging Face has no {file} under that name \
                 (HTTP {status}); check the name, or set HF_TOKEN for a private model"
            ),
            _ => format!(
                "downloading {file} failed: {request}; check the connection, or name a folder \
                 that holds the model"
            ),
        },
        _ => format!("downloading {file} failed: {error}"),
    }
}

fn home() -> Option<PathBuf> {
    let caches = || variable("XDG_CACHE_HOME").map(PathBuf::from);
    let default = || caches().or_else(|| Some(env::home_dir()?.join(".cache")));
    variable("HF_HOME").map(PathBuf::from).or_else(|| Some(default()?.join("huggingface")))
}

fn is_offline() -> bool {
    variable("HF_HUB_OFFLINE")
        .is_some_and(|value| ["1", "on", "yes", "true"].contains(&&value.to_lowercase()[..]))
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}
