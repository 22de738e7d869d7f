//! Where a strategy comes from: a file, or a search on the machines at hand.

mod file;
mod flexflow;
mod measure;
mod rules;

use std::convert::Infallible;
use std::path::PathBuf;
use std::str::FromStr;

use shardwise_runtime::split::{Layer, Strategy};

pub use self::file::{Stored, describe, to_toml};
pub use self::measure::Measurements;
use crate::{Error, Result};

/// How a job's layers are split over its workers.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum StrategyChoice {
    /// Every layer by sample.
    #[default]
    Data,
    /// The way that is predicted to be fastest on the job's own workers.
    Auto,
    /// As a TOML file or one of FlexFlow's says.
    File(PathBuf),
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
pub fn read(path: &std::path::Path, layers: &[Layer], workers: usize) -> Result<Strategy> {
    let parsed = file::read(path).and_then(|bytes| parse(&bytes, layers, workers));
    parsed.map_err(|it| Error::file(path, it))
}

/// The same of a file's content.
pub fn parse(bytes: &[u8], layers: &[Layer], workers: usize) -> Result<Strategy, String> {
    rules::resolve(file::parse(bytes, layers)?, layers, workers)
}
