use serde::Serialize;
use shardwise_learner::memory;
use shardwise_runtime::{CudaReport, Engine, EngineOptions, cuda_report};
use sysinfo::{CpuRefreshKind, RefreshKind, System};

use crate::Result;

/// What this machine offers a job.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Hardware {
    /// The processor's name.
    pub cpu: String,
    /// The physical cores that affinity and cgroup limits allow.
    pub threads: usize,
    /// The instruction set of the kernels.
    pub isa: String,
    /// Whether bf16 has instructions of its own.
    pub fast_bf16: bool,
    /// The memory that is free, within any cgroup limit.
    pub available_memory_bytes: u64,
    /// The NVIDIA GPUs and libraries.
    pub cuda: CudaReport,
}

impl Hardware {
    /// Looks at this machine.
    pub fn detect() -> Result<Self> {
        let engine = Engine::new(EngineOptions::default())?;
        let system =
            System::new_with_specifics(RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing()));
        Ok(Self {
            cpu: system.cpus().first().map_or("unknown", |cpu| cpu.brand().trim()).into(),
            threads: engine.threads(),
            isa: engine.isa().to_string(),
            fast_bf16: engine.has_fast_bf16(),
            available_memory_bytes: memory::available_bytes(),
            cuda: cuda_report(),
        })
    }
}
