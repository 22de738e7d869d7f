//! The commands and their flags. The library checks their values.

mod calls;
mod help;
pub mod othello;

use std::ffi::OsString;
use std::path::PathBuf;

use crate::comm::{Compression, TransportKind};
use crate::data::images::{Augmentation, Size};
use crate::data::tables::TaskKind;
use crate::jobs::{
    ClusterOptions, GenerateOptions, Keep, ScheduleKind, StrategyChoice, SyncInterval,
};
use crate::nn::OptimizerKind;
use crate::{Device, Precision};
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use clap::error::ErrorKind;
use clap::{Args, CommandFactory, FromArgMatches, Id, Parser, Subcommand};
use shardwise_train::workers_of;

use self::othello::OthelloCommand;

const OPTIMIZERS: &[(&str, OptimizerKind)] =
    &[("sgd", OptimizerKind::Sgd), ("adam", OptimizerKind::Adam), ("adamw", OptimizerKind::AdamW)];
const SCHEDULES: &[(&str, ScheduleKind)] = &[
    ("constant", ScheduleKind::Constant),
    ("cosine", ScheduleKind::Cosine),
    ("one-cycle", ScheduleKind::OneCycle),
];
const KEEPS: &[(&str, Keep)] = &[("best", Keep::Best), ("last", Keep::Last)];
const TASKS: &[(&str, TaskKind)] =
    &[("classify", TaskKind::Classify), ("regress", TaskKind::Regress)];
const TRANSPORTS: &[(&str, TransportKind)] =
    &[("shm", TransportKind::Shm), ("mpi", TransportKind::Mpi), ("nccl", TransportKind::Nccl)];
const PRECISIONS: &[(&str, Precision)] =
    &[("f32", Precision::F32), ("bf16", Precision::Bf16), ("f16", Precision::F16)];

const COMPLETIONS: &str = "\
Add one line to the shell's start-up file:
  ~/.bashrc                    eval \"$(shardwise completions bash)\"
  ~/.zshrc, after compinit     eval \"$(shardwise completions zsh)\"
  ~/.config/fish/config.fish   shardwise completions fish | source";

/// Trains neural networks by compiling the training step once and replaying it
#[derive(Parser)]
#[command(version, max_term_width = 100, args_override_self = true)]
#[command(mut_subcommand("train", help::train), mut_subcommand("bench", help::bench))]
#[command(mut_subcommand("plan", help::plan))]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// Print the result as one JSON object on standard output
    #[arg(long, global = true)]
    pub json: bool,
}

impl Cli {
    /// As `try_parse_from`, but it also refuses a resumed run's settings. clap would list them all.
    pub fn read(words: impl Iterator<Item = OsString>) -> Result<Self, clap::Error> {
        let matches = Self::command().try_get_matches_from(words)?;
        let resuming = matches.subcommand_matches("train").filter(|it| it.contains_id("resume"));
        if let Some(setting) = resuming.and_then(|it| it.get_one::<Id>("Settings")) {
            let mistake = format!(
                "a resumed run keeps its settings, so --resume takes no --{}; to go on from its \
                 weights with others, start a new run with --model RUN\n",
                setting.as_str().replace('_', "-")
            );
            return Err(clap::Error::raw(ErrorKind::ArgumentConflict, mistake));
        }
        Self::from_arg_matches(&matches)
    }
}

#[derive(Subcommand)]
pub enum Command {
    /// Train a model; with no flags, convnet on an embedded sample of Fashion-MNIST
    #[command(allow_negative_numbers = true)]
    Train(Train),
    /// Score a model on the validation part of a data set
    Eval(Eval),
    /// Classify images, or predict the rows of tables
    Predict(Predict),
    /// Continue a text
    #[command(allow_negative_numbers = true)]
    Generate(Generate),
    /// Time training steps on random data
    ///
    /// Takes the flags of `train` and runs the same plan, but writes nothing. Its own defaults are 10
    /// steps of SGD with momentum (text: AdamW), no dropout, no clipping, and 1,000 classes (convnet: 10).
    #[command(allow_negative_numbers = true)]
    Bench(TrainFlags),
    /// Time an f32 all-reduce between workers, by default two
    BenchComm(BenchCommFlags),
    /// Search for the fastest way to split each layer over workers, and explain it
    ///
    /// Plans the step that `bench` would time with the same flags. -o writes the strategy, and its
    /// timeline beside it. With -s it explains that strategy instead. Kernels are measured here, and
    /// so are links unless they are described; under mpirun those are the cluster's own.
    #[command(allow_negative_numbers = true)]
    Plan {
        #[command(flatten)]
        flags: TrainFlags,
        #[command(flatten)]
        cluster: ClusterFlags,
    },
    /// Learn Othello by self-play, and play it against engines and people
    #[command(subcommand)]
    Othello(OthelloCommand),
    /// Print a script that lets a shell complete commands and flags
    #[command(after_help = COMPLETIONS)]
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
    /// List the hardware and the libraries found
    Info,
    /// Test every op and model on a device against the portable kernels
    Check {
        /// The device to test
        #[arg(long, value_parser = device(), default_value = "cpu")]
        device: Device,
        /// Only the checks whose names hold this text
        #[arg(long, value_name = "TEXT")]
        only: Option<String>,
    },
}

