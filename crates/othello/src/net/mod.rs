//! The net, and the server that runs it for many games at once.

mod architecture;
mod cache;
mod lane;
mod model;
mod server;

pub use architecture::{Evaluation, Shape, encode, forward, loss, margin_unit, utility};
pub use cache::Cache;
pub use model::Model;
pub use server::{Compute, Server};
