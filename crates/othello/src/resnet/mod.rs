//! The ResNet: a convolutional net with a policy, and the server that runs it for many games at once.

mod architecture;
mod cache;
mod lane;
mod server;
mod weights;

pub use architecture::{Evaluation, Shape, encode, forward, loss, margin_unit};
pub use cache::Cache;
pub use server::Server;
pub use weights::Resnet;
