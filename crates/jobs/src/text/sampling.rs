//! Choosing the next token from its logits. Top-p is the nucleus sampling of Holtzman et al., "The
//! curious case of neural text degeneration" (2019).

use std::collections::HashSet;

use shardwise_nn::Generator;

use crate::GenerateOptions;

/// Applies any penalty for repeating a token, then the temperature, then top-k, then top-p, as transformers does.
pub(crate) struct Sampler {
    penalty: Option<f32>,
    /// The tokens of the text so far.
    seen: HashSet<i32>,
    temperature: f64,
    top_k: usize,
    top_p: f64,
    random: Generator,
    /// Tokens with their weights, which are probabilities but for a common factor.
    candidates: Vec<(i32, f64)>,
}

impl Sampler {
    pub fn new(options: &GenerateOptions, penalty: Option<f32>) -> Self {
        Self {
            penalty,
            seen: HashSet::new(),
            temperature: options.temperature,
            top_k: options.top_k.filter(|&k| k > 0).unwrap_or(usize::MAX),
            top_p: options.top_p.unwrap_or(1.0),
            random: Generator::new(options.seed),
            candidates: Vec::new(),
        }
    }

    pub fn start(&mut self, prompt: &[i32]) {
        self.seen = prompt.iter().copied().collect();
    }

    /// `None` if a logit is not finite.
    pub fn choose(&mut self, logits: &[f32]) -> Option<i32> {
        let Some(penalty) = self.penalty else { return self.draw(logits) };
        let mut logits = logits.to_vec();
        for &token in &self.seen {
            if let Some(logit) = logits.get_mut(token as usize) {
                *logit = if *logit > 0.0 { *logit / penalty } else { *logit * penalty };
            }
        }
        self.draw(&logits).inspect(|&token| _ = self.seen.insert(token))
    }

    fn draw(&mut self, logits: &[f32]) -> Option<i32> {
        if !logits.iter().fold(true, |all, logit| all & logit.is_finite()) {
            return None;
        }
        let top = logits.iter().copied().reduce(f32::max)?;
        if self.temperature == 0.0 {
            return logits.iter().position(|&logit| logit == top).map(|token| token as i32);
        }
        let weight = |&logit: &f32| ((f64::from(logit) - f64::from(top)) / self.temperature).exp();
        self.candidates.clear();
        self.candidates.extend((0..).zip(logits.iter().map(weight)));
        self.narrow();
        let draw = f64::from(self.random.uniform(1, 0.0, 1.0)[0]) * self.total();
        Some(self.candidates[self.place_of(|sum| sum > draw)].0)
    }

    fn narrow(&mut self) {
        let likelier = |a: &(i32, f64), b: &(i32, f64)| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0));
        if self.top_k < self.candidates.len() {
            self.candidates.select_nth_unstable_by(self.top_k, likelier);
            self.candidates.truncate(self.top_k);
            // The selection leaves an order that may change with the standard library.
            self.candidates.sort_unstable_by(likelier);
        }
        if self.top_p < 1.0 {
            // Tokens below this cannot make up the rest even together, so they need no sorting.
            let total = self.total();
            let least = (1.0 - self.top_p) * total / self.candidates.len() as f64;
            self.candidates.retain(|&(_, weight)| weight >= least.min(1.0));
            self.candidates.sort_unstable_by(likelier);
            let last = self.place_of(|sum| sum >= self.top_p * total);
            self.candidates.truncate(last + 1);
        }
    }

    fn total(&self) -> f64 {
        self.candidates.iter().map(|&(_, weight)| weight).sum()
    }

    /// The first candidate at which the running sum of weights is `enough`, or else the last.
    fn place_of(&self, enough: impl Fn(f64) -> bool) -> usize {
        let mut sum = 0.0;
        let found = self.candidates.iter().position(|&(_, weight)| {
            sum += weight;
            enough(sum)
        });
        found.unwrap_or(self.candidates.len() - 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tokens_come_as_often_as_their_narrowed_probabilities_say() {
        const DRAWS: usize = 20_000;
        let logits = [0.1f32, 0.4, 0.2, 0.3].map(|probability| probability.ln() + 50.0);
        for (temperature, top_k, top_p, weights) in [
            (1.0, None, None, [1.0, 4.0, 2.0, 3.0]),
            (0.5, None, None, [1.0, 16.0, 4.0, 9.0]),
            (0.0, None, None, [0.0, 1.0, 0.0, 0.0]),
            (1.0, Some(3), None, [0.0, 4.0, 2.0, 3.0]),
            (1.0, None, Some(0.75), [0.0, 4.0, 2.0, 3.0]),
            (1.0, Some(3), Some(0.75), [0.0, 4.0, 0.0, 3.0]),
            (1.0, None, Some(0.0), [0.0, 1.0, 0.0, 0.0]),
        ] {
            let options = GenerateOptions { temperature, top_k, top_p, ..Default::default() };
            let (mut sampler, mut counts) = (Sampler::new(&options, None), [0.0; 4]);
            (0..DRAWS).for_each(|_| counts[sampler.choose(&logits).unwrap() as usize] += 1.0);
            for (count, weight) in counts.into_iter().zip(weights) {
                let share = weight / weights.iter().sum::<f64>();
                let deviation = (DRAWS as f64 * share * (1.0 - share)).sqrt();
                assert!((count - DRAWS as f64 * share).abs() <= 4.0 * deviation, "{options:?}");
            }
            assert_eq!(sampler.choose(&[0.0, f32::NAN]), None);
        }
    }
}
