// All that this crate takes from the others. A test of the root package includes this file with
// those crates' names bound to what `shardwise` exports, so nothing private can come in.

pub use shardwise_graph::{Expr, Graph, Precision, Reduction};
pub use shardwise_learner::{Error, Learner, LearnerOptions, Result, agree, decide};
pub use shardwise_nn::{Conv, Init, Mode, Net, Optimizer, Parameter, WeightFile, write_weights};
pub use shardwise_run::{Chart, Checksum, EventFile, Folder, Report, Scale};
pub use shardwise_runtime::{Device, Engine, EngineOptions, Input, Isa, Plan, Team, cores};