#[derive(Args)]
pub struct Train {
    /// Go on with this run from its last checkpoint. It keeps its model, steps, optimiser and
    /// precision, but can move to other threads, workers or another device
    #[arg(long, value_name = "RUN")]
    resume: Option<PathBuf>,
    /// Times to start again from a checkpoint after a worker has died or hung
    #[arg(long, value_name = "N", default_value_t = 5)]
    restarts: u32,
    #[command(flatten)]
    flags: TrainFlags,
}

#[derive(Args)]
pub struct Eval {
    /// A run's folder or a Hugging Face id
    run: PathBuf,
    /// The data set [default: the run's own]
    #[arg(short, long)]
    dataset: Option<PathBuf>,
    /// Also score samples that the model was trained on
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    flags: InferenceFlags,
    #[command(flatten)]
    workers: WorkerFlags,
}

#[derive(Args)]
pub struct Predict {
    /// A run's folder or a Hugging Face id
    run: PathBuf,
    /// The images or .npy arrays of them, or tables with or without the target column
    #[arg(required = true, value_name = "FILE")]
    pub files: Vec<PathBuf>,
    /// Give the probability of every class too
    #[arg(long)]
    probabilities: bool,
    #[command(flatten)]
    flags: InferenceFlags,
}

#[derive(Args)]
pub struct Generate {
    /// A run's folder or a Hugging Face id
    run: PathBuf,
    /// The text to continue
    #[arg(long, default_value = "", hide_default_value = true, allow_hyphen_values = true)]
    pub prompt: String,
    #[command(flatten)]
    flags: GenerateFlags,
}

#[derive(Args)]
pub struct BenchCommFlags {
    /// The size of each worker's buffer
    #[arg(long, value_name = "N", value_parser = bytes_of_floats())]
    pub bytes: u64,
    #[command(flatten)]
    pub workers: WorkerFlags,
}

#[derive(Args)]
#[command(next_help_heading = "A cluster to plan for")]
pub struct ClusterFlags {
    /// Machines
    #[arg(long, value_name = "N")]
    nodes: Option<usize>,
    /// Workers on each [default: 1 if a link is described, else all]
    #[arg(long, value_name = "N")]
    workers_per_node: Option<usize>,
    /// What a machine can send to others [default: 10]
    #[arg(long, value_name = "GBIT/S")]
    bandwidth: Option<f64>,
    /// The time for a short message between machines [default: 50]
    #[arg(long, value_name = "MICROSECONDS")]
    latency: Option<f64>,
    /// Each worker's memory [default: its share of what is free here]
    #[arg(long, value_name = "GB")]
    memory: Option<f64>,
}

impl ClusterFlags {
    pub fn options(self, workers: Option<u16>) -> ClusterOptions {
        let mut options = ClusterOptions::default();
        (options.workers, options.nodes) = (workers.map(usize::from), self.nodes);
        (options.workers_per_node, options.memory) = (self.workers_per_node, self.memory);
        (options.bandwidth, options.latency) = (self.bandwidth, self.latency);
        options
    }
}

#[derive(Args, Clone, Copy)]
pub struct WorkerFlags {
    /// Processes that share the work [default: those of mpirun or srun, a resumed run's own, or 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    pub workers: Option<u16>,
    /// How they reach each other. nccl has never run on several GPUs [default: nccl on GPUs,
    /// else shm on one machine and mpi on several]
    #[arg(long, value_name = "NAME", value_parser = one_of(TRANSPORTS))]
    pub transport: Option<TransportKind>,
    /// How long to wait for a worker that hangs [default: 600]
    #[arg(long, value_name = "SECONDS")]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=1_000_000))]
    pub timeout: Option<u64>,
}

