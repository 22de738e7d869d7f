//! The primitives. Each file holds a family: its rules, and the methods of
//! [`Expr`](crate::Expr) that record it.

mod elementwise;
mod indexing;
mod matmul;
mod movement;
mod random;
mod reduce;
mod scan;
mod slicing;
mod source;
mod transfer;

pub use elementwise::Function;
pub(crate) use elementwise::numeric;
pub use indexing::{CheckIndex, Gather, ScatterAdd};
pub use matmul::MatMul;
pub use movement::{Broadcast, Permute, Reshape};
pub use random::Uniform;
pub use reduce::{Reduce, ReduceKind};
pub use scan::Scan;
pub use slicing::{Concat, Pad, Slice};
pub use source::Source;
pub use transfer::{Piece, Route, Share, Transfer};
