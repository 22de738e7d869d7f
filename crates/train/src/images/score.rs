//! Scores a classifier on the validation part of a data set.

use std::collections::BTreeMap;

use shardwise_data::images::{Augmentation, Dataset, Loader};
use shardwise_data::{LoaderOptions, Split};

use super::ImageModel;
use crate::run::Tally;
use crate::{Error, Event, Learner, Monitor, Result};

const MAX_MISTAKES: usize = 24;

/// What one row of logits says.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Guess {
    pub class: usize,
    /// NaN if a logit is not finite.
    pub probability: f64,
    /// The logarithm of the softmax's denominator.
    log_total: f64,
}

impl Guess {
    pub fn new(logits: &[f32]) -> Self {
        let class = Self::class_of(logits);
        let top = f64::from(logits[class]);
        let total: f64 = logits.iter().map(|&logit| (f64::from(logit) - top).exp()).sum();
        Self { class, probability: total.recip(), log_total: top + total.ln() }
    }

    /// The first of the largest, as in PyTorch.
    fn class_of(logits: &[f32]) -> usize {
        (1..logits.len())
            .fold(0, |best, class| if logits[class] > logits[best] { class } else { best })
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Mistake {
    /// The sample's index in the validation part.
    pub sample: usize,
    pub truth: usize,
    pub guess: Guess,
    loss: f64,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Score {
    pub tally: Tally,
    /// How many samples of each true class (first) got each predicted class (second).
    pub confusion: BTreeMap<(usize, usize), usize>,
    /// Those of the highest loss, worst first.
    pub mistakes: Vec<Mistake>,
}

impl Score {
    pub fn measure(
        model: &ImageModel,
        learner: &mut Learner,
        dataset: &Dataset,
        options: &LoaderOptions,
        monitor: &mut dyn Monitor,
    ) -> Result<Self> {
        let mut loader = Loader::new(dataset, &model.preprocessing, Augmentation::None, options)?;
        let (mut score, mut done) = (Self::default(), 0);
        while let Some(batch) = loader.next_batch()? {
            if monitor.should_stop() {
                return Err(Error::Interrupted);
            }
            batch.skipped.iter().for_each(|skipped| monitor.observe(Event::Skipped(skipped)));
            if !batch.is_empty() {
                let samples = batch.indices.iter().zip(&batch.labels);
                for (logits, (&sample, &label)) in
                    model.logits(learner, &batch.images)?.zip(samples)
                {
                    score.add(sample, label as usize, logits);
                }
            }
            done += batch.global_len;
            monitor.observe(Event::Scored { done, total: dataset.len(Split::Validation) });
        }
        Ok(score)
    }

    pub fn add(&mut self, sample: usize, truth: usize, logits: &[f32]) {
        let guess = Guess::new(logits);
        let loss = guess.log_total - f64::from(logits[truth]);
        self.tally.add(Tally {
            samples: 1,
            correct: Some(u64::from(guess.class == truth)),
            loss_sum: loss,
        });
        *self.confusion.entry((truth, guess.class)).or_default() += 1;
        if guess.class != truth {
            let place = self.mistakes.partition_point(|worse| worse.loss >= loss);
            self.mistakes.insert(place, Mistake { sample, truth, guess, loss });
            self.mistakes.truncate(MAX_MISTAKES);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sums_the_cross_entropy_and_keeps_the_worst_mistakes_first() {
        let mut score = Score::default();
        let logits = [0.1f32, 0.2, 0.7].map(|probability| probability.ln() + 1000.0);
        for (sample, truth) in [1, 2, 0].into_iter().enumerate() {
            score.add(sample, truth, &logits);
        }
        assert!((score.tally.loss_sum + (0.1f64 * 0.2 * 0.7).ln()).abs() < 1e-3);
        assert_eq!(score.tally.correct, Some(1));
        assert_eq!(score.mistakes.iter().map(|it| it.sample).collect::<Vec<_>>(), [2, 0]);
        assert!((score.mistakes[0].guess.probability - 0.7).abs() < 1e-3);
        assert_eq!(score.confusion[&(0, 2)], 1);
    }
}
