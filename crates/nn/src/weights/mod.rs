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

/// The ways in which a model's weight files may differ from its parameters. A model declares them
/// with [`Net::checkpoint_names`](crate::Net::checkpoint_names).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CheckpointNames {
    optional_prefix: &'static str,
    ignored_suffixes: &'static [&'static str],
    /// The names of an embedding and of the output layer that may be tied to it.
    tied: Option<[&'static str; 2]>,
}

impl CheckpointNames {
    /// Files hold exactly the parameters, under exactly their names.
    pub const EXACT: Self = Self { optional_prefix: "", ignored_suffixes: &[], tied: None };

    /// Names in a file may lack `prefix`, as when transformers saves a model without its head.
    pub const fn optional_prefix(self, prefix: &'static str) -> Self {
        Self { optional_prefix: prefix, ..self }
    }

    /// Tensors whose names end in one of `suffixes` are no weights, and are passed over.
    pub const fn ignoring(self, suffixes: &'static [&'static str]) -> Self {
        Self { ignored_suffixes: suffixes, ..self }
    }

    /// Where the model has `embedding` and no `head`, a file may hold it under either name or both.
    pub const fn tying(self, embedding: &'static str, head: &'static str) -> Self {
        Self { tied: Some([embedding, head]), ..self }
    }
}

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
