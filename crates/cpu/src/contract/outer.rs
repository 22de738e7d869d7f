//! Sums over pixels: a convolution's weight gradient, and the product `aᵀ · b`.
//!
//! The rows of a tile are input channels at one position of the window, and its columns output
//! channels. A task keeps a block of the result in cache while the pixels stream past. Where there
//! are too few blocks to go round, several tasks share each, and their sums are added in order.

use std::ops::Range;

use shardwise_graph::fused::Stage;

use super::band::{Band, Images, Slide, Words};
use super::panels::{Panels, RowChoice};
use super::tile::{Tile, panel_width};
use crate::Tensor;
use crate::epilogue::{Epilogue, Rows, TILE_ROWS, Values};
use crate::simd::{MAX_LANES, Simd};
use crate::tensor::Matrix;
use crate::work::{Context, Scratch, SharedRegion, Split, Task, ThreadRegion, Work, chunks};

/// `out[i, j] = Σ image[n, window (y, x) at (i, j)]ᵀ · gradient[n, y, x]`, for each of `batches`
/// sets of images that follow each other in memory.
#[derive(Clone, Copy, Debug)]
pub(super) struct Outer {
    pub images: Images,
    pub down: Slide,
    pub across: Slide,
    pub gradient: Matrix,
    pub columns: usize,
    pub batches: usize,
}

struct Blocking {
    channels: Split,
    columns: Split,
    /// The lines of each task that shares a block.
    shares: Split,
    /// The lines that are packed at one time.
    slab_lines: usize,
}

struct OuterProducts<S> {
    s: S,
    outer: Outer,
    band: Band,
    blocking: Blocking,
    /// The tasks that add up each shared block.
    finishers: usize,
    panel_width: usize,
    block_size: usize,
    band_region: ThreadRegion,
    panels: ThreadRegion,
    runs: ThreadRegion,
    own_sums: ThreadRegion,
    shared_sums: SharedRegion,
    epilogue: Epilogue,
    scratch: Scratch,
}

pub(super) fn prepare<S: Simd>(
    s: S,
    mut outer: Outer,
    stages: &[Stage<Tensor>],
    pairs: bool,
    threads: usize,
) -> Box<dyn Work> {
    if outer.down.is_pointwise() && outer.across.is_pointwise() {
        // Each pixel becomes a line. Pairs need two images, or else an image for each pixel.
        let pixels = outer.images.count * outer.down.size * outer.across.size;
        outer.images.count = if !pairs {
            1
        } else if pixels % 2 == 0 {
            2
        } else {
            pixels
        };
        (outer.down, outer.across) =
            (Slide::pointwise(pixels / outer.images.count), Slide::pointwise(1));
    }
    let words = if pairs { Words::ImagePairs } else { Words::Floats };
    let mut band =
        Band { images: outer.images, down: outer.down, across: outer.across, words, pitch: 0 };
    let blocking = Blocking::choose::<S>(&outer, band.lines(), threads);
    let Blocking { channels, columns, shares, slab_lines } = blocking;
    // The tile walks from pixel to pixel. An odd number of cache lines between them uses every set.
    band.pitch = match channels.longest() {
        few @ ..MAX_LANES => few,
        many => (many.div_ceil(MAX_LANES) | 1) * MAX_LANES,
    };
    let panel_width = panel_width::<S>(outer.columns);
    let width = columns.longest().next_multiple_of(panel_width);
    let rows = outer.down.kernel * outer.across.kernel * channels.longest();
    let block_size = rows.next_multiple_of(TILE_ROWS) * width;
    let blocks = outer.batches * channels.parts * columns.parts;
    let finishers = if shares.parts > 1 { (2 * threads).div_ceil(blocks) } else { 1 };
    let keeps_sums = shares.parts == 1 && band.lines() > slab_lines;

    let mut scratch = Scratch::default();
    Box::new(OuterProducts {
        band_region: scratch.per_thread(band.size(slab_lines)),
        panels: scratch.per_thread(slab_lines * outer.across.outputs * width),
        runs: scratch.per_thread(slab_lines),
        own_sums: scratch.per_thread(if keeps_sums { block_size } else { TILE_ROWS * panel_width }),
        shared_sums: scratch.shared(if shares.parts > 1 {
            blocks * shares.parts * block_size
        } else {
            0
        }),
        epilogue: Epilogue::new(
            stages,
            outer.columns,
            outer.batches * channels.parts * finishers,
            &mut scratch,
        ),
        scratch,
        s,
        outer,
        band,
        blocking,
        finishers,
        panel_width,
        block_size,
    })
}

