//! Gives a job's plans the memory that is left for them. Refuses a job that still does not fit, and finds a batch
//! size that would.

mod footprint;

pub(crate) use shardwise_learner::memory::{BatchSizes, peak_bytes};
use shardwise_learner::memory::{
    UNPLANNED_BYTES, UNPLANNED_GPU_BYTES, available_bytes, held_bytes,
};

pub(crate) use self::footprint::Footprint;

use crate::task::Model;
use crate::{Error, Learner, Result};

/// The communicator's rings and buffers, which take memory only once they are used.
pub(crate) const COMMUNICATOR_BYTES: u64 = 24 << 20;

/// How often plans are made again with less room.
const MOST_ATTEMPTS: usize = 4;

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
    /// The bytes that the user allows it on its device.
    pub limit: Option<u64>,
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
        let device = usize::from(learner.engine().free_device_bytes().is_some());
        let most_for_loaders = self.available(learner)[0];
        let plan = |learner: &mut Learner, size, available: [u64; 2]| {
            // Such a batch may be too large even to plan.
            if (self.loaders)(size) > most_for_loaders {
                return Ok((
                    self.bytes(learner, size, &Footprint::default()),
                    Footprint::default(),
                ));
            }
            let (mut room, mut attempts) = (self.room(learner, size, available), 1);
            loop {
                learner.set_memory(room);
                let footprint = (self.plans)(learner, size)?;
                let needed = self.bytes(learner, size, &footprint);
                // Each plan has heeded its room by itself. Together they may need a little more.
                let excess = needed[device].saturating_sub(available[device]);
                let taken = footprint.state_bytes() + footprint.working_bytes();
                if excess == 0 || excess > room / 4 || attempts == MOST_ATTEMPTS {
                    return Ok::<_, Error>((needed, footprint));
                }
                room = room.min(taken).saturating_sub(excess + room / 256);
                attempts += 1;
            }
        };
        let available = self.available(learner);
        let (needed, footprint) = plan(learner, self.sizes.wanted, available)?;
        self.sizes.check(needed, available, |size, budget| Ok(plan(learner, size, budget)?.0))?;
        Ok(Needs { bytes: needed[device], footprint })
    }

    /// The memory that is left for the plans of the batch size that is wanted.
    pub fn plan_bytes(&self, learner: &Learner) -> u64 {
        self.room(learner, self.sizes.wanted, self.available(learner))
    }

    /// What the worker may take in all, of the host's memory and of a GPU's.
    fn available(&self, learner: &Learner) -> [u64; 2] {
        let host = held_bytes() + available_bytes() / learner.team().on_machine() as u64;
        let limit = self.limit.unwrap_or(u64::MAX);
        match learner.engine().free_device_bytes() {
            None => [host.min(limit), u64::MAX],
            Some(gpu) => [host, gpu.min(limit)],
        }
    }

    fn room(&self, learner: &Learner, size: usize, available: [u64; 2]) -> u64 {
        let device = usize::from(learner.engine().free_device_bytes().is_some());
        // Loading weights ends before the first step, so it counts only if the step takes less.
        let mut step = Footprint::default();
        step.arena_bytes = learner.staging_bytes();
        available[device]
            .saturating_sub(self.bytes(learner, size, &step)[device] - step.arena_bytes)
    }

    /// What it takes of the host's memory, and of a GPU's. By now the process holds its data and its plans.
    fn bytes(&self, learner: &Learner, size: usize, plans: &Footprint) -> [u64; 2] {
        let on_gpu = learner.engine().free_device_bytes().is_some();
        let communicator = if learner.team().size() > 1 { COMMUNICATOR_BYTES } else { 0 };
        let fixed = held_bytes() + UNPLANNED_BYTES + communicator + plans.beside_bytes;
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
