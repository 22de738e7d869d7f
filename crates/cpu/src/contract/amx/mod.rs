//! The two loop nests for a CPU with matrix registers, which multiply bf16 pairs 16 times as fast
//! as its vectors do f32.
//!
//! They pack the same bands and feed the same epilogues as those for vectors. But a register's
//! rows must lie evenly in memory, so pixels come in [`strips`], and the products are so quick
//! that the blocking serves the memory first.

pub(super) mod gemm;
mod pace;
mod product;
mod segments;
mod strips;
pub(super) mod weight_gradient;

pub(super) use self::product::{Operand, Product, WIDTH};

/// The second-level cache of one core, in words, on the CPUs that have AMX.
const CACHE: usize = (2 << 20) / 4;
/// The columns that go to the epilogue together.
const GROUP: usize = 2 * WIDTH;
