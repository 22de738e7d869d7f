//! All-reduce in shared memory, in one pass over the caller's buffer.
//!
//! The buffer goes by in rounds, each cut into a piece for every rank. A rank *stages* the others'
//! pieces in slots, *reduces* its own piece and writes the total back over the slots that it read,
//! and *collects* the others' totals from its slots. A round is small, so that its totals land on
//! lines that staging has just brought into the cache.

use std::ops::Range;
use std::slice;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::Shm;
use super::segment::SLOTS;
use super::wait::Step;
use crate::copy::copy;
use crate::error::Result;
use crate::transport::{Fold, Lane, Patience};

/// Bytes summed over all ranks at a time, which the first-level cache holds.
const BLOCK: usize = 4096;

impl Shm {
    /// Returns the bytes that it gave to other ranks.
    pub(super) fn reduce(
        &self,
        lane: Lane,
        data: &mut [u8],
        fold: Fold,
        patience: Patience,
    ) -> Result<usize> {
        let rounds = |rank| &self.segment.rank_state(rank).rounds[lane as usize];
        let (len, stride) = (data.len(), self.segment.piece() * self.size);
        let first = rounds(self.rank).staged.load(Relaxed);
        let end = first + len.div_ceil(stride) as u64;
        let piece = |round: u64, owner: usize| -> Range<usize> {
            let start = (round - first) as usize * stride;
            let width = (len - start).min(stride).div_ceil(self.size).next_multiple_of(64);
            (start + owner * width).min(len)..(start + (owner + 1) * width).min(len)
        };
        let slot = |sender, owner, round| {
            let start = self.segment.slot(lane, sender, owner, round);
            // SAFETY: a piece fits its slot. The slot is the sender's until it has counted the round
            // as staged, then the owner's until that has counted it as reduced, then the sender's
            // again. Each use below comes after reading the counter that hands it over.
            unsafe { slice::from_raw_parts_mut(start, piece(round, owner).len()) }
        };
        let wake_all = || self.peers().for_each(|peer| self.wake(lane, peer));

        let (mut staged, mut reduced, mut collected, mut sent) = (first, first, first, 0);
        let mut terms = Vec::with_capacity(self.size);
        self.drive(lane, patience, |awaited| {
            let before = staged + reduced + collected;
            if staged < end.min(collected + SLOTS) {
                for owner in self.peers() {
                    copy(&data[piece(staged, owner)], slot(self.rank, owner, staged));
                    sent += piece(staged, owner).len();
                }
                staged += 1;
                rounds(self.rank).staged.store(staged, Release);
                wake_all();
            }
            if reduced < staged {
                awaited.extend(self.peers().filter(|&p| rounds(p).staged.load(Acquire) <= reduced));
                if awaited.is_empty() {
                    terms.clear();
                    terms.extend(self.peers().map(|sender| slot(sender, self.rank, reduced)));
                    let own = &mut data[piece(reduced, self.rank)];
                    combine(own, self.rank, &mut terms, fold);
                    sent += own.len() * terms.len();
                    reduced += 1;
                    rounds(self.rank).reduced.store(reduced, Release);
                    wake_all();
                }
            }
            if collected < reduced {
                let late = awaited.len();
                awaited
                    .extend(self.peers().filter(|&p| rounds(p).reduced.load(Acquire) <= collected));
                if awaited.len() == late {
                    for owner in self.peers() {
                        copy(slot(self.rank, owner, collected), &mut data[piece(collected, owner)]);
                    }
                    collected += 1;
                }
            }
            match staged + reduced + collected {
                _ if collected == end => Step::Done,
                after if after == before => Step::Stuck,
                _ => Step::Moved,
            }
        })?;
        Ok(sent)
    }
}

/// Leaves in `own` and in each of `others` their total, with `own` as term number `rank`.
fn combine(own: &mut [u8], rank: usize, others: &mut [&mut [u8]], fold: Fold) {
    // Two terms take a single pass, so blocks would gain nothing.
    if let [other] = others {
        return if rank == 0 {
            fold.apply_to_both(own, other)
        } else {
            fold.apply_to_both(other, own)
        };
    }
    for start in (0..own.len()).step_by(BLOCK) {
        let block = start..own.len().min(start + BLOCK);
        let total = &mut own[block.clone()];
        let (before, after) = others.split_at_mut(rank);
        if let Some((partial, rest)) = before.split_first_mut() {
            let partial = &mut partial[block.clone()];
            rest.iter().for_each(|term| fold.apply(partial, &term[block.clone()]));
            fold.apply_to_both(partial, total);
        }
        // The slot of the last fold gets the total in the same pass.
        let mut done = 0;
        if let Some((last, rest)) = after.split_last_mut() {
            rest.iter().for_each(|term| fold.apply(total, &term[block.clone()]));
            fold.apply_to_both(total, &mut last[block.clone()]);
            done = others.len() - 1;
        }
        for (_, term) in others.iter_mut().enumerate().filter(|(index, _)| *index != done) {
            copy(total, &mut term[block.clone()]);
        }
    }
}
