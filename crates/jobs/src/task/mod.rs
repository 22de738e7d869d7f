//! What the jobs need to know of any task: a kind of data, and what a model learns from it.
//!
//! A task is one folder, such as `images/`, with a line in `registry.rs`. The folder has:
//!
//! - a [`Kind`]: its words and flags, and how it starts from `--model` and `--dataset`;
//! - a model that implements [`Task`], which is what a run's config stores;
//! - the [`TaskData`] that those open, which gives [`Batch`]es of named tensors.
//!
//! The loop, validation and the report see only these, and a task's [`Target`].

mod batch;
mod export;
mod feed;
mod figures;
pub(crate) mod fine_tuning;
pub(crate) mod history;
mod model;
mod objective;
mod parts;
mod registry;
mod score;
mod setup;
mod source;
pub(crate) mod split;
mod validation;

use std::path::Path;

use serde_json::Value;
use shardwise_data::images::Augmentation;
use shardwise_data::inputs::Inputs;
use shardwise_data::spelling::OptionName;
use shardwise_data::tables::Schema;
use shardwise_data::unseen::Ledger;
use shardwise_data::{LoaderOptions, Source, Split};
use shardwise_graph::{CrossEntropyOptions, Expr};
use shardwise_models::PretrainedModel;
use shardwise_nn::{Net, Optimizer, OptimizerKind};
use shardwise_runtime::Plan;

pub(crate) use self::batch::{Batch, Batches, INPUTS, POSITIONS, TARGETS, TensorSpec};
pub(crate) use self::export::{Exporter, INPUT_IDS, LOGITS};
pub(crate) use self::feed::{Feed, Requests};
pub use self::figures::{Baseline, ClassScore};
pub(crate) use self::fine_tuning::FineTuning;
pub(crate) use self::model::Target;
pub(crate) use self::objective::Objective;
pub(crate) use self::parts::{BatchDivider, Parts};
pub(crate) use self::registry::{KINDS, Model};
pub(crate) use self::score::{Guess, Score, Scorer};
pub use self::setup::model_help;
pub(crate) use self::setup::{Purpose, Request, Setup, Start, Trained};
pub(crate) use self::source::{DataSource, has_extension};
pub(crate) use self::split::{Holdout, Reader, Splitter};
pub(crate) use self::validation::{note_on_size, validate};
use crate::report::Findings;
use crate::run::{Config, Origin, RunFolder};
use crate::{
    Error, GenerateOptions, Generation, InferenceOptions, Keep, Learner, LinearFit, Monitor,
    Predictions, Result, TrainOptions, units,
};

/// Opens the data of a new job, and fits the model to it. `None` leaves the job to another task.
type StartFn = fn(Start, Request) -> Result<Option<Box<dyn TaskData>>>;

/// What is known of a task before it has a model.
pub(crate) struct Kind {
    /// As `describe` gives it.
    pub name: &'static str,
    /// Completes "models of ...".
    pub subject: &'static str,
    /// What its data is counted in, and the report's title for their rate.
    pub unit: &'static str,
    pub speed_label: &'static str,
    /// Those that it takes of the flags that only some tasks do.
    pub flags: &'static [OptionName<'static>],
    /// The built-in models that it trains, and the one that it takes by default.
    pub models: fn() -> Vec<&'static str>,
    pub default_model: fn() -> &'static str,
    /// Whether the data looks like its own, for a job that names no model.
    pub recognises: fn(&TrainOptions) -> bool,
    pub start: StartFn,
    /// The model of a checkpoint from elsewhere, which has the given name, if it suits this task.
    pub of_checkpoint: fn(&PretrainedModel, &Path) -> Result<Option<Model>>,
    /// What PEFT calls it.
    pub peft_task: Option<&'static str>,
    /// The optimiser that `bench` times by default.
    pub timed_optimizer: OptimizerKind,
    /// Whether [`TaskData::illustrate`] needs the model's weights.
    pub has_examples: bool,
    /// A sentence on what else may make training diverge, with a space before it.
    pub divergence_hint: &'static str,
}

/// A network with all that using it for a task takes, such as preprocessing and class names.
pub(crate) trait Task {
    /// The architecture's name.
    fn name(&self) -> &'static str;

    /// The tensors of a batch. [`TARGETS`] comes last.
    fn tensors(&self) -> Vec<TensorSpec>;

    /// The most tokens that a sample of its data has, if each batch has a length of its own.
    fn longest(&self) -> usize {
        0
    }

    fn target(&self) -> Target<'_>;

    /// The network's result, `[n, outputs]` for classes or a number. `tensor` gives those of the
    /// batch by name.
    fn forward(&self, net: &Net, tensor: &dyn Fn(&str) -> Expr) -> Expr;

    /// The `[n, outputs]` that a model predicts, if the `result` of [`forward`](Self::forward) is more than that.
    fn logits(&self, result: &Expr) -> Expr {
        result.clone()
    }

    /// The mean loss of the `result` of [`forward`](Self::forward).
    fn loss(
        &self,
        net: &Net,
        result: &Expr,
        tensor: &dyn Fn(&str) -> Expr,
        options: CrossEntropyOptions,
    ) -> Expr {
        self.target().loss(net, result, &tensor(TARGETS), options)
    }

