//! What scoring finds: losses, and for a classifier its confusions and its worst mistakes.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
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

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Mistake {
    /// The sample's index in the validation part.
    pub sample: usize,
    pub truth: usize,
    /// What the model said, and how sure it was.
    pub class: usize,
    pub probability: f64,
    loss: f64,
}

/// What a whole validation part shows.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Score {
    pub tally: Tally,
    /// The loss of the best answer that is the same for every sample.
    pub baseline_loss: f64,
    /// How many samples of each true class (first) got each predicted class (second).
    #[serde(with = "as_pairs")]
    pub confusion: BTreeMap<(usize, usize), usize>,
    /// Those of the highest loss, worst first.
    pub mistakes: Vec<Mistake>,
}

/// A [`Score`] in the making, on one worker.
#[derive(Default)]
pub(crate) struct Scorer {
    /// The tally of each batch, and the sums of its targets and of their squares.
    batches: Vec<(Tally, [f64; 2])>,
    /// How often each class or token was the right one.
    frequencies: Vec<u64>,
    confusion: BTreeMap<(usize, usize), usize>,
    mistakes: Vec<Mistake>,
}

impl Scorer {
    pub fn start_batch(&mut self) {
        self.batches.push(Default::default());
    }

    fn count(&mut self, tally: Tally) -> &mut [f64; 2] {
        let batch = self.batches.last_mut().expect("a batch has started");
        batch.0.add(tally);
        &mut batch.1
    }

    fn count_truth(&mut self, truth: usize, times: u64) {
        self.frequencies.resize(self.frequencies.len().max(truth + 1), 0);
        self.frequencies[truth] += times;
    }

    pub fn regress(&mut self, truth: f32, output: f32) {
        let (truth, error) = (f64::from(truth), f64::from(output) - f64::from(truth));
        let sums = self.count(Tally::of_mean(1, error * error, None));
        *sums = [sums[0] + truth, sums[1] + truth * truth];
    }

    /// `tally` is of the `targets` of some text, of which a negative one does not count.
    pub fn predict_tokens(&mut self, tally: Tally, targets: &[i32]) {
        self.count(tally);
        let counted = targets.iter().filter_map(|&token| usize::try_from(token).ok());
        counted.for_each(|token| self.count_truth(token, 1));
    }

    pub fn classify(&mut self, sample: usize, truth: usize, logits: &[f32]) {
        let guess = Guess::new(logits);
        let loss = guess.log_total - f64::from(logits[truth]);
        let correct = Some(u64::from(guess.class == truth));
        self.count(Tally { correct, ..Tally::of_mean(1, loss, None) });
        self.count_truth(truth, 1);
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

    /// The score of all workers together, unless none had a sample.
    pub fn finish(self, team: &Team) -> Result<Option<Score>> {
        let numbers = |(tally, [sum, squares]): &(Tally, [f64; 2])| {
            let [samples, correct, loss_sum, divisor] = tally.to_numbers();
            [samples, correct, loss_sum, divisor, *sum, *squares]
        };
        let batches = team.gather(&self.batches.iter().map(numbers).collect::<Vec<_>>())?.concat();
        let (mut tally, mut sums) = (Tally::default(), [0.0; 2]);
        for [numbers @ .., sum, squares] in batches {
            tally.add(Tally::from_numbers(numbers));
            sums = [sums[0] + sum, sums[1] + squares];
        }
        let mut all = Self::default();
        for own in team.gather(&self.frequencies)? {
            own.into_iter().enumerate().for_each(|(truth, times)| all.count_truth(truth, times));
        }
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
        let baseline_loss = if all.frequencies.is_empty() {
            let [mean, mean_square] = sums.map(|sum| sum / tally.samples as f64);
            (mean_square - mean * mean).max(0.0)
        } else {
            entropy(&all.frequencies)
        };
        let Self { confusion, mistakes, .. } = all;
        Ok((tally.samples > 0).then_some(Score { tally, baseline_loss, confusion, mistakes }))
    }

    fn note(&mut self, mistake: Mistake) {
        let place = self.mistakes.partition_point(|worse| worse.loss >= mistake.loss);
        self.mistakes.insert(place, mistake);
        self.mistakes.truncate(MAX_MISTAKES);
    }
}

fn entropy(frequencies: &[u64]) -> f64 {
    let total = frequencies.iter().sum::<u64>() as f64;
    let shares = frequencies.iter().filter(|&&times| times > 0).map(|&times| times as f64 / total);
    shares.map(|share| share * share.recip().ln()).sum()
}

/// The keys of a map in JSON can only be text.
mod as_pairs {
    use std::collections::BTreeMap;

    use serde::{Deserialize, Deserializer, Serializer};

    type Counts = BTreeMap<(usize, usize), usize>;

    pub fn serialize<S: Serializer>(counts: &Counts, to: S) -> Result<S::Ok, S::Error> {
        to.collect_seq(counts)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Counts, D::Error> {
        Vec::deserialize(from).map(Counts::from_iter)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sums_the_cross_entropy_and_keeps_the_worst_mistakes_first() {
        let mut score = Scorer::default();
        score.start_batch();
        let logits = [0.1f32, 0.2, 0.7].map(|probability| probability.ln() + 1000.0);
        for (sample, truth) in [1, 2, 0].into_iter().enumerate() {
            score.classify(sample, truth, &logits);
        }
        let score = score.finish(&Team::default()).unwrap().unwrap();
        assert!((score.baseline_loss - 3f64.ln()).abs() < 1e-12);
        assert!((score.tally.loss_sum + (0.1f64 * 0.2 * 0.7).ln()).abs() < 1e-3);
        assert_eq!(score.tally.correct, Some(1));
        assert_eq!(score.mistakes.iter().map(|it| it.sample).collect::<Vec<_>>(), [2, 0]);
        assert!((score.mistakes[0].probability - 0.7).abs() < 1e-3);
        assert_eq!(score.confusion[&(0, 2)], 1);
    }
}
