//! What a caller can ask of a job. Whatever is `None` gets a default that suits the rest.
//!
//! Options deserialise from a map of the flags' names and values, which is how Python's keywords
//! become them.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use shardwise_comm::Compression;
use shardwise_data::InMemory;
use shardwise_data::images::{Augmentation, Size};
use shardwise_data::spelling::OptionName;
use shardwise_data::spelling::{
    ACCUMULATE, BATCH_SIZE, BETAS, CHECKPOINT_EVERY, CLIP, DROPOUT, EPOCHS, EVAL_EVERY,
    LABEL_SMOOTHING, LOADERS, LORA, LR, MEMORY, MODEL, MOMENTUM, NESTEROV, OPTIMIZER, PATIENCE,
    PRINT_FREQ, PROFILE, RESUME, SCHEDULE, SEQ_LEN, STEPS, TEMPERATURE, THREADS, TOP_P,
    VAL_DATASET, VAL_FRACTION, WARMUP, WD,
};
use shardwise_data::tables::TaskKind;
use shardwise_graph::Precision;
use shardwise_nn::{Optimizer, OptimizerKind, Schedule};
use shardwise_runtime::{Device, Team};

use crate::names::{one_or_more, parsed, precision, some_parsed};
use crate::{Error, Result, StrategyChoice, SyncInterval};

const MAX_THREADS: usize = 1024;
const MAX_SEQ_LEN: usize = 1 << 20;
const MAX_LOADERS: usize = 256;
const MAX_RANK: usize = 1024;
/// With these, no count of steps or samples overflows.
const MAX_STEPS: u64 = 1_000_000_000_000;
const MAX_EPOCHS: u64 = 1_000_000;

/// How the learning rate changes over a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum ScheduleKind {
    /// It does not.
    Constant,
    /// It falls along half a cosine wave, after any warm-up.
    Cosine,
    /// It rises and falls, and the momentum does the opposite, as in PyTorch's `OneCycleLR`.
    OneCycle,
}

/// Which weights a finished run holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Keep {
    /// Those with the lowest validation loss. A classifier's last weights count as better if they
    /// are more accurate, and their loss is at most a quarter higher.
    Best,
    /// Those of the last step.
    Last,
}

/// How much each class counts in the training loss.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum ClassWeights {
    /// By its samples.
    #[default]
    None,
    /// As much as any other, so that a sample of a rare class counts for more.
    Balanced,
}