    /// The layers that train whole beside adapters. Fine-tuning may replace the last.
    fn head(&self) -> Vec<&'static str> {
        Vec::new()
    }

    fn dropout(&self) -> f32;

    /// What a sample is like, in words.
    fn describe_samples(&self) -> String;

    /// The batch size for scoring so many `samples`, where no run gives one.
    fn usual_batch_size(&self, samples: usize) -> usize;

    /// What other programs look for at the top of `config.json`.
    fn foreign_config(&self) -> Option<Value> {
        None
    }

    /// Refuses a model from a file whose parts disagree.
    fn check(&self) -> Result<()>;

    /// The data of a `run` that has begun. `None` if it has changed.
    fn reopen(
        &self,
        run: &RunFolder,
        config: &Config,
        monitor: &mut dyn Monitor,
    ) -> Result<Option<Box<dyn TaskData>>>;

    /// The data of `source`, to score this model of `trained` on.
    fn open_for_scoring(
        &self,
        trained: &Trained,
        source: &DataSource,
        options: &InferenceOptions,
        monitor: &mut dyn Monitor,
    ) -> Result<Box<dyn TaskData>>;

    /// Calls [`history::rebuild`] with this model's [`Reader`], for a `run` that has no record.
    fn rebuild_record(
        &self,
        run: &Path,
        config: &Config,
        nearby: &DataSource,
        ledger: &mut Ledger,
    ) -> Result<history::Found>;

    /// The files that [`predict`](Self::predict) takes, if it takes any.
    fn inputs(&self) -> Option<Inputs> {
        self.schema().map(|_| Inputs::Tables)
    }

    /// What [`predict`](crate::predict) does.
    fn predict(
        &self,
        trained: &Trained,
        _files: &[Source],
        _options: &InferenceOptions,
        _monitor: &mut dyn Monitor,
    ) -> Result<Predictions> {
        let subject = trained.model.kind().subject;
        Err(Error::file(
            &trained.name,
            format!("it is a model of {subject}; use `generate` with it"),
        ))
    }

    /// What [`generate`](crate::generate) does.
    fn generate(
        &self,
        trained: &Trained,
        _prompt: &str,
        _options: &GenerateOptions,
        _monitor: &mut dyn Monitor,
    ) -> Result<Generation> {
        Err(Error::file(&trained.name, "it is not a model of text; use `predict` with it"))
    }

    /// Gives [`export`](crate::export) its inputs, its network, its outputs and its part of the metadata.
    fn export(&self, file: &mut Exporter, monitor: &mut dyn Monitor) -> Result<()>;

    /// The largest plan that [`TaskData::illustrate`] runs, for the estimate of memory.
    fn example_plan(&self, _learner: &Learner) -> Result<Option<Plan>> {
        Ok(None)
    }

    /// The columns that it reads, if its data is a table.
    fn schema(&self) -> Option<&Schema> {
        None
    }

    /// What has been learnt, if it is a formula that a user can read.
    fn formula(&self, _learner: &Learner) -> Result<Option<LinearFit>> {
        Ok(None)
    }
}

/// A task's data set, with a model that fits it.
pub(crate) trait TaskData {
    fn model(&self) -> Model;

    /// The number of samples in a part.
    fn len(&self, split: Split) -> usize;

    /// The same as the user counts them, where several are packed into one.
    fn unpacked_len(&self, split: Split) -> usize {
        self.len(split)
    }

    /// The class of each sample of a part, if they have classes.
    fn labels(&self, _split: Split) -> Vec<i32> {
        Vec::new()
    }

    /// The size of a part, in its [`Kind::unit`].
    fn size(&self, split: Split) -> usize {
        self.len(split)
    }

    /// Whether the validation part was taken out of the training data.
    fn is_held_out(&self) -> bool;

    /// Text that changes when the data does.
    fn fingerprint(&self) -> String;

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

    /// Starts loading batches, for training or for scoring.
    fn batches(&self, options: &LoaderOptions, augment: Augmentation) -> Result<Box<dyn Batches>>;

    /// Has the model as it is now make examples for the report.
    fn illustrate(&mut self, _learner: &mut Learner, _monitor: &mut dyn Monitor) {}

    /// Lines that say how its columns are taken, each with a label.
    fn describe_columns(&self) -> Vec<(&'static str, String)> {
        Vec::new()
    }

    /// This task's own parts of the report, with what they show of a `score`.
    fn findings(&self, score: Option<&Score>) -> Findings<'_>;

    /// The names and contents of the files that the model needs beside its config and weights.
    fn companions(&self) -> Vec<(&'static str, String)> {
        Vec::new()
    }

    /// [`size`](Self::size), for people.
    fn count(&self, split: Split) -> String {
        units::count(self.size(split) as u64)
    }

    /// The sizes of the two parts, in words.
    fn describe_parts(&self) -> String {
        let [train, validation] = [Split::Train, Split::Validation].map(|it| self.count(it));
        let part = if self.is_held_out() { "held-out" } else { "validation" };
        format!("{train} training and {validation} {part} {}", self.model().kind().unit)
    }
}

/// The settings of a run that depend on its task and data, for where the user names none.
pub(crate) struct Defaults {
    pub batch_size: usize,
    pub epochs: u64,
    pub loaders: usize,
    pub augment: Augmentation,
    pub keep: Keep,
}
