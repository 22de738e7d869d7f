//! Signs of life: counters that a rank raises while it is busy or waits, and that the others watch.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{MutexGuard, PoisonError};
use std::time::Instant;

use super::Shm;

/// A wait is shown as a count that grows with each showing, above this many bits for the rank.
const RANK_BITS: u32 = 16;

/// What this rank last saw of the others.
#[derive(Default)]
pub struct Seen {
    heartbeats: u64,
    last_beat: Option<Instant>,
    waits: Vec<u64>,
}

impl Shm {
    fn seen(&self) -> MutexGuard<'_, Seen> {
        self.seen.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// How often `ranks` have beaten, all together.
    pub(super) fn heartbeats(&self, ranks: impl Iterator<Item = usize>) -> u64 {
        ranks.map(|rank| self.segment.rank_state(rank).heartbeats.load(Relaxed)).sum()
    }

    pub(super) fn look_for_beats(&self) -> Option<Instant> {
        let mut seen = self.seen();
        let count = self.heartbeats(self.peers());
        if std::mem::replace(&mut seen.heartbeats, count) != count {
            seen.last_beat = Some(Instant::now());
        }
        seen.last_beat
    }

    pub(super) fn show_wait(&self, awaited: usize) {
        let shown = &self.segment.rank_state(self.rank).wait;
        let count = (shown.load(Relaxed) >> RANK_BITS) + 1;
        shown.store(count << RANK_BITS | awaited as u64, Relaxed);
    }

    pub(super) fn note_waits(&self) {
        let shown = (0..self.size).map(|rank| self.segment.rank_state(rank).wait.load(Relaxed));
        self.seen().waits = shown.collect();
    }

    /// Whom `rank` waits for. One that was stopped in a wait still shows it, but not anew.
    pub(super) fn wait_since_noted(&self, rank: usize) -> Option<usize> {
        let shown = self.segment.rank_state(rank).wait.load(Relaxed);
        (*self.seen().waits.get(rank)? != shown).then_some(shown as usize & ((1 << RANK_BITS) - 1))
    }
}
