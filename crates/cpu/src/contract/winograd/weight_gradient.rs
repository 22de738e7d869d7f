//! The weight's gradient: the forward algorithm transposed. Both the images and the output's
//! gradient go to the points, their products are summed over all tiles there, and the sums come
//! back once at the end.

use std::ops::Range;

use shardwise_graph::fused::Stage;

use super::tiles::{Sum, Tiles};
use super::transform::{evaluate, gather, transform_tile};
use super::transformed::{Pairing, Transformed};
use crate::Tensor;
use crate::contract::blocks::{Block, Blocks, Cuts};
use crate::contract::lookahead::{Patch, Requests};
use crate::contract::tile::{Ahead, Tile as RegisterTile, panel_width};
use crate::epilogue::TILE_ROWS;
use crate::simd::{Element, MAX_LANES, Simd, prefetch_near};
use crate::tensor::Matrix;
use crate::work::{Context, Scratch, Split, Task, ThreadRegion, Work, chunks};

struct WeightGradient<S> {
    s: S,
    tiles: Tiles,
    gradient: Matrix,
    blocks: Blocks,
    panel_width: usize,
    /// The tiles that are transformed at one time.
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
    tiles: Tiles,
    gradient: Matrix,
    columns: usize,
    stages: &[Stage<Tensor>],
    threads: usize,
) -> Box<dyn Work> {
    let (side, panel_width) = (tiles.side, panel_width::<S>(columns));
    // Each block transforms its own operands, which must be small beside its products.
    let largest = if tiles.pairs() { 256 } else { 128 };
    let channels = Split::at_most(tiles.images.channels, MAX_LANES, largest);
    let columns = Split::at_most(columns, panel_width, largest);
    let blocks = channels.parts * columns.parts;
    // The fewest shares that give all threads the same number of tasks, if there are few.
    let is_even = |shares: &usize| {
        (blocks * shares).is_multiple_of(threads) || blocks * shares >= 6 * threads
    };
    let even = (1..=threads).find(is_even).unwrap_or(1);
    let long = (tiles.count() / (even * 512)).clamp(1, (4 * threads).div_ceil(blocks * even));
    let shares = Split::new(tiles.count(), 1, even * long);
    let (height, width) = (channels.longest(), columns.longest().next_multiple_of(panel_width));
    // Sums that outgrow the cache are passed over less often.
    let rows = if side * side * height * width > S::CACHE / 8 { 64 } else { 32 };
    let point_pitch = height.next_multiple_of(TILE_ROWS) * width + MAX_LANES;
    let mut scratch = Scratch::default();
    let cuts = Cuts { batches: 1, taps: tiles.down.kernel.pow(2), channels, columns, shares };
    Box::new(WeightGradient {
        blocks: Blocks::new(cuts, panel_width, true, stages, threads, &mut scratch),
        inputs: scratch.per_thread(rows * Transformed::pitch(side, height)),
        gradients: scratch.per_thread(rows * Transformed::pitch(side, width)),
        sums: scratch.per_thread(side * side * point_pitch),
        scratch,
        s,
        tiles,
        gradient,
        panel_width,
        slab: rows * tiles.per_word(),
        point_pitch,
    })
}

impl<S: Simd> WeightGradient<S> {
    unsafe fn transform_gradients<E: Element, const SIDE: usize, const OUT: usize>(
        &self,
        tiles: Range<usize>,
        columns: Range<usize>,
        to: Transformed,
    ) {
        let (s, gradient, line, count) =
            (self.s, self.gradient, self.tiles.across.outputs, tiles.len());
        let ahead = self.tiles.pixels_ahead(columns.len()) * gradient.pitch;
        s.enable(
            #[inline(always)]
            move || {
                for (slot, tile) in self.tiles.walk(tiles) {
                    let (corner, height, width) = self.tiles.outputs(tile);
                    let (row, pairing) = Pairing::of(slot, count, SIDE == 4);
                    for vector in chunks(columns.clone(), S::LANES) {
                        let (from, lanes) = (gradient.at::<E>(corner, vector.start), vector.end - vector.start);
                        let first = to.at(row, 0, vector.start - columns.start);
                        // SAFETY: only pixels that exist are read, and the region was sized for this.
                        unsafe {
                            transform_tile!(s, OUT => SIDE, evaluate::<S, SIDE, OUT, false>,
                                |y, x| match y < height && x < width {
                                    true => {
                                        let pixel = from.add((y * line + x) * gradient.pitch);
                                        prefetch_near(pixel.wrapping_add(ahead).cast());
                                        E::load(s, pixel, lanes)
                                    }
                                    false => s.zero(),
                                },
                                |i, j, v| pairing.store(s, first.add((i * SIDE + j) * to.point), v));
                        }
                    }
                }
            },
        );
    }

