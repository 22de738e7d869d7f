//! A net's latest evaluations. The eight images of a board share one entry.

use std::sync::{Mutex, MutexGuard, PoisonError};

use super::Evaluation;
use crate::rules::{Board, Symmetry, squares};

type Slot = Option<(Board, Evaluation)>;

pub struct Cache(Vec<Mutex<Slot>>);

impl Cache {
    /// `entries` is a power of two, from 2. Each takes 300 bytes.
    pub fn new(entries: usize) -> Self {
        Self((0..entries).map(|_| Mutex::default()).collect())
    }

    /// What the net has said of `board`, or of one of its images, if that is still known.
    pub fn recall(&self, board: Board) -> Option<Evaluation> {
        let (canonical, symmetry) = Symmetry::canonical(board);
        let known = (*self.slot(canonical)).filter(|it| it.0 == canonical);
        known.map(|it| turned_back(&it.1, board, symmetry))
    }

    pub(super) fn put(&self, canonical: Board, evaluation: Evaluation) {
        *self.slot(canonical) = Some((canonical, evaluation));
    }

    fn slot(&self, board: Board) -> MutexGuard<'_, Slot> {
        let slot = &self.0[(board.mixed() >> (64 - self.0.len().ilog2())) as usize];
        slot.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The evaluation of `board`, from that of its image under `symmetry`.
pub(super) fn turned_back(of_image: &Evaluation, board: Board, symmetry: Symmetry) -> Evaluation {
    let mut logits = [0.0; 64];
    for square in squares(board.moves()) {
        logits[square.index()] = of_image.logits[symmetry.square(square, board.size).index()];
    }
    Evaluation { logits, ..*of_image }
}
