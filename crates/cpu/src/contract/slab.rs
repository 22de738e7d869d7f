//! The part of a sum over channels whose weights are packed at one time.

use std::ops::Range;

use super::band::{Band, Words};
use super::panels::Panels;
use super::weights::Weights;
use crate::simd::Simd;
use crate::work::Split;

/// The whole window, or part of one row of it, so that it is a regular list of runs in the band.
pub(super) struct Slab {
    pub down: Range<usize>,
    pub across: Range<usize>,
    pub channels: Range<usize>,
    pub runs: Vec<u32>,
    pub run_length: usize,
}

impl Slab {
    pub fn depth(&self) -> usize {
        self.runs.len() * self.run_length
    }

    /// Its positions in the window, in the order of the sum.
    pub fn positions(&self) -> impl Iterator<Item = [usize; 2]> + '_ {
        self.down.clone().flat_map(|i| self.across.clone().map(move |j| [i, j]))
    }

    /// Packs its weights for `columns`.
    ///
    /// # Safety
    /// As for [`Weights::pack`].
    pub unsafe fn pack<S: Simd>(
        &self,
        s: S,
        weights: &Weights,
        columns: Range<usize>,
        pairs: bool,
        to: Panels,
    ) {
        let part = [&self.down, &self.across, &self.channels].map(Range::clone);
        let words = self.depth() / (self.down.len() * self.across.len()).max(1);
        // SAFETY: the slab's taps and channels are some of the weights', and the panels have its depth.
        unsafe { weights.pack(s, part, words, columns, pairs, to) }
    }
}

/// Cuts the sum over a window of `words` to a pixel into slabs of at most about `limit` words.
pub(super) fn slabs(band: &Band, words: usize, limit: usize) -> Vec<Slab> {
    let (height, width, all) = (band.down.kernel, band.across.kernel, band.images.channels);
    let per_word = 1 + usize::from(band.words == Words::ChannelPairs);
    let slab = |down: Range<usize>, across: Range<usize>, channels: Range<usize>| {
        let first = channels.start / per_word;
        let end = if channels.end == all { words } else { channels.end / per_word };
        let taps = band.touching_taps().min(across.len());
        let starts = down.clone().flat_map(|i| {
            across.clone().step_by(taps.max(1)).map(move |j| band.tap_offset(i, j) + first)
        });
        Slab {
            runs: starts.map(|at| u32::try_from(at).expect("a window is under 16 GB")).collect(),
            run_length: taps * (end - first),
            down,
            across,
            channels,
        }
    };
    if height * width * words <= limit {
        return vec![slab(0..height, 0..width, 0..all)];
    }
    let mut slabs = Vec::new();
    for i in 0..height {
        for across in Split::at_most(width, 1, limit / words).iter() {
            let parts = Split::at_most(all, 32, limit * per_word).iter();
            slabs.extend(parts.map(|channels| slab(i..i + 1, across.clone(), channels)));
        }
    }
    slabs
}
