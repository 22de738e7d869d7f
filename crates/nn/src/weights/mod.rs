//! Weight files: safetensors, with PyTorch's names and layouts.

mod read;
mod shard;
mod write;

use std::path::PathBuf;

pub use read::WeightFile;
pub use shard::{is_plain_name, shard_names};
pub use write::{stream_weights, write_weights};

/// The metadata entry that holds [`VERSION`]. Files from elsewhere lack it.
const VERSION_KEY: &str = "shardwise_format";
const VERSION: u32 = 1;

/// Why a weight file cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("cannot load the weights in {}: {cause}", path.display())]
#[non_exhaustive]
pub struct WeightError {
    /// The file.
    pub path: PathBuf,
    /// What is wrong with it.
    pub cause: String,
}
