//! Strategies as users write and keep them: TOML, FlexFlow's files, and the entries of a run's config.

mod file;
mod flexflow;
mod rules;

pub use self::file::{describe, to_toml};
use crate::split::Layer;
pub use crate::split::{Shard, Strategy};

/// The workers that a strategy is read for.
#[derive(Clone, Copy, Debug)]
pub struct Workers<'a> {
    /// How many there are.
    pub count: usize,
    /// What a user writes before a number to get that many, such as `--workers `.
    pub option: &'a str,
}

/// The strategy in the content of a file of either kind, for a model with these `layers`.
pub fn parse(bytes: &[u8], layers: &[Layer], workers: Workers) -> Result<Strategy, String> {
    let (rules, rest) = file::parse(bytes, layers)?;
    Ok(Strategy { placements: rules::resolve(rules, layers, workers)?, ..rest })
}
