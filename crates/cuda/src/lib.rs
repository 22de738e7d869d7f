//! Runs shardwise plans on NVIDIA GPUs.
//!
//! A [`Schedule`] lowers a plan to launches: the project's own kernels, and calls of cuBLASLt and
//! cuDNN. That is pure, and needs no GPU. A [`Cuda`] records a schedule as a graph and replays it,
//! on a GPU or on a stand-in that runs the same kernel sources on the host.

mod cache;
mod device;
mod driver;
mod error;
mod gpu;
mod group;
mod launch;
mod lower;
mod memory;
mod replay;
mod schedule;
mod source;
mod stand_in;
#[cfg(test)]
mod tests;

pub use device::{Cuda, Tuning};
pub use error::CudaError;
pub use gpu::{CudaReport, ForeignCollective, ForeignGpu, GpuReport, LibraryReport, cuda_report};
pub use group::Group;
pub use memory::{Allocation, State, Upload};
pub use replay::{Feed, Replay};
pub use schedule::{LaunchReport, Schedule, Target};

type Result<T, E = CudaError> = std::result::Result<T, E>;
