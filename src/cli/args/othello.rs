//! The Othello commands and their flags.

use std::path::PathBuf;
use std::time::Duration;

use crate::Error;
use crate::{Device, Precision};
use clap::{ArgAction, Args, Subcommand};
use shardwise_othello::{
    Architecture, Colours, Compute, ContestOptions, EngineOptions, Entrant, Settings, Shape, Size,
    Spec, Strength,
};

use super::{PRECISIONS, WorkerFlags, device, one_of};

const PLAYERS: &str = "`default` (the embedded net), a run's folder, `random`, `gtp:COMMAND` or `nboard:DEPTH:COMMAND`";
const COLOURS: &[(&str, Colours)] =
    &[("alternate", Colours::Alternate), ("black", Colours::Black), ("white", Colours::White)];
const NETS: &[(&str, Architecture)] =
    &[("nnue", Architecture::Nnue), ("resnet", Architecture::Resnet(Shape::USUAL))];

#[derive(Subcommand)]
pub enum OthelloCommand {
    /// Learn by self-play, from no knowledge
    #[command(allow_negative_numbers = true)]
    Train(LearnFlags),
    /// Play a match, and rate the first player against the second
    #[command(allow_negative_numbers = true)]
    Match {
        #[arg(value_name = "P1", help = PLAYERS)]
        first: Spec,
        /// Its opponent
        #[arg(value_name = "P2")]
        second: Spec,
        #[command(flatten)]
        flags: ContestFlags,
    },
    /// Play a round robin, and rate everyone
    #[command(allow_negative_numbers = true)]
    League {
        #[arg(value_name = "PLAYER", num_args = 2.., required = true, help = PLAYERS)]
        players: Vec<Spec>,
        #[command(flatten)]
        flags: ContestFlags,
    },
    /// Solve endgames exactly
    Solve {
        /// Positions with up to 30 empty squares, one on each line
        #[arg(value_name = "FILE.obf")]
        file: PathBuf,
        /// Positions that are solved at once; with fewer in the file, the threads share each [default: every physical core allowed]
        #[arg(long, value_name = "N")]
        threads: Option<usize>,
    },
    /// Check and list the games of a file
    Replay {
        /// The games, as GGF, PGN, WTHOR or a transcript on each line
        #[arg(value_name = "FILE")]
        file: PathBuf,
        /// Write them to this new file as GGF, one on each line
        #[arg(short, long, value_name = "FILE.ggf")]
        out: Option<PathBuf>,
    },
    /// Speak GTP on standard input and output
    Gtp(EngineFlags),
    /// Speak the NBoard protocol on standard input and output
    Nboard(EngineFlags),
    /// Serve a page to play on, and GTP at `POST /`
    Serve {
        /// The port; 0 takes any free one
        #[arg(short, long, value_name = "P", default_value_t = 8080)]
        port: u16,
        /// The address to listen on; 0.0.0.0 lets other machines in
        #[arg(long, default_value = "127.0.0.1")]
        host: String,
        /// The longest that one search may take
        #[arg(long, value_name = "SECONDS", default_value_t = 5.0)]
        max_seconds: f64,
        /// The most visitors' games that are kept
        #[arg(long, value_name = "N", default_value_t = 1000)]
        max_games: usize,
        #[command(flatten)]
        engine: EngineFlags,
    },
}

#[derive(Args)]
pub struct EngineFlags {
    /// `default` (the embedded net) or a run's folder
    #[arg(default_value = "default")]
    player: Spec,
    /// Simulations for each move; 0 plays its first choice [default: 800, or as many as its
    /// time allows]
    #[arg(long, value_name = "N")]
    sims: Option<u32>,
    /// Solve positions with up to this many empty squares
    #[arg(long, value_name = "EMPTIES", default_value_t = Strength::default().exact)]
    exact: u32,
    #[command(flatten)]
    compute: ComputeFlags,
}

impl From<EngineFlags> for EngineOptions {
    fn from(EngineFlags { player, sims, exact, compute }: EngineFlags) -> Self {
        Self {
            player,
            strength: Strength { simulations: sims, exact, plies: None },
            compute: compute.into(),
        }
    }
}

