//! The run's logs: files of one JSON object a line, which a resumed run puts back as they were at
//! its checkpoint.

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;

use rustix::fs::OFlags;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Folder;
use crate::paths::TIMING;
use crate::{Error, Result};

/// A row of `metrics.jsonl`. The same run always gives the same rows.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Metrics {
    /// The number of steps taken.
    pub step: u64,
    /// The epoch that the last of them belongs to, from 1.
    pub epoch: u64,
    /// The last step's learning rate.
    pub learning_rate: f64,
    /// The mean loss since the row before, or over the epoch so far in a row with validation figures.
    pub train_loss: f64,
    /// The share of those samples that were classified correctly.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub train_accuracy: Option<f64>,
    /// The loss on the validation part, in the row of a validation.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub val_loss: Option<f64>,
    /// The accuracy on the validation part, in the row of a validation.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub val_accuracy: Option<f64>,
}

/// A row of `timing.jsonl`: the figures that depend on the clock.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Timing {
    /// The number of steps taken.
    pub step: u64,
    /// Since the start of the run, counting the time before each resumption.
    pub seconds: f64,
    /// Since the row before, with waiting for data but without validating and saving.
    pub samples_per_second: f64,
}

/// A file of rows that is open for appending, with a copy of them.
#[derive(Debug)]
pub struct Log<Row> {
    path: PathBuf,
    file: File,
    text: String,
    rows: Vec<Row>,
}

impl<Row: Serialize + DeserializeOwned> Log<Row> {
    /// Opens the log `name`, and gives it `text` in place of whatever it holds.
    pub fn open(run: &Folder, name: &str, text: String) -> Result<Self> {
        let path = run.path().join(name);
        let rows = text.lines().map(serde_json::from_str).collect::<Result<_, _>>();
        let rows = rows.map_err(|cause| Error::file(&path, cause))?;
        let (old, failed) = (run.read(name).unwrap_or_default(), |it| Error::write(&path, it));
        // Cutting it where that is enough lets `tail -f` go on.
        if !old.starts_with(text.as_bytes()) {
            run.write(name, |writer| writer.write_all(text.as_bytes()))?;
        }
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::APPEND;
        let file = run.open_with(name.as_ref(), flags).map_err(failed)?;
        file.set_len(text.len() as u64).map_err(failed)?;
        Ok(Self { path, file, text, rows })
    }

    /// Adds a row, without waiting for the disk.
    pub fn append(&mut self, row: Row) -> Result<()> {
        let line = serde_json::to_string(&row).expect("a row is plain numbers") + "\n";
        self.file.write_all(line.as_bytes()).map_err(|cause| Error::write(&self.path, cause))?;
        self.text += &line;
        self.rows.push(row);
        Ok(())
    }

    /// Makes the rows so far durable.
    pub fn sync(&self) -> Result<()> {
        self.file.sync_data().map_err(|cause| Error::write(&self.path, cause))
    }

    /// The whole file.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// Its rows, oldest first.
    pub fn rows(&self) -> &[Row] {
        &self.rows
    }
}

impl Log<Timing> {
    /// Opens the log with what is left of its rows up to `step`. No result depends on them.
    pub fn open_at_step(run: &Folder, step: u64) -> Result<Self> {
        let is_kept = |line: &&str| {
            line.ends_with('\n')
                && serde_json::from_str(line).is_ok_and(|row: Timing| row.step <= step)
        };
        let bytes = run.read(TIMING).unwrap_or_default();
        let kept =
            String::from_utf8_lossy(&bytes).split_inclusive('\n').take_while(is_kept).collect();
        Self::open(run, TIMING, kept)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reopening_drops_later_rows_and_restores_lost_ones() {
        let place = tempfile::tempdir().unwrap();
        let run = Folder::create(Some(place.path()), "").unwrap();
        for found in ["1\n2\n", "7\n", ""] {
            std::fs::write(place.path().join("log"), found).unwrap();
            let mut log = Log::open(&run, "log", "1\n".into()).unwrap();
            log.append(3).unwrap();
            assert_eq!(log.rows(), [1, 3]);
            assert_eq!(run.read("log").unwrap(), b"1\n3\n");
        }
    }
}
