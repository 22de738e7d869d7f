//! A net's latest evaluations. The eight images of a board share one entry.

use std::sync::{Mutex, MutexGuard, PoisonError};

use super::Evaluation;
use crate::rules::Board;

/// 19 MB, which holds what the games in flight will come back to.
const INDEX_BITS: u32 = 16;

type Slot = Option<(Board, Evaluation)>;

pub struct Cache(Vec<Mutex<Slot>>);

impl Cache {
    pub fn new() -> Self {
        Self((0..1 << INDEX_BITS).map(|_| Mutex::default()).collect())
    }

    pub fn get(&self, canonical: Board) -> Option<Evaluation> {
        self.slot(canonical).as_ref().filter(|it| it.0 == canonical).map(|it| it.1)
    }

    pub fn put(&self, canonical: Board, evaluation: Evaluation) {
        *self.slot(canonical) = Some((canonical, evaluation));
    }

    fn slot(&self, board: Board) -> MutexGuard<'_, Slot> {
        let slot = &self.0[(board.mixed() >> (64 - INDEX_BITS)) as usize];
        slot.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
