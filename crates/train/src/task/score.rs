//! What scoring finds: losses, and for a classifier its confusions and its worst mistakes.

use std::collections::BTreeMap;

use shardwise_runtime::Team;

use crate::Result;
use crate::run::Tally;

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
    /// What the model said, and how sure it was.
    pub class: usize,
    pub probability: f64,
    loss: f64,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Score {
    /// The tally of each batch.
    batches: Vec<Tally>,
    /// How many samples of each true class (first) got each predicted class (second).
    pub confusion: BTreeMap<(usize, usize), usize>,
    /// Those of the highest loss, worst first.
    pub mistakes: Vec<Mistake>,
}

impl Score {
    pub fn start_batch(&mut self) {
        self.batches.push(Tally::default());
    }

    pub fn count(&mut self, tally: Tally) {
        self.batches.last_mut().expect("a batch has started").add(tally);
    }

    pub fn classify(&mut self, sample: usize, truth: usize, logits: &[f32]) {
        let guess = Guess::new(logits);
        let loss = guess.log_total - f64::from(logits[truth]);
        self.count(Tally {
            samples: 1,
            correct: Some(u64::from(guess.class == truth)),
            loss_sum: loss,
        });
        *self.confusion.entry((truth, guess.class)).or_default() += 1;
        if guess.class != truth {
            self.note(Mistake {
                sample,
                truth,
                class: guess.class,
                probability: guess.probability,
                loss,
            });
        }
    }

    pub fn tally(&self) -> Tally {
        let mut all = Tally::default();
        self.batches.iter().for_each(|&batch| all.add(batch));
        all
    }

    /// The scores of all workers as one.
    pub fn merged(self, team: &Team) -> Result<Self> {
        let batches: Vec<_> = self.batches.iter().map(|it| it.to_numbers()).collect();
        let batches =
            team.gather(&batches)?.concat().into_iter().map(Tally::from_numbers).collect();
        let mut all = Self { batches, ..Self::default() };
        let cells: Vec<_> =
            self.confusion.iter().map(|(&(truth, class), &n)| [truth, class, n]).collect();
        for [truth, class, count] in team.gather(&cells)?.concat() {
            *all.confusion.entry((truth, class)).or_default() += count;
        }
        let row = |it: &Mistake| {
            [it.sample as f64, it.truth as f64, it.class as f64, it.probability, it.loss]
        };
        for row in team.gather(&self.mistakes.iter().map(row).collect::<Vec<_>>())?.concat() {
            let [sample, truth, class] = [0, 1, 2].map(|it| row[it] as usize);
            all.note(Mistake { sample, truth, class, probability: row[3], loss: row[4] });
        }
        Ok(all)
    }

    fn note(&mut self, mistake: Mistake) {
        let place = self.mistakes.partition_point(|worse| worse.loss >= mistake.loss);
        self.mistakes.insert(place, mistake);
        self.mistakes.truncate(MAX_MISTAKES);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sums_the_cross_entropy_and_keeps_the_worst_mistakes_first() {
        let mut score = Score::default();
        score.start_batch();
        let logits = [0.1f32, 0.2, 0.7].map(|probability| probability.ln() + 1000.0);
        for (sample, truth) in [1, 2, 0].into_iter().enumerate() {
            score.classify(sample, truth, &logits);
        }
        assert!((score.tally().loss_sum + (0.1f64 * 0.2 * 0.7).ln()).abs() < 1e-3);
        assert_eq!(score.tally().correct, Some(1));
        assert_eq!(score.mistakes.iter().map(|it| it.sample).collect::<Vec<_>>(), [2, 0]);
        assert!((score.mistakes[0].probability - 0.7).abs() < 1e-3);
        assert_eq!(score.confusion[&(0, 2)], 1);
    }
}
