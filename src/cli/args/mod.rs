//! The commands and their flags. The library checks their values.

mod calls;
mod help;
pub mod othello;
mod train;

use std::ffi::OsString;
use std::path::PathBuf;

use crate::comm::TransportKind;
use crate::jobs::{ClusterOptions, GenerateOptions, ResumeOptions, WorkerOptions, workers_of};
use crate::launch::TRANSPORTS;
use crate::{Device, Precision};
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use clap::error::ErrorKind;
use clap::{Args, CommandFactory, FromArgMatches, Id, Parser, Subcommand};

use self::othello::OthelloCommand;
pub use self::train::TrainFlags;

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
            let mistake = format!("{}\n", ResumeOptions::refuse(setting.as_str()));
            return Err(clap::Error::raw(ErrorKind::ArgumentConflict, mistake));
        }
        Self::from_arg_matches(&matches)
    }
}

#[derive(Subcommand)]
pub enum Command {
    /// Train a model; with no flags, a small net on an embedded sample of Fashion-MNIST
    #[command(allow_negative_numbers = true)]
    Train(Train),
    /// Score a model on the validation part of a data set
    Eval(Eval),
    /// Classify images or texts, or predict the rows of tables
    Predict(Predict),
    /// Continue a text
    #[command(allow_negative_numbers = true)]
    Generate(Generate),
    /// Write a model as ONNX, with a free batch size and length
    Export {
        /// A run's folder or a Hugging Face id
        run: PathBuf,
        /// The file to write. A model of over 2 GB keeps its weights beside it, in FILE.onnx.data
        #[arg(short, long, value_name = "FILE.onnx")]
        out: PathBuf,
    },
    /// Time training steps on random data
    ///
    /// Takes the flags of `train` and runs the same plan, but writes nothing. Its own defaults are 10
    /// steps of SGD with momentum (text: AdamW), no dropout, no clipping, and the classes that the model was designed for.
    #[command(allow_negative_numbers = true)]
    Bench {
        #[command(flatten)]
        flags: TrainFlags,
        /// Predict the time on this many cores: one thread does the tasks of all, and their times are replayed
        #[arg(long, value_name = "N", conflicts_with_all = ["threads", "workers"])]
        simulate_threads: Option<usize>,
    },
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
    /// The images or .npy arrays of them, tables with or without the target column, .txt files, or folders of them
    #[arg(required = true, value_name = "PATH")]
    files: Vec<PathBuf>,
    /// Write the predictions to this file, and do not print them
    #[arg(short, long, value_name = "FILE.csv")]
    out: Option<PathBuf>,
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
    /// The text to continue, or with --chat the user's message
    #[arg(long, allow_hyphen_values = true)]
    pub prompt: Option<String>,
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
}

impl ClusterFlags {
    pub fn options(self, workers: Option<u16>) -> ClusterOptions {
        let mut options = ClusterOptions::default();
        (options.workers, options.nodes) = (workers.map(usize::from), self.nodes);
        options.workers_per_node = self.workers_per_node;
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
    pub timeout: Option<u64>,
}

impl From<WorkerFlags> for WorkerOptions {
    fn from(WorkerFlags { workers, transport, timeout }: WorkerFlags) -> Self {
        Self { workers: workers.map(usize::from), transport, timeout }
    }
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
    /// Threads that compute [default: every physical core allowed]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    /// Where to compute [default: cpu]
    #[arg(long, value_parser = device())]
    device: Option<Device>,
}

#[derive(Args)]
pub struct GenerateFlags {
    /// Reply through the model's chat template. With no --prompt, hold a conversation on standard input
    #[arg(long)]
    chat: bool,
    /// In a chat, a system message that comes first
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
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
    /// Threads that compute [default: every physical core allowed]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    /// Where to compute [default: cpu]
    #[arg(long, value_parser = device())]
    device: Option<Device>,
}

impl Command {
    /// Where its workers compute. A resumed run that is not told may have a GPU of its own.
    pub fn device(&self) -> Device {
        match self {
            Self::Train(Train { resume: Some(_), flags, .. }) => {
                flags.device.unwrap_or(Device::Cuda)
            }
            Self::Train(Train { flags, .. }) | Self::Bench { flags, .. } => {
                flags.device.unwrap_or_default()
            }
            Self::Eval(Eval { flags, .. }) => flags.device.unwrap_or_default(),
            _ => Device::Cpu,
        }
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
            Self::Train(Train { flags, .. }) | Self::Bench { flags, .. } => (flags.workers, 1),
            Self::Eval(Eval { workers, .. }) => (*workers, 1),
            Self::BenchComm(flags) => (flags.workers, 2),
            Self::Othello(OthelloCommand::Train(flags)) => (flags.workers, 1),
            // Two measure the link, however many are planned for. There may be only one GPU.
            Self::Plan { flags, .. } => (
                WorkerFlags {
                    workers: flags.workers.workers.filter(|&it| it == 1),
                    ..flags.workers
                },
                1 + usize::from(flags.device.unwrap_or_default() == Device::Cpu),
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
