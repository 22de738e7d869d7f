//! Refuses a job that would not fit in memory, and finds a batch size that would.

mod footprint;

pub(crate) use shardwise_learner::memory::{BatchSizes, peak_bytes};
use shardwise_learner::memory::{
    UNPLANNED_BYTES, UNPLANNED_GPU_BYTES, available_bytes, held_bytes,
};

pub(crate) use self::footprint::Footprint;

use crate::task::Model;
use crate::{Learner, Result};

/// The communicator's rings and buffers, which take memory only once they are used.
const COMMUNICATOR_BYTES: u64 = 24 << 20;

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
        let held = held_bytes();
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
        let (loaders, tensor) = ((self.loaders)(size), learner.staging_bytes());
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
