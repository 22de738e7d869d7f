//! The CPU kernels of shardwise.
//!
//! [`Cpu::prepare`] turns one fused unit of work into a [`Kernel`], with all its blocking decided,
//! and [`Cpu::run`] runs it on the thread pool. Each kernel is written once, generic over the
//! instruction set.
//!
//! Kernels work on raw addresses. Their `unsafe` blocks all rest on the contract of [`Cpu::run`]:
//! every tensor is alive, as large as its shape and pitch say, and used by nobody else.

#[macro_use]
mod simd;

mod bandwidth;
mod buffer;
mod contract;
mod cores;
mod device;
mod epilogue;
mod error;
mod formula;
mod gather;
mod isa;
mod kernels;
mod layer_norm;
mod math;
mod output_loss;
mod pooling;
mod random;
mod reduce;
mod rotary;
mod scan;
mod simulation;
mod tensor;
mod threads;
mod transpose;
mod vector_math;
mod work;

pub use buffer::Buffer;
pub use cores::cores;
pub use device::{Cpu, Kernel};
pub use error::CpuError;
pub use isa::Isa;
pub use kernels::support;
pub use tensor::{Address, Tensor};
pub use threads::ForkJoin;