#[derive(Args)]
pub struct TrainFlags {
    /// A folder of classes or of IDX files, a table of image files and labels, an .npz file; a text file, a token .bin or a folder
    /// of either; a CSV or TSV table; or `synthetic` [default: that of a run given as --model,
    /// else a sample of Fashion-MNIST]
    #[arg(short, long)]
    dataset: Option<PathBuf>,
    /// A validation set of its own [default: the data's validation part, or else a held-out tenth]
    #[arg(long, value_name = "PATH")]
    val_dataset: Option<PathBuf>,
    /// Save a checkpoint this often [default: each epoch and each minute]
    #[arg(long, value_name = "STEPS")]
    checkpoint_every: Option<u64>,
    /// Threads that compute on each worker [default: its share of the cores allowed, or a
    /// resumed run's own]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    /// Threads that load batches ahead [default: 1; for photos, half of --threads]
    #[arg(long, value_name = "N")]
    loaders: Option<usize>,
    /// Print the time and GFLOP/s of each layer
    #[arg(long)]
    profile: bool,
    /// Where to compute. cuda has had only one short run on a GPU [default: cpu, or where a resumed run last did]
    #[arg(long, value_parser = device())]
    device: Option<Device>,
    /// How layers are split over the workers: data (by sample), auto, or a strategy file [default:
    /// data, or a resumed run's own]
    #[arg(short, long, value_name = "data|auto|FILE")]
    strategy: Option<StrategyChoice>,
    #[command(flatten)]
    pub workers: WorkerFlags,
    #[command(flatten)]
    settings: Settings,
}

/// The flags that a run keeps, and that `--resume` therefore refuses.
#[derive(Args)]
struct Settings {
    /// convnet, alexnet, vgg16, inception_v3, densenet121, resnet18, resnet50,
    /// resnet101, gpt2, gpt2-tiny, linear or mlp; or a folder or Hugging Face id to fine-tune,
    /// such as timm/resnet18.a1_in1k or openai-community/gpt2 [default: convnet; gpt2-tiny for a
    /// .txt, .md or .bin, mlp for a .csv or .tsv]
    #[arg(short, long)]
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
    /// Which weights the finished run holds [default: best; last for a linear regression]
    #[arg(long, value_name = "WHICH", value_parser = one_of(KEEPS))]
    keep: Option<Keep>,
    /// Stop after this many validations in a row with no lower loss
    #[arg(long, value_name = "N")]
    patience: Option<u64>,
    /// Passes over the data [default: images 6, text 1, a fresh gpt2-tiny 3, tables 10 to 300]
    #[arg(short, long, value_name = "N")]
    epochs: Option<u64>,
    /// Stop after this many steps
    #[arg(long, value_name = "N")]
    steps: Option<u64>,
    /// Samples in a step, over all workers [default: 8 to 64 images, windows that make 1,024 tokens, or rows by the
    /// table's size]
    #[arg(short, long, value_name = "N")]
    batch_size: Option<usize>,
    /// Compute each batch in this many parts, which takes less memory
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
    /// none, flip, shift, shift-flip or crop-flip [default: that of a run given as --model, else crop-flip for photos and none for the rest]
    #[arg(long, value_name = "NAME")]
    augment: Option<Augmentation>,
    /// The size that images are brought to [default: by data and model]
    #[arg(long, value_name = "N|HxW")]
    image_size: Option<Size>,
    /// Tokens in a window of text [default: gpt2-tiny 64, gpt2 256]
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

#[derive(Args)]
pub struct InferenceFlags {
    /// Samples that are computed together [default: the run's own]
    #[arg(short, long, value_name = "N")]
    batch_size: Option<usize>,
    /// Tokens in a window of text [default: the run's own, or the model's context]
    #[arg(long, value_name = "N")]
    seq_len: Option<usize>,
    /// The arithmetic [default: the run's own]
    #[arg(long, value_name = "NAME", value_parser = one_of(PRECISIONS))]
    precision: Option<Precision>,
    /// Threads that compute [default: every core allowed]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    /// Where to compute [default: cpu]
    #[arg(long, value_parser = device())]
    device: Option<Device>,
}

#[derive(Args)]
pub struct GenerateFlags {
    /// Stop after this many tokens, unless the model ends the text first
    #[arg(short = 'n', long, value_name = "N")]
    #[arg(default_value_t = GenerateOptions::default().max_tokens)]
    max_tokens: usize,
    /// Higher is more varied, and 0 always takes the likeliest token
    #[arg(short, long, value_name = "T", default_value_t = GenerateOptions::default().temperature)]
    temperature: f64,
    /// Draw from only this many of the likeliest tokens
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Draw from only the fewest tokens whose probabilities reach this sum
    #[arg(long, value_name = "P")]
    top_p: Option<f64>,
    /// Decides the draws
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// The arithmetic [default: f32]
    #[arg(long, value_name = "NAME", value_parser = one_of(PRECISIONS))]
    precision: Option<Precision>,
    /// Threads that compute [default: every core allowed]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    /// Where to compute [default: cpu]
    #[arg(long, value_parser = device())]
    device: Option<Device>,
}

impl Command {
    /// Refuses NCCL where there is no GPU for it. A resumed run may name its own.
    pub fn check_transport(&self) -> crate::Result<()> {
        let device = match self {
            Self::Train(Train { resume: Some(_), flags, .. }) => {
                flags.device.or(Some(Device::Cuda))
            }
            Self::Train(Train { flags, .. }) | Self::Bench(flags) => flags.device,
            Self::Eval(Eval { flags, .. }) => flags.device,
            _ => None,
        };
        let transport = self.workers().and_then(|(flags, _)| flags.transport);
        if transport == Some(TransportKind::Nccl) && device != Some(Device::Cuda) {
            let mistake = "--transport nccl is for train, bench and eval with --device cuda";
            return Err(crate::Error::Usage(mistake.into()));
        }
        Ok(())
    }

