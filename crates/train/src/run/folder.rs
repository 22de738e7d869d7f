//! Where a run's files are, and who may write them.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::ops::Deref;
use std::path::{Path, PathBuf};

use super::Config;
use crate::units::shell_word;
use crate::{Error, Result, files};

/// Where runs go that are given no folder.
const DEFAULT_PARENT: &str = "runs";

/// What a start may write before its config.
const COMPANIONS: [&str; 3] = ["held_out_lines.txt", "tokenizer.json", "tokenizer_config.json"];

/// The names within a run's folder.
#[derive(Clone, Debug)]
pub(crate) struct RunFolder(pub PathBuf);

impl RunFolder {
    /// Written first: a folder that has it is a run.
    pub fn config(&self) -> PathBuf {
        self.0.join("config.json")
    }

    /// Written last: a run that has it is finished.
    pub fn summary(&self) -> PathBuf {
        self.0.join("summary.json")
    }

    pub fn weights(&self) -> PathBuf {
        self.0.join("model.safetensors")
    }

    pub fn metrics(&self) -> PathBuf {
        self.0.join("metrics.jsonl")
    }

    pub fn timing(&self) -> PathBuf {
        self.0.join("timing.jsonl")
    }

    pub fn report(&self) -> PathBuf {
        self.0.join("report.html")
    }

    pub fn strategy(&self) -> PathBuf {
        self.0.join("strategy.toml")
    }

    pub fn checkpoint(&self) -> PathBuf {
        self.0.join("checkpoint")
    }

    fn lock(&self) -> PathBuf {
        self.0.join(".lock")
    }

    /// Refuses a folder that holds more than a start that was killed at once can have left.
    pub fn check_vacant(&self) -> Result<()> {
        let entries = match fs::read_dir(&self.0) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(()),
            entries => entries
                .map_err(|cause| Error::file(&self.0, format!("{cause}; choose another --out")))?,
        };
        // A freshly made file system has `lost+found`, and the Finder leaves `.DS_Store`.
        let harmless = [
            self.lock(),
            files::draft_of(&self.config()),
            self.0.join("lost+found"),
            self.0.join(".DS_Store"),
        ];
        let is_companion = |path: &Path| {
            let own = |name: &&str| [self.0.join(name), files::draft_of(&self.0.join(name))];
            self.lock().exists() && COMPANIONS.iter().flat_map(own).any(|it| it == path)
        };
        if entries.flatten().all(|it| harmless.contains(&it.path()) || is_companion(&it.path())) {
            return Ok(());
        }
        let cause = if matches!(Config::read(self), Ok(Some(_))) {
            let run = shell_word(&self.0);
            format!("it already holds a run; choose another --out, or go on with --resume {run}")
        } else {
            "the folder is not empty; choose another --out".into()
        };
        Err(Error::file(&self.0, cause))
    }
}

/// A run's folder that no other process writes. The system lifts the lock when this one ends.
#[derive(Debug)]
pub(crate) struct WritableRun {
    folder: RunFolder,
    _lock: File,
}

impl WritableRun {
    /// Claims `out`, or else the next free `runs/STEM-N`.
    pub fn create(out: Option<&Path>, stem: &str) -> Result<Self> {
        let path = match out {
            Some(out) => fs::create_dir_all(out)
                .map(|()| out.into())
                .map_err(|cause| Error::write(out, cause))?,
            None => numbered_folder(Path::new(DEFAULT_PARENT), stem)?,
        };
        files::sync_folder_of(&path).map_err(|cause| Error::write(&path, cause))?;
        let run = Self::lock(RunFolder(path))?;
        run.check_vacant()?;
        Ok(run)
    }

    pub fn lock(folder: RunFolder) -> Result<Self> {
        let path = folder.lock();
        let lock = File::create(&path).map_err(|cause| Error::write(&path, cause))?;
        match lock.try_lock() {
            // Some file systems of clusters have no locks, and runs must still work there.
            Ok(()) | Err(TryLockError::Error(_)) => Ok(Self { folder, _lock: lock }),
            Err(TryLockError::WouldBlock) => Err(Error::file(
                &folder.0,
                "another process is writing this run; wait for it, or stop it",
            )),
        }
    }
}

impl Deref for WritableRun {
    type Target = RunFolder;

    fn deref(&self) -> &RunFolder {
        &self.folder
    }
}

/// A folder for a run of your own, which no other process writes while this value lives.
#[derive(Debug)]
pub struct Folder(WritableRun);

impl Folder {
    /// Claims `out`, which must be new or empty, or else the next free `runs/STEM-N`.
    pub fn create(out: Option<&Path>, stem: &str) -> Result<Self> {
        out.map(|out| RunFolder(out.into()).check_vacant()).transpose()?;
        WritableRun::create(out, stem).map(Self)
    }

    /// Claims the folder of an earlier run.
    pub fn open(path: impl Into<PathBuf>) -> Result<Self> {
        WritableRun::lock(RunFolder(path.into())).map(Self)
    }

    /// Where it is.
    pub fn path(&self) -> &Path {
        &self.0.folder.0
    }

    /// Has `fill` write the file `name`. A crash or a full disk leaves the old file or the new one.
    pub fn write(
        &self,
        name: impl AsRef<Path>,
        fill: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> Result<()> {
        files::replace(&self.path().join(name), fill)
    }
}

fn numbered_folder(parent: &Path, stem: &str) -> Result<PathBuf> {
    fs::create_dir_all(parent).map_err(|cause| Error::write(parent, cause))?;
    let mut number = 1;
    loop {
        let path = parent.join(format!("{stem}-{number}"));
        match fs::create_dir(&path) {
            Ok(()) => return Ok(path),
            Err(cause) if cause.kind() == ErrorKind::AlreadyExists => number += 1,
            Err(cause) => return Err(Error::write(&path, cause)),
        }
    }
}
