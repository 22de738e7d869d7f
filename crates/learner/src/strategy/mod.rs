//! Where a strategy comes from: a file, or a search on the machines at hand.

mod choose;
mod cluster;
mod explanation;
mod measure;

use std::convert::Infallible;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use shardwise_data::spelling::WORKERS;
use shardwise_runtime::split::Layer;
pub(crate) use shardwise_runtime::strategy::to_toml;
use shardwise_runtime::strategy::{self, Workers};
pub use shardwise_runtime::strategy::{Shard, Strategy};

pub use self::choose::Step;
pub(crate) use self::choose::usual_shard;
pub use self::cluster::ClusterOptions;
pub(crate) use self::cluster::describe_cluster;
pub use self::explanation::{Explanation, LayerExplanation};
pub(crate) use self::explanation::{rows, verdict};
pub(crate) use self::measure::Measurements;
use crate::{Error, Result};

/// A thousand layers, each on a thousand workers, take a few megabytes.
const MOST_BYTES: u64 = 16 << 20;

/// How a model's layers are split over its workers.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum StrategyChoice {
    /// Every layer by sample, in micro-batches and with sharded states if memory demands it.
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
pub(crate) fn read(path: &Path, layers: &[Layer], workers: usize) -> Result<Strategy> {
    let parsed = read_bytes(path).and_then(|bytes| parse(&bytes, layers, workers));
    parsed.map_err(|it| Error::file(path, it))
}

/// The same of a file's content.
pub fn parse(bytes: &[u8], layers: &[Layer], workers: usize) -> Result<Strategy, String> {
    strategy::parse(bytes, layers, Workers { count: workers, option: &format!("{WORKERS:#}") })
}

fn read_bytes(path: &Path) -> Result<Vec<u8>, String> {
    // Asked first, because opening a pipe would wait for its writer.
    let is_file = fs::metadata(path)
        .map_err(|cause| format!("{cause}; a strategy is data, auto or a file"))?
        .is_file();
    if !is_file {
        return Err("it is not a file".into());
    }
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MOST_BYTES + 1).read_to_end(&mut bytes));
    if read.map_err(|cause| cause.to_string())? as u64 > MOST_BYTES {
        return Err(format!("a strategy has at most {} MB", MOST_BYTES >> 20));
    }
    Ok(bytes)
}
