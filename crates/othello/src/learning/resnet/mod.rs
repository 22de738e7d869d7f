//! A ResNet's games of self-play. A thread keeps a batch of them in flight, and asks the server for
//! one board of each.

mod episode;
mod sample;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use self::episode::Episode;
pub use self::sample::Batch;
use self::sample::Sample;
use super::recipe::Recipe;
use super::selfplay::{Fixture, Harvest, SelfPlay};
use crate::Result;
use crate::alpha_beta::Searcher;
use crate::resnet::{Cache, Resnet, Server};
use crate::rules::Board;

pub const RECIPE: Recipe = Recipe {
    sample_bytes: size_of::<Sample>(),
    batch: 256,
    // Batch norm takes its statistics from a worker's own samples.
    least_share: 32,
    reuse: 3,
    peak_rate: 3e-3,
    rate_steps: 2000.0,
    weight_decay: 0.05,
    // It grows more and more slowly, as KataGo's does.
    window: |seen| {
        let growth = ((seen / 20_000.0).powf(0.75) - 1.0) / 0.75;
        (20_000.0 * (1.0 + 0.4 * growth.max(0.0))).min(2_000_000.0)
    },
    longest_opening: 8,
    games_per_thread: 384,
};

/// A search comes back to the boards of the last few moves.
const CACHE_ENTRIES_PER_GAME: usize = 512;
const MAX_CACHE_ENTRIES: usize = 1 << 16;

pub fn play(
    play: &SelfPlay<'_>,
    server: &Server,
    nets: [&Arc<Resnet>; 2],
    fixtures: &[Fixture],
    stop: &AtomicBool,
    mut rng: fastrand::Rng,
) -> Result<Harvest> {
    let (mut harvest, mut solver) = (Harvest::default(), Searcher::solver());
    let in_flight = fixtures.len().min(play.compute.batch());
    let entries = (in_flight * CACHE_ENTRIES_PER_GAME).min(MAX_CACHE_ENTRIES);
    let caches = [entries.next_power_of_two(); 2].map(Cache::new);
    let mut unplayed = fixtures.iter().map(|&it| Episode::new(it, play.purpose));
    let mut answered: Vec<Episode> = Vec::new();
    while !stop.load(Ordering::Relaxed) {
        let mut asking: Vec<(Episode, Board)> = Vec::with_capacity(in_flight);
        while asking.len() < in_flight && !stop.load(Ordering::Relaxed) {
            let Some(mut episode) = answered.pop().or_else(|| unplayed.next()) else {
                break;
            };
            match episode.question(play.settings, &caches, &mut solver, &mut rng) {
                Some(board) => asking.push((episode, board)),
                None => {
                    let (samples, lead) = episode.finish(play.settings);
                    harvest.samples.extend(bytemuck::cast_slice(&samples));
                    harvest.score.add(lead);
                }
            }
        }
        if asking.is_empty() {
            break;
        }
        asking.sort_by_key(|(episode, _)| episode.net_index());
        for group in asking.chunk_by_mut(|a, b| a.0.net_index() == b.0.net_index()) {
            let boards: Vec<_> = group.iter().map(|&(_, board)| board).collect();
            let index = group[0].0.net_index();
            let evaluations = server.compute_apart(nets[index], &boards, &caches[index])?;
            group.iter_mut().zip(&evaluations).for_each(|((episode, _), it)| episode.answer(it));
            harvest.evaluations += boards.len() as u64;
        }
        answered.extend(asking.into_iter().map(|(episode, _)| episode));
    }
    Ok(harvest)
}
