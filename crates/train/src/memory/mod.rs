//! Refuses a job that would not fit in memory, and finds a batch size that would.

mod footprint;
mod system;

pub(crate) use self::footprint::Footprint;
pub(crate) use self::system::{available_bytes, peak_bytes};
use crate::task::Model;
use crate::{Error, Learner, Result};

/// What is neither planned nor taken by the time of the check: code that has yet to run, stacks,
/// kernels, the buffers of files, and what the allocator keeps of freed memory.
const UNPLANNED_BYTES: u64 = 40 << 20;
/// The communicator's rings and buffers, which take memory only once they are used.
const COMMUNICATOR_BYTES: u64 = 24 << 20;
/// On a GPU: its libraries' kernels and the graphs of launches.
const UNPLANNED_GPU_BYTES: u64 = 48 << 20;

/// What the plan of `learner` may take, where so many workers share the machine. Some is left for
/// batches and for the kernels' scratch memory.
pub(crate) fn room_for_plan(learner: &Learner, on_machine: usize) -> u64 {
    let on_host = || (available_bytes() / on_machine as u64).saturating_sub(UNPLANNED_BYTES);
    let on_gpu = learner.engine().free_device_bytes();
    on_gpu.map_or_else(on_host, |free| free.saturating_sub(UNPLANNED_GPU_BYTES)) / 10 * 9
}

/// A loader of batches.
#[derive(Clone, Copy, Default)]
pub(crate) struct Loading {
    /// Those that load ahead.
    pub threads: usize,
    /// What one of them takes to decode the largest sample.
    pub decoding_bytes: u64,
}

impl Loading {
    /// Each thread fills a batch of its own while one more is in use.
    pub fn bytes(self, model: &Model, batch_size: usize) -> u64 {
        let batches = model.batch_bytes(batch_size).saturating_mul(self.threads as u64 + 1);
        batches.saturating_add(self.threads.max(1) as u64 * self.decoding_bytes)
    }
}

/// One worker's part in a job, for any batch size.
pub(crate) struct Job<'a> {
    pub model: &'a Model,
    pub sizes: BatchSizes,
    /// Whether it saves weights. Any other job only reads them, before its first step.
    pub saves: bool,
    /// The memory of its loaders.
    pub loaders: &'a dyn Fn(usize) -> u64,
    pub plans: &'a dyn Fn(&mut Learner, usize) -> Result<Footprint>,
}

/// The batch size that was asked for, and those that may be advised instead.
#[derive(Clone, Copy)]
pub(crate) struct BatchSizes {
    pub wanted: usize,
    /// Advice gives every worker the same share, so that what fits on one fits on all.
    pub multiple: usize,
    pub least: usize,
}

/// What a worker takes of a job that fits.
pub(crate) struct Needs {
    /// All that it takes on its device.
    pub bytes: u64,
    pub footprint: Footprint,
}

impl Job<'_> {
    /// What the job takes at its peak, or an error with the largest batch size that fits.
    pub fn check(&self, learner: &mut Learner) -> Result<Needs> {
        let neighbours = learner.team().on_machine() as u64;
        let free = || available_bytes() / neighbours;
        let free_on_gpu = learner.engine().free_device_bytes();
        let most_for_loaders = free();
        let plans = |learner: &mut Learner, size| match (self.loaders)(size) > most_for_loaders {
            // Such a batch may be too large even to plan.
            true => Ok(Footprint::default()),
            false => (self.plans)(learner, size),
        };
        let footprint = plans(learner, self.sizes.wanted)?;
        // By now the process holds its data and its plans.
        let held = system::held_bytes();
        let available = [held + free(), free_on_gpu.unwrap_or(u64::MAX)];
        let bytes = |learner: &Learner, size, footprint: &Footprint| {
            let [host, gpu] = self.bytes(learner, size, footprint, free_on_gpu.is_some());
            [host.saturating_add(held), gpu]
        };
        let needed = bytes(learner, self.sizes.wanted, &footprint);
        self.sizes.check(needed, available, |size| {
            let footprint = plans(learner, size)?;
            Ok(bytes(learner, size, &footprint))
        })?;
        Ok(Needs { bytes: needed[usize::from(free_on_gpu.is_some())], footprint })
    }

    /// What it has yet to take of the host's memory, and of a GPU's.
    fn bytes(&self, learner: &Learner, size: usize, plans: &Footprint, on_gpu: bool) -> [u64; 2] {
        let communicator = if learner.team().size() > 1 { COMMUNICATOR_BYTES } else { 0 };
        let fixed = UNPLANNED_BYTES + communicator + plans.beside_bytes;
        let (loaders, tensor) = ((self.loaders)(size), learner.bytes_to_read_a_tensor());
        let (states, working) = (plans.state_bytes(), plans.working_bytes());
        // One batch waits in pinned memory and on the GPU.
        let sent = self.model.batch_bytes(size.div_ceil(self.sizes.multiple));
        let sum = |terms: &[u64]| terms.iter().fold(0, |sum: u64, &it| sum.saturating_add(it));
        let host = match (on_gpu, self.saves) {
            // A run reads its best weights back at the end, unless they are sharded.
            (false, true) if !learner.is_sharded() => sum(&[states, working, loaders, tensor]),
            (false, _) => sum(&[states, sum(&[working, loaders]).max(tensor)]),
            (true, false) => sum(&[loaders, sent, tensor]),
            // A GPU's states are copied to the host to be saved.
            (true, true) => sum(&[states, loaders, sent, tensor]),
        };
        let gpu = if on_gpu { sum(&[UNPLANNED_GPU_BYTES, states, working, sent]) } else { 0 };
        [host.saturating_add(fixed), gpu]
    }
}

impl BatchSizes {
    /// For a job in which each worker takes whole batches.
    pub fn up_to(wanted: usize) -> Self {
        Self { wanted, multiple: 1, least: 1 }
    }

    /// Each pair is of the host's memory and of a GPU's.
    fn check(
        self,
        needed: [u64; 2],
        available: [u64; 2],
        mut bytes_for: impl FnMut(usize) -> Result<[u64; 2]>,
    ) -> Result<()> {
        let Some(short) = (0..2).rfind(|&it| needed[it] > available[it]) else { return Ok(()) };
        // The advice must still hold a moment later, when other programs have grown a little.
        let budget = available.map(|bytes| bytes / 10 * 9);
        let none = self.least.div_ceil(self.multiple) - 1;
        let (mut fits, mut too_large) = (none, self.wanted.div_ceil(self.multiple));
        while too_large > fits + 1 {
            let middle = fits.midpoint(too_large);
            let [host, gpu] = bytes_for(middle * self.multiple)?;
            if host <= budget[0] && gpu <= budget[1] {
                fits = middle;
            } else {
                too_large = middle;
            }
        }
        Err(Error::OutOfMemory {
            batch_size: self.wanted,
            needed: needed[short],
            available: available[short],
            fits: (fits > none).then_some(fits * self.multiple),
            on_gpu: short == 1,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The advice, and whether the GPU is short, where a sample takes 10 on the host and 1 there.
    fn advice(sizes: BatchSizes, available: [u64; 2]) -> Option<(Option<usize>, bool)> {
        let bytes = |size: usize| [50 + 10 * size as u64, size as u64];
        let checked = sizes.check(bytes(sizes.wanted), available, |size| {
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
        assert_eq!(advice(sizes, [140, 100]), Some((None, false)));
    }
}
