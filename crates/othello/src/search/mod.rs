//! Two searches over one kind of tree: Gumbel's to learn, and PUCT to play.

mod gumbel;
#[cfg(test)]
mod tests;
mod thinker;
mod tree;

pub use gumbel::{Conclusion, Gumbel};
pub use thinker::{Line, Strength, Thinker};
pub use tree::softmax;
