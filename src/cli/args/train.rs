//! The flags that `train`, `bench` and `plan` share, and the options that they stand for.

use std::path::PathBuf;

use clap::Args;

use super::{PRECISIONS, WorkerFlags, device, one_of};
use crate::comm::Compression;
use crate::data::images::{Augmentation, Size};
use crate::data::tables::TaskKind;
use crate::jobs::{
    ClassWeights, Keep, ResumeOptions, ScheduleKind, StrategyChoice, SyncInterval, Team,
    TrainOptions,
};
use crate::nn::OptimizerKind;
use crate::{Device, Precision};

const OPTIMIZERS: &[(&str, OptimizerKind)] =
    &[("sgd", OptimizerKind::Sgd), ("adam", OptimizerKind::Adam), ("adamw", OptimizerKind::AdamW)];
const SCHEDULES: &[(&str, ScheduleKind)] = &[
    ("constant", ScheduleKind::Constant),
    ("cosine", ScheduleKind::Cosine),
    ("one-cycle", ScheduleKind::OneCycle),
];
const KEEPS: &[(&str, Keep)] = &[("best", Keep::Best), ("last", Keep::Last)];
const CLASS_WEIGHTS: &[(&str, ClassWeights)] =
    &[("none", ClassWeights::None), ("balanced", ClassWeights::Balanced)];
const TASKS: &[(&str, TaskKind)] =
    &[("classify", TaskKind::Classify), ("regress", TaskKind::Regress)];

#[derive(Args)]
pub struct TrainFlags {
    /// A folder of classes or of IDX or CIFAR files, a table of image files and labels, an .npz file; a text file, a token .bin or a
    /// folder of either; a .jsonl file of conversations; a CSV, TSV, Parquet or .xlsx table; or `synthetic` [default: that of a run given
    /// as --model, else a sample of Fashion-MNIST]
    #[arg(short, long)]
    dataset: Option<PathBuf>,
    /// A validation set of its own [default: the data's validation part, or else a held-out tenth]
    #[arg(long, value_name = "PATH")]
    val_dataset: Option<PathBuf>,
    /// Save a checkpoint this often [default: each epoch and each minute]
    #[arg(long, value_name = "STEPS")]
    checkpoint_every: Option<u64>,
    /// Threads that compute on each worker [default: its share of the physical cores, or a
    /// resumed run's own]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    /// Threads that load batches ahead [default: an eighth of --threads for images, half for
    /// photos, 1 for plain text, else 0]
    #[arg(long, value_name = "N")]
    loaders: Option<usize>,
    /// Print the time and GFLOP/s of each layer
    #[arg(long)]
    profile: bool,
    /// Where to compute. cuda has had only one short run on a GPU [default: cpu, or where a resumed run last did]
    #[arg(long, value_parser = device())]
    pub(super) device: Option<Device>,
    /// How layers are split over the workers: data (by sample), auto, or a strategy file [default:
    /// data, or a resumed run's own]
    #[arg(short, long, value_name = "data|auto|FILE")]
    strategy: Option<StrategyChoice>,
    /// What each worker may take. Past it, activations are recomputed and states sharded [default: its share of
    /// what is free, or a resumed run's own]
    #[arg(long, value_name = "GB")]
    memory: Option<f64>,
    #[command(flatten)]
    pub workers: WorkerFlags,
    #[command(flatten)]
    settings: Settings,
}

