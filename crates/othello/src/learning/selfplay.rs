//! Plays many games at once. Each thread keeps a batch of them in flight, and asks the server for
//! one board of each.
//!
//! Threads share no games, batches or caches, so their timing cannot change a move.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use super::Settings;
use super::episode::{Episode, Fixture};
use super::sample::Sample;
use crate::net::{Cache, Compute, Server};
use crate::rules::{Board, Solver};
use crate::{Result, Score};

const POLL: Duration = Duration::from_millis(100);
/// A search comes back to the boards of the last few moves.
const CACHE_ENTRIES_PER_GAME: usize = 512;
const MAX_CACHE_ENTRIES: usize = 1 << 16;

#[derive(Default)]
pub struct Harvest {
    pub samples: Vec<Sample>,
    /// Of the first net, in the fixtures that are not rated.
    pub score: Score,
    /// Of the first net, in the others.
    pub rated: Score,
}

pub struct SelfPlay<'a> {
    pub settings: &'a Settings,
    pub compute: &'a Compute,
    pub server: &'a Server,
}

impl SelfPlay<'_> {
    /// Plays `fixtures`, which all have the same nets. Meanwhile it tells `watch` whether it is still
    /// busy, until that returns false or fails. It then gives the games that have finished.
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
                all.samples.extend(own.samples);
                all.score += own.score;
                all.rated += own.rated;
            }
            Ok(all)
        })
    }

    fn play_some(
        &self,
        fixtures: &[Fixture],
        stop: &AtomicBool,
        mut rng: fastrand::Rng,
    ) -> Result<Harvest> {
        let (mut harvest, mut solver) = (Harvest::default(), Solver::default());
        let in_flight = fixtures.len().min(self.compute.batch());
        let entries = (in_flight * CACHE_ENTRIES_PER_GAME).min(MAX_CACHE_ENTRIES);
        let caches = [entries.next_power_of_two(); 2].map(Cache::new);
        let mut unplayed = fixtures.iter().cloned().map(Episode::new);
        let mut answered: Vec<Episode> = Vec::new();
        while !stop.load(Ordering::Relaxed) {
            let mut asking: Vec<(Episode, Board)> = Vec::with_capacity(in_flight);
            while asking.len() < in_flight && !stop.load(Ordering::Relaxed) {
                let Some(mut episode) = answered.pop().or_else(|| unplayed.next()) else {
                    break;
                };
                match episode.question(self.settings, &caches, &mut solver, &mut rng) {
                    Some(board) => asking.push((episode, board)),
                    None => {
                        let Harvest { samples, score, rated } = &mut harvest;
                        let score = if episode.is_rated() { rated } else { score };
                        score.add(episode.finish(self.settings, samples));
                    }
                }
            }
            if asking.is_empty() {
                break;
            }
            asking.sort_by_key(|(episode, _)| episode.net_index());
            for group in asking.chunk_by_mut(|a, b| a.0.net_index() == b.0.net_index()) {
                let boards: Vec<_> = group.iter().map(|&(_, board)| board).collect();
                let (net, cache) = (group[0].0.net(), &caches[group[0].0.net_index()]);
                let evaluations = self.server.compute_apart(net, &boards, cache)?;
                group
                    .iter_mut()
                    .zip(&evaluations)
                    .for_each(|((episode, _), it)| episode.answer(it));
            }
            answered.extend(asking.into_iter().map(|(episode, _)| episode));
        }
        Ok(harvest)
    }
}