impl Blocking {
    /// Large blocks pack each pixel fewer times, and small ones balance the threads without
    /// sharing. This picks the best of a rough count of cycles.
    fn choose<S: Simd>(outer: &Outer, lines: usize, threads: usize) -> Self {
        let (cache, panel) = (S::CACHE / 4, panel_width::<S>(outer.columns));
        let (line, taps) = (outer.across.outputs, outer.down.kernel * outer.across.kernel);
        if lines * line <= 64 {
            // All pixels fit at once, so no sums are kept. Long rows suit the memory that takes them.
            let columns = Split::at_most(outer.columns, panel, cache / 4 / (lines * line));
            let parts = (8 * threads)
                .div_ceil(outer.batches * columns.parts)
                .max(outer.images.channels / 384);
            let channels = Split::new(outer.images.channels, 48, parts);
            return Self { channels, columns, shares: Split::new(lines, 1, 1), slab_lines: lines };
        }
        let mut best: Option<(usize, Self)> = None;
        for width in [64, 128, 192, 256, 384, 512] {
            let columns = Split::at_most(outer.columns, panel, width);
            let fewest = Split::at_most(
                outer.images.channels,
                MAX_LANES,
                cache / 3 / taps / columns.longest(),
            )
            .parts;
            for parts in [fewest, fewest + 1, 2 * fewest, 4 * fewest] {
                let channels = Split::new(outer.images.channels, MAX_LANES, parts);
                let (height, width) = (channels.longest(), columns.longest());
                let under_pixel = outer.down.step() * outer.across.step() * height;
                let slab_lines =
                    ((cache / 4 / (under_pixel + width)).clamp(48, 384) / line).clamp(1, lines);
                let blocks = outer.batches * channels.parts * columns.parts;
                for per_thread in [0, 1, 2, 4, 8] {
                    let shares = Split::new(lines, 1, (per_thread * threads).div_ceil(blocks));
                    let (pixels, block) = (
                        shares.longest() * line,
                        (taps * height).next_multiple_of(TILE_ROWS) * width,
                    );
                    let sharing = if shares.parts > 1 { 24 * block } else { 0 };
                    let task = pixels * (block + 8 * (under_pixel + width)) + sharing;
                    // Threads run unevenly, which leaves one idle for part of a task at the end.
                    let rounds = (blocks * shares.parts).div_ceil(threads);
                    let time = task * rounds + if threads > 1 { task / 6 } else { 0 };
                    if best.as_ref().is_none_or(|(least, _)| time < *least) {
                        best = Some((time, Self { channels, columns, shares, slab_lines }));
                    }
                }
            }
        }
        best.expect("there are candidates").1
    }
}

/// One block of the result.
struct Block {
    batch: usize,
    channels: Range<usize>,
    columns: Range<usize>,
    /// The pitch of its sums.
    width: usize,
    /// Its first group in the epilogue.
    group: usize,
}