/// The options of [`train`](crate::train) and [`bench()`](crate::bench). Each is the flag of that
/// name, and the defaults train a small net on the embedded sample.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct TrainOptions {
    /// An architecture's name, for fresh weights; or a folder or a Hugging Face id, to fine-tune.
    pub model: Option<PathBuf>,
    /// A safetensors file to start from.
    pub init: Option<PathBuf>,
    /// A data set's file or folder, or `synthetic`.
    pub dataset: Option<PathBuf>,
    /// A validation set of its own.
    pub val_dataset: Option<PathBuf>,
    /// A data set in memory, in place of `dataset`. The run does not keep it, so it is given again
    /// to resume or evaluate.
    #[serde(skip)]
    pub data: Option<InMemory>,
    /// The same in place of `val_dataset`.
    #[serde(skip)]
    pub val_data: Option<InMemory>,
    /// The share of the training data to hold out for validation. By default that is a tenth, and
    /// only of data that has no validation part.
    pub val_fraction: Option<f64>,
    /// The run's folder, which must be new or empty.
    pub out: Option<PathBuf>,
    /// The steps between checkpoints. By default they go by the clock.
    pub checkpoint_every: Option<u64>,
    /// The steps between validations, beside the one that ends each epoch.
    pub eval_every: Option<u64>,
    /// Which weights the finished run holds: the best, but the last of a linear regression.
    pub keep: Option<Keep>,
    /// Ends the run after so many validations in a row that do not lower the loss.
    pub patience: Option<u64>,
    /// The passes over the data.
    pub epochs: Option<u64>,
    /// The steps. With `epochs` too, the run ends at whichever comes first.
    pub steps: Option<u64>,
    /// The samples in a step.
    pub batch_size: Option<usize>,
    /// The parts in which a batch is computed, to save memory. Their gradients are summed.
    pub accumulate: Option<usize>,
    /// The optimiser's rule.
    pub optimizer: Option<OptimizerKind>,
    /// The learning rate at the schedule's peak.
    #[serde(rename = "lr", alias = "learning_rate")]
    pub learning_rate: Option<f64>,
    /// The weight decay, which skips biases and norms.
    #[serde(rename = "wd", alias = "weight_decay")]
    pub weight_decay: Option<f64>,
    /// SGD's momentum.
    pub momentum: Option<f64>,
    /// Whether SGD uses Nesterov's momentum.
    pub nesterov: bool,
    /// Adam's two betas.
    pub betas: Option<[f64; 2]>,
    /// The limit of the gradient's norm, or 0 for none.
    pub clip: Option<f64>,
    /// How the learning rate changes.
    pub schedule: Option<ScheduleKind>,
    /// The steps over which a cosine schedule first rises.
    pub warmup: Option<u64>,
    /// The dropout probability.
    pub dropout: Option<f32>,
    /// The layers that do not train. In a name, `*` matches any text.
    #[serde(deserialize_with = "one_or_more")]
    pub freeze: Vec<String>,
    /// The rank of the adapters that train in place of the weights.
    pub lora: Option<usize>,
    /// The share of each label that the training loss spreads over all classes or tokens.
    pub label_smoothing: f32,
    /// How much each class counts in the training loss.
    pub class_weights: ClassWeights,
    /// How training images are varied.
    #[serde(deserialize_with = "some_parsed")]
    pub augment: Option<Augmentation>,
    /// The size that images are brought to.
    #[serde(deserialize_with = "some_parsed")]
    pub image_size: Option<Size>,
    /// The tokens in a window of text or in a row of packed samples, or the most that a sentence keeps.
    pub seq_len: Option<usize>,
    /// The column of a table to predict, by name or by number from 1. By default, the last.
    #[serde(deserialize_with = "some_parsed")]
    pub target: Option<String>,
    /// What to make of that column. By default, what its cells suggest.
    pub task: Option<TaskKind>,
    /// The input columns. If there are none, they are all others but ids.
    pub inputs: Vec<String>,
    /// Columns that are no inputs.
    pub ignore: Vec<String>,
    /// Decides the first weights, the order of samples, augmentation and dropout.
    pub seed: u64,
    /// Whether samples come in file order.
    pub no_shuffle: bool,
    /// The steps between rows of metrics.
    pub print_freq: Option<u64>,
    /// The threads that load batches ahead. With 0, each is loaded when it is needed.
    pub loaders: Option<usize>,
    /// Whether to time each layer.
    pub profile: bool,
    /// The arithmetic.
    #[serde(deserialize_with = "precision")]
    pub precision: Precision,
    /// Where to compute.
    #[serde(deserialize_with = "parsed")]
    pub device: Device,
    /// The threads that compute on each worker.
    pub threads: Option<usize>,
    /// The workers, each of which makes this same call.
    #[serde(skip)]
    pub team: Team,
    /// What the workers send in place of f32 gradients or weights.
    #[serde(deserialize_with = "parsed")]
    pub compress: Compression,
    /// Has each worker take steps of its own, and average the weights this often.
    #[serde(deserialize_with = "some_parsed")]
    pub sync_every: Option<SyncInterval>,
    /// Whether batch norm uses the statistics of each worker's own samples.
    pub local_batch_norm: bool,
    /// How the layers are split. By default by sample, but [`plan`](crate::plan) searches.
    #[serde(deserialize_with = "some_parsed")]
    pub strategy: Option<StrategyChoice>,
    /// The gigabytes that each worker may take, on a GPU if it has one. By default its share of what is free.
    pub memory: Option<f64>,
}

