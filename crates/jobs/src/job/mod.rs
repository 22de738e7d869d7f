//! The jobs behind the commands.

mod bench;
mod export;
mod generate;
mod inference;
mod overview;
mod plan;
mod predict;
mod prediction_table;
mod recorder;
mod resume;
mod start;
mod summary;
mod training;
mod workload;

pub use bench::{Benchmark, bench, simulate_threads};
pub use export::{Export, ExportedAxis, ExportedTensor, export};
pub use generate::{Generation, generate};
pub use inference::{Description, Evaluation, describe, evaluate};
pub(crate) use inference::{load, overflowed};
pub(crate) use overview::{describe_optimizer, note_slow_precision};
pub use plan::plan;
pub(crate) use predict::Sink;
pub use predict::{Prediction, Predictions, predict};
pub use resume::{resume, schema_of, workers_of};
pub use start::train;
pub use summary::Summary;
