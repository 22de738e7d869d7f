//! The weight's gradient: the forward algorithm transposed. Both the images and the output's
//! gradient go to the points, their products are summed over all squares there, and the sums come
//! back once at the end.

use std::ops::Range;

use shardwise_graph::fused::Stage;

use super::transform::{POINTS, SIDE, evaluate, gather, transform_square};
use super::{Squares, Transformed};
use crate::Tensor;
use crate::contract::blocks::{Block, Blocks, Cuts};
use crate::contract::lookahead::Patch;
use crate::contract::tile::{Ahead, Tile, panel_width};
use crate::epilogue::TILE_ROWS;
use crate::simd::{Element, MAX_LANES, Simd};
use crate::tensor::Matrix;
use crate::work::{Context, Scratch, Split, Task, ThreadRegion, Work, chunks};

struct Outer<S> {
    s: S,
    squares: Squares,
    gradient: Matrix,
    blocks: Blocks,
    panel_width: usize,
    /// The squares that are transformed at one time.
    slab: usize,
    /// Words from one point's sums to the next's.
    point_pitch: usize,
    inputs: ThreadRegion,
    gradients: ThreadRegion,
    sums: ThreadRegion,
    scratch: Scratch,
}

pub(in crate::contract) fn prepare<S: Simd>(
    s: S,
    squares: Squares,
    gradient: Matrix,
    columns: usize,
    stages: &[Stage<Tensor>],
    threads: usize,
) -> Box<dyn Work> {
    let panel_width = panel_width::<S>(columns);
    // Each block transforms its own operands, which must be small beside its products.
    let channels = Split::at_most(squares.images.channels, MAX_LANES, 128);
    let columns = Split::at_most(columns, panel_width, 128);
    let blocks = channels.parts * columns.parts;
    // The fewest shares that give all threads the same number of tasks, if there are few.
    let even = (1..=threads)
        .find(|shares| (blocks * shares).is_multiple_of(threads) || blocks * shares >= 6 * threads)
        .unwrap_or(1);
    let long = (squares.count() / (even * 512)).clamp(1, (4 * threads).div_ceil(blocks * even));
    let shares = Split::new(squares.count(), 1, even * long);
    let (height, width) = (channels.longest(), columns.longest().next_multiple_of(panel_width));
    // Sums that outgrow the cache are passed over less often.
    let slab = if POINTS * height * width > S::CACHE / 8 { 64 } else { 32 };
    let point_pitch = height.next_multiple_of(TILE_ROWS) * width + MAX_LANES;
    let mut scratch = Scratch::default();
    let cuts = Cuts { batches: 1, taps: squares.down.kernel.pow(2), channels, columns, shares };
    Box::new(Outer {
        blocks: Blocks::new(cuts, panel_width, true, stages, threads, &mut scratch),
        inputs: scratch.per_thread(slab * Transformed::words(height)),
        gradients: scratch.per_thread(slab * Transformed::words(width)),
        sums: scratch.per_thread(POINTS * point_pitch),
        scratch,
        s,
        squares,
        gradient,
        panel_width,
        slab,
        point_pitch,
    })
}

impl<S: Simd> Outer<S> {
    unsafe fn transform_gradients<E: Element, const OUT: usize>(
        &self,
        squares: Range<usize>,
        columns: Range<usize>,
        to: Transformed,
    ) {
        let (s, gradient, line) = (self.s, self.gradient, self.squares.across.outputs);
        s.enable(
            #[inline(always)]
            move || {
                for (slot, index) in squares.enumerate() {
                    let (corner, height, width) = self.squares.outputs(self.squares.square(index));
                    for vector in chunks(columns.clone(), S::LANES) {
                        let (from, lanes) = (gradient.at::<E>(corner, vector.start), vector.end - vector.start);
                        let first = to.at(slot, 0, vector.start - columns.start);
                        // SAFETY: only pixels that exist are read, and the region was sized for this.
                        unsafe {
                            transform_square!(s, OUT => SIDE, evaluate::<S, OUT, false>,
                                |y, x| match y < height && x < width {
                                    true => E::load(s, from.add((y * line + x) * gradient.pitch), lanes),
                                    false => s.zero(),
                                },
                                |i, j, v| s.store(first.add((i * SIDE + j) * to.point), v, S::LANES));
                        }
                    }
                }
            },
        );
    }