/// What can be changed when a run is resumed: nothing that its result depends on, apart from the
/// rounding of a device, a number of workers or a strategy.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct ResumeOptions {
    /// Where to compute. By default, where the run last did.
    #[serde(deserialize_with = "some_parsed")]
    pub device: Option<Device>,
    /// Where the run's data is now, if it has moved.
    pub dataset: Option<PathBuf>,
    /// The same for its validation set.
    pub val_dataset: Option<PathBuf>,
    /// The run's data in memory, in place of `dataset`.
    #[serde(skip)]
    pub data: Option<InMemory>,
    /// The same in place of `val_dataset`.
    #[serde(skip)]
    pub val_data: Option<InMemory>,
    /// The steps between checkpoints.
    pub checkpoint_every: Option<u64>,
    /// The threads that compute. By default as before, unless the number of workers changes.
    pub threads: Option<usize>,
    /// The threads that load batches ahead.
    pub loaders: Option<usize>,
    /// Whether to time each layer.
    pub profile: bool,
    /// How the layers are split. By default as before.
    #[serde(deserialize_with = "some_parsed")]
    pub strategy: Option<StrategyChoice>,
    /// The gigabytes that each worker may take. By default as before.
    pub memory: Option<f64>,
    /// The workers, each of which makes this same call.
    #[serde(skip)]
    pub team: Team,
}

/// The options of [`evaluate`](crate::evaluate) and [`predict`](crate::predict).
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct InferenceOptions {
    /// Data in memory for [`evaluate`](crate::evaluate), in place of its `dataset`.
    #[serde(skip)]
    pub data: Option<InMemory>,
    /// The samples that are computed together.
    pub batch_size: Option<usize>,
    /// The arithmetic. By default, that of the run.
    #[serde(deserialize_with = "precision")]
    pub precision: Option<Precision>,
    /// The tokens in a window of text. By default the run's own, or else the model's context.
    pub seq_len: Option<usize>,
    /// Where to compute.
    #[serde(deserialize_with = "parsed")]
    pub device: Device,
    /// The threads that compute.
    pub threads: Option<usize>,
    /// Whether [`predict`](crate::predict) gives every class's probability.
    #[serde(rename = "probabilities")]
    pub all_probabilities: bool,
    /// A `.csv` file that [`predict`](crate::predict) writes its predictions to, and does not hold them.
    pub out: Option<PathBuf>,
    /// Whether [`evaluate`](crate::evaluate) also scores samples that the model was trained on.
    pub all: bool,
    /// The workers that share the batches of [`evaluate`](crate::evaluate).
    #[serde(skip)]
    pub team: Team,
}

/// The options of [`generate`](crate::generate).
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct GenerateOptions {
    /// Whether the prompt is a user's message, which goes through the model's chat template.
    pub chat: bool,
    /// In a chat, a system message that comes first.
    pub system: Option<String>,
    /// The most tokens to write: 200 by default.
    pub max_tokens: usize,
    /// What divides the logits: 0.8 by default. With 0, each token is the likeliest.
    pub temperature: f64,
    /// Draws from only so many of the likeliest tokens, or from all with 0.
    pub top_k: Option<usize>,
    /// Draws from only the fewest tokens whose probabilities reach this sum.
    pub top_p: Option<f64>,
    /// Decides the draws.
    pub seed: u64,
    /// The arithmetic.
    #[serde(deserialize_with = "precision")]
    pub precision: Precision,
    /// Where to compute.
    #[serde(deserialize_with = "parsed")]
    pub device: Device,
    /// The threads that compute.
    pub threads: Option<usize>,
}