/// The flags that a run keeps, and that `--resume` therefore refuses.
#[derive(Args)]
struct Settings {
    #[arg(short, long, help = shardwise_jobs::model_help())]
    model: Option<PathBuf>,
    /// Start from these safetensors weights
    #[arg(long, value_name = "FILE")]
    init: Option<PathBuf>,
    /// A new or empty folder for the run [default: runs/MODEL-N]
    #[arg(short, long, value_name = "RUN")]
    out: Option<PathBuf>,
    /// Hold out this share of the training data for validation; 0 trains on all of it [default:
    /// 0.1 of data that has no validation part]
    #[arg(long, value_name = "F")]
    val_fraction: Option<f64>,
    /// Validate this often, beside the end of each epoch
    #[arg(long, value_name = "STEPS")]
    eval_every: Option<u64>,
    /// Which weights the finished run holds [default: best; last for a linear regression, or with very few samples to validate on]
    #[arg(long, value_name = "WHICH", value_parser = one_of(KEEPS))]
    keep: Option<Keep>,
    /// Stop after this many validations in a row with no lower loss
    #[arg(long, value_name = "N")]
    patience: Option<u64>,
    /// Passes over the data [default: images 6, text 1, 3 for a small fresh model, sentences 2 to 10, tables by their size]
    #[arg(short, long, value_name = "N")]
    epochs: Option<u64>,
    /// The length of the run in steps, which the learning rate's schedule spans
    #[arg(long, value_name = "N")]
    steps: Option<u64>,
    /// Samples in a step, over all workers [default: 8 to 64 images, windows or packed rows that make about 1,024
    /// tokens, 8 to 32 sentences, or rows by the table's size]
    #[arg(short, long, value_name = "N")]
    batch_size: Option<usize>,
    /// Compute each batch in this many parts, which takes less memory [default: 1; with --lora and no --batch-size, parts of 512 tokens]
    #[arg(long, value_name = "PARTS")]
    accumulate: Option<usize>,
    /// The optimiser [default: adamw, or sgd with --momentum or --nesterov]
    #[arg(long, value_name = "NAME", value_parser = one_of(OPTIMIZERS))]
    optimizer: Option<OptimizerKind>,
    /// The peak learning rate [default: by optimiser and model]
    #[arg(long, visible_alias = "learning-rate", value_name = "RATE")]
    lr: Option<f64>,
    /// Weight decay, which skips biases and norms [default: adamw 0.1, sgd 0.0005, adam 0]
    #[arg(long, visible_alias = "weight-decay", value_name = "DECAY")]
    wd: Option<f64>,
    /// SGD's momentum [default: 0.9]
    #[arg(long, value_name = "M")]
    momentum: Option<f64>,
    /// Use Nesterov's momentum in SGD
    #[arg(long)]
    nesterov: bool,
    /// Adam's betas [default: 0.9,0.999; for text a lower B2]
    #[arg(long, value_name = "B1,B2", value_parser = pair)]
    betas: Option<[f64; 2]>,
    /// Limit the gradient's norm; 0 turns clipping off [default: images 0, text 1]
    #[arg(long, value_name = "NORM")]
    clip: Option<f64>,
    /// How the rate changes [default: cosine for text, for tables, or with --momentum, --betas or
    /// --warmup; else one-cycle]
    #[arg(long, value_name = "NAME", value_parser = one_of(SCHEDULES))]
    schedule: Option<ScheduleKind>,
    /// Steps over which a cosine schedule first rises
    #[arg(long, value_name = "STEPS")]
    warmup: Option<u64>,
    /// The dropout probability [default: the model's own]
    #[arg(long, value_name = "P")]
    dropout: Option<f32>,
    /// Layers that do not train, as in `conv1,layer1` or `*.embed_tokens`. Batch norm's statistics still move
    #[arg(long, value_name = "PATTERN", value_delimiter = ',')]
    freeze: Vec<String>,
    /// Train adapters of this rank on the linear layers, and freeze the weights
    #[arg(long, value_name = "RANK")]
    lora: Option<usize>,
    /// Spread this share of each label over all classes in the training loss [default: 0]
    #[arg(long, value_name = "E")]
    label_smoothing: Option<f32>,
    /// With balanced, each class counts the same in the training loss [default: none]
    #[arg(long, value_name = "HOW", value_parser = one_of(CLASS_WEIGHTS))]
    class_weights: Option<ClassWeights>,
    /// none, flip, shift, shift-flip or crop-flip [default: that of a run given as --model, else crop-flip for photos and none for the rest]
    #[arg(long, value_name = "NAME")]
    augment: Option<Augmentation>,
    /// The size that images are brought to [default: by data and model]
    #[arg(long, value_name = "N|HxW")]
    image_size: Option<Size>,
    /// Tokens in a window of text, in a row of packed samples, or at most in a sentence [default: windows of 64
    /// for a small model and else 256; rows that hold the longest sample, up to 2,048; the model's context]
    #[arg(long, value_name = "N")]
    seq_len: Option<usize>,
    /// The column of a table to predict, by name or by number from 1 [default: the last]
    #[arg(long, value_name = "COLUMN")]
    target: Option<String>,
    /// What to make of that column [default: classify for text, 0 and 1, or a few codes]
    #[arg(long, value_name = "NAME", value_parser = one_of(TASKS))]
    task: Option<TaskKind>,
    /// A table's input columns [default: all but the target and ids]
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    inputs: Vec<String>,
    /// Columns of a table that are no inputs
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    ignore: Vec<String>,
    /// Decides the first weights, the order of samples, augmentation and dropout [default: 0]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Take the samples in file order
    #[arg(long)]
    no_shuffle: bool,
    /// Steps between rows of metrics, and between lines where there is no terminal
    #[arg(short, long, value_name = "STEPS")]
    print_freq: Option<u64>,
    /// bf16 and f16 are mixed precision with f32 master weights [default: f32]
    #[arg(long, value_name = "NAME", value_parser = one_of(PRECISIONS))]
    precision: Option<Precision>,
    /// What workers send: none, f16, bf16, threshold:X or topk:FRACTION [default: none]
    #[arg(long, value_name = "HOW")]
    compress: Option<Compression>,
    /// Let each worker take its own steps, and average the weights this often
    #[arg(long, value_name = "STEPS|epoch")]
    sync_every: Option<SyncInterval>,
    /// Take batch norm's statistics from each worker's own samples
    #[arg(long)]
    local_batch_norm: bool,
}

