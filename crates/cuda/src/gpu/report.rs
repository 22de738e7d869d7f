//! What this machine has of CUDA.

use std::fmt;
use std::path::PathBuf;

use serde::Serialize;

use super::context::{GpuReport, gpus};
use super::libraries::{self, Part};
use crate::CudaError;

/// The GPUs and the libraries that were found. It prints as a line for each.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct CudaReport {
    /// The visible GPUs. An engine takes the first, and workers take them in turn.
    pub gpus: Vec<GpuReport>,
    /// The driver and each library.
    pub libraries: Vec<LibraryReport>,
    /// The first thing that is missing, with what to install.
    pub problem: Option<String>,
}

/// The driver, or one library.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct LibraryReport {
    /// Its name.
    pub name: String,
    /// Its version, if it can be used. The driver's is that of the newest CUDA that it runs.
    pub version: Option<String>,
    /// Its file, if it is from a Python environment.
    pub wheel: Option<PathBuf>,
}

/// Looks for the driver, the libraries and the GPUs.
pub fn cuda_report() -> CudaReport {
    let library = |part: Part| {
        let found = part.load().ok();
        LibraryReport {
            name: part.name().into(),
            version: found.map(|it| format!("{}.{}", it.version[0], it.version[1])),
            wheel: found.and_then(|it| it.wheel.clone()),
        }
    };
    let (libraries, gpus) = (Part::ALL.map(library).into(), gpus());
    let problem = gpus.as_ref().err().cloned().or_else(|| libraries::load_all().err());
    let problem = problem.map(|problem| match problem {
        CudaError::Unavailable(cause) => cause,
        other => other.to_string(),
    });
    CudaReport { gpus: gpus.unwrap_or_default(), libraries, problem }
}

impl fmt::Display for CudaReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for GpuReport { name, capability, memory_bytes, .. } in &self.gpus {
            let (major, minor, memory) =
                (capability / 10, capability % 10, *memory_bytes as f64 / 1e9);
            writeln!(f, "{name}, {memory:.0} GB, compute capability {major}.{minor}")?;
        }
        for LibraryReport { name, version, wheel } in &self.libraries {
            let from = wheel.as_ref().map(|file| format!(", from {}", file.display()));
            let version = version.as_deref().unwrap_or("not usable");
            writeln!(f, "{name}: {version}{}", from.unwrap_or_default())?;
        }
        self.problem.iter().try_for_each(|problem| writeln!(f, "{problem}"))
    }
}
