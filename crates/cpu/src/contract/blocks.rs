//! A weight's gradient in blocks, each of which one task sums in its cache.
//!
//! Where there are too few blocks to go round, several tasks share each, and take a part of the
//! pixels. Their sums are then added in order.

use std::ops::Range;

use shardwise_graph::fused::Stage;

use super::row_tiles::{RowRun, RowTile, for_row_tiles};
use super::tile::group_width;
use crate::Tensor;
use crate::epilogue::{Epilogue, Sink, TILE_ROWS, Values};
use crate::simd::Simd;
use crate::work::{Context, Scratch, SharedRegion, Split, Task, ThreadRegion};

/// How a result of `[batch][tap][channel][column]` is cut, and its sum.
#[derive(Clone, Copy, Debug)]
pub(super) struct Cuts {
    pub batches: usize,
    /// The positions in the window.
    pub taps: usize,
    pub channels: Split,
    pub columns: Split,
    pub shares: Split,
}

impl Cuts {
    pub fn blocks(&self) -> usize {
        self.batches * self.channels.parts * self.columns.parts
    }
}

/// Some channels and columns of all taps. Its sums lie as `[tap][channel][column]`.
pub(super) struct Block {
    pub batch: usize,
    pub channels: Range<usize>,
    pub columns: Range<usize>,
    /// The pitch of its sums.
    pub width: usize,
    /// Its first group in the epilogue.
    group: usize,
}

pub(super) struct Blocks {
    pub cuts: Cuts,
    panel_width: usize,
    block_size: usize,
    /// The tasks that add up each shared block.
    finishers: usize,
    own_sums: ThreadRegion,
    shared_sums: SharedRegion,
    epilogue: Epilogue,
}

impl Blocks {
    /// Unless it `keeps_sums`, a task that shares nothing has room for one tile only.
    pub fn new(
        cuts: Cuts,
        panel_width: usize,
        keeps_sums: bool,
        stages: &[Stage<Tensor>],
        threads: usize,
        scratch: &mut Scratch,
    ) -> Self {
        let Cuts { batches, taps, channels, columns, shares } = cuts;
        let block_size = (taps * channels.longest()).next_multiple_of(TILE_ROWS)
            * columns.longest().next_multiple_of(panel_width);
        let shared = shares.parts > 1;
        let finishers = if shared { (2 * threads).div_ceil(cuts.blocks()) } else { 1 };
        Self {
            own_sums: scratch.per_thread(if keeps_sums && !shared {
                block_size
            } else {
                TILE_ROWS * group_width(panel_width)
            }),
            shared_sums: scratch.shared(if shared {
                cuts.blocks() * shares.parts * block_size
            } else {
                0
            }),
            epilogue: Epilogue::new(
                stages,
                columns.total,
                batches * channels.parts * finishers,
                scratch,
            ),
            cuts,
            panel_width,
            block_size,
            finishers,
        }
    }

