//! A model's folder in the cache, laid out as `huggingface_hub` does.
//!
//! ```text
//! refs/main              the commit in use
//! blobs/HASH             a file's content, which commits share
//! snapshots/COMMIT/FILE  a link to a blob, or the file itself
//! .no_exist/COMMIT/FILE  empty: the commit has no such file
//! ```

use std::fs::{self, File};
use std::io::{self, Write};
#[cfg(unix)]
use std::os::unix::fs::symlink;
#[cfg(windows)]
use std::os::windows::fs::symlink_file as symlink;
use std::path::{Path, PathBuf};

use super::client::Metadata;
use super::is_hex;

pub(super) struct Cache {
    root: PathBuf,
    name: String,
}

impl Cache {
    pub fn new(root: PathBuf, id: &str) -> Self {
        Self { root, name: format!("models--{}", id.replace('/', "--")) }
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn main(&self) -> Option<String> {
        let commit = fs::read_to_string(self.path("refs/main")).ok()?;
        Some(commit.trim().to_owned()).filter(|commit| is_hex(commit))
    }

    pub fn set_main(&self, commit: &str) -> Result<(), String> {
        if self.main().is_some_and(|main| main == commit) {
            return Ok(());
        }
        write(&self.path("refs/main"), |path| {
            // With a plain file's permissions, since a cache may be shared.
            let mut file =
                tempfile::Builder::new().make_in(self.path("refs"), |it| File::create_new(it))?;
            file.write_all(commit.as_bytes())?;
            file.persist(path).map(drop).map_err(|failure| failure.error)
        })
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.path("snapshots").join(commit)
    }

    pub fn is_absent(&self, commit: &str, file: &str) -> bool {
        self.absence(commit, file).exists()
    }

    pub fn set_absent(&self, commit: &str, file: &str) -> Result<(), String> {
        write(&self.absence(commit, file), |path| fs::write(path, ""))
    }

    /// Where the content of `file` belongs.
    pub fn blob(&self, Metadata { commit, hash, .. }: &Metadata, file: &str) -> PathBuf {
        self.path("blobs").join(hash.clone().unwrap_or_else(|| format!("{commit}-{file}")))
    }

    /// Makes `blob` appear at `path` in a snapshot.
    pub fn link(&self, blob: &Path, path: &Path) -> Result<(), String> {
        write(path, |path| {
            // A link whose blob was deleted may be in the way.
            let _ = fs::remove_file(path);
            let relative = Path::new("../../blobs").join(blob.file_name().unwrap_or_default());
            // Some file systems have no links.
            symlink(&relative, path).or_else(|_| fs::rename(blob, path))
        })
    }

    /// Waits until no other process downloads this model.
    pub fn lock(&self) -> Result<Lock, String> {
        write(&self.root.join(".locks").join(&self.name).join("shardwise.lock"), |path| {
            // In a shared cache it may belong to another user, and reading is enough to lock it.
            let file = File::create(path).or_else(|error| File::open(path).or(Err(error)))?;
            // Some file systems of clusters have no locks. There each process fetches its own copy.
            Ok(Lock(file.lock().is_ok().then_some(file)))
        })
    }

    fn absence(&self, commit: &str, file: &str) -> PathBuf {
        self.path(".no_exist").join(commit).join(file)
    }

    fn path(&self, part: &str) -> PathBuf {
        self.root.join(&self.name).join(part)
    }
}

/// The right to download a model's files, until it is dropped.
pub(super) struct Lock(Option<File>);

impl Lock {
    /// Where `blob` grows. The name is not Python's, which takes other locks.
    pub fn partial(&self, blob: &Path) -> PathBuf {
        let mut name = blob.as_os_str().to_owned();
        if self.0.is_none() {
            name.push(format!(".{}", std::process::id()));
        }
        name.push(".shardwise.incomplete");
        name.into()
    }
}

/// Makes the folder of `path`, and has `make` write the file.
pub(super) fn write<T>(
    path: &Path,
    make: impl FnOnce(&Path) -> io::Result<T>,
) -> Result<T, String> {
    let folder = path.parent().expect("the path is within the cache");
    fs::create_dir_all(folder).and_then(|()| make(path)).map_err(|error| unwritable(path, &error))
}

pub(super) fn unwritable(path: &Path, error: &io::Error) -> String {
    format!("{} cannot be written: {error}; HF_HUB_CACHE moves the cache", path.display())
}