    /// Adds the products of `count` tiles to the `sums`, and fetches the `next` tiles. The sums
    /// lie as `[point][panel][channel][column]`, in the order of their use.
    unsafe fn multiply(
        &self,
        block: &Block,
        [inputs, gradients]: [Transformed; 2],
        count: usize,
        next: Range<usize>,
        sums: *mut f32,
        accumulate: bool,
    ) {
        let (all, height, sums_size) =
            (&self.tiles, block.channels.len(), TILE_ROWS * self.panel_width);
        let (points, depth) = (all.side.pow(2), count.div_ceil(all.per_word()));
        let calls = points * height.div_ceil(TILE_ROWS) * (block.width / self.panel_width);
        let (mut requests, step) = (Requests::new(), sums_size.div_ceil(depth));
        all.input_runs(next.clone(), |run| {
            requests.push(Patch::new(all.images.matrix, run, block.channels.clone()))
        });
        all.output_runs(next, |run| {
            requests.push(Patch::new(self.gradient, run, block.columns.clone()))
        });
        requests.start(calls * depth);
        let mut registers = RegisterTile {
            a: [std::ptr::null(); TILE_ROWS],
            runs: &[0],
            run_length: depth,
            a_step: inputs.pitch,
            b: std::ptr::null(),
            b_pitch: gradients.pitch,
            c: sums,
            c_pitch: self.panel_width,
            accumulate,
            rows: 0,
            vectors: 0,
            pairs: all.pairs(),
        };
        for point in 0..points {
            registers.c = sums.wrapping_add(point * self.point_pitch);
            for panel in chunks(0..block.columns.len(), self.panel_width) {
                registers.b = gradients.at(0, point, panel.start);
                registers.vectors = panel.len().div_ceil(S::LANES);
                for rows in chunks(0..height, TILE_ROWS) {
                    registers.a = std::array::from_fn(|r| {
                        inputs.at(0, point, (rows.start + r).min(height - 1)).cast_const()
                    });
                    registers.rows = rows.len();
                    let first = registers.c.wrapping_add(sums_size);
                    let ahead = Ahead::Strided { requests: &mut requests, first, step };
                    // SAFETY: the rows are among the `count` that were transformed, and each point
                    // has sums for whole register tiles.
                    unsafe { registers.run(self.s, ahead) };
                    registers.c = first;
                }
            }
        }
        requests.finish();
    }

    /// Brings the `sums` back from the points, as the rows of `block`.
    unsafe fn transform_back<const SIDE: usize, const KERNEL: usize>(
        &self,
        block: &Block,
        sums: *const f32,
        to: *mut f32,
    ) {
        let (s, point_pitch, width, height) =
            (self.s, self.point_pitch, self.panel_width, block.channels.len());
        let (tap, pitch, padded) =
            (height * block.width, block.width, height.next_multiple_of(TILE_ROWS));
        s.enable(
            #[inline(always)]
            move || {
                for panel in chunks(0..block.columns.len(), width) {
                    for channel in 0..height {
                        for column in (0..panel.len()).step_by(S::LANES) {
                            // SAFETY: `sums` has the block's whole panels for each point, and `to`
                            // has its rows for each tap, which are padded to whole panels.
                            unsafe {
                                let from =
                                    sums.add(panel.start * padded + channel * width + column);
                                let to = to.add(channel * pitch + panel.start + column);
                                transform_tile!(s, SIDE => KERNEL, gather::<S, SIDE, KERNEL, true>,
                                    |y, x| s.load(from.add((y * SIDE + x) * point_pitch), S::LANES),
                                    |i, j, v| s.store(to.add((i * KERNEL + j) * tap), v, S::LANES));
                            }
                        }
                    }
                }
            },
        );
    }

    unsafe fn task<const SIDE: usize, const KERNEL: usize, const OUT: usize>(
        &self,
        task: &Task<'_>,
    ) {
        let (block, share) = self.blocks.of_task(task);
        let inputs = Transformed::new(task.own(self.inputs), SIDE, block.channels.len());
        let gradients = Transformed::new(task.own(self.gradients), SIDE, block.columns.len());
        let (s, sums) = (self.s, task.own(self.sums));
        // SAFETY: a share's tiles and a block's channels exist, and the regions were sized for the longest.
        unsafe {
            for (number, slab) in Split::at_most(share.len(), 2, self.slab).iter().enumerate() {
                let tiles = share.start + slab.start..share.start + slab.end;
                let next = tiles.end..share.end.min(tiles.end + slab.len());
                let (channels, columns) = (block.channels.clone(), block.columns.clone());
                self.tiles.transform_inputs::<S, SIDE>(
                    s,
                    tiles.clone(),
                    channels,
                    Sum::OverTiles,
                    inputs,
                );
                with_element!(self.gradient.dtype, E => self.transform_gradients::<E, SIDE, OUT>(tiles, columns, gradients));
                self.multiply(&block, [inputs, gradients], slab.len(), next, sums, number > 0);
            }
            self.transform_back::<SIDE, KERNEL>(&block, sums, self.blocks.sums(task));
            self.blocks.emit_if_unshared(s, task, &block);
        }
    }
}

impl<S: Simd> Work for WeightGradient<S> {
    fn scratch(&self) -> Scratch {
        self.scratch
    }

    unsafe fn run(&self, context: &mut Context<'_>) {
        // SAFETY: the tensors are alive during `Work::run`, and `context` has the scratch memory of
        // `prepare`.
        unsafe {
            self.blocks.run(self.s, context, |task| with_scheme!(S, self.tiles, self.task(task)))
        }
    }
}
