//! Gives a learner its batches, each fetched while the step before it runs.

use std::time::{Duration, Instant};

use shardwise_runtime::{Input, Outputs, Team, Upload};

use super::{Batch, BatchDivider, Batches, Model, Objective, Parts};
use crate::run::Tally;
use crate::team::{agree, gather_one};
use crate::{Event, Learner, Monitor, Result};
use shardwise_learner::Coupling;

/// What a worker asks for before the next step. All do it if any asks.
#[derive(Clone, Copy, Default)]
pub(crate) struct Requests {
    pub save: bool,
    pub stop: bool,
}

pub(crate) struct Feed {
    team: Team,
    batches: Box<dyn Batches>,
    divider: BatchDivider,
    /// Takes real inputs to a GPU beside the step. The CPU reads them where they are.
    upload: Option<Upload>,
    /// How fetching the current batch ended, if that was done ahead.
    fetched: Option<Result<()>>,
    /// The samples of the current batch that each worker trains on.
    shares: Vec<usize>,
    /// How long it took to learn them.
    waited: Duration,
    /// Samples for a worker that has none, but must run a model of its own with the others.
    filler: Option<Box<dyn Batches>>,
    /// Whether the monitor has heard that samples too few for batch norm are skipped.
    has_skipped: bool,
    model: Model,
    objective: Objective,
    /// Those of the running step, whose batch is gone by the time that its logits come.
    labels: Vec<i32>,
}

impl Feed {
    pub fn new(
        batches: Box<dyn Batches>,
        parts: Parts,
        (model, objective): (&Model, &Objective),
        learner: &Learner,
    ) -> Self {
        let filler = || model.random_batches(learner.fewest_samples(), 0);
        Self {
            team: learner.team().clone(),
            batches,
            divider: BatchDivider::new(parts, learner),
            upload: learner.engine().upload().filter(|_| parts.count() == 1),
            fetched: None,
            shares: Vec::new(),
            waited: Duration::ZERO,
            filler: (learner.coupling() == Coupling::Gradients).then(filler),
            has_skipped: false,
            model: model.clone(),
            objective: objective.clone(),
            labels: Vec::new(),
        }
    }

    /// Waits until every worker has its next batch, and pools their requests and their counts of
    /// samples in one all-gather. Fails on all if one has no batch, or has failed `earlier`.
    pub fn synchronise(&mut self, requests: Requests, earlier: Result<()>) -> Result<Requests> {
        let began = Instant::now();
        let ready = earlier.and_then(|()| self.fetched.take().unwrap_or_else(|| self.fetch()));
        let [save, stop, failed] = [requests.save, requests.stop, ready.is_err()].map(usize::from);
        // Files that cannot be read make a share smaller than planned.
        let all = gather_one(&self.team, [save, stop, failed, self.batches.current().len])?;
        let any = |column: usize| all.iter().any(|answer| answer[column] > 0);
        if any(2) {
            agree(&self.team, ready)?;
        }
        self.shares.clear();
        self.shares.extend(all.iter().map(|answer| answer[3]));
        self.waited = began.elapsed();
        Ok(Requests { save: any(0), stop: any(1) })
    }

    /// Each worker's samples in the last step.
    pub fn shares(&self) -> &[usize] {
        &self.shares
    }

    /// The length of the samples in the batch that was last synchronised on.
    pub fn length(&self) -> usize {
        self.batches.current().length
    }

    /// The time that the last [`synchronise`](Self::synchronise) took.
    pub fn waited(&self) -> Duration {
        self.waited
    }

    /// Takes a step on the batch that was last synchronised on, and returns the tally of all workers. An
    /// empty batch changes nothing. If `more` steps follow, the next batch is fetched meanwhile, and
    /// any failure of that is kept for the next synchronisation.
    pub fn step(
        &mut self,
        learner: &mut Learner,
        more: bool,
        monitor: &mut dyn Monitor,
    ) -> Result<Tally> {
        self.batches.current().skipped.iter().for_each(|it| monitor.observe(Event::Skipped(it)));
        if self.divider.skip_too_few(&mut self.shares) && !self.has_skipped {
            self.has_skipped = true;
            monitor.observe(Event::Notice(&format!(
                "where a short batch leaves batch norm fewer than {} samples, they are skipped, as \
                 they would upset the weights",
                self.divider.fewest
            )));
        }
        let own = match self.divider.parts.count() {
            1 => self.step_at_once(learner, more)?,
            _ => self.step_in_parts(learner)?,
        };
        let mut all = Tally::default();
        gather_one(&self.team, own.to_numbers())?
            .into_iter()
            .for_each(|it| all.add(Tally::from_numbers(it)));
        Ok(all)
    }

