//! What a GPU and its stand-in both offer.

use std::panic::RefUnwindSafe;

use crate::launch::Addresses;
use crate::{Result, Schedule, Target, Tuning};

/// The work of one queue is done in order. The two queues run side by side.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Queue {
    Steps,
    Uploads,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Place {
    Device,
    /// The host's memory, locked so that the GPU can copy from and to it on its own.
    Pinned,
}

/// Both kinds of memory share one space of addresses with the host's own.
pub(crate) trait Driver: Send + Sync + RefUnwindSafe {
    fn name(&self) -> &str;

    fn target(&self) -> Target;

    fn free_bytes(&self) -> u64;

    fn tuning(&self) -> Tuning;

    /// Joins the other workers, if there are any and it has not yet.
    fn connect(&self) -> Result<()>;

    /// Zeroed memory, aligned to 256 bytes.
    fn allocate(&self, place: Place, bytes: usize) -> Result<u64>;

    /// Waits for both queues, and frees the memory.
    ///
    /// # Safety
    /// `address` came from `allocate` with `place`, and is not used again.
    unsafe fn free(&self, place: Place, address: u64);

    /// # Safety
    /// Both ranges stay alive, and the host leaves them alone, until `queue` has been waited for.
    unsafe fn copy(&self, queue: Queue, from: u64, to: u64, bytes: usize) -> Result<()>;

    /// Blocks until the work of `queue` is done.
    fn wait(&self, queue: Queue) -> Result<()>;

    /// Holds back the other queue's later work until `queue` has done what it has now.
    fn put_first(&self, queue: Queue) -> Result<()>;

    /// Compiles the kernels, chooses the libraries' algorithms, and records the launches.
    ///
    /// # Safety
    /// The memory at `addresses` has the sizes that the schedule needs. The arena is overwritten.
    unsafe fn record(&self, schedule: &Schedule, addresses: Addresses) -> Result<Box<dyn Graph>>;
}

/// Recorded launches. Running them needs the memory that they were recorded for to be alive until
/// the queue of steps has been waited for.
pub(crate) trait Graph: Send + Sync {
    /// Queues all launches.
    unsafe fn start(&mut self) -> Result<()>;

    /// Runs the launches one by one, and returns the seconds of each.
    unsafe fn time(&mut self) -> Result<Vec<f64>>;
}