impl<S: Simd> OuterProducts<S> {
    fn block(&self, index: usize) -> Block {
        let Blocking { channels, columns, .. } = &self.blocking;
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

    /// Calls `visit` for each tile's worth of a block's rows, with their offsets in the band.
    #[inline(always)]
    fn for_tiles(&self, block: &Block, mut visit: impl FnMut(usize, [usize; TILE_ROWS], &Rows)) {
        let Band { images, down, across, pitch, .. } = &self.band;
        let (mut offsets, mut rows, mut tile) = ([0; TILE_ROWS], Rows::default(), 0);
        for i in 0..down.kernel {
            for j in 0..across.kernel {
                let first_row =
                    ((block.batch * down.kernel + i) * across.kernel + j) * images.channels;
                let first_offset = i * self.band.row_pitch() + j * pitch;
                for channel in block.channels.clone() {
                    offsets[rows.count] = first_offset + channel - block.channels.start;
                    rows.push(first_row + channel);
                    if rows.count == TILE_ROWS {
                        visit(tile, offsets, &rows);
                        (rows.count, tile) = (0, tile + 1);
                    }
                }
            }
        }
        if rows.count > 0 {
            visit(tile, offsets, &rows);
        }
    }

    /// Packs the gradient of `lines`.
    unsafe fn pack(&self, block: &Block, lines: Range<usize>, to: Panels) {
        let Outer { images, down, across, gradient, .. } = &self.outer;
        let image = down.outputs * across.outputs;
        let (first, count, all) =
            (lines.start * across.outputs, lines.len() * across.outputs, images.count * image);
        let distance = self.band.layers() * image;
        let partners = (self.band.words == Words::ImagePairs)
            .then(|| (distance, all.saturating_sub(first + distance).min(count)));
        let from = gradient.from(block.batch * all + first, block.columns.start);
        // SAFETY: the caller's promise.
        unsafe {
            to.pack_rows(self.s, from, RowChoice { count, step: 1, partners }, block.columns.len())
        };
    }

    unsafe fn multiply(&self, task: &mut Task<'_>) {
        let Blocking { channels, shares, slab_lines, .. } = &self.blocking;
        let (index, lines) = (task.index / shares.parts, shares.part(task.index % shares.parts));
        let (block, mut band) = (self.block(index), self.band);
        let (line, image) = (band.across.outputs, band.down.size * band.across.size);
        band.images.matrix = band.images.matrix.from(block.batch * band.images.count * image, 0);
        let slabs = Split::at_most(lines.len(), 1, *slab_lines);
        let keeps_sums = shares.parts > 1 || slabs.parts > 1;
        let c_pitch = if keeps_sums { block.width } else { self.panel_width };
        let pixels = task.own(self.band_region);
        // SAFETY: the caller's promise, and the regions were sized for the longest parts.
        unsafe {
            let (sums, sink) = match shares.parts {
                1 => (
                    task.own(self.own_sums),
                    Some(self.epilogue.sink(task, block.group, block.columns.clone())),
                ),
                _ => (task.shared(self.shared_sums).add(task.index * self.block_size), None),
            };
            for (number, slab) in slabs.iter().enumerate() {
                let slab = lines.start + slab.start..lines.start + slab.end;
                let panels = Panels {
                    first: task.own(self.panels),
                    width: self.panel_width,
                    depth: slab.len() * line,
                };
                band.fill(self.s, slab.clone(), block.channels.clone(), pixels);
                if task.worker.must_fill(0, index / channels.parts) || keeps_sums {
                    self.pack(&block, slab.clone(), panels);
                }
                // Under a window of one, the lines of a band run on into each other.
                let seamless = band.down.kernel * band.across.kernel == 1;
                let (count, run_length) =
                    if seamless { (1, panels.depth) } else { (slab.len(), line) };
                let runs = std::slice::from_raw_parts_mut(task.own(self.runs).cast::<u32>(), count);
                runs.iter_mut()
                    .zip(band.walk(slab))
                    .for_each(|(run, (_, _, offset))| *run = offset as u32);
                let sink = sink.as_ref().filter(|_| number + 1 == slabs.parts);
                self.for_tiles(&block, |tile, offsets, rows| {
                    for panel in chunks(block.columns.clone(), self.panel_width) {
                        let column = panel.start - block.columns.start;
                        let c = if keeps_sums {
                            sums.add(tile * TILE_ROWS * c_pitch + column)
                        } else {
                            sums
                        };
                        if let Some(sink) = sink {
                            sink.prefetch(rows, panel.clone());
                        }
                        let tile = Tile {
                            a: offsets.map(|offset| pixels.add(offset).cast_const()),
                            runs,
                            run_length,
                            a_step: band.across.step() * band.pitch,
                            b: panels.panel(column),
                            b_pitch: self.panel_width,
                            c,
                            c_pitch,
                            accumulate: number > 0,
                            rows: rows.count,
                            vectors: panel.len().div_ceil(S::LANES),
                            pairs: band.words == Words::ImagePairs,
                        };
                        tile.run(self.s);
                        if let Some(sink) = sink {
                            sink.put(self.s, Values { first: c, pitch: c_pitch }, rows, panel);
                        }
                    }
                });
            }
        }
    }

    /// Adds up the shares of some of a block's rows, and passes them on.
    unsafe fn finish(&self, task: &Task<'_>) {
        let (index, finisher, shares) =
            (task.index / self.finishers, task.index % self.finishers, self.blocking.shares.parts);
        let (block, s) = (self.block(index), self.s);
        let tiles = (self.band.down.kernel * self.band.across.kernel * block.channels.len())
            .div_ceil(TILE_ROWS);
        let own = tiles * finisher / self.finishers..tiles * (finisher + 1) / self.finishers;
        // SAFETY: the caller's promise, and every share has been written.
        unsafe {
            let sink = self.epilogue.sink(task, block.group + finisher, block.columns.clone());
            let sums = task.shared(self.shared_sums).add(index * shares * self.block_size);
            self.for_tiles(&block, |tile, _, rows| {
                if !own.contains(&tile) {
                    return;
                }
                let first = sums.add(tile * TILE_ROWS * block.width);
                sink.prefetch(rows, block.columns.clone());
                s.enable(
                    #[inline(always)]
                    || {
                        for at in (0..rows.count * block.width)
                            .step_by(S::LANES)
                            .map(|offset| first.add(offset))
                        {
                            let mut sum = s.load(at, S::LANES);
                            for share in 1..shares {
                                sum = s.add(sum, s.load(at.add(share * self.block_size), S::LANES));
                            }
                            s.store(at, sum, S::LANES);
                        }
                    },
                );
                sink.put(s, Values { first, pitch: block.width }, rows, block.columns.clone());
            });
        }
    }
}

impl<S: Simd> Work for OuterProducts<S> {
    fn scratch(&self) -> Scratch {
        self.scratch
    }

    unsafe fn run(&self, context: &mut Context<'_>) {
        let Blocking { channels, columns, shares, .. } = &self.blocking;
        let blocks = self.outer.batches * channels.parts * columns.parts;
        // SAFETY: the caller's promise, and each task has its own sums and part of the result.
        unsafe {
            self.epilogue.start();
            context.parallel(blocks * shares.parts, |task| self.multiply(task));
            if shares.parts > 1 {
                context.parallel(blocks * self.finishers, |task| self.finish(task));
            }
            self.epilogue.finish(self.s, context);
        }
    }
}
