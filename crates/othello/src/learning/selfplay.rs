//! Plays many games at once, with nets of either kind.
//!
//! Threads share no games, batches or tables, so their timing cannot change a move.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use super::{Settings, nnue, resnet};
use crate::compute::Compute;
use crate::model::Model;
use crate::resnet::Server;
use crate::rules::{Colour, Position};
use crate::{Result, Score};

const POLL: Duration = Duration::from_millis(100);

/// Why games are played.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// To learn from. The first net plays itself, and explores.
    Practice,
    /// To compare two nets, and to learn from.
    Trial,
    /// To compare two nets that neither search nor solve.
    Playoff,
    /// To compare two nets.
    Rating,
}

/// A game to be played.
#[derive(Clone, Copy)]
pub struct Fixture {
    pub start: Position,
    /// The first net's colour.
    pub first: Colour,
}

#[derive(Default)]
pub struct Harvest {
    /// As they lie in the replay buffer.
    pub samples: Vec<u8>,
    /// Of the first net.
    pub score: Score,
    /// The boards that a net was run on.
    pub evaluations: u64,
}

#[derive(Clone, Copy)]
pub struct SelfPlay<'a> {
    pub settings: &'a Settings,
    pub compute: &'a Compute,
    /// Runs ResNets.
    pub server: Option<&'a Server>,
    pub nets: [&'a Model; 2],
    pub purpose: Purpose,
}

impl SelfPlay<'_> {
    /// Plays `fixtures`. Meanwhile it tells `watch` whether it is still busy, until that returns false
    /// or fails. It then gives the games that have finished.
    pub fn play(
        &self,
        fixtures: &[Fixture],
        seed: u64,
        mut watch: impl FnMut(bool) -> Result<bool>,
    ) -> Result<Harvest> {
        let shares = fixtures.chunks(fixtures.len().div_ceil(self.compute.threads()).max(1));
        let stop = AtomicBool::new(false);
        let (mut rng, (alive, ended)) = (fastrand::Rng::with_seed(seed), mpsc::channel::<()>());
        thread::scope(|scope| {
            let spawn = |share| {
                let (rng, alive, stop) = (rng.fork(), alive.clone(), &stop);
                scope.spawn(move || {
                    let _alive = alive;
                    self.play_some(share, stop, rng)
                        .inspect_err(|_| stop.store(true, Ordering::Relaxed))
                })
            };
            let players: Vec<_> = shares.map(spawn).collect();
            drop(alive);
            let watched = loop {
                match watch(ended.recv_timeout(POLL) == Err(mpsc::RecvTimeoutError::Timeout)) {
                    Ok(true) => {}
                    other => break other,
                }
            };
            stop.store(true, Ordering::Relaxed);
            watched?;
            let mut all = Harvest::default();
            for player in players {
                let own = player.join().expect("self-play does not panic")?;
                if matches!(self.purpose, Purpose::Practice | Purpose::Trial) {
                    all.samples.extend(own.samples);
                }
                all.score += own.score;
                all.evaluations += own.evaluations;
            }
            Ok(all)
        })
    }

    fn play_some(
        &self,
        fixtures: &[Fixture],
        stop: &AtomicBool,
        rng: fastrand::Rng,
    ) -> Result<Harvest> {
        match (self.nets, self.server) {
            ([Model::Nnue(a), Model::Nnue(b)], _) => {
                Ok(nnue::play(self, [a, b], fixtures, stop, rng))
            }
            ([Model::Resnet(a), Model::Resnet(b)], Some(server)) => {
                resnet::play(self, server, [a, b], fixtures, stop, rng)
            }
            _ => unreachable!("a run's nets are all of the kind that its settings give"),
        }
    }
}