impl Default for GenerateOptions {
    fn default() -> Self {
        Self {
            chat: false,
            system: None,
            max_tokens: 200,
            temperature: 0.8,
            top_k: None,
            top_p: None,
            seed: 0,
            precision: Precision::default(),
            device: Device::default(),
            threads: None,
        }
    }
}

impl TrainOptions {
    /// The optimiser that is named, or whose own flags are given.
    pub(crate) fn implied_optimizer(&self) -> Option<OptimizerKind> {
        let for_sgd = (self.momentum.is_some() || self.nesterov).then_some(OptimizerKind::Sgd);
        self.optimizer.or(for_sgd).or(self.betas.map(|_| OptimizerKind::AdamW))
    }

    /// `optimizer` with whatever these options set.
    pub(crate) fn adjust(&self, mut optimizer: Optimizer) -> Optimizer {
        optimizer.learning_rate = self.learning_rate.unwrap_or(optimizer.learning_rate);
        optimizer.weight_decay = self.weight_decay.unwrap_or(optimizer.weight_decay);
        optimizer.momentum = self.momentum.unwrap_or(optimizer.momentum);
        optimizer.nesterov = self.nesterov;
        optimizer.clip = self.clip.unwrap_or(optimizer.clip);
        if let Some(betas) = self.betas {
            [optimizer.momentum, optimizer.beta2] = betas;
        }
        optimizer.schedule = match (self.schedule, self.warmup) {
            (_, Some(warmup_steps)) => Schedule::cosine(warmup_steps),
            (Some(ScheduleKind::Cosine), _) => Schedule::cosine(0),
            (Some(ScheduleKind::Constant), _) => Schedule::Constant,
            (Some(ScheduleKind::OneCycle), _) => Schedule::OneCycle,
            (None, _) => optimizer.schedule,
        };
        optimizer
    }

    pub(crate) fn check(&self) -> Result<()> {
        within(CHECKPOINT_EVERY, self.checkpoint_every, 1..=MAX_STEPS)?;
        within(EVAL_EVERY, self.eval_every, 1..=MAX_STEPS)?;
        within(PATIENCE, self.patience, 1..=MAX_STEPS)?;
        within(EPOCHS, self.epochs, 1..=MAX_EPOCHS)?;
        within(STEPS, self.steps, 1..=MAX_STEPS)?;
        within(WARMUP, self.warmup, 0..=MAX_STEPS)?;
        within(PRINT_FREQ, self.print_freq, 1..=MAX_STEPS)?;
        within(LOADERS, self.loaders, 0..=MAX_LOADERS)?;
        within(ACCUMULATE, self.accumulate, 1..=u32::MAX as usize)?;
        check_profile(self.profile, self.accumulate.unwrap_or(1))?;
        check_compute(self.batch_size, self.seq_len, self.threads)?;
        self.compress
            .to_string()
            .parse::<Compression>()
            .map_err(|it| Error::Usage(it.to_string()))?;
        check_memory(self.memory)?;
        below(LR, self.learning_rate, f64::INFINITY)?;
        below(WD, self.weight_decay, f64::INFINITY)?;
        below(CLIP, self.clip, f64::INFINITY)?;
        below(MOMENTUM, self.momentum, 1.0)?;
        below(VAL_FRACTION, self.val_fraction, 1.0)?;
        below(DROPOUT, self.dropout, 1.0)?;
        below(LABEL_SMOOTHING, Some(self.label_smoothing), 1.0)?;
        within(LORA, self.lora, 1..=MAX_RANK)?;
        self.betas.into_iter().flatten().try_for_each(|beta| below(BETAS, Some(beta), 1.0))?;

        let for_sgd = self.momentum.is_some() || self.nesterov;
        let is_sgd = self.optimizer.map_or(for_sgd, |kind| kind == OptimizerKind::Sgd);
        let contradiction = if for_sgd && !is_sgd {
            format!(
                "{MOMENTUM} and {NESTEROV} belong to {OPTIMIZER:#}sgd; adam and adamw take {BETAS}"
            )
        } else if self.betas.is_some() && is_sgd {
            format!("{BETAS} belongs to {OPTIMIZER:#}adam or adamw; sgd takes {MOMENTUM}")
        } else if (self.val_dataset.is_some() || self.val_data.is_some())
            && self.val_fraction.is_some()
        {
            format!("{VAL_DATASET} is validated on whole, so it cannot go with {VAL_FRACTION}")
        } else if self.nesterov && self.momentum == Some(0.0) {
            format!("{NESTEROV} needs a {MOMENTUM} above 0")
        } else if self.warmup.is_some()
            && self.schedule.is_some_and(|it| it != ScheduleKind::Cosine)
        {
            format!("{WARMUP} belongs to {SCHEDULE:#}cosine")
        } else {
            return Ok(());
        };
        Err(Error::Usage(contradiction))
    }
}

