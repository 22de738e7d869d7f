//! The forward pass and the input's gradient.
//!
//! A task takes a few dozen squares from pixels to pixels, so the transformed data, which is over
//! twice as large, never leaves the caches. The transformed weights stream past it.

use std::ops::Range;

use shardwise_graph::fused::Stage;

use super::transform::{POINTS, SIDE, evaluate, gather, transform_square};
use super::{Squares, Transformed};
use crate::Tensor;
use crate::contract::panels::Panels;
use crate::contract::tile::{Ahead, Tile, panel_width};
use crate::contract::weights::Weights;
use crate::epilogue::{Epilogue, Rows, Sink, TILE_ROWS, Values};
use crate::simd::{MAX_LANES, Simd};
use crate::work::{Context, Scratch, SharedRegion, Split, Task, ThreadRegion, Work, chunks};

/// The input channels whose weights are packed and transformed at one time.
const WEIGHT_ROWS: usize = 16;

struct Sweep<S> {
    s: S,
    squares: Squares,
    weights: Weights,
    blocks: Split,
    columns: Split,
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
    squares: Squares,
    weights: Weights,
    columns: usize,
    stages: &[Stage<Tensor>],
    threads: usize,
) -> Box<dyn Work> {
    let (channels, count, panel_width) =
        (squares.images.channels, squares.count(), panel_width::<S>(columns));
    let (panels, point_pitch) = (columns.div_ceil(panel_width), channels * panel_width + MAX_LANES);
    // Short blocks stay in cache, but each reads all the weights. Weights that come from main
    // memory need longer ones, and a few squares are best served with no pass over memory at all.
    let weight_bytes = 4 * panels * POINTS * point_pitch;
    let blocks = Split::at_most(
        count,
        TILE_ROWS,
        match count {
            ..=128 if weight_bytes > S::CACHE && panels >= threads => 132,
            _ if weight_bytes > 12 * S::CACHE => 48,
            _ => 24,
        },
    );
    let blocks = Split::new(
        count,
        TILE_ROWS,
        if blocks.parts > threads { blocks.parts.next_multiple_of(threads) } else { blocks.parts },
    );
    let columns = Split::new(columns, panel_width, (4 * threads).div_ceil(blocks.parts));
    let mut scratch = Scratch::default();
    let transformed_weights = match blocks.parts {
        1 => Place::Own(scratch.per_thread(POINTS * point_pitch)),
        _ => Place::Shared(scratch.shared(panels * POINTS * point_pitch)),
    };
    let longest = blocks.longest().next_multiple_of(TILE_ROWS);
    Box::new(Sweep {
        packed_weights: scratch.per_thread(squares.down.kernel.pow(2) * WEIGHT_ROWS * panel_width),
        inputs: scratch.per_thread(longest * Transformed::words(channels)),
        products: scratch.per_thread(longest * Transformed::words(panel_width)),
        pixels: scratch.per_thread((squares.side().pow(2) + 1) * panel_width),
        epilogue: Epilogue::new(stages, columns.total, blocks.parts, &mut scratch),
        scratch,
        s,
        squares,
        weights,
        blocks,
        columns,
        panel_width,
        point_pitch,
        transformed_weights,
    })
}

impl<S: Simd> Sweep<S> {
    /// Transforms the weights from `channels` to the columns of `panel`.
    unsafe fn transform_weights<const KERNEL: usize>(
        &self,
        task: &Task<'_>,
        channels: Range<usize>,
        panel: Range<usize>,
        to: *mut f32,
    ) {
        let (s, width, point_pitch) = (self.s, self.panel_width, self.point_pitch);
        for channels in chunks(channels, WEIGHT_ROWS) {
            let packed = Panels { first: task.own(self.packed_weights), width, depth: 0 };
            let (tap, vectors) = (channels.len() * width, panel.len().div_ceil(S::LANES));
            // SAFETY: the caller's promise, and the regions were sized for this.
            unsafe {
                self.weights.pack(
                    s,
                    [0..KERNEL, 0..KERNEL, channels.clone()],
                    panel.clone(),
                    false,
                    packed,
                );
                let to = to.add(channels.start * width);
                s.enable(
                    #[inline(always)]
                    move || {
                        for row in 0..channels.len() {
                            for at in (0..vectors).map(|vector| row * width + vector * S::LANES) {
                                transform_square!(s, KERNEL => SIDE, evaluate::<S, KERNEL, true>,
                                    |y, x| s.load(packed.first.add((y * KERNEL + x) * tap + at), S::LANES),
                                    |i, j, v| s.store(to.add((i * SIDE + j) * point_pitch + at), v, S::LANES));
                            }
                        }
                    },
                );
            }
        }
    }

