//! The forward pass and the input's gradient.
//!
//! A task takes a few dozen tiles from pixels to pixels, so the transformed data, which is over
//! twice as large, never leaves the caches. The transformed weights stream past it.

use std::ops::Range;

use shardwise_graph::fused::Stage;

use super::tiles::{Sum, Tiles};
use super::transform::{evaluate, gather, transform_tile};
use super::transformed::{Pairing, Transformed};
use crate::Tensor;
use crate::contract::lookahead::{Patch, Requests};
use crate::contract::panels::Panels;
use crate::contract::tile::{Ahead, Tile as RegisterTile, panel_width};
use crate::contract::weights::Weights;
use crate::epilogue::{Epilogue, Rows, Sink, TILE_ROWS, Values};
use crate::simd::{MAX_LANES, Simd};
use crate::work::{
    Context, Scratch, SharedRegion, Split, Task, ThreadRegion, Work, balanced_parts, chunks,
};

/// The input channels whose weights are packed and transformed at one time.
const WEIGHT_ROWS: usize = 16;

struct Gemm<S> {
    s: S,
    tiles: Tiles,
    weights: Weights,
    blocks: Split,
    columns: Split,
    /// The words that the input channels make.
    depth: usize,
    panel_width: usize,
    /// Words from one point's transformed weights to the next's.
    point_pitch: usize,
    transformed_weights: Place,
    packed_weights: ThreadRegion,
    inputs: ThreadRegion,
    products: ThreadRegion,
    pixels: ThreadRegion,
    epilogue: Epilogue,
    scratch: Scratch,
}

/// Where the transformed weights are, as `[panel][point][input channel][column]`.
#[derive(Clone, Copy)]
enum Place {
    /// All panels, made ahead.
    Shared(SharedRegion),
    /// One panel, made just before its only use.
    Own(ThreadRegion),
}

pub(in crate::contract) fn prepare<S: Simd>(
    s: S,
    tiles: Tiles,
    weights: Weights,
    columns: usize,
    stages: &[Stage<Tensor>],
    threads: usize,
) -> Box<dyn Work> {
    let (side, count, per_word) = (tiles.side, tiles.count(), tiles.per_word());
    let (depth, panel_width) =
        (tiles.images.channels.div_ceil(per_word), panel_width::<S>(columns));
    let (panels, point_pitch) = (columns.div_ceil(panel_width), depth * panel_width + MAX_LANES);
    let panel_size = side * side * point_pitch;
    // Short blocks stay in cache, but each reads all the weights. Weights that come from main
    // memory need longer ones, and a few tiles are best served with no pass over memory at all.
    let longest = per_word
        * match 4 * panels * panel_size {
            bytes if bytes > S::CACHE && count <= 132 * per_word && panels >= threads => 132,
            bytes if bytes > 12 * S::CACHE => 48,
            _ => 24,
        };
    let mut parts = count.div_ceil(longest);
    if parts > 1 && parts * panels < 4 * threads {
        // Each block reads the weights, which costs about as much as a register tile's rows.
        let (most, reading) = (count / (2 * TILE_ROWS), TILE_ROWS as f64 / count as f64);
        parts = balanced_parts(parts..=most, panels, threads, reading);
    }
    let blocks = Split::new(
        count,
        TILE_ROWS,
        if parts > threads { parts.next_multiple_of(threads) } else { parts },
    );
    let columns = Split::new(columns, panel_width, (4 * threads).div_ceil(blocks.parts));
    let mut scratch = Scratch::default();
    let transformed_weights = match blocks.parts {
        1 => Place::Own(scratch.per_thread(panel_size)),
        _ => Place::Shared(scratch.shared(panels * panel_size)),
    };
    let rows = blocks.longest().next_multiple_of(TILE_ROWS);
    Box::new(Gemm {
        packed_weights: scratch.per_thread(tiles.down.kernel.pow(2) * WEIGHT_ROWS * panel_width),
        inputs: scratch.per_thread(rows * Transformed::pitch(side, depth)),
        products: scratch.per_thread(rows * Transformed::pitch(side, panel_width)),
        pixels: scratch.per_thread((tiles.step().pow(2) + 1) * panel_width),
        epilogue: Epilogue::new(stages, columns.total, blocks.parts, &mut scratch),
        scratch,
        s,
        tiles,
        weights,
        blocks,
        columns,
        depth,
        panel_width,
        point_pitch,
        transformed_weights,
    })
}