    /// Adds the products of `count` squares to the `sums`, which lie as
    /// `[point][panel][channel][column]`, in the order of their use. Between tiles it calls `fetch`
    /// with each row of as many squares.
    unsafe fn multiply(
        &self,
        block: &Block,
        [inputs, gradients]: [Transformed; 2],
        count: usize,
        sums: *mut f32,
        accumulate: bool,
        mut fetch: impl FnMut(usize, usize),
    ) {
        let (height, tile_size) = (block.channels.len(), TILE_ROWS * self.panel_width);
        let tiles =
            POINTS * height.div_ceil(TILE_ROWS) * block.columns.len().div_ceil(self.panel_width);
        let (mut fetched, mut credit) = (0, 0);
        for point in 0..POINTS {
            let mut c = sums.wrapping_add(point * self.point_pitch);
            for panel in chunks(0..block.columns.len(), self.panel_width) {
                for rows in chunks(0..height, TILE_ROWS) {
                    credit += count * SIDE;
                    while credit >= tiles {
                        fetch(fetched / SIDE, fetched % SIDE);
                        (fetched, credit) = (fetched + 1, credit - tiles);
                    }
                    let tile = Tile {
                        a: std::array::from_fn(|r| {
                            inputs.at(0, point, (rows.start + r).min(height - 1)).cast_const()
                        }),
                        runs: &[0],
                        run_length: count,
                        a_step: inputs.square,
                        b: gradients.at(0, point, panel.start),
                        b_pitch: gradients.square,
                        c,
                        c_pitch: self.panel_width,
                        accumulate,
                        rows: rows.len(),
                        vectors: panel.len().div_ceil(S::LANES),
                        pairs: false,
                        ahead: Some(Ahead {
                            first: c.wrapping_add(tile_size),
                            step: tile_size.div_ceil(count),
                        }),
                    };
                    // SAFETY: the caller's promise.
                    unsafe { tile.run(self.s) };
                    c = c.wrapping_add(tile_size);
                }
            }
        }
    }

    /// Brings the `sums` back from the points, as the rows of `block`.
    unsafe fn transform_back<const KERNEL: usize>(
        &self,
        block: &Block,
        sums: *const f32,
        to: *mut f32,
    ) {
        let (s, point_pitch, width, height) =
            (self.s, self.point_pitch, self.panel_width, block.channels.len());
        let (tap, pitch) = (height * block.width, block.width);
        s.enable(
            #[inline(always)]
            move || {
                for panel in chunks(0..block.columns.len(), width) {
                    for channel in 0..height {
                        for column in (0..panel.len()).step_by(S::LANES) {
                            let from = panel.start * height.next_multiple_of(TILE_ROWS) + channel * width + column;
                            let at = channel * pitch + panel.start + column;
                            // SAFETY: the regions were sized for this.
                            unsafe {
                                transform_square!(s, SIDE => KERNEL, gather::<S, KERNEL, true>,
                                    |y, x| s.load(sums.add((y * SIDE + x) * point_pitch + from), S::LANES),
                                    |i, j, v| s.store(to.add((i * KERNEL + j) * tap + at), v, S::LANES));
                            }
                        }
                    }
                }
            },
        );
    }

    unsafe fn task<const KERNEL: usize, const OUT: usize>(&self, task: &Task<'_>) {
        let (block, share) = self.blocks.of_task(task);
        let inputs = Transformed::new(task.own(self.inputs), block.channels.len());
        let gradients = Transformed::new(task.own(self.gradients), block.columns.len());
        let sums = task.own(self.sums);
        // SAFETY: the caller's promise.
        unsafe {
            for (number, slab) in Split::at_most(share.len(), 1, self.slab).iter().enumerate() {
                let squares = share.start + slab.start..share.start + slab.end;
                self.squares.transform_inputs(
                    self.s,
                    squares.clone(),
                    block.channels.clone(),
                    inputs,
                );
                with_element!(self.gradient.dtype, E => self.transform_gradients::<E, OUT>(squares.clone(), block.columns.clone(), gradients));
                let mut next = self.squares.square(0);
                self.multiply(
                    &block,
                    [inputs, gradients],
                    slab.len(),
                    sums,
                    number > 0,
                    |slot, row| {
                        if squares.end + slot >= share.end {
                            return;
                        }
                        if row == 0 {
                            next = self.squares.square(squares.end + slot);
                        }
                        self.squares.input_row(next, row, block.channels.clone()).fetch();
                        let (corner, height, width) = self.squares.outputs(next);
                        if row < height {
                            let first = corner + row * self.squares.across.outputs;
                            Patch::new(self.gradient, first..first + width, block.columns.clone())
                                .fetch();
                        }
                    },
                );
            }
            self.transform_back::<KERNEL>(&block, sums, self.blocks.sums(task));
            self.blocks.emit_if_unshared(self.s, task, &block);
        }
    }
}

impl<S: Simd> Work for Outer<S> {
    fn scratch(&self) -> Scratch {
        self.scratch
    }

    unsafe fn run(&self, context: &mut Context<'_>) {
        // SAFETY: the caller's promise.
        unsafe {
            self.blocks.run(self.s, context, |task| match self.squares.down.kernel {
                3 => self.task::<3, 4>(task),
                _ => self.task::<5, 2>(task),
            });
        }
    }
}
