//! Layers, initialisers, optimisers and weight files.
//!
//! A model is a plain function of a [`Net`]. It is run again for each batch shape, and for
//! training or inference; the parameters that it names are the same states every time.
//!
//! ```
//! use shardwise_graph::{Expr, Graph, Reduction};
//! use shardwise_nn::{Conv, Generator, Mode, Net, Optimizer};
//!
//! fn model(net: &Net, x: &Expr) -> Expr {
//!     let x = net.conv2d("conv", x, 32, Conv::new(3).padding(1).no_bias());
//!     let x = net.batch_norm("bn", &x).relu().max_pool2d([2, 2], [2, 2], [0, 0]);
//!     net.linear("fc", &net.dropout(&x.flatten(), 0.1), 10)
//! }
//!
//! let graph = Graph::new();
//! let (x, y) = (graph.input("x", [64, 28, 28, 1]), graph.integer_input("y", [64]));
//! let (logits, parameters) = Net::build(&graph, Mode::Training, |net| model(net, &x));
//! Optimizer::sgd(0.05).minimize(&logits.cross_entropy(&y, Reduction::Mean), &parameters);
//! graph.check()?;
//!
//! let first_weights = parameters[0].initial_values(&mut Generator::new(0));
//! assert_eq!((parameters[0].name.as_str(), first_weights.len()), ("conv.weight", 3 * 3 * 32));
//! # Ok::<(), shardwise_graph::GraphError>(())
//! ```

mod adaptation;
mod conv;
mod generator;
mod init;
mod layers;
mod lora;
mod loss_scale;
mod net;
mod norms;
mod optimizer;
mod parameter;
mod schedule;
mod sequence;
mod step;
mod weights;

pub use adaptation::Adaptation;
pub use conv::Conv;
pub use generator::Generator;
pub use init::{Fan, Init};
pub use layers::{BatchNorm, Linear};
pub use lora::Lora;
pub use net::{Mode, Net};
pub use norms::Norm;
pub use optimizer::{Optimizer, OptimizerKind};
pub use parameter::{Layout, Parameter};
pub use schedule::Schedule;
pub use sequence::{Attention, Embedding, KeyValueCache, Past};
pub use shardwise_graph::Pair;
pub use step::StepInputs;
pub use weights::{
    CheckpointNames, WeightError, WeightFile, is_plain_name, shard_names, stream_weights,
    write_weights,
};