impl<S: Simd> Gemm<S> {
    /// Transforms the weights from `channels` to the columns of `panel`.
    unsafe fn transform_weights<const SIDE: usize, const KERNEL: usize>(
        &self,
        task: &Task<'_>,
        channels: Range<usize>,
        panel: Range<usize>,
        to: *mut f32,
    ) {
        let (s, width, point_pitch) = (self.s, self.panel_width, self.point_pitch);
        for channels in chunks(channels, WEIGHT_ROWS) {
            let packed = Panels { first: task.own(self.packed_weights), width, depth: 0 };
            let (tap, columns) = (channels.len() * width, panel.len());
            let part = [0..KERNEL, 0..KERNEL, channels.clone()];
            // SAFETY: these weights exist, and the regions were sized for `WEIGHT_ROWS` of them and
            // for a panel.
            unsafe {
                self.weights.pack(s, part, channels.len(), panel.clone(), false, packed);
                s.enable(
                    #[inline(always)]
                    move || {
                        for channel in channels.clone() {
                            let (row, pairing) = Pairing::of(channel, channels.end, SIDE == 4);
                            for column in (0..columns).step_by(S::LANES) {
                                let from = packed.first.add((channel - channels.start) * width + column);
                                let to = to.add(row * width + column);
                                transform_tile!(s, KERNEL => SIDE, evaluate::<S, SIDE, KERNEL, true>,
                                    |y, x| s.load(from.add((y * KERNEL + x) * tap), S::LANES),
                                    |i, j, v| pairing.store(s, to.add((i * SIDE + j) * point_pitch), v));
                            }
                        }
                    },
                );
            }
        }
    }

    /// Multiplies the transformed `tiles` by the weights of one `panel`.
    unsafe fn multiply(
        &self,
        sink: &Sink<'_>,
        tiles: Range<usize>,
        panel: Range<usize>,
        weights: *const f32,
        [inputs, products]: [Transformed; 2],
    ) {
        let (all, count, points) = (&self.tiles, tiles.len(), self.tiles.side.pow(2));
        let calls = count.div_ceil(TILE_ROWS);
        // Meanwhile it fetches what its results will touch, and its share of the next block's channels.
        let mut requests = Requests::new();
        for &stream in sink.streams() {
            all.output_runs(tiles.clone(), |run| {
                requests.push(Patch::new(stream, run, panel.clone()))
            });
        }
        let [first, end] = [panel.start, panel.end].map(|column| {
            (all.images.channels * column / self.columns.total)
                .next_multiple_of(2 * MAX_LANES)
                .min(all.images.channels)
        });
        all.input_runs(tiles.end..tiles.end + count, |run| {
            requests.push(Patch::new(all.images.matrix, run, first..end))
        });
        requests.start(points * calls * self.depth);
        let mut registers = RegisterTile {
            a: [std::ptr::null(); TILE_ROWS],
            runs: &[0],
            run_length: self.depth,
            a_step: 1,
            b: weights,
            b_pitch: self.panel_width,
            c: std::ptr::null_mut(),
            c_pitch: products.pitch,
            accumulate: false,
            rows: 0,
            vectors: panel.len().div_ceil(S::LANES),
            pairs: all.pairs(),
        };
        // Between them, the register tiles of one point fetch the weights of the next.
        let step = self.panel_width.div_ceil(calls);
        for point in 0..points {
            registers.b = weights.wrapping_add(point * self.point_pitch);
            for (number, rows) in chunks(0..count, TILE_ROWS).enumerate() {
                registers.a = std::array::from_fn(|r| {
                    inputs.at((rows.start + r).min(count - 1), point, 0).cast_const()
                });
                (registers.c, registers.rows) = (products.at(rows.start, point, 0), rows.len());
                let first = registers.b.wrapping_add(self.point_pitch + number * step * self.depth);
                // SAFETY: rows of A past the last tile repeat it, and the products have room for
                // whole register tiles.
                unsafe {
                    registers.run(self.s, Ahead::Strided { requests: &mut requests, first, step })
                };
            }
        }
        requests.finish();
    }

