//! Othello, learnt by self-play on shardwise's public library.
//!
//! This is the inside of the `shardwise othello` commands. Its items are no stable interface.

mod alpha_beta;
mod clock;
mod compute;
mod contest;
mod error;
mod files;
mod formats;
#[doc(hidden)]
pub mod fuzzing;
mod learning;
mod library;
mod mcts;
mod model;
mod nnue;
mod observer;
mod openings;
mod pages;
mod players;
mod protocols;
mod rating;
mod resnet;
mod rules;
mod serve;
mod simd;
mod thinker;

use library::{Error, Result};

pub use compute::Compute;
pub use contest::{
    Colours, ContestOptions, Entrant, LeagueResult, MatchResult, Rating, Standings, contest,
};
pub use files::{Games, Replayed, Solutions, Solved, replay, solve};
pub use learning::{Gain, Origin, Rated, Round, Settings, Summary, TrainOptions, train};
pub use model::Architecture;
pub use observer::{Event, Observer};
pub use players::Spec;
pub use protocols::{EngineOptions, gtp, nboard};
pub use rating::{Elo, Score};
pub use resnet::Shape;
pub use rules::Size;
pub use serve::{ServeOptions, Site};
pub use thinker::Strength;
