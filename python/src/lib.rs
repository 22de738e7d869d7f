//! `shardwise._native`. What users see is the Python around it.

mod communicator;
mod errors;
mod gpu;
mod jobs;
mod waiting;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    #[pymodule_export]
    use crate::communicator::{Pending, World, check_compression, machine, random_group};
    #[pymodule_export]
    use crate::errors::{CommunicationError, Error};
    #[pymodule_export]
    use crate::gpu::Gpu;
    #[pymodule_export]
    use crate::jobs::{describe, main, run};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
