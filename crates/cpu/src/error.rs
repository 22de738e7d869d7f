use std::io;

use crate::Isa;

/// Why the CPU cannot do what was asked.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CpuError {
    /// The name is not that of an instruction set.
    #[error("SHARDWISE_ISA: `{0}` is not an instruction set; this CPU runs {names}", names = Isa::names())]
    UnknownIsa(String),
    /// The CPU lacks the instruction set.
    #[error("this CPU cannot run {0}; unset SHARDWISE_ISA or choose from {names}", names = Isa::names())]
    UnsupportedIsa(Isa),
    /// The number of threads is out of range.
    #[error("{0} threads is out of range; use 1 to {max}", max = crate::Cpu::MAX_THREADS)]
    ThreadCount(usize),
    /// The system refused a thread.
    #[error("cannot start a thread: {0}; use fewer threads")]
    Spawn(#[source] io::Error),
    /// The system refused memory.
    #[error("cannot allocate {0} bytes: {1}; use a smaller batch or model")]
    Memory(usize, #[source] io::Error),
}
