//! The rows of `metrics.jsonl` as TensorBoard's curves.

use std::time::{Duration, SystemTime};

use shardwise_run::EventFile;

use super::{Folder, Metrics, Timing};
use crate::Result;

pub(crate) struct Curves {
    events: EventFile,
    last_step: Option<u64>,
}

impl Curves {
    /// Starts with the `rows` so far, dated as if the run had gone on until now without a break.
    pub fn new(run: &Folder, rows: &[Metrics], timing: &[Timing]) -> Result<Self> {
        let mut curves = Self { events: EventFile::create(run)?, last_step: None };
        let (now, end) = (SystemTime::now(), timing.last().map_or(0.0, |it| it.seconds));
        for row in rows {
            let timed = timing.get(timing.partition_point(|it| it.step < row.step));
            let age = timed.and_then(|it| Duration::try_from_secs_f64(end - it.seconds).ok());
            curves.add(row, age.and_then(|age| now.checked_sub(age)).unwrap_or(now))?;
        }
        Ok(curves)
    }

    pub fn add(&mut self, row: &Metrics, time: SystemTime) -> Result<()> {
        // A validation's row may share its step with the row before, and has the epoch's means.
        let is_repeat = self.last_step.replace(row.step) == Some(row.step);
        let [loss, accuracy] = match is_repeat || row.val_loss.is_some() {
            true => ["epoch_train_loss", "epoch_train_accuracy"],
            false => ["train_loss", "train_accuracy"],
        };
        let scalars = [
            ("epoch", Some(row.epoch as f64)),
            ("learning_rate", Some(row.learning_rate)),
            (loss, Some(row.train_loss)),
            (accuracy, row.train_accuracy),
            ("val_loss", row.val_loss),
            ("val_accuracy", row.val_accuracy),
        ];
        self.events.add(row.step, time, scalars.into_iter().filter_map(|it| Some((it.0, it.1?))))
    }
}
