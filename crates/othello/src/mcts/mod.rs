//! The ResNet's two searches over one kind of tree: Gumbel's to learn, and PUCT to play.

mod gumbel;
mod puct;
#[cfg(test)]
mod tests;
mod tree;

pub use gumbel::{Conclusion, Gumbel, gumbel_noise};
pub use puct::Puct;
pub use tree::softmax;
