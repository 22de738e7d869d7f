//! Divides a batch into the parts whose gradients are accumulated, and each part among the workers.

use std::fmt;
use std::ops::Range;

use crate::team::even_shares;
use crate::{Error, Learner, Result};
use shardwise_data::spelling::{ACCUMULATE, BATCH_SIZE, IMAGE_SIZE};
use shardwise_learner::Coupling;

/// With fewer values in a channel, batch norm makes gradients explode. Against 32 images that have
/// shrunk to a pixel, the gradient of an 18-layer residual net is 8 times as long with 4, 25 times
/// with 3 and 4,000 times with 2.
const STABLE_VALUES: usize = 4;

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

    /// The samples that each worker loads of a batch of `len`.
    pub fn shares(self, len: usize, workers: usize) -> Vec<usize> {
        let [whole, rest] = [self.size(), len % self.size()].map(|it| even_shares(it, workers));
        whole.iter().zip(rest).map(|(whole, rest)| len / self.size() * whole + rest).collect()
    }

    /// Refuses parts so small that batch norm would see one value in each channel, where `groups`
    /// of workers each normalise on their own. Returns a warning if it would see hardly more.
    pub fn check(self, learner: &Learner, groups: usize) -> Result<Option<String>> {
        let Some((layer, per_sample)) = learner.smallest_batch_norm() else { return Ok(None) };
        let values = (self.size() / groups).max(1) * per_sample;
        if values >= STABLE_VALUES {
            return Ok(None);
        }
        let (of, or) = match (self.most > 1, groups > 1) {
            (false, false) => ("", ""),
            (true, false) => (" of a part", &*format!(", fewer parts in {ACCUMULATE}")),
            (false, true) => (" of a worker", ", fewer workers"),
            (true, true) => {
                (" of a worker's part", &*format!(", fewer workers or parts in {ACCUMULATE}"))
            }
        };
        let advised = 2 * STABLE_VALUES * groups * self.most;
        let message = |seen: &str, effect: &str| {
            format!(
                "with a batch of {self}, batch norm in `{layer}` sees {seen} in each channel{of}, so \
                 {effect}; train with {BATCH_SIZE:#}{advised} or more{or}, or a larger {IMAGE_SIZE}"
            )
        };
        match values {
            1 => Err(Error::Usage(message("one value", "the model would learn nothing"))),
            _ => Ok(Some(message(&format!("only {values} values"), "gradients may explode"))),
        }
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

/// Divides batches of any length, so that what is left over never gives batch norm too few values.
pub(crate) struct BatchDivider {
    pub parts: Parts,
    /// The workers whose samples are normalised together.
    groups: Vec<Range<usize>>,
    /// The fewest samples that a group is given at a time, unless it is given none.
    pub fewest: usize,
}

impl BatchDivider {
    pub fn new(parts: Parts, learner: &Learner) -> Self {
        let workers = learner.team().size();
        let together = if learner.coupling() == Coupling::Exact { workers } else { 1 };
        let groups: Vec<_> = (0..workers).step_by(together).map(|it| it..it + together).collect();
        let stable = learner.smallest_batch_norm().map_or(1, |it| STABLE_VALUES.div_ceil(it.1));
        Self { parts, fewest: stable.min(parts.size() / groups.len()), groups }
    }

    /// Takes from the workers' `shares` of a batch the samples that are too few to be normalised,
    /// and returns whether there were any.
    pub fn skip_too_few(&self, shares: &mut [usize]) -> bool {
        let before: usize = shares.iter().sum();
        for group in &self.groups {
            if samples_of(group, shares) < self.fewest {
                shares[group.clone()].fill(0);
            }
        }
        shares.iter().sum::<usize>() < before
    }

    /// The workers' shares of each part, given their `shares` of the batch. The last part evens out
    /// any files that were left out, and samples that are too few for a part join another.
    pub fn divide(&self, shares: &[usize]) -> Vec<Vec<usize>> {
        let (size, mut left) = (self.parts.size(), shares.to_vec());
        let (count, planned) =
            (shares.iter().sum::<usize>().div_ceil(size), even_shares(size, shares.len()));
        let mut divided: Vec<Vec<usize>> = Vec::with_capacity(count);
        for part in 1..=count {
            let take = |(left, &planned): (&mut usize, &usize)| {
                let taken = if part == count { *left } else { planned.min(*left) };
                *left -= taken;
                taken
            };
            divided.push(left.iter_mut().zip(&planned).map(take).collect());
        }
        for group in &self.groups {
            for short in 0..count {
                if !(1..self.fewest).contains(&samples_of(group, &divided[short])) {
                    continue;
                }
                let mut others = (0..short).rev().chain(short + 1..count);
                let other = others.find(|&other| samples_of(group, &divided[other]) > 0);
                let other = other.expect("samples that are too few for a batch were skipped");
                for worker in group.clone() {
                    divided[other][worker] += std::mem::take(&mut divided[short][worker]);
                }
            }
        }
        divided
    }
}

fn samples_of(group: &Range<usize>, shares: &[usize]) -> usize {
    shares[group.clone()].iter().sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_part_has_too_few_samples_and_only_those_too_few_for_a_batch_are_skipped() {
        let all_shares = (0..8 * 8 * 8).map(|it| [it / 64, it / 8 % 8, it % 8]);
        for (loaded, most) in all_shares.flat_map(|it| (1..=7).map(move |most| (it, most))) {
            for (together, fewest) in [(1, 1), (1, 2), (1, 4), (3, 2), (3, 4)] {
                let groups: Vec<_> = (0..3).step_by(together).map(|it| it..it + together).collect();
                let divider =
                    BatchDivider { parts: Parts { batch_size: 21, most }, groups, fewest };
                let mut shares = loaded;
                assert_eq!(divider.skip_too_few(&mut shares), shares != loaded);
                let divided = divider.divide(&shares);
                for group in &divider.groups {
                    let mut sizes = divided.iter().map(|part| samples_of(group, part));
                    assert!(sizes.all(|size| size == 0 || size >= fewest), "{divided:?}");
                    let is_enough = samples_of(group, &loaded) >= fewest;
                    for worker in group.clone() {
                        let trained: usize = divided.iter().map(|part| part[worker]).sum();
                        assert_eq!(trained, if is_enough { loaded[worker] } else { 0 });
                    }
                }
            }
        }
    }
}
