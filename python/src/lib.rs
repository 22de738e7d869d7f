//! `shardwise._native`. What users see is the Python around it.
//!
//! [`jobs`] binds the library's jobs, with [`keywords`] for their options, [`data`] for their arrays
//! and [`relay`] for their progress. [`communicator`] and [`gpu`] bind the collectives.

mod communicator;
mod data;
mod errors;
mod gpu;
mod jobs;
mod keywords;
mod relay;
mod waiting;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    #[pymodule_export]
    use crate::communicator::{Pending, World, check_compression, machine, random_group};
    #[pymodule_export]
    use crate::data::Data;
    #[pymodule_export]
    use crate::errors::{CommunicationError, Error};
    #[pymodule_export]
    use crate::gpu::Gpu;
    #[pymodule_export]
    use crate::jobs::{describe, evaluate, generate, main, predict, resume, schema_of, train};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
