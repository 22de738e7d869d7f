//! `shardwise._native`. What users see is the Python around it.
//!
//! [`jobs`] binds the library's jobs, with [`keywords`] for their options, [`data`] for their arrays
//! and [`relay`] for their progress. [`communicator`] and [`gpu`] bind the collectives. [`graph`],
//! [`expr`] and [`engine`] are what imports PyTorch's models and runs them, on the threads of [`openmp`].

mod communicator;
mod data;
mod engine;
mod errors;
mod expr;
mod gpu;
mod graph;
mod jobs;
mod keywords;
mod openmp;
mod relay;
mod waiting;

use pyo3::prelude::*;

// Graphs count on the GIL.
#[pymodule(gil_used = true)]
mod _native {
    #[pymodule_export]
    use crate::communicator::{Pending, World, check_compression, machine, random_group};
    #[pymodule_export]
    use crate::data::Data;
    #[pymodule_export]
    use crate::engine::{Attached, Engine, Plan, Strategy, Team};
    #[pymodule_export]
    use crate::errors::{CommunicationError, Error, GraphError};
    #[pymodule_export]
    use crate::expr::Expr;
    #[pymodule_export]
    use crate::gpu::Gpu;
    #[pymodule_export]
    use crate::graph::Graph;
    #[pymodule_export]
    use crate::jobs::{
        describe, evaluate, export, generate, main, predict, resume, schema_of, train,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
