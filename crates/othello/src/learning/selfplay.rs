//! Plays many games at once. Each thread keeps a batch of them in flight, and asks the server for
//! one board of each.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use super::Settings;
use super::episode::{Episode, Fixture};
use super::sample::Sample;
use crate::net::{Compute, Server};
use crate::rules::{Board, Solver};
use crate::{Result, Score};

const POLL: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Harvest {
    pub samples: Vec<Sample>,
    /// Of the first net of each fixture.
    pub score: Score,
}

pub struct SelfPlay<'a> {
    pub settings: &'a Settings,
    pub compute: &'a Compute,
    pub server: &'a Server,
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
        let threads = self.compute.threads();
        let in_flight = fixtures.len().div_ceil(threads).min(self.compute.batch());
        let (next, stop) = (AtomicUsize::new(0), AtomicBool::new(false));
        let take = || fixtures.get(next.fetch_add(1, Ordering::Relaxed)).cloned();
        let (mut rng, (alive, ended)) = (fastrand::Rng::with_seed(seed), mpsc::channel::<()>());
        thread::scope(|scope| {
            let spawn = |_| {
                let (rng, alive, stop) = (rng.fork(), alive.clone(), &stop);
                scope.spawn(move || {
                    let _alive = alive;
                    self.play_some(in_flight, take, stop, rng)
                        .inspect_err(|_| stop.store(true, Ordering::Relaxed))
                })
            };
            let players: Vec<_> = (0..threads).map(spawn).collect();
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
            }
            Ok(all)
        })
    }

    fn play_some(
        &self,
        in_flight: usize,
        take: impl Fn() -> Option<Fixture>,
        stop: &AtomicBool,
        mut rng: fastrand::Rng,
    ) -> Result<Harvest> {
        let (mut harvest, mut solver) = (Harvest::default(), Solver::default());
        let mut answered: Vec<Episode> = Vec::new();
        while !stop.load(Ordering::Relaxed) {
            let mut asking: Vec<(Episode, Board)> = Vec::with_capacity(in_flight);
            while asking.len() < in_flight && !stop.load(Ordering::Relaxed) {
                let Some(mut episode) = answered.pop().or_else(|| take().map(Episode::new)) else {
                    break;
                };
                match episode.question(self.settings, &mut solver, &mut rng) {
                    Some(board) => asking.push((episode, board)),
                    None => harvest.score.add(episode.finish(self.settings, &mut harvest.samples)),
                }
            }
            if asking.is_empty() {
                break;
            }
            asking.sort_by_key(|(episode, _)| Arc::as_ptr(episode.net()));
            for group in asking.chunk_by_mut(|a, b| Arc::ptr_eq(a.0.net(), b.0.net())) {
                let boards: Vec<_> = group.iter().map(|&(_, board)| board).collect();
                let evaluations = self.server.compute(group[0].0.net(), &boards)?;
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