    fn step_at_once(&mut self, learner: &mut Learner, more: bool) -> Result<Tally> {
        let batch = self.batches.current().rows(0..self.shares[self.team.rank()]);
        let samples = learner.set_shares(&self.shares)?;
        if samples == 0 || self.shares.iter().all(|&share| share == 0) {
            return Ok(Tally::default());
        }
        let (len, mut inputs) = (batch.len, self.or_filler(batch));
        if let (Input::F32(_), Some(upload), 1..) = (batch.first(), &self.upload, len) {
            inputs = inputs.with_first(Input::Uploaded(upload));
        }
        let outputs = learner.step([samples, inputs.length], inputs.tensors())?;

        // A GPU is still at work here, until the outputs are read.
        batch.labels().clone_into(&mut self.labels);
        self.fetched = more.then(|| self.fetch());
        self.tally(&outputs, len, &self.labels)
    }

    fn step_in_parts(&self, learner: &mut Learner) -> Result<Tally> {
        let (batch, rank) = (self.batches.current(), self.team.rank());
        let is_alone = learner.coupling() == Coupling::Weights;
        let count = |shares: &[usize]| if is_alone { shares[rank] } else { shares.iter().sum() };
        let total = |own: f64| match is_alone {
            true => Ok(own),
            false => gather_one(&self.team, own).map(|all| all.iter().sum::<f64>()),
        };
        // A part counts by what its mean divides by.
        let divisor = |batch: Batch| {
            self.objective.divisor(&self.model, batch.labels()).map(total).transpose()
        };
        let whole = divisor(batch.rows(0..self.shares[rank]))?;
        let (mut start, mut tally) = (0, Tally::default());
        for shares in
            self.divider.divide(&self.shares).into_iter().filter(|shares| count(shares) > 0)
        {
            let part = batch.rows(start..start + shares[rank]);
            start += part.len;
            let by_samples = count(&shares) as f32 / count(&self.shares) as f32;
            let weight =
                divisor(part)?.zip(whole).map_or(by_samples, |(own, all)| (own / all) as f32);
            let inputs = self.or_filler(part);
            let shape = [learner.set_shares(&shares)?, inputs.length];
            let outputs = learner.accumulate_gradients(shape, inputs.tensors(), weight)?;
            tally.add(self.tally(&outputs, part.len, part.labels())?);
        }
        if count(&self.shares) > 0 {
            learner.apply_gradients()?;
        }
        Ok(tally)
    }

    fn or_filler<'a>(&'a self, batch: Batch<'a>) -> Batch<'a> {
        self.filler.as_ref().filter(|_| batch.len == 0).map_or(batch, |it| it.current())
    }

    /// This worker's part. A loss is its own mean or that of all, and either way the parts add up.
    fn tally(&self, outputs: &Outputs<'_>, len: usize, labels: &[i32]) -> Result<Tally> {
        let loss = f64::from(outputs.get("loss")?[0]);
        if len == 0 {
            return Ok(Tally::default());
        }
        let correct = match self.model.classes() {
            Some(classes) => Some(count_correct(outputs.get("logits")?, classes, labels)),
            None => None,
        };
        Ok(Tally {
            correct,
            ..Tally::of_mean(len as u64, loss, self.objective.divisor(&self.model, labels))
        })
    }

    fn fetch(&mut self) -> Result<()> {
        let has_batch = self.batches.advance()?;
        assert!(has_batch, "the training loader has no last epoch");
        if let (Input::F32(values @ [_, ..]), Some(upload)) =
            (self.batches.current().first(), &mut self.upload)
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
