//! Weight files: safetensors, with PyTorch's names and layouts.

mod read;
mod shard;
mod write;

use std::borrow::Cow;
use std::path::PathBuf;

pub use read::WeightFile;
pub use shard::{is_plain_name, shard_names};
pub use write::{stream_weights, write_weights};

use crate::parameter::is_in_layer;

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
    ignored_layers: &'static [&'static str],
    below_head: &'static [&'static str],
    older_endings: &'static [[&'static str; 2]],
}

impl CheckpointNames {
    /// Files hold exactly the parameters, under exactly their names.
    pub const EXACT: Self = Self {
        optional_prefix: "",
        ignored_suffixes: &[],
        tied: None,
        ignored_layers: &[],
        below_head: &[],
        older_endings: &[],
    };

    /// Names in a file may lack `prefix`, as when transformers saves a model without its head.
    pub const fn optional_prefix(self, prefix: &'static str) -> Self {
        Self { optional_prefix: prefix, ..self }
    }

    /// Tensors whose names end in one of `suffixes` are no weights, and are passed over.
    pub const fn ignoring(self, suffixes: &'static [&'static str]) -> Self {
        Self { ignored_suffixes: suffixes, ..self }
    }

    /// These layers are of other tasks, such as the head with which a model was first trained, and are
    /// passed over.
    pub const fn ignoring_layers(self, layers: &'static [&'static str]) -> Self {
        Self { ignored_layers: layers, ..self }
    }

    /// Where the last layer is replaced, a file may lack these too, which then start fresh.
    pub const fn below_head(self, layers: &'static [&'static str]) -> Self {
        Self { below_head: layers, ..self }
    }

    /// A name that ends as the first of a pair may end as the second in a file.
    pub const fn older_endings(self, pairs: &'static [[&'static str; 2]]) -> Self {
        Self { older_endings: pairs, ..self }
    }

    /// The names under which a file may hold the parameter `name`, the likeliest first.
    fn spellings<'a>(&self, name: &'a str) -> impl Iterator<Item = Cow<'a, str>> {
        let bare = name.strip_prefix(self.optional_prefix).filter(|bare| *bare != name);
        [name].into_iter().chain(bare).flat_map(|name| {
            let older = self.older_endings.iter();
            let older =
                older.filter_map(|[new, old]| Some([name.strip_suffix(new)?, old].concat()));
            [Cow::from(name)].into_iter().chain(older.map(Cow::from))
        })
    }

    /// Whether a tensor of a file is no weight of the model.
    fn ignores(&self, name: &str) -> bool {
        let full = format!("{}{name}", self.optional_prefix);
        let is_within = |layer: &&str| is_in_layer(name, layer) || is_in_layer(&full, layer);
        self.ignored_suffixes.iter().any(|suffix| name.ends_with(suffix))
            || self.ignored_layers.iter().any(is_within)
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
