//! How a shardwise graph runs: fusion, order and memory.
//!
//! [`Plan::new`] turns a [`Program`] into a list of fused steps whose tensors all have a fixed
//! place. It is pure: no device is involved.

mod fuse;
mod place;
mod storage;

use std::sync::Arc;

use shardwise_graph::fused::Fused;
use shardwise_graph::{Origin, Precision, Program, TensorType};

/// Buffers in the arena start at multiples of this: a cache line.
pub const ALIGNMENT: usize = 64;

/// A program as a list of steps over fixed memory.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Plan {
    /// What to run, in order.
    pub steps: Vec<Step<Slot>>,
    /// The size of the arena that holds inputs, outputs and everything in between.
    pub arena_bytes: usize,
    /// What the caller gives to each run.
    pub inputs: Vec<Input>,
    /// What the caller can read after a run. These are dense f32 tensors.
    pub outputs: Vec<(String, Slot)>,
    /// The name and type of each [`Memory::State`].
    pub states: Vec<(String, TensorType)>,
    /// The values of each [`Memory::Constant`].
    pub constants: Vec<Arc<[f32]>>,
}

/// One unit of work.
#[derive(Clone, Debug)]
pub struct Step<T> {
    /// What it computes.
    pub work: Fused<T>,
    /// The layer of its head.
    pub origin: Origin,
    /// Its operations, as [`Program::flops`] counts them.
    pub flops: u64,
}

/// A named input of a plan.
#[derive(Clone, Debug)]
pub struct Input {
    /// Its name.
    pub name: String,
    /// Its place, which is dense and in the arena.
    pub slot: Slot,
    /// For labels, the bound that each must stay below.
    pub classes: Option<usize>,
}

/// A block of memory that a plan refers to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Memory {
    /// The arena.
    Arena,
    /// The entry of [`Plan::states`] with this index.
    State(usize),
    /// The entry of [`Plan::constants`] with this index. It is never written.
    Constant(usize),
}

/// Where a tensor lies.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Slot {
    /// Its shape, and how it is stored.
    pub ty: TensorType,
    /// The block that holds it.
    pub memory: Memory,
    /// Bytes from the start of that block.
    pub offset: usize,
    /// Elements from one row to the next. It exceeds the last axis where the tensor is some of the
    /// channels of a wider one, which is how concats and slices cost nothing.
    pub pitch: usize,
}

impl Plan {
    /// Fuses, orders and places `program`.
    pub fn new(program: &Program, precision: Precision) -> Self {
        place::place(program, storage::types(program, precision), fuse::fuse(program))
    }

    /// The operations in one run.
    pub fn flops(&self) -> u64 {
        self.steps.iter().fold(0, |sum, step| sum.saturating_add(step.flops))
    }
}