#[derive(Args)]
pub struct ContestFlags {
    /// Games for each pair of players
    #[arg(short = 'n', long, value_name = "N", default_value_t = 20)]
    games: usize,
    /// The colours of the earlier player of a pair
    #[arg(long, visible_alias = "colors", value_parser = one_of(COLOURS), default_value = "alternate")]
    colours: Colours,
    /// The board's side
    #[arg(long, value_name = "4|6|8", default_value_t = Size::EIGHT, conflicts_with = "openings")]
    size: Size,
    /// Start from the games of this file, in any format that `replay` reads [default: random openings]
    #[arg(long, value_name = "FILE")]
    openings: Option<PathBuf>,
    /// Take only the openings that the embedded net finds even to within 2 discs
    #[arg(long)]
    balanced: bool,
    /// The moves of an opening [default: as few as make all differ; from a file, 8 of a finished game]
    #[arg(long, value_name = "N")]
    opening_moves: Option<usize>,
    /// Decides the openings, and the moves of `random`
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Games that are played at once [default: one for each thread, or four if only nets play]
    #[arg(long, value_name = "N")]
    parallel: Option<usize>,
    /// How long an outside engine may take over an answer, beyond the time on its clock
    #[arg(long, value_name = "SECONDS", default_value_t = 120)]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=1_000_000))]
    timeout: u64,
    /// Add each game to this file as it ends
    #[arg(short, long, value_name = "FILE.ggf")]
    out: Option<PathBuf>,
    #[command(flatten)]
    compute: ComputeFlags,
    #[command(flatten)]
    each: PlayerFlags,
}

#[derive(Args)]
#[command(next_help_heading = "One value for all players, or a comma-separated one for each")]
struct PlayerFlags {
    /// A net's simulations for each move; 0 plays its first choice [default: 800, or as many as its
    /// time allows]
    #[arg(long, value_name = "N", value_delimiter = ',', action = ArgAction::Set)]
    sims: Vec<u32>,
    /// A net solves positions with up to this many empty squares [default: 12]
    #[arg(long, value_name = "EMPTIES", value_delimiter = ',', action = ArgAction::Set)]
    exact: Vec<u32>,
    /// The time for a game, past which it is lost; 0 is no limit [default: 0]
    #[arg(long, value_name = "M", value_delimiter = ',', action = ArgAction::Set)]
    minutes: Vec<f64>,
    /// The starting rating [default: 0]
    #[arg(long, value_name = "ELO", value_delimiter = ',', action = ArgAction::Set)]
    #[arg(allow_hyphen_values = true)]
    elo: Vec<f64>,
    /// The folder that an outside engine runs in [default: .]
    #[arg(long, value_name = "FOLDER", value_delimiter = ',', action = ArgAction::Set)]
    dir: Vec<PathBuf>,
}

impl ContestFlags {
    pub fn options(self, players: Vec<Spec>) -> Result<ContestOptions, Error> {
        let Self {
            games,
            colours,
            size,
            openings,
            balanced,
            opening_moves,
            seed,
            parallel,
            out,
            each,
            ..
        } = self;
        let PlayerFlags { sims, exact, minutes, elo, dir } = each;
        let lengths = [
            ("sims", sims.len()),
            ("exact", exact.len()),
            ("minutes", minutes.len()),
            ("elo", elo.len()),
            ("dir", dir.len()),
        ];
        if let Some((flag, given)) = lengths.iter().find(|it| it.1 > 1 && it.1 != players.len()) {
            let count = players.len();
            return Err(Error::Usage(format!(
                "--{flag} has {given} values for {count} players; give one, or one for each"
            )));
        }
        fn own<T: Clone>(values: &[T], player: usize) -> Option<T> {
            values.get(player).or(values.first()).cloned()
        }
        let entrant = |(index, spec)| {
            let strength = Strength {
                simulations: own(&sims, index),
                exact: own(&exact, index).unwrap_or(Strength::default().exact),
                plies: None,
            };
            let minutes = own(&minutes, index).filter(|&it| it != 0.0);
            Entrant {
                spec,
                strength,
                minutes,
                elo: own(&elo, index).unwrap_or(0.0),
                directory: own(&dir, index),
            }
        };
        let entrants = players.into_iter().enumerate().map(entrant).collect();
        let (timeout, compute) = (Duration::from_secs(self.timeout), self.compute.into());
        Ok(ContestOptions {
            entrants,
            games,
            colours,
            size,
            openings,
            opening_moves,
            balanced,
            seed,
            parallel,
            timeout,
            out,
            compute,
        })
    }
}

