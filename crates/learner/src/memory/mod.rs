//! The memory that the machine has for plans.

mod batch;
mod system;

use shardwise_runtime::Engine;

pub use self::batch::BatchSizes;
pub use self::system::{available_bytes, held_bytes, peak_bytes};

/// What is neither planned nor taken by the time of the check: code that has yet to run, stacks,
/// kernels, the buffers of files, and what the allocator keeps of freed memory.
pub const UNPLANNED_BYTES: u64 = 40 << 20;
/// On a GPU: its libraries' kernels and the graphs of launches.
pub const UNPLANNED_GPU_BYTES: u64 = 48 << 20;

/// What kernels and messages usually work in.
const SCRATCH_BYTES: u64 = 24 << 20;

/// What is left for states and an arena, of the `bytes` that a plan may take.
pub(crate) fn without_scratch(bytes: u64) -> u64 {
    bytes - (bytes / 16).min(bytes / 256 + SCRATCH_BYTES)
}

/// What a plan of `engine` may take, where so many workers share the machine. Some is left for batches.
pub fn budget_for_plan(engine: &Engine, on_machine: usize) -> u64 {
    let on_host = || (available_bytes() / on_machine as u64).saturating_sub(UNPLANNED_BYTES);
    let on_gpu = engine.free_device_bytes();
    on_gpu.map_or_else(on_host, |free| free.saturating_sub(UNPLANNED_GPU_BYTES)) / 10 * 9
}
