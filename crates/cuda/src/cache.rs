//! Compiled kernels and timed choices, kept from one process to the next.
//!
//! Each entry is a file that is named by the hash of all that it depends on, so none is ever stale.

use std::io::{self, Write};
use std::path::PathBuf;
use std::{env, fs};

use tempfile::NamedTempFile;
use twox_hash::XxHash3_128;

/// Changes with the form of the entries.
const FOLDER: &str = "shardwise/cuda-1";

pub(crate) fn hash(bytes: impl AsRef<[u8]>) -> String {
    format!("{:032x}", XxHash3_128::oneshot(bytes.as_ref()))
}

/// Where the entry for `key` is or would be.
pub(crate) fn path(key: &str) -> io::Result<PathBuf> {
    let chosen = env::var_os("XDG_CACHE_HOME").filter(|folder| !folder.is_empty());
    let caches = chosen.map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".cache")));
    let folder = caches.ok_or_else(|| io::Error::other("there is no home folder"))?.join(FOLDER);
    fs::create_dir_all(&folder)?;
    Ok(folder.join(hash(key)))
}

/// The entry for `key`, unless it is missing or damaged.
pub(crate) fn get(key: &str) -> Option<Vec<u8>> {
    let mut bytes = fs::read(path(key).ok()?).ok()?;
    let sum = bytes.split_off(bytes.len().checked_sub(hash("").len())?);
    (sum == hash(&bytes).as_bytes()).then_some(bytes)
}

/// Without a place to write, everything still works, and only starts more slowly.
pub(crate) fn put(key: &str, bytes: &[u8]) {
    let write = || -> io::Result<()> {
        let path = path(key)?;
        let mut file = NamedTempFile::new_in(path.parent().expect("an entry is in a folder"))?;
        file.write_all(&[bytes, hash(bytes).as_bytes()].concat())?;
        file.persist(path)?;
        Ok(())
    };
    let _ = write();
}