impl TrainFlags {
    pub fn options(self, team: &Team) -> TrainOptions {
        let (mut options, settings) = (TrainOptions::default(), self.settings);
        options.team = team.clone();
        options.dataset = self.dataset;
        options.val_dataset = self.val_dataset;
        options.val_fraction = settings.val_fraction;
        options.checkpoint_every = self.checkpoint_every;
        options.threads = self.threads;
        options.loaders = self.loaders;
        options.profile = self.profile;
        options.strategy = self.strategy;
        options.memory = self.memory;
        options.device = self.device.unwrap_or_default();
        options.model = settings.model;
        options.init = settings.init;
        options.out = settings.out;
        options.eval_every = settings.eval_every;
        options.keep = settings.keep;
        options.patience = settings.patience;
        options.epochs = settings.epochs;
        options.steps = settings.steps;
        options.batch_size = settings.batch_size;
        options.accumulate = settings.accumulate;
        options.optimizer = settings.optimizer;
        options.learning_rate = settings.lr;
        options.weight_decay = settings.wd;
        options.momentum = settings.momentum;
        options.nesterov = settings.nesterov;
        options.betas = settings.betas;
        options.clip = settings.clip;
        options.schedule = settings.schedule;
        options.warmup = settings.warmup;
        options.dropout = settings.dropout;
        options.freeze = settings.freeze;
        options.lora = settings.lora;
        options.label_smoothing = settings.label_smoothing.unwrap_or_default();
        options.class_weights = settings.class_weights.unwrap_or_default();
        options.augment = settings.augment;
        options.image_size = settings.image_size;
        options.seq_len = settings.seq_len;
        options.target = settings.target;
        options.task = settings.task;
        options.inputs = settings.inputs;
        options.ignore = settings.ignore;
        options.seed = settings.seed.unwrap_or_default();
        options.no_shuffle = settings.no_shuffle;
        options.print_freq = settings.print_freq;
        options.precision = settings.precision.unwrap_or_default();
        options.compress = settings.compress.unwrap_or_default();
        options.sync_every = settings.sync_every;
        options.local_batch_norm = settings.local_batch_norm;
        options
    }
}

impl From<TrainFlags> for ResumeOptions {
    fn from(flags: TrainFlags) -> Self {
        let mut options = Self::default();
        options.dataset = flags.dataset;
        options.val_dataset = flags.val_dataset;
        options.checkpoint_every = flags.checkpoint_every;
        options.threads = flags.threads;
        options.loaders = flags.loaders;
        options.profile = flags.profile;
        options.strategy = flags.strategy;
        options.memory = flags.memory;
        options.device = flags.device;
        options
    }
}

fn pair(text: &str) -> Result<[f64; 2], &'static str> {
    let numbers = || {
        let (first, second) = text.split_once(',')?;
        Some([first.trim().parse().ok()?, second.trim().parse().ok()?])
    };
    numbers().ok_or("write two numbers with a comma between them, as in 0.9,0.999")
}
