//! What all kernels have in common: scratch memory, and dividing work into tasks.

use std::ops::{Range, RangeInclusive};

use crate::Address;
use crate::simd::MAX_LANES;
use crate::threads::{Pool, Worker};

/// A prepared kernel.
pub(crate) trait Work: Send + Sync {
    fn scratch(&self) -> Scratch {
        Scratch::default()
    }

    /// # Safety
    /// As for [`Cpu::run`](crate::Cpu::run), and `context` has the [`scratch`](Self::scratch).
    unsafe fn run(&self, context: &mut Context<'_>);
}

/// Sizes of scratch memory, in 4-byte words. Its contents do not outlast a kernel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Scratch {
    pub shared: usize,
    pub per_thread: usize,
}

impl Scratch {
    /// Sets aside memory that all threads see.
    pub fn shared(&mut self, words: usize) -> SharedRegion {
        SharedRegion(Self::grow(&mut self.shared, words))
    }

    /// Sets aside memory of which each thread has its own.
    pub fn per_thread(&mut self, words: usize) -> ThreadRegion {
        ThreadRegion(Self::grow(&mut self.per_thread, words))
    }

    pub fn max(self, other: Self) -> Self {
        Self {
            shared: self.shared.max(other.shared),
            per_thread: self.per_thread.max(other.per_thread),
        }
    }

    /// A region starts on a cache line, and has one to spare for stores of whole vectors.
    fn grow(size: &mut usize, words: usize) -> usize {
        std::mem::replace(size, *size + words.next_multiple_of(MAX_LANES) + MAX_LANES)
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct SharedRegion(usize);

#[derive(Clone, Copy, Debug)]
pub(crate) struct ThreadRegion(usize);

/// The threads and the scratch memory that a kernel runs with.
pub(crate) struct Context<'a> {
    pub pool: &'a mut Pool,
    pub memory: Address,
    pub sizes: Scratch,
}

/// The scratch memory of one thread.
#[derive(Clone, Copy)]
pub(crate) struct ThreadMemory(*mut f32);

impl ThreadMemory {
    #[inline(always)]
    pub fn at(self, region: ThreadRegion) -> *mut f32 {
        self.0.wrapping_add(region.0)
    }
}

/// What one task runs with.
pub(crate) struct Task<'a> {
    pub index: usize,
    pub worker: &'a mut Worker,
    shared: Address,
    pub thread_memory: ThreadMemory,
}

impl Context<'_> {
    pub fn shared(&self, region: SharedRegion) -> *mut f32 {
        self.memory.floats().wrapping_add(region.0)
    }

    /// Runs `tasks` tasks, in any order and on any threads.
    pub fn parallel(&mut self, tasks: usize, body: impl Fn(&mut Task<'_>) + Sync) {
        let (shared, sizes) = (self.memory, self.sizes);
        self.pool.run(tasks, &|index, worker| {
            let own = shared.floats().wrapping_add(sizes.shared + worker.index * sizes.per_thread);
            body(&mut Task { index, worker, shared, thread_memory: ThreadMemory(own) });
        });
    }
}

impl Task<'_> {
    #[inline(always)]
    pub fn shared(&self, region: SharedRegion) -> *mut f32 {
        self.shared.floats().wrapping_add(region.0)
    }

    #[inline(always)]
    pub fn own(&self, region: ThreadRegion) -> *mut f32 {
        self.thread_memory.at(region)
    }
}

/// `0..total` in nearly equal parts, cut at multiples of a unit.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Split {
    pub total: usize,
    pub parts: usize,
    unit: usize,
}

impl Split {
    /// About `parts` parts: at least one, and none empty unless `total` is zero.
    pub fn new(total: usize, unit: usize, parts: usize) -> Self {
        Self { total, unit, parts: parts.min(total.div_ceil(unit)).max(1) }
    }

    /// The fewest parts that have at most `largest` items, or one unit if that is more.
    pub fn at_most(total: usize, unit: usize, largest: usize) -> Self {
        Self::new(total, unit, total.div_ceil(unit).div_ceil((largest / unit).max(1)))
    }

    #[inline]
    pub fn part(&self, index: usize) -> Range<usize> {
        let cut = |index: usize| {
            self.total.min(self.total.div_ceil(self.unit) * index / self.parts * self.unit)
        };
        cut(index)..cut(index + 1)
    }

    pub fn iter(self) -> impl Iterator<Item = Range<usize>> {
        (0..self.parts).map(move |index| self.part(index))
    }

    /// No part is longer than this.
    pub fn longest(&self) -> usize {
        self.total.min(self.total.div_ceil(self.unit).div_ceil(self.parts) * self.unit)
    }
}

/// `range` in pieces of `size`, of which the last may be shorter.
#[inline(always)]
pub(crate) fn chunks(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    let mut start = range.start;
    std::iter::from_fn(move || {
        let chunk = start..range.end.min(start + size);
        start += size;
        (!chunk.is_empty()).then_some(chunk)
    })
}

/// How many tasks to make of work that takes one core about `cycles`. More tasks even out
/// threads of unequal speed, but each must outweigh the cost of handing it out.
pub(crate) fn task_count(cycles: usize, threads: usize) -> usize {
    const SMALLEST_TASK: usize = 20_000;
    const MOST_PER_THREAD: usize = 24;
    let tasks = (cycles / SMALLEST_TASK).clamp(1, MOST_PER_THREAD * threads);
    if tasks > threads { tasks - tasks % threads } else { tasks }
}

/// How long so many equal `tasks` take, where one takes 1. Threads run unevenly, above all on cores of unlike
/// speed, so the job ends with part of a task for which the others wait. That part grows with their number.
pub(crate) fn job_time(tasks: usize, threads: usize) -> f64 {
    tasks.div_ceil(threads) as f64 + (threads - 1) as f64 / (2 * threads + 2) as f64
}

/// Into how many parts to cut each of some equal `pieces` of work, so that the threads end soonest. With
/// 72 tasks, 64 threads take as long as with 128. Each part also costs `overhead`, as a share of a piece.
pub(crate) fn balanced_parts(
    choices: RangeInclusive<usize>,
    pieces: usize,
    threads: usize,
    overhead: f64,
) -> usize {
    let time = |parts: usize| job_time(parts * pieces, threads) * (1.0 / parts as f64 + overhead);
    let fewest = *choices.start();
    // The last round of tasks is full for one of any `threads` numbers in a row.
    let choices = choices.take(threads);
    // More parts can take more memory, which a gain of a few percent is not worth.
    choices.fold(fewest, |best, parts| if time(parts) < 0.95 * time(best) { parts } else { best })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_are_added_only_where_they_fill_idle_threads() {
        assert_eq!(balanced_parts(6..=100, 12, 64, 0.01), 16);
        assert_eq!(balanced_parts(6..=100, 12, 1, 0.01), 6);
        assert_eq!(balanced_parts(1..=16, 192, 64, 0.075), 1);
        assert_eq!(balanced_parts(6..=100, 12, 2, 0.01), 6);
        assert_eq!(balanced_parts(1..=16, 3, 2, 0.1), 2);
        assert_eq!(balanced_parts(1..=4, 1, 64, 0.1), 4);
        assert_eq!(balanced_parts(1..=16, 3, 2, 1.0), 1);
    }
}
