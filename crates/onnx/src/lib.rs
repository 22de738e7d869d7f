//! Writes a forward pass as ONNX, with a free batch size and length.
//!
//! A [`Builder`] takes ONNX's own nodes, and among them a [`Forward`] pass that it translates. It
//! finishes as a [`Model`], which asks for each weight only as it writes it.
//!
//! ```
//! use shardwise_graph::Graph;
//! use shardwise_onnx::{Builder, Dim, ElementType, Forward};
//!
//! let forward = Forward::record(0, |graph: &Graph, [batch, _]| {
//!     graph.input("x", [batch, 3]).matmul(&graph.state("weight", [3, 2]))
//! })?;
//! let onnx = Builder::default();
//! let rows = onnx.input("rows", ElementType::F64, &[Dim::Batch, Dim::Fixed(3)]);
//! let centred = onnx.node("Sub", &[rows, onnx.vector(&[1.0, 2.0, 3.0])]);
//! let logits = onnx.forward(&forward, &[("x", onnx.cast(centred, ElementType::F32))])?;
//! onnx.output("logits", logits, ElementType::F32, &[Dim::Batch, Dim::Fixed(2)]);
//!
//! let mut file = Vec::new();
//! onnx.finish("example", Vec::new()).write(&mut file, &mut |_| Ok(vec![0.5; 6]))?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod builder;
mod error;
mod forward;
mod model;
mod proto;
mod size;
#[cfg(test)]
mod tests;
mod translate;
mod types;
mod weight;

pub use builder::{Builder, Tensor};
pub use error::Error;
pub use forward::Forward;
pub use model::{Model, OPSET, ReadWeight};
pub use types::{Attribute, Dim, Element, ElementType, Signature};

type Result<T, E = Error> = std::result::Result<T, E>;
