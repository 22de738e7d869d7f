//! Lays buffers out in one arena, so that those never in use together share memory.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use crate::ALIGNMENT;

/// Smaller buffers get a region of their own. A vector per channel that waits for the backward
/// pass would otherwise split a gap that an image could fill.
const SMALL: usize = 32 << 10;

/// A buffer's size, and the first and last steps that touch it.
#[derive(Clone, Copy, Debug)]
pub struct Lifetime {
    /// Its size.
    pub bytes: usize,
    /// The first step.
    pub first: usize,
    /// The last step.
    pub last: usize,
}

/// A way to find the offset of each buffer, and the size of the arena.
pub(crate) type LayOut = fn(&[Option<Lifetime>]) -> (Vec<usize>, usize);

/// The offset of each buffer, and the size of the arena. Buffers take their places in the order of time, so a
/// step often writes where an earlier one has just read.
pub fn lay_out(lifetimes: &[Option<Lifetime>]) -> (Vec<usize>, usize) {
    let mut offsets = vec![0; lifetimes.len()];
    let mut end = 0;
    for small in [true, false] {
        let mut events = Vec::new();
        for (id, lifetime) in lifetimes.iter().enumerate() {
            if let Some(Lifetime { bytes, first, last }) =
                lifetime.filter(|it| (it.bytes < SMALL) == small)
            {
                let bytes = bytes.next_multiple_of(ALIGNMENT);
                events.extend([(first, false, id, bytes), (last, true, id, bytes)]);
            }
        }
        // A step takes its buffers before it frees any.
        events.sort_unstable();
        let mut heap = Heap { gaps: BTreeMap::new(), end };
        for (_, is_free, id, bytes) in events {
            if is_free {
                heap.free(offsets[id], bytes);
            } else {
                offsets[id] = heap.take(bytes);
            }
        }
        end = heap.end;
    }
    (offsets, end)
}

/// As [`lay_out`], or with fewer gaps where that is possible: the largest buffers come first, each at the lowest
/// offset that is free for all its life. That is "greedy by size" in Pisarchyk and Lee, "Efficient Memory Management
/// for Deep Neural Net Inference" (2020).
pub(crate) fn lay_out_by_size(lifetimes: &[Option<Lifetime>]) -> (Vec<usize>, usize) {
    /// The time grows with the square of their number.
    const MOST_BUFFERS: usize = 10_000;
    let by_time = lay_out(lifetimes);
    let mut buffers: Vec<_> =
        lifetimes.iter().enumerate().filter_map(|(id, it)| Some((id, (*it)?))).collect();
    if buffers.len() > MOST_BUFFERS {
        return by_time;
    }
    buffers.sort_by_key(|(_, it)| (Reverse(it.bytes), Reverse(it.last - it.first)));
    let (mut offsets, mut end) = (vec![0; lifetimes.len()], 0);
    // By rising offset.
    let mut placed = Vec::<(usize, Lifetime)>::new();
    for (id, own) in buffers {
        let (bytes, mut start) = (own.bytes.next_multiple_of(ALIGNMENT), 0);
        for (offset, other) in
            placed.iter().filter(|(_, it)| it.first <= own.last && own.first <= it.last)
        {
            if start + bytes <= *offset {
                break;
            }
            start = start.max(offset + other.bytes);
        }
        placed
            .insert(placed.partition_point(|it| it.0 < start), (start, Lifetime { bytes, ..own }));
        (offsets[id], end) = (start, end.max(start + bytes));
    }
    if end < by_time.1 { (offsets, end) } else { by_time }
}

struct Heap {
    /// The size of the gap at each offset.
    gaps: BTreeMap<usize, usize>,
    end: usize,
}

impl Heap {
    /// Takes from the tightest gap that fits, or else grows the heap.
    fn take(&mut self, bytes: usize) -> usize {
        let gaps = || self.gaps.iter().map(|(&start, &size)| (start, size));
        let tightest = gaps().filter(|gap| gap.1 >= bytes).min_by_key(|gap| gap.1);
        let at_end = || gaps().next_back().filter(|(start, size)| start + size == self.end);
        let (start, size) = tightest.or_else(at_end).unwrap_or((self.end, 0));
        self.gaps.remove(&start);
        if size > bytes {
            self.gaps.insert(start + bytes, size - bytes);
        }
        self.end = self.end.max(start + bytes);
        start
    }

    fn free(&mut self, mut start: usize, mut bytes: usize) {
        bytes += self.gaps.remove(&(start + bytes)).unwrap_or(0);
        if let Some((&before, &size)) = self.gaps.range(..start).next_back()
            && before + size == start
        {
            (start, bytes) = (before, size + bytes);
        }
        self.gaps.insert(start, bytes);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buffers_in_use_together_never_overlap() {
        let mut state = 1u64;
        let mut below = |limit: usize| {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            (state >> 33) as usize % limit
        };
        let mut buffer = |_| {
            let first = below(200);
            Some(Lifetime { bytes: 1 + below(3 * SMALL), first, last: first + below(30) })
        };
        let lifetimes: Vec<_> = (0..400).map(&mut buffer).collect();
        let [by_time, by_size] = [lay_out, lay_out_by_size].map(|it| it(&lifetimes));
        assert!(by_size.1 < by_time.1);
        [by_time, by_size].into_iter().for_each(|it| check_apart(&lifetimes, it));
    }

    fn check_apart(lifetimes: &[Option<Lifetime>], (offsets, size): (Vec<usize>, usize)) {
        let placed: Vec<_> = lifetimes.iter().flatten().zip(offsets).collect();
        for (i, &(a, at)) in placed.iter().enumerate() {
            assert!(at % ALIGNMENT == 0 && at + a.bytes <= size);
            for &(b, other) in &placed[..i] {
                let apart_in_time = a.last < b.first || b.last < a.first;
                assert!(apart_in_time || at + a.bytes <= other || other + b.bytes <= at);
            }
        }
    }

    #[test]
    fn a_chain_needs_two_buffers() {
        let link = |step| Some(Lifetime { bytes: SMALL, first: step, last: step + 1 });
        assert_eq!(lay_out(&(0..50).map(link).collect::<Vec<_>>()).1, 2 * SMALL);
    }
}