impl ResumeOptions {
    /// The error for a front end that is given a `setting` of [`TrainOptions`] with a run to resume.
    pub fn refuse(setting: &str) -> Error {
        let setting = OptionName(setting);
        Error::Usage(format!(
            "a resumed run keeps its settings, so {RESUME} takes no {setting}; to go on from its \
             weights with others, start a new run with {MODEL:#}RUN"
        ))
    }

    pub(crate) fn check(&self) -> Result<()> {
        check_compute(None, None, self.threads)?;
        check_memory(self.memory)?;
        within(CHECKPOINT_EVERY, self.checkpoint_every, 1..=MAX_STEPS)?;
        within(LOADERS, self.loaders, 0..=MAX_LOADERS)
    }
}

impl InferenceOptions {
    pub(crate) fn check(&self) -> Result<()> {
        check_compute(self.batch_size, self.seq_len, self.threads)
    }
}

impl GenerateOptions {
    pub(crate) fn check(&self) -> Result<()> {
        below(TEMPERATURE, Some(self.temperature), f64::INFINITY)?;
        within(TOP_P, self.top_p, 0.0..=1.0)?;
        check_compute(None, None, self.threads)
    }
}

pub(crate) fn check_profile(profile: bool, parts: usize) -> Result<()> {
    let mistake =
        format!("{PROFILE} times a step that is taken whole, so it cannot go with {ACCUMULATE}");
    if profile && parts > 1 { Err(Error::Usage(mistake)) } else { Ok(()) }
}

fn check_memory(gigabytes: Option<f64>) -> Result<()> {
    match gigabytes.is_none_or(|it| it > 0.0 && it.is_finite()) {
        true => Ok(()),
        false => Err(Error::Usage(format!("{MEMORY} must be above 0 and finite"))),
    }
}

fn check_compute(
    batch_size: Option<usize>,
    seq_len: Option<usize>,
    threads: Option<usize>,
) -> Result<()> {
    within(SEQ_LEN, seq_len, 1..=MAX_SEQ_LEN)?;
    within(BATCH_SIZE, batch_size, 1..=u32::MAX as usize)?;
    within(THREADS, threads, 1..=MAX_THREADS)
}

fn within<T: PartialOrd + Display>(
    flag: OptionName,
    value: Option<T>,
    range: RangeInclusive<T>,
) -> Result<()> {
    let Some(value) = value.filter(|value| !range.contains(value)) else { return Ok(()) };
    Err(Error::Usage(format!(
        "{flag} must be from {} to {}, not {value}",
        range.start(),
        range.end()
    )))
}

fn below<T: Into<f64> + Display + Copy>(
    flag: OptionName,
    value: Option<T>,
    end: f64,
) -> Result<()> {
    let Some(value) = value.filter(|&value| !(0.0..end).contains(&value.into())) else {
        return Ok(());
    };
    let bound = if end.is_finite() { format!("below {end}") } else { "finite".into() };
    Err(Error::Usage(format!("{flag} must be at least 0 and {bound}, not {value}")))
}
