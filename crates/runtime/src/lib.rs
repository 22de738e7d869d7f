//! Replays shardwise plans on a device.
//!
//! ```
//! use shardwise_graph::{Graph, Precision};
//! use shardwise_runtime::{Engine, EngineOptions, Input};
//!
//! let graph = Graph::new();
//! let total = graph.state("total", []);
//! let next = &total + graph.input("x", [3]).sum();
//! graph.assign(&total, &next);
//! graph.output("total", &next);
//!
//! let mut engine = Engine::new(EngineOptions::default())?;
//! let mut plan = engine.compile(&graph, Precision::F32)?;
//! engine.run(&mut plan, &[("x", Input::F32(&[1.0, 2.0, 3.0]))])?;
//! let outputs = engine.run(&mut plan, &[("x", Input::F32(&[4.0, 0.0, 0.0]))])?;
//! assert_eq!(outputs.get("total")?, [10.0]);
//! # Ok::<(), shardwise_runtime::EngineError>(())
//! ```

pub mod attached;
mod captures;
mod device;
mod engine;
mod error;
mod io;
mod on_cpu;
mod on_cuda;
mod plan;
mod route;
mod states;
mod team;
mod transfer;

pub use device::Device;
pub use engine::{Engine, EngineOptions};
pub use error::EngineError;
pub use io::{Input, Outputs, Upload};
pub use plan::{Plan, StepProfile};
pub use shardwise_cpu::{CpuError, ForkJoin, Isa, cores};
pub use shardwise_cuda::{CudaError, CudaReport, GpuReport, LibraryReport, Tuning, cuda_report};
pub use shardwise_passes as passes;
pub use shardwise_shard::{cost, search, split, strategy};
pub use states::Element;
pub use team::Team;
