//! Where nets run.

use crate::Result;
use crate::error::check_range;
use crate::library::{Device, Engine, EngineOptions, Isa, Precision, Team, cores};

const MAX_THREADS: usize = 1024;
const MAX_BATCH: usize = 16_384;

/// Where and how nets are run.
#[derive(Clone, Debug, Default)]
pub struct Compute {
    /// A CPU or a GPU.
    pub device: Device,
    /// By default, this worker's share of the physical cores allowed.
    pub threads: Option<usize>,
    /// By default bf16 where that is faster, and else f32.
    pub precision: Option<Precision>,
    /// The most boards in a ResNet's batch. By default 64 on a CPU and 1,024 on a GPU.
    pub batch: Option<usize>,
    /// The workers, each of which takes a GPU of its own.
    pub team: Team,
}

impl Compute {
    pub(crate) fn threads(&self) -> usize {
        self.threads.or(self.team.threads()).unwrap_or_else(cores)
    }

    pub(crate) fn batch(&self) -> usize {
        self.batch.unwrap_or(if self.device == Device::Cpu { 64 } else { 1024 })
    }

    pub(crate) fn engine(&self, threads: usize) -> EngineOptions {
        let mut options = EngineOptions::default();
        (options.device, options.threads) = (self.device, Some(threads));
        options.team = self.team.clone();
        options
    }

    pub(crate) fn precision_on(&self, engine: &Engine) -> Precision {
        // Arm's bf16 instructions have not been timed, and need not beat its f32 ones.
        let is_untimed = self.device == Device::Cpu && engine.isa() == Isa::NeonBf16;
        let is_faster = engine.has_fast_bf16() && !is_untimed;
        self.precision.unwrap_or(if is_faster { Precision::Bf16 } else { Precision::F32 })
    }

    pub(crate) fn check(&self) -> Result<()> {
        check_range("--threads", self.threads(), 1..=MAX_THREADS)?;
        check_range("--batch-size", self.batch(), 1..=MAX_BATCH)
    }
}
