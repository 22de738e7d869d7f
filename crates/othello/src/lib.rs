//! Othello, learnt by self-play on shardwise's public library.
//!
//! This is the inside of the `shardwise othello` commands. Its items are no stable interface.

mod contest;
mod error;
mod files;
mod formats;
#[doc(hidden)]
pub mod fuzzing;
mod learning;
mod library;
mod net;
mod observer;
mod players;
mod protocols;
mod rating;
mod rules;
mod search;
mod serve;

use library::{Error, Result};

pub use contest::{
    Colours, ContestOptions, Entrant, LeagueResult, MatchResult, Rating, Standings, contest,
};
pub use files::{Games, Replayed, Solutions, Solved, replay, solve};
pub use learning::{Gain, Origin, Round, Settings, Summary, TrainOptions, train};
pub use net::{Compute, Shape};
pub use observer::{Event, Observer};
pub use players::Spec;
pub use protocols::{EngineOptions, gtp, nboard};
pub use rating::{Elo, Score};
pub use rules::Size;
pub use search::Strength;
pub use serve::{ServeOptions, Site};
