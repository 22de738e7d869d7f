//! Files of Hugging Face models, through the cache that Python's `huggingface_hub` shares.
//!
//! The `hf-hub` crate (1.0) does not serve here. It checks neither the length nor the hash of a
//! plain download, gives one up when it is cut, and needs an async runtime.

mod cache;
mod client;
mod download;
mod retry;
mod settings;

use std::cell::Cell;
use std::path::PathBuf;

use self::cache::Cache;
use self::client::{Client, Metadata};
use self::settings::Settings;

/// Every model has it, so asking for it gives the model's newest commit.
pub(crate) const CONFIG: &str = "config.json";

/// Whether `text` has the form `owner/name`.
pub(crate) fn is_model_id(text: &str) -> bool {
    let is_name = |part: &str| {
        let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        part.starts_with(|c: char| c.is_ascii_alphanumeric()) && part.chars().all(allowed)
    };
    text.split_once('/').is_some_and(|(owner, name)| is_name(owner) && is_name(name))
}

/// One model on the hub, and its place in the cache.
pub(crate) struct Repository {
    cache: Cache,
    /// `None` when offline.
    client: Option<Client>,
}

impl Repository {
    pub fn new(id: &str) -> Result<Self, String> {
        let Settings { cache, endpoint, token } = Settings::from_env()?;
        let client = endpoint.map(|endpoint| Client::new(&endpoint, id, token)).transpose()?;
        Ok(Self { cache: Cache::new(cache, id), client })
    }

    pub fn is_cached(&self) -> bool {
        self.cache.main().is_some()
    }

    /// Has `read` take the files that it needs from one commit: the cached one if that gives a
    /// model, so that an id keeps its meaning, and else the newest.
    pub fn read<T>(&self, read: impl Fn(&Snapshot) -> Result<T, String>) -> Result<T, String> {
        let cached = self.cache.main();
        let offline = Snapshot::new(&self.cache, cached.clone().unwrap_or_default(), None);
        let from_cache = read(&offline);
        let Some(client) = self.client.as_ref().filter(|_| offline.has_guessed.get()) else {
            return from_cache;
        };
        // The cache has what is needed, but cannot tell whether an optional file exists. As in
        // transformers, that is no reason to fail or to wait long.
        let is_optional = from_cache.is_ok();
        let wanted = match &cached {
            Some(cached) if is_optional => client.commit_or_newest(cached),
            _ => client.newest_commit().map_err(no_folder),
        };
        let begun = wanted.and_then(|wanted| {
            let lock = self.cache.lock()?;
            // Another worker may have come first, and all must have the same commit.
            let theirs = self.cache.main().filter(|now| Some(now) != cached.as_ref());
            Ok((theirs.unwrap_or(wanted), lock))
        });
        let (commit, lock) = match begun {
            Err(cause) if is_optional => {
                eprintln!("using only the cached files, though the model may have more: {cause}");
                return from_cache;
            }
            begun => begun?,
        };
        let online = Snapshot::new(&self.cache, commit, Some((client, &lock)));
        let model = read(&online)?;
        // Last, so that an update that fails leaves the earlier commit in use.
        self.cache.set_main(&online.commit)?;
        Ok(model)
    }
}

/// The files of a model at one commit.
pub(crate) struct Snapshot<'a> {
    cache: &'a Cache,
    commit: String,
    /// `None` if only the cache is asked.
    hub: Option<(&'a Client, &'a cache::Lock)>,
    /// Whether a file was taken to be absent only because the cache knows nothing of it.
    has_guessed: Cell<bool>,
}

impl<'a> Snapshot<'a> {
    fn new(cache: &'a Cache, commit: String, hub: Option<(&'a Client, &'a cache::Lock)>) -> Self {
        Self { cache, commit, hub, has_guessed: Cell::new(false) }
    }

    /// Where the files lie once they have been fetched.
    pub fn folder(&self) -> PathBuf {
        self.cache.snapshot(&self.commit)
    }

    /// The cached copy of `file`, downloaded first if need be. `None` if the model has no such file.
    pub fn fetch(&self, file: &str) -> Result<Option<PathBuf>, String> {
        let path = self.folder().join(file);
        if path.is_file() {
            return Ok(Some(path));
        }
        let (Some(metadata), Some((client, lock))) = (self.ask(file)?, self.hub) else {
            return Ok(None);
        };
        let blob = self.cache.blob(&metadata, file);
        download::fetch(client, &metadata, file, &blob, &lock.partial(&blob))?;
        self.cache.link(&blob, &path)?;
        Ok(Some(path))
    }

    /// Whether the model has `file`, which is not downloaded.
    pub fn has(&self, file: &str) -> Result<bool, String> {
        Ok(self.folder().join(file).is_file() || self.ask(file)?.is_some())
    }

    /// Why [`fetch`](Self::fetch) gave none of `files`.
    pub fn lacks(&self, files: &str) -> String {
        if !self.has_guessed.get() {
            return format!("its commit {} has no {files}", self.commit);
        }
        let cache = self.cache.root().display();
        no_folder(format!("{files} is not in the cache at {cache}, and HF_HUB_OFFLINE is set"))
    }

    /// What the hub says of a file that is not cached.
    fn ask(&self, file: &str) -> Result<Option<Metadata>, String> {
        if self.cache.is_absent(&self.commit, file) {
            return Ok(None);
        }
        let Some((client, _)) = self.hub else {
            self.has_guessed.set(true);
            return Ok(None);
        };
        match client.metadata(&self.commit, file)? {
            client::Entry::File(metadata) => Ok(Some(metadata)),
            client::Entry::Absent => self.cache.set_absent(&self.commit, file).map(|()| None),
            client::Entry::NotServed => Ok(None),
        }
    }
}

/// A mistyped folder looks like an id.
pub(crate) fn no_folder(cause: String) -> String {
    format!("there is no such folder, and {cause}")
}

/// Whether `text` can be a commit or a hash, which also makes it safe as a file's name.
fn is_hex(text: &str) -> bool {
    (1..=64).contains(&text.len()) && text.bytes().all(|digit| digit.is_ascii_hexdigit())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_are_not_taken_for_model_ids() {
        assert!(is_model_id("timm/resnet18.a1_in1k"));
        assert!(
            !["resnet", "../a", "a/..", "/a", "a/", "a/b/c", "a b/c"].into_iter().any(is_model_id)
        );
    }
}
