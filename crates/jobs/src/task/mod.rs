//! What the jobs need to know of any kind of data and its model. `images`, `text` and `tables`
//! supply it.

mod feed;
mod figures;
mod history;
mod model;
mod parts;
mod score;
mod setup;
mod source;
pub(crate) mod split;
mod validation;

use shardwise_data::images::Augmentation;
use shardwise_data::{LoaderOptions, Skipped, Split};
use shardwise_nn::Optimizer;

pub(crate) use self::feed::{BY_SAMPLE, Batch, Batches, Feed, INPUTS, TARGETS, Wishes};
pub use self::figures::{Baseline, ClassScore};
pub(crate) use self::model::Model;
pub(crate) use self::parts::{Dealer, Parts};
pub(crate) use self::score::{Guess, Score, Scorer};
pub(crate) use self::setup::{Purpose, Request, Setup, Trained};
pub(crate) use self::source::DataSource;
pub(crate) use self::split::{Holdout, Reader, Splitter};
pub(crate) use self::validation::{note_on_size, validate};
use crate::report::Findings;
use crate::run::Origin;
use crate::{Keep, Learner, Monitor, Result, TrainOptions};

/// A data set, with a model that fits it.
pub(crate) trait Task {
    fn model(&self) -> Model;

    /// The number of samples in a part.
    fn len(&self, split: Split) -> usize;

    /// Text that changes when the data does.
    fn fingerprint(&self) -> String;

    /// The sizes of the two parts, in words.
    fn describe_parts(&self) -> String;

    /// What suits a job on this many threads, where the user names nothing but perhaps `epochs`.
    fn defaults(&self, origin: Option<&Origin>, epochs: Option<u64>, threads: usize) -> Defaults;

    /// The optimiser that `options` ask for or imply, for a run of `steps` steps.
    fn optimizer(
        &self,
        options: &TrainOptions,
        origin: Option<&Origin>,
        steps: u64,
    ) -> Result<Optimizer>;

    /// What a loader's thread takes to decode the largest sample, beside its batch.
    fn decoding_bytes(&self) -> u64 {
        0
    }

    /// Starts loading training batches.
    fn batches(&self, options: &LoaderOptions, augment: Augmentation) -> Result<Box<dyn Batches>>;

    /// Adds the batches of `options` to `score`. `after_batch` hears of the files that one left out.
    fn score(
        &self,
        learner: &mut Learner,
        options: &LoaderOptions,
        score: &mut Scorer,
        after_batch: &mut dyn FnMut(&[Skipped]) -> Result<()>,
    ) -> Result<()>;

    /// Has the model as it is now make examples for the report.
    fn illustrate(&mut self, _learner: &mut Learner, _monitor: &mut dyn Monitor) {}

    /// This kind's own parts of the report, with what they show of a `score`.
    fn findings(&self, score: Option<&Score>) -> Findings<'_>;

    /// The names and contents of the files that the model needs beside its config and weights.
    fn companions(&self) -> Vec<(&'static str, String)> {
        Vec::new()
    }
}

pub(crate) struct Defaults {
    pub batch_size: usize,
    pub epochs: u64,
    pub loaders: usize,
    pub augment: Augmentation,
    pub keep: Keep,
}
