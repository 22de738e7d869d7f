//! The run's logs: files of one JSON object a line, which a resumed run cuts back to its checkpoint.

use std::fs::{self, File, OpenOptions};
use std::io::{BufReader, Write};
use std::marker::PhantomData;
use std::path::PathBuf;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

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
    /// The mean loss since the row before, or over the epoch in a row with validation figures.
    pub train_loss: f64,
    /// The share of those samples that were classified correctly.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub train_accuracy: Option<f64>,
    /// The loss on the validation part, at the end of an epoch.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub val_loss: Option<f64>,
    /// The accuracy on the validation part, at the end of an epoch.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub val_accuracy: Option<f64>,
}

/// A row of `timing.jsonl`: the figures that depend on the clock.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Timing {
    pub step: u64,
    /// Since the start of the run, over all its sittings.
    pub seconds: f64,
    /// Since the row before, with waiting for data but without validating and saving.
    pub samples_per_second: f64,
}

#[derive(Debug)]
pub(crate) struct Log<Row> {
    path: PathBuf,
    file: File,
    bytes: u64,
    rows: PhantomData<Row>,
}

impl<Row: Serialize + DeserializeOwned> Log<Row> {
    /// Opens or creates the log, and drops whatever follows its first `bytes`.
    pub fn open(path: PathBuf, bytes: u64) -> Result<Self> {
        let failed = |cause| Error::write(&path, cause);
        let file = OpenOptions::new().create(true).append(true).open(&path).map_err(failed)?;
        let found = file.metadata().map_err(failed)?.len();
        if found < bytes {
            let cause = format!("it has {found} bytes, but had {bytes} at the last checkpoint");
            return Err(Error::file(&path, cause));
        }
        file.set_len(bytes).map_err(failed)?;
        Ok(Self { path, file, bytes, rows: PhantomData })
    }

    pub fn append(&mut self, row: &Row) -> Result<()> {
        let mut line = serde_json::to_vec(row).expect("a row is plain numbers");
        line.push(b'\n');
        self.file.write_all(&line).map_err(|cause| Error::write(&self.path, cause))?;
        self.bytes += line.len() as u64;
        Ok(())
    }

    /// Makes the rows so far durable, and returns their length for [`open`](Self::open).
    pub fn sync(&self) -> Result<u64> {
        self.file.sync_data().map_err(|cause| Error::write(&self.path, cause))?;
        Ok(self.bytes)
    }

    pub fn rows(&self) -> Result<Vec<Row>> {
        let file = File::open(&self.path).map_err(|cause| Error::file(&self.path, cause))?;
        let rows = serde_json::Deserializer::from_reader(BufReader::new(file)).into_iter();
        rows.map(|row| row.map_err(|cause| Error::file(&self.path, cause))).collect()
    }
}

impl Log<Timing> {
    /// Opens the log with what is left of its rows up to `step`. No result depends on them.
    pub fn open_at_step(path: PathBuf, step: u64) -> Result<Self> {
        let is_kept = |line: &&[u8]| {
            line.ends_with(b"\n")
                && serde_json::from_slice(line).is_ok_and(|row: Timing| row.step <= step)
        };
        let text = fs::read(&path).unwrap_or_default();
        let kept = text.split_inclusive(|&byte| byte == b'\n').take_while(is_kept);
        Self::open(path, kept.map(|line| line.len() as u64).sum())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reopening_drops_later_rows_and_notices_lost_ones() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("log");
        let mut log = Log::open(path.clone(), 0).unwrap();
        log.append(&1).unwrap();
        let kept = log.sync().unwrap();
        log.append(&2).unwrap();

        let mut log = Log::open(path.clone(), kept).unwrap();
        log.append(&3).unwrap();
        assert_eq!(log.rows().unwrap(), [1, 3]);
        assert!(Log::<i32>::open(path, 99).unwrap_err().to_string().contains("had 99"));
    }
}
