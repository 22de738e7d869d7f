//! What a shardwise model computes: shapes, ops, expressions and gradient rules.
//!
//! A [`Graph`] records [`Expr`]essions, and finishes as a [`Program`].
//! Nothing here touches a device. Every tensor is row-major, and images are channels-last:
//! `[n, h, w, c]`.
//!
//! ```
//! use shardwise_graph::Graph;
//!
//! let graph = Graph::new();
//! let x = graph.input("x", [8, 3]);
//! let weight = graph.state("weight", [3, 1]);
//! let loss = x.matmul(&weight).tanh().square().mean();
//! let gradient = &graph.gradients(&loss, &[weight.clone()])[0];
//! graph.assign(&weight, &(&weight - gradient.as_ref().unwrap() * 0.1));
//! graph.output("loss", &loss);
//! assert!(graph.finish().is_ok());
//! ```

mod autodiff;
pub mod axes;
mod builder;
mod composites;
mod error;
mod expr;
pub mod formula;
mod functions;
pub mod fused;
pub mod ops;
mod primitives;
mod program;
mod role;
mod types;
mod uses;

pub use builder::Graph;
pub use composites::{
    AttentionOptions, ConvOptions, CrossEntropyOptions, Interpolation, Pair, PoolOptions,
};
pub use error::GraphError;
pub use expr::Expr;
pub use functions::Reduction;
pub use program::{IndexCheck, Mirror, Node, Origin, Program, Value, ValueId};
pub use types::{DType, Precision, TensorType};
pub use uses::Uses;
