//! Where a strategy comes from: a file, or a search on the machines at hand.

mod cluster;
mod explanation;
mod file;
mod flexflow;
mod measure;
mod rules;

use std::convert::Infallible;
use std::path::PathBuf;
use std::str::FromStr;

use shardwise_runtime::split::Layer;

pub use self::cluster::ClusterOptions;
pub(crate) use self::cluster::describe_cluster;
pub use self::explanation::{Explanation, LayerExplanation};
pub(crate) use self::explanation::{rows, verdict};
pub use self::file::Strategy;
pub(crate) use self::file::to_toml;
pub(crate) use self::measure::Measurements;
use crate::{Error, Result};

/// How a model's layers are split over its workers.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum StrategyChoice {
    /// Every layer by sample.
    #[default]
    Data,
    /// The way that is predicted to be fastest on the workers at hand.
    Auto,
    /// As a TOML file or one of FlexFlow's says.
    File(PathBuf),
    /// As this TOML says, which is what such a file holds.
    Text(String),
    /// As an earlier [`Learner::strategy`](crate::Learner::strategy) or
    /// [search](crate::Learner::explain) had it.
    Given(Strategy),
}

/// Reads `data`, `auto` or a file's name.
impl FromStr for StrategyChoice {
    type Err = Infallible;

    fn from_str(text: &str) -> Result<Self, Infallible> {
        Ok(match text {
            "data" => Self::Data,
            "auto" => Self::Auto,
            file => Self::File(file.into()),
        })
    }
}

/// The strategy in `path`, for `workers` workers.
pub(crate) fn read(path: &std::path::Path, layers: &[Layer], workers: usize) -> Result<Strategy> {
    let parsed = file::read(path).and_then(|bytes| parse(&bytes, layers, workers));
    parsed.map_err(|it| Error::file(path, it))
}

/// The same of a file's content.
pub fn parse(bytes: &[u8], layers: &[Layer], workers: usize) -> Result<Strategy, String> {
    rules::resolve(file::parse(bytes, layers)?, layers, workers).map(Strategy)
}
