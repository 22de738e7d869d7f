//! Finds the largest batch that fits in memory.

use crate::{Error, Result};

/// The batch size that was asked for, and those that may be advised instead.
#[derive(Clone, Copy)]
pub struct BatchSizes {
    /// The one that was asked for.
    pub wanted: usize,
    /// Advice gives every worker the same share, so that what fits on one fits on all.
    pub multiple: usize,
    /// The smallest that can be trained on.
    pub least: usize,
}

impl BatchSizes {
    /// For a job in which each worker takes whole batches.
    pub fn up_to(wanted: usize) -> Self {
        Self { wanted, multiple: 1, least: 1 }
    }

    /// Refuses the wanted size unless what it has `needed` is `available`, and then finds the largest
    /// that fits by bisection. Each pair is of the host's memory and of a GPU's. `bytes_for` gives what a size
    /// needs when it tries to stay within some memory.
    pub fn check(
        self,
        needed: [u64; 2],
        available: [u64; 2],
        mut bytes_for: impl FnMut(usize, [u64; 2]) -> Result<[u64; 2]>,
    ) -> Result<()> {
        let Some(short) = (0..2).rfind(|&it| needed[it] > available[it]) else { return Ok(()) };
        // The advice must still hold a moment later, when other programs have grown a little. Where the weights
        // take nearly all, narrow advice is better than none.
        let share =
            |percent: u128| available.map(|bytes| (u128::from(bytes) * percent / 100) as u64);
        let fits = match self.largest_within(share(90), &mut bytes_for)? {
            None => self.largest_within(share(99), &mut bytes_for)?,
            found => found,
        };
        Err(Error::OutOfMemory {
            batch_size: self.wanted,
            needed: needed[short],
            available: available[short],
            fits,
            on_gpu: short == 1,
        })
    }

    fn largest_within(
        self,
        budget: [u64; 2],
        mut bytes_for: impl FnMut(usize, [u64; 2]) -> Result<[u64; 2]>,
    ) -> Result<Option<usize>> {
        let none = self.least.div_ceil(self.multiple) - 1;
        let (mut fits, mut too_large) = (none, self.wanted.div_ceil(self.multiple));
        while too_large > fits + 1 {
            let middle = fits.midpoint(too_large);
            let [host, gpu] = bytes_for(middle * self.multiple, budget)?;
            if host <= budget[0] && gpu <= budget[1] {
                fits = middle;
            } else {
                too_large = middle;
            }
        }
        Ok((fits > none).then_some(fits * self.multiple))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The advice, and whether the GPU is short, where a sample takes 10 on the host and 1 there.
    fn advice(sizes: BatchSizes, available: [u64; 2]) -> Option<(Option<usize>, bool)> {
        let bytes = |size: usize| [50 + 10 * size as u64, size as u64];
        let checked = sizes.check(bytes(sizes.wanted), available, |size, _| {
            assert!(size >= sizes.least);
            Ok(bytes(size))
        });
        checked.err().map(|error| match error {
            Error::OutOfMemory { fits, on_gpu, .. } => (fits, on_gpu),
            other => panic!("{other}"),
        })
    }

    #[test]
    fn advises_the_largest_batch_that_fits_in_both_memories_with_room_to_spare() {
        let alone = |wanted, available| advice(BatchSizes::up_to(wanted), available);
        assert_eq!(alone(95, [1000, 100]), None);
        assert_eq!(alone(96, [1000, 100]), Some((Some(85), false)));
        assert_eq!(alone(96, [1000, 50]), Some((Some(45), true)));
        assert_eq!(alone(96, [500, 50]), Some((Some(40), true)));
        assert_eq!(alone(96, [50, 100]), Some((None, false)));
    }

    #[test]
    fn advice_divides_evenly_and_is_enough_for_batch_norm() {
        let sizes = BatchSizes { wanted: 99, multiple: 4, least: 8 };
        assert_eq!(advice(sizes, [1000, 100]), Some((Some(84), false)));
        assert_eq!(advice(sizes, [150, 100]), Some((Some(8), false)));
        assert_eq!(advice(sizes, [140, 100]), Some((Some(8), false)));
        assert_eq!(advice(sizes, [130, 100]), Some((None, false)));
    }
}