#[derive(Args)]
pub struct LearnFlags {
    /// How long to go on [default: 60, or what a resumed run has left]
    #[arg(long, value_name = "M")]
    pub minutes: Option<f64>,
    /// Stop after this many games
    #[arg(long, value_name = "N")]
    pub games: Option<u64>,
    /// Go on with this run, with its own settings and its replay buffer
    #[arg(long, value_name = "RUN", conflicts_with = "RunSettings")]
    pub resume: Option<PathBuf>,
    /// Times to start again from the last round after a worker has died or hung
    #[arg(long, value_name = "N", default_value_t = 5)]
    pub restarts: u32,
    #[command(flatten)]
    pub compute: ComputeFlags,
    #[command(flatten)]
    pub workers: WorkerFlags,
    #[command(flatten)]
    pub settings: RunSettings,
}

#[derive(Args)]
#[command(next_help_heading = "Settings, which a resumed run keeps")]
pub struct RunSettings {
    /// A new or empty folder for the run [default: runs/othello-N]
    #[arg(short, long, value_name = "RUN")]
    pub out: Option<PathBuf>,
    /// The board's side
    #[arg(long, value_name = "4|6|8", default_value_t = Size::EIGHT)]
    size: Size,
    /// The kind of net [default: nnue, or resnet with --blocks or --channels]
    #[arg(long, value_name = "KIND", value_parser = one_of(NETS))]
    net: Option<Architecture>,
    /// A ResNet's residual blocks [default: 5]
    #[arg(long, value_name = "N")]
    blocks: Option<usize>,
    /// A ResNet's channels [default: 48]
    #[arg(long, value_name = "N")]
    channels: Option<usize>,
    /// Simulations for each move [default: 2, or 16 for a ResNet]
    #[arg(long, value_name = "N")]
    sims: Option<usize>,
    /// Solve positions with up to this many empty squares [default: 12, or 10 for a ResNet]
    #[arg(long, value_name = "EMPTIES")]
    exact: Option<u32>,
    /// Decides the first weights and the openings
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
}

impl RunSettings {
    pub fn settings(&self) -> Result<Settings, Error> {
        let Self { size, net, blocks, channels, sims, exact, seed, .. } = *self;
        let net = match (net, blocks.or(channels)) {
            (None | Some(Architecture::Nnue), None) => Architecture::Nnue,
            (Some(Architecture::Nnue), Some(_)) => {
                return Err(Error::Usage("--blocks and --channels are of --net resnet".into()));
            }
            _ => Architecture::Resnet(Shape {
                blocks: blocks.unwrap_or(Shape::USUAL.blocks),
                channels: channels.unwrap_or(Shape::USUAL.channels),
            }),
        };
        let usual = Settings::new(net);
        let (simulations, exact) =
            (sims.unwrap_or(usual.simulations), exact.unwrap_or(usual.exact));
        Ok(Settings { size, net, simulations, exact, seed })
    }
}

#[derive(Args)]
pub struct ComputeFlags {
    /// Where nets train and a ResNet plays. Othello has never run on a GPU
    #[arg(long, value_parser = device(), default_value = "cpu")]
    device: Device,
    /// Threads that compute [default: every physical core allowed, or a worker's share]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    /// The arithmetic of training and of a ResNet [default: bf16 where it is faster, else f32]
    #[arg(long, value_name = "NAME", value_parser = one_of(PRECISIONS))]
    precision: Option<Precision>,
    /// The most positions that a ResNet takes at once [default: 64, or 1,024 on a GPU]
    #[arg(short, long, value_name = "N")]
    batch_size: Option<usize>,
}

impl From<ComputeFlags> for Compute {
    fn from(ComputeFlags { device, threads, precision, batch_size }: ComputeFlags) -> Self {
        Self { device, threads, precision, batch: batch_size, ..Self::default() }
    }
}
