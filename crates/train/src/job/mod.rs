//! The jobs behind the commands.

mod bench;
mod generate;
mod inference;
mod keeper;
mod overview;
mod plan;
mod predict;
mod start;
mod summary;
mod training;

pub use bench::{Benchmark, bench};
pub use generate::{Generation, generate};
pub use inference::{Evaluation, evaluate};
pub(crate) use overview::describe_optimizer;
pub use plan::{ClusterOptions, Explanation, LayerExplanation, plan};
pub use predict::{Prediction, Predictions, predict};
pub use start::{resume, train, workers_of};
pub use summary::Summary;