    /// Has `sum` called for each share of each block. It leaves its result in [`sums`](Self::sums),
    /// and passes that on itself if nobody shares the block.
    ///
    /// # Safety
    /// As for [`Work::run`](crate::work::Work::run), like every `unsafe fn` here.
    pub unsafe fn run<S: Simd>(
        &self,
        s: S,
        context: &mut Context<'_>,
        sum: impl Fn(&mut Task<'_>) + Sync,
    ) {
        let (blocks, shares) = (self.cuts.blocks(), self.cuts.shares.parts);
        // SAFETY: this runs within `Work::run`, and each task has its own sums and part of the result.
        unsafe {
            self.epilogue.start();
            context.parallel(blocks * shares, sum);
            if shares > 1 {
                context.parallel(blocks * self.finishers, |task| {
                    let index = task.index / self.finishers;
                    let sums = task.shared(self.shared_sums).add(index * shares * self.block_size);
                    self.emit(s, task, &self.block(index), sums, task.index % self.finishers);
                });
            }
            self.epilogue.finish(s, context);
        }
    }

    /// A task's block, and its share of the sum.
    pub fn of_task(&self, task: &Task<'_>) -> (Block, Range<usize>) {
        self.share(task.index)
    }

    /// The same for the task that its thread most likely takes next.
    pub fn after(&self, task: &Task<'_>) -> Option<(Block, Range<usize>)> {
        let next = task.index + 1;
        (next < self.cuts.blocks() * self.cuts.shares.parts).then(|| self.share(next))
    }

    fn share(&self, index: usize) -> (Block, Range<usize>) {
        let shares = &self.cuts.shares;
        (self.block(index / shares.parts), shares.part(index % shares.parts))
    }

    pub fn sums(&self, task: &Task<'_>) -> *mut f32 {
        match self.cuts.shares.parts {
            1 => task.own(self.own_sums),
            _ => task.shared(self.shared_sums).wrapping_add(task.index * self.block_size),
        }
    }

    /// Where the finished rows of `block` go, if nobody shares it.
    pub unsafe fn sink_if_unshared(&self, task: &Task<'_>, block: &Block) -> Option<Sink<'_>> {
        // SAFETY: a block that nobody shares is the only one with these columns of its group.
        (self.cuts.shares.parts == 1)
            .then(|| unsafe { self.epilogue.sink(task, block.group, block.columns.clone()) })
    }

    /// Passes on all of a task's [`sums`](Self::sums), if nobody shares its block.
    pub unsafe fn emit_if_unshared<S: Simd>(&self, s: S, task: &Task<'_>, block: &Block) {
        if self.cuts.shares.parts == 1 {
            // SAFETY: nobody shares the block, so this task's sums are complete and its own.
            unsafe { self.emit(s, task, block, self.sums(task), 0) };
        }
    }

    /// The rows of `block`, where `offset` gives that of each tap's first channel in A.
    #[inline(always)]
    pub fn row_runs(
        &self,
        block: &Block,
        offset: impl Fn(usize) -> usize,
    ) -> impl Iterator<Item = RowRun> {
        let Cuts { taps, channels, .. } = self.cuts;
        (0..taps).map(move |tap| RowRun {
            first: [
                (block.batch * taps + tap) * channels.total + block.channels.start,
                offset(tap),
            ],
            steps: [1, 1],
            count: block.channels.len(),
        })
    }

    fn block(&self, index: usize) -> Block {
        let Cuts { channels, columns, .. } = &self.cuts;
        let (batch, within) =
            (index / (channels.parts * columns.parts), index % (channels.parts * columns.parts));
        let (part, columns) = (within % channels.parts, columns.part(within / channels.parts));
        let width = columns.len().next_multiple_of(self.panel_width);
        Block {
            batch,
            channels: channels.part(part),
            columns,
            width,
            group: (batch * channels.parts + part) * self.finishers,
        }
    }

    /// Adds up the shares of one finisher's rows, and passes them on.
    unsafe fn emit<S: Simd>(
        &self,
        s: S,
        task: &Task<'_>,
        block: &Block,
        sums: *mut f32,
        finisher: usize,
    ) {
        let (shares, tiles) =
            (self.cuts.shares.parts, (self.cuts.taps * block.channels.len()).div_ceil(TILE_ROWS));
        let own = tiles * finisher / self.finishers..tiles * (finisher + 1) / self.finishers;
        // SAFETY: every share has been written, and the finishers of a block take different rows of it.
        unsafe {
            let sink = self.epilogue.sink(task, block.group + finisher, block.columns.clone());
            for_row_tiles(self.row_runs(block, |_| 0), |tile, RowTile { rows, .. }, next| {
                if !own.contains(&tile) {
                    return;
                }
                let first = sums.add(tile * TILE_ROWS * block.width);
                sink.prefetch(next, block.columns.clone());
                for share in (1..shares).map(|share| first.add(share * self.block_size)) {
                    s.enable(
                        #[inline(always)]
                        || {
                            for at in (0..rows.count * block.width).step_by(S::LANES) {
                                let sum = s.add(
                                    s.load(first.add(at), S::LANES),
                                    s.load(share.add(at), S::LANES),
                                );
                                s.store(first.add(at), sum, S::LANES);
                            }
                        },
                    );
                }
                sink.put(s, Values { first, pitch: block.width }, rows, block.columns.clone());
            });
        }
    }
}
