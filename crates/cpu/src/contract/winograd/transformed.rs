//! Transformed tiles in scratch memory.

use crate::simd::{MAX_LANES, Simd};

/// Rows of `[point][word]`: one for each tile, or for each pair of tiles.
#[derive(Clone, Copy)]
pub(super) struct Transformed {
    first: *mut f32,
    /// Words from point to point, and from row to row.
    pub point: usize,
    pub pitch: usize,
}

impl Transformed {
    pub fn new(first: *mut f32, side: usize, words: usize) -> Self {
        Self { first, point: words.next_multiple_of(MAX_LANES), pitch: Self::pitch(side, words) }
    }

    /// An odd number of cache lines, so that one point of many rows uses every cache set.
    pub fn pitch(side: usize, words: usize) -> usize {
        side * side * words.next_multiple_of(MAX_LANES) + MAX_LANES
    }

    #[inline(always)]
    pub fn at(&self, row: usize, point: usize, word: usize) -> *mut f32 {
        self.first.wrapping_add(row * self.pitch + point * self.point + word)
    }
}

/// How one of a run of vectors is stored, so that neighbours in the run become pairs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Pairing {
    /// As it is: for good, or to wait for its partner.
    Plain,
    /// Together with the one that waits there.
    Second,
    /// Together with zeros, as the last of an odd number.
    Alone,
}

impl Pairing {
    /// The row and the pairing of item `index` of `count`.
    #[inline(always)]
    pub fn of(index: usize, count: usize, pairs: bool) -> (usize, Self) {
        match index % 2 {
            _ if !pairs => (index, Self::Plain),
            1 => (index / 2, Self::Second),
            _ => (index / 2, if index + 1 == count { Self::Alone } else { Self::Plain }),
        }
    }

    /// # Safety
    /// `to` has room for a vector.
    #[inline(always)]
    pub unsafe fn store<S: Simd>(self, s: S, to: *mut f32, v: S::Vector) {
        // SAFETY: only one vector at `to` is read and written.
        unsafe {
            let v = match self {
                Self::Second if const { S::HAS_PAIRS } => s.zip_pairs(s.load(to, S::LANES), v),
                Self::Alone if const { S::HAS_PAIRS } => s.zip_pairs(v, s.zero()),
                _ => v,
            };
            s.store(to, v, S::LANES);
        }
    }
}