    /// Multiplies `count` transformed squares by one panel of weights. Between tiles it calls `fetch`
    /// with each row of each square.
    unsafe fn multiply(
        &self,
        inputs: Transformed,
        count: usize,
        weights: *const f32,
        vectors: usize,
        products: Transformed,
        mut fetch: impl FnMut(usize, usize),
    ) {
        let channels = self.squares.images.channels;
        let tiles = count.div_ceil(TILE_ROWS);
        // Between them, the tiles of one point fetch the weights of the next.
        let step = self.panel_width.div_ceil(tiles);
        for point in 0..POINTS {
            let b = weights.wrapping_add(point * self.point_pitch);
            for (number, rows) in chunks(0..count, TILE_ROWS).enumerate() {
                let call = point * tiles + number;
                if call / SIDE < count {
                    fetch(call / SIDE, call % SIDE);
                }
                let tile = Tile {
                    a: std::array::from_fn(|r| {
                        inputs.at((rows.start + r).min(count - 1), point, 0).cast_const()
                    }),
                    runs: &[0],
                    run_length: channels,
                    a_step: 1,
                    b,
                    b_pitch: self.panel_width,
                    c: products.at(rows.start, point, 0),
                    c_pitch: products.square,
                    accumulate: false,
                    rows: rows.len(),
                    vectors,
                    pairs: false,
                    ahead: Some(Ahead {
                        first: b.wrapping_add(self.point_pitch + number * step * channels),
                        step,
                    }),
                };
                // SAFETY: the caller's promise.
                unsafe { tile.run(self.s) };
            }
        }
    }

    /// Turns the products of `squares` back into pixels, and passes them on.
    unsafe fn emit<const OUT: usize>(
        &self,
        task: &Task<'_>,
        sink: &Sink<'_>,
        squares: Range<usize>,
        panel: Range<usize>,
        products: Transformed,
    ) {
        let (s, pitch, pixels) = (self.s, self.panel_width, task.own(self.pixels));
        for (slot, index) in squares.enumerate() {
            let (corner, height, width) = self.squares.outputs(self.squares.square(index));
            // Pixels that exist lie side by side. The others all go to one place after them.
            let mut places = [[pixels.wrapping_add(OUT * OUT * pitch); OUT]; OUT];
            let mut groups = [Rows::default(); 3];
            for i in 0..height {
                for j in 0..width {
                    places[i][j] = pixels.wrapping_add((i * width + j) * pitch);
                    groups[(i * width + j) / TILE_ROWS]
                        .push(corner + i * self.squares.across.outputs + j);
                }
            }

            // SAFETY: the caller's promise, and the regions were sized for this.
            unsafe {
                s.enable(
                    #[inline(always)]
                    || {
                        for column in (0..panel.len()).step_by(S::LANES) {
                            let from = products.at(slot, 0, column);
                            transform_square!(s, SIDE => OUT, gather::<S, OUT, false>,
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

    unsafe fn run_sized<const KERNEL: usize, const OUT: usize>(&self, context: &mut Context<'_>) {
        let (channels, panel_size) = (self.squares.images.channels, POINTS * self.point_pitch);
        let shared_panel = |task: &Task<'_>, region, panel: &Range<usize>| {
            task.shared(region).wrapping_add(panel.start / self.panel_width * panel_size)
        };
        // SAFETY: the caller's promise, and each task makes its own part of the weights or the result.
        unsafe {
            if let Place::Shared(region) = self.transformed_weights {
                let panels = Split::at_most(self.columns.total, self.panel_width, self.panel_width);
                let parts = Split::at_most(channels, WEIGHT_ROWS, 2 * WEIGHT_ROWS);
                context.parallel(panels.parts * parts.parts, |task| {
                    let panel = panels.part(task.index / parts.parts);
                    let to = shared_panel(task, region, &panel);
                    self.transform_weights::<KERNEL>(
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
                let squares = self.blocks.part(block);
                let inputs = Transformed::new(task.own(self.inputs), channels);
                let products = Transformed::new(task.own(self.products), self.panel_width);
                if task.worker.must_fill(0, block) {
                    self.squares.transform_inputs(self.s, squares.clone(), 0..channels, inputs);
                }
                let sink = self.epilogue.sink(task, block, columns.clone());
                for panel in chunks(columns, self.panel_width) {
                    let weights = match self.transformed_weights {
                        Place::Shared(region) => shared_panel(task, region, &panel),
                        Place::Own(region) => {
                            self.transform_weights::<KERNEL>(
                                task,
                                0..channels,
                                panel.clone(),
                                task.own(region),
                            );
                            task.own(region)
                        }
                    };
                    // Each panel fetches its share of the next block's channels, and what its own results will touch.
                    let share = [panel.start, panel.end].map(|column| {
                        (channels * column / self.columns.total).next_multiple_of(MAX_LANES)
                    });
                    let (mut own, mut next) = (self.squares.square(0), self.squares.square(0));
                    self.multiply(
                        inputs,
                        squares.len(),
                        weights,
                        panel.len().div_ceil(S::LANES),
                        products,
                        |slot, row| {
                            if row == 0 {
                                (own, next) = (
                                    self.squares.square(squares.start + slot),
                                    self.squares.square(squares.end + slot),
                                );
                            }
                            self.squares
                                .input_row(next, row, share[0]..share[1].min(channels))
                                .fetch();
                            let (corner, height, width) = self.squares.outputs(own);
                            if row < height {
                                let first = corner + row * self.squares.across.outputs;
                                sink.prefetch(
                                    &Rows::consecutive(first..first + width),
                                    panel.clone(),
                                );
                            }
                        },
                    );
                    self.emit::<OUT>(task, &sink, squares.clone(), panel, products);
                }
            });
            self.epilogue.finish(self.s, context);
        }
    }
}

impl<S: Simd> Work for Sweep<S> {
    fn scratch(&self) -> Scratch {
        self.scratch
    }

    unsafe fn run(&self, context: &mut Context<'_>) {
        // SAFETY: the caller's promise.
        unsafe {
            match self.squares.down.kernel {
                3 => self.run_sized::<3, 4>(context),
                _ => self.run_sized::<5, 2>(context),
            }
        }
    }
}
