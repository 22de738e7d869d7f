//! How a long job tells its caller what happens.

use std::path::Path;

use crate::{Round, Score, Settings};

/// Something that has happened.
#[derive(Clone, Copy, Debug)]
pub enum Event<'a> {
    /// A run is about to play its next round.
    Started {
        /// Its folder.
        run: &'a Path,
        /// Its settings.
        settings: &'a Settings,
        /// The device, in words.
        device: &'a str,
        /// What it has done before.
        done: &'a Round,
    },
    /// Something that the user should know.
    Notice(&'a str),
    /// A round has been saved.
    Round(&'a Round),
    /// A game of a match or a league has ended.
    Game {
        /// The games that have ended.
        played: usize,
        /// All games.
        total: usize,
        /// The two players.
        names: [&'a str; 2],
        /// The first one's score against the second so far.
        score: Score,
    },
}

/// Follows a job. `()` ignores it.
pub trait Observer {
    /// Is told of each event.
    fn observe(&mut self, _event: Event<'_>) {}

    /// Is asked several times a second.
    fn should_stop(&mut self) -> bool {
        false
    }
}

impl Observer for () {}
