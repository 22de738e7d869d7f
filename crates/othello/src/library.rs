// All that this crate takes from the others. A test of the root package includes this file with
// those crates' names bound to what `shardwise` exports, so nothing private can come in.

pub use shardwise_graph::{Expr, Graph, Precision, Reduction};
pub use shardwise_nn::{Conv, Mode, Net, Optimizer, Parameter, WeightFile, write_weights};
pub use shardwise_runtime::{Device, Engine, EngineOptions, Input, Plan, Team};
pub use shardwise_train::{
    Chart, Checksum, Error, Folder, Learner, LearnerOptions, Report, Result, Scale, agree, decide,
};