    /// Turns the products of `tiles` back into pixels, and passes them on.
    unsafe fn emit<const SIDE: usize, const OUT: usize>(
        &self,
        task: &Task<'_>,
        sink: &Sink<'_>,
        tiles: Range<usize>,
        panel: Range<usize>,
        products: Transformed,
    ) {
        let (s, pitch, pixels) = (self.s, self.panel_width, task.own(self.pixels));
        for (slot, tile) in self.tiles.walk(tiles) {
            let (corner, height, width) = self.tiles.outputs(tile);
            // Pixels that exist lie side by side. The others all go to one place after them.
            let mut places = [[pixels.wrapping_add(OUT * OUT * pitch); OUT]; OUT];
            let mut groups = [Rows::default(); 3];
            for i in 0..height {
                for j in 0..width {
                    places[i][j] = pixels.wrapping_add((i * width + j) * pitch);
                    groups[(i * width + j) / TILE_ROWS]
                        .push(corner + i * self.tiles.across.outputs + j);
                }
            }
            // SAFETY: `pixels` has room for a tile's outputs and one more, and only those that
            // exist are passed on.
            unsafe {
                s.enable(
                    #[inline(always)]
                    || {
                        for column in (0..panel.len()).step_by(S::LANES) {
                            let from = products.at(slot, 0, column);
                            transform_tile!(s, SIDE => OUT, gather::<S, SIDE, OUT, false>,
                                |y, x| s.load(from.add((y * SIDE + x) * products.point), S::LANES),
                                |i, j, v| s.store(places[i][j].add(column), v, S::LANES));
                        }
                    },
                );
                for (number, rows) in groups.iter().enumerate().filter(|(_, rows)| rows.count > 0) {
                    sink.put(
                        s,
                        Values { first: pixels.add(number * TILE_ROWS * pitch), pitch },
                        rows,
                        panel.clone(),
                    );
                }
            }
        }
    }

    unsafe fn run_scheme<const SIDE: usize, const KERNEL: usize, const OUT: usize>(
        &self,
        context: &mut Context<'_>,
    ) {
        let (channels, panel_size) = (self.tiles.images.channels, SIDE * SIDE * self.point_pitch);
        let shared_panel = |task: &Task<'_>, region, panel: &Range<usize>| {
            task.shared(region).wrapping_add(panel.start / self.panel_width * panel_size)
        };
        // SAFETY: the tensors are alive during `Work::run`, and each task makes its own part of the
        // weights or the result.
        unsafe {
            if let Place::Shared(region) = self.transformed_weights {
                let panels = Split::at_most(self.columns.total, self.panel_width, self.panel_width);
                let parts = Split::at_most(channels, WEIGHT_ROWS, 2 * WEIGHT_ROWS);
                context.parallel(panels.parts * parts.parts, |task| {
                    let panel = panels.part(task.index / parts.parts);
                    let to = shared_panel(task, region, &panel);
                    self.transform_weights::<SIDE, KERNEL>(
                        task,
                        parts.part(task.index % parts.parts),
                        panel,
                        to,
                    );
                });
            }
            self.epilogue.start();
            context.parallel(self.blocks.parts * self.columns.parts, |task| {
                let (block, columns) = (
                    task.index / self.columns.parts,
                    self.columns.part(task.index % self.columns.parts),
                );
                let tiles = self.blocks.part(block);
                let inputs = Transformed::new(task.own(self.inputs), SIDE, self.depth);
                let products = Transformed::new(task.own(self.products), SIDE, self.panel_width);
                if task.worker.must_fill(0, block) {
                    self.tiles.transform_inputs::<S, SIDE>(
                        self.s,
                        tiles.clone(),
                        0..channels,
                        Sum::OverChannels,
                        inputs,
                    );
                }
                let sink = self.epilogue.sink(task, block, columns.clone());
                for panel in chunks(columns, self.panel_width) {
                    let weights = match self.transformed_weights {
                        Place::Shared(region) => shared_panel(task, region, &panel),
                        Place::Own(region) => {
                            self.transform_weights::<SIDE, KERNEL>(
                                task,
                                0..channels,
                                panel.clone(),
                                task.own(region),
                            );
                            task.own(region)
                        }
                    };
                    self.multiply(&sink, tiles.clone(), panel.clone(), weights, [inputs, products]);
                    self.emit::<SIDE, OUT>(task, &sink, tiles.clone(), panel, products);
                }
            });
            self.epilogue.finish(self.s, context);
        }
    }
}

impl<S: Simd> Work for Gemm<S> {
    fn scratch(&self) -> Scratch {
        self.scratch
    }

    unsafe fn run(&self, context: &mut Context<'_>) {
        // SAFETY: this is `Work::run`, and the scheme is the one that the regions were sized for.
        unsafe { with_scheme!(S, self.tiles, self.run_scheme(context)) }
    }
}
