//! Gives a learner its batches, each fetched while the step before it runs.

use std::fmt;
use std::ops::Range;

use shardwise_data::Skipped;
use shardwise_runtime::{Input, Outputs, Upload};

use super::Model;
use crate::run::Tally;
use crate::{Event, Learner, Monitor, Result};

/// The names of every model's two inputs.
pub(crate) const INPUTS: &str = "inputs";
pub(crate) const TARGETS: &str = "targets";

/// The samples of one step.
#[derive(Clone, Copy)]
pub(crate) struct Batch<'a> {
    pub len: usize,
    pub inputs: Input<'a>,
    pub targets: Input<'a>,
    /// The files that were left out of it.
    pub skipped: &'a [Skipped],
}

impl<'a> Batch<'a> {
    fn rows(self, rows: Range<usize>) -> Self {
        fn of<T>(values: &[T], len: usize, rows: Range<usize>) -> &[T] {
            let width = values.len() / len;
            &values[rows.start * width..rows.end * width]
        }
        let cut = |input: Input<'a>| match input {
            Input::F32(values) => Input::F32(of(values, self.len, rows.clone())),
            Input::I32(values) => Input::I32(of(values, self.len, rows.clone())),
            _ => unreachable!("a loader's batch is on the host"),
        };
        Self { len: rows.len(), inputs: cut(self.inputs), targets: cut(self.targets), ..self }
    }

    /// The targets, unless they are real numbers.
    fn labels(self) -> &'a [i32] {
        if let Input::I32(labels) = self.targets { labels } else { &[] }
    }
}

/// How a batch is divided, where its gradients are accumulated.
#[derive(Clone, Copy)]
pub(crate) struct Parts {
    pub batch_size: usize,
    pub most: usize,
}

impl Parts {
    /// The samples that are computed together. The last part has what remains.
    pub fn size(self) -> usize {
        self.batch_size.div_ceil(self.most)
    }

    pub fn count(self) -> usize {
        self.batch_size.div_ceil(self.size())
    }
}

impl fmt::Display for Parts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.count() {
            1 => self.batch_size.fmt(f),
            count => write!(f, "{} in {count} parts", self.batch_size),
        }
    }
}

/// Training batches without end.
pub(crate) trait Batches {
    /// Waits for the next one.
    fn advance(&mut self) -> Result<()>;

    fn current(&self) -> Batch<'_>;
}

pub(crate) struct Feed {
    batches: Box<dyn Batches>,
    parts: Parts,
    /// Takes real inputs to a GPU beside the step. The CPU reads them where they are.
    upload: Option<Upload>,
    /// How fetching the current batch ended, if that was done ahead.
    fetched: Option<Result<()>>,
    /// The number of logits, for a classifier.
    classes: Option<usize>,
    /// Those of the running step, whose batch is gone by the time that its logits come.
    labels: Vec<i32>,
}

impl Feed {
    pub fn new(batches: Box<dyn Batches>, parts: Parts, model: &Model, learner: &Learner) -> Self {
        let upload = learner.engine().upload().filter(|_| parts.count() == 1);
        let classes = model.classes();
        Self { batches, parts, upload, fetched: None, classes, labels: Vec::new() }
    }

    /// Takes a step on the next batch. An empty one changes nothing. If `more` steps follow, the
    /// batch after it is fetched meanwhile, and any failure of that is kept for the next call.
    pub fn step(
        &mut self,
        learner: &mut Learner,
        more: bool,
        monitor: &mut dyn Monitor,
    ) -> Result<Tally> {
        self.fetched.take().unwrap_or_else(|| self.fetch())?;
        let batch @ Batch { len, inputs, targets, skipped } = self.batches.current();
        skipped.iter().for_each(|skipped| monitor.observe(Event::Skipped(skipped)));
        if len == 0 {
            return Ok(Tally::default());
        }
        if self.parts.count() > 1 {
            return self.step_in_parts(learner);
        }
        let inputs = match (inputs, &self.upload) {
            (Input::F32(_), Some(upload)) => Input::Uploaded(upload),
            _ => inputs,
        };
        let outputs = learner.step(len, &[(INPUTS, inputs), (TARGETS, targets)])?;

        // A GPU is still at work here, until the outputs are read.
        if self.classes.is_some() {
            batch.labels().clone_into(&mut self.labels);
        }
        self.fetched = more.then(|| self.fetch());
        self.tally(&outputs, len, &self.labels)
    }

    fn step_in_parts(&self, learner: &mut Learner) -> Result<Tally> {
        let (batch, size, mut tally) =
            (self.batches.current(), self.parts.size(), Tally::default());
        for start in (0..batch.len).step_by(size) {
            let part @ Batch { len, inputs, targets, .. } =
                batch.rows(start..batch.len.min(start + size));
            let inputs = [(INPUTS, inputs), (TARGETS, targets)];
            let outputs =
                learner.accumulate_gradients(len, &inputs, len as f32 / batch.len as f32)?;
            tally.add(self.tally(&outputs, len, part.labels())?);
        }
        learner.apply_gradients()?;
        Ok(tally)
    }

    fn tally(&self, outputs: &Outputs<'_>, len: usize, labels: &[i32]) -> Result<Tally> {
        let loss_sum = f64::from(outputs.get("loss")?[0]) * len as f64;
        let correct = match self.classes {
            Some(classes) => Some(count_correct(outputs.get("logits")?, classes, labels)),
            None => None,
        };
        Ok(Tally { samples: len as u64, correct, loss_sum })
    }

    fn fetch(&mut self) -> Result<()> {
        self.batches.advance()?;
        if let (Input::F32(values @ [_, ..]), Some(upload)) =
            (self.batches.current().inputs, &mut self.upload)
        {
            upload.send(values)?;
        }
        Ok(())
    }
}

/// The rows whose first largest logit is at the label. A GPU idles meanwhile, so this compares
/// whole vectors with the label's logit, and leaves a row as soon as that is beaten.
fn count_correct(logits: &[f32], classes: usize, labels: &[i32]) -> u64 {
    fn any(values: &[f32], beats: impl Fn(f32) -> bool) -> bool {
        values.chunks(128).any(|piece| piece.iter().fold(false, |any, &value| any | beats(value)))
    }
    let is_correct = |&(row, &label): &(&[f32], &i32)| {
        let (before, from_label) = row.split_at(label as usize);
        let own = from_label[0];
        !any(before, |logit| logit >= own) && !any(from_label, |logit| logit > own)
    };
    logits.chunks_exact(classes).zip(labels).filter(is_correct).count() as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_first_of_the_largest_logits_is_correct() {
        let mut row = vec![0.0; 300];
        (row[7], row[140], row[299]) = (1.0, 2.0, 2.0);
        let correct: Vec<_> = (0..300).filter(|&at| count_correct(&row, 300, &[at]) == 1).collect();
        assert_eq!(correct, [140]);
    }
}
