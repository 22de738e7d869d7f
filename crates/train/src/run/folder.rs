//! Where a run's files are.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use super::Config;
use crate::units::shell_word;
use crate::{Error, Result, files};

/// Written first: a folder that has it is a run.
pub(crate) const CONFIG: &str = "config.json";
/// Written last: a run that has it is finished.
pub(crate) const SUMMARY: &str = "summary.json";
pub(crate) const WEIGHTS: &str = "model.safetensors";
pub(crate) const CHECKSUM: &str = "model.checksum.json";
pub(crate) const METRICS: &str = "metrics.jsonl";
pub(crate) const TIMING: &str = "timing.jsonl";
pub(crate) const REPORT: &str = "report.html";
pub(crate) const STRATEGY: &str = "strategy.toml";
pub(crate) const SPLIT: &str = "split.bin";
pub(crate) const CHECKPOINT: &str = "checkpoint";
pub(crate) const LOCK: &str = ".lock";

/// What a start may write before its config.
const COMPANIONS: [&str; 4] =
    [SPLIT, "held_out_lines.txt", "tokenizer.json", "tokenizer_config.json"];

/// A run's folder by its name, for reading. Whoever writes it holds a [`Folder`](super::Folder).
#[derive(Clone, Debug)]
pub(crate) struct RunFolder(pub PathBuf);

impl RunFolder {
    pub fn config(&self) -> PathBuf {
        self.0.join(CONFIG)
    }

    pub fn summary(&self) -> PathBuf {
        self.0.join(SUMMARY)
    }

    pub fn weights(&self) -> PathBuf {
        self.0.join(WEIGHTS)
    }

    pub fn split(&self) -> PathBuf {
        self.0.join(SPLIT)
    }

    pub fn checkpoint(&self) -> PathBuf {
        self.0.join(CHECKPOINT)
    }

    fn lock(&self) -> PathBuf {
        self.0.join(LOCK)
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
