//! Where a run's files are.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use shardwise_data::spelling::{OUT, RESUME};

use crate::units::shell_word;
use crate::{Error, Result, files};

/// Written first: a folder that has it is a run.
pub const CONFIG: &str = "config.json";
/// Written last: a run that has it is finished.
pub const SUMMARY: &str = "summary.json";
/// The weights, as PyTorch loads them.
pub const WEIGHTS: &str = "model.safetensors";
/// Their checksum.
pub const CHECKSUM: &str = "model.checksum.json";
/// The figures that the same run always repeats.
pub const METRICS: &str = "metrics.jsonl";
/// Those that depend on the clock.
pub const TIMING: &str = "timing.jsonl";
/// The page of charts.
pub const REPORT: &str = "report.html";
/// How the layers are split over the workers.
pub const STRATEGY: &str = "strategy.toml";
/// Which samples were trained on.
pub const SPLIT: &str = "split.bin";
/// The folder of checkpoints.
pub const CHECKPOINT: &str = "checkpoint";
/// What the one process that writes the run holds a lock on.
pub const LOCK: &str = ".lock";

/// The key of the config that only the runs of jobs have.
const FORMAT_KEY: &str = "shardwise_format";

/// What a start may write before its config.
const COMPANIONS: [&str; 6] = [
    SPLIT,
    "held_out_lines.txt",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "generation_config.json",
];

/// A run's folder by its name, for reading. Whoever writes it holds a [`Folder`](super::Folder).
#[derive(Clone, Debug)]
pub struct RunFolder(pub PathBuf);

impl RunFolder {
    /// Its [`CONFIG`].
    pub fn config(&self) -> PathBuf {
        self.0.join(CONFIG)
    }

    /// Its [`SUMMARY`].
    pub fn summary(&self) -> PathBuf {
        self.0.join(SUMMARY)
    }

    /// Its [`WEIGHTS`].
    pub fn weights(&self) -> PathBuf {
        self.0.join(WEIGHTS)
    }

    /// Its [`SPLIT`].
    pub fn split(&self) -> PathBuf {
        self.0.join(SPLIT)
    }

    /// Its [`CHECKPOINT`] folder.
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
                .map_err(|cause| Error::file(&self.0, format!("{cause}; choose another {OUT}")))?,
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
        let config = files::read_json::<serde_json::Value>(&self.config());
        let cause = if config.is_ok_and(|it| it.get(FORMAT_KEY).is_some()) {
            let run = shell_word(&self.0);
            match self.summary().exists() {
                true => format!("it already holds a finished run; choose another {OUT}"),
                false => format!(
                    "it already holds a run; choose another {OUT}, or go on with {RESUME:#}{run}"
                ),
            }
        } else {
            format!("the folder is not empty; choose another {OUT}")
        };
        Err(Error::file(&self.0, cause))
    }
}