    /// How often its workers may be started again, and the command that resumes its run.
    pub fn restarts(&self) -> (u32, &'static str) {
        match self {
            Self::Train(Train { restarts, .. }) => (*restarts, "train"),
            Self::Othello(OthelloCommand::Train(flags)) => (flags.restarts, "othello train"),
            _ => (0, ""),
        }
    }

    /// The flags of a command that several workers can run, and how many do by default.
    pub fn workers(&self) -> Option<(WorkerFlags, usize)> {
        Some(match self {
            Self::Train(Train { resume: Some(run), flags, .. }) => {
                (flags.workers, workers_of(run).unwrap_or(1))
            }
            Self::Train(Train { flags, .. }) | Self::Bench(flags) => (flags.workers, 1),
            Self::Eval(Eval { workers, .. }) => (*workers, 1),
            Self::BenchComm(flags) => (flags.workers, 2),
            Self::Othello(OthelloCommand::Train(flags)) => (flags.workers, 1),
            // Two measure the link, however many are planned for. There may be only one GPU.
            Self::Plan { flags, .. } => (
                WorkerFlags {
                    workers: flags.workers.workers.filter(|&it| it == 1),
                    ..flags.workers
                },
                1 + usize::from(
                    cfg!(target_os = "linux") && flags.device.unwrap_or_default() == Device::Cpu,
                ),
            ),
            _ => return None,
        })
    }
}

fn one_of<T: Copy + Send + Sync>(
    choices: &'static [(&str, T)],
) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(choices.iter().map(|(name, _)| *name)).map(|chosen| {
        choices.iter().find(|(name, _)| *name == chosen).expect("clap has checked the name").1
    })
}

fn device() -> impl TypedValueParser<Value = Device> {
    let choice = |name| PossibleValue::new(name).hide(name == "cuda-stand-in");
    PossibleValuesParser::new(["cpu", "cuda", "cuda-stand-in"].map(choice))
        .try_map(|name| name.parse::<Device>())
}

fn bytes_of_floats() -> impl TypedValueParser<Value = u64> {
    let whole = |bytes: u64| bytes.is_multiple_of(4).then_some(bytes).ok_or("not a multiple of 4");
    clap::value_parser!(u64).range(4..=1 << 32).try_map(whole)
}

fn pair(text: &str) -> Result<[f64; 2], &'static str> {
    let numbers = || {
        let (first, second) = text.split_once(',')?;
        Some([first.trim().parse().ok()?, second.trim().parse().ok()?])
    };
    numbers().ok_or("write two numbers with a comma between them, as in 0.9,0.999")
}
