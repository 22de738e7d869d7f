//! Sums over pixels: a convolution's weight gradient, and the product `aᵀ · b`.
//!
//! The rows of a tile are input channels at one position of the window, and its columns output
//! channels. A task keeps a block of the result in cache while the pixels stream past.

use std::ops::Range;

use shardwise_graph::fused::Stage;

use super::band::{Band, Images, Slide, Words};
use super::blocks::{Block, Blocks, Cuts};
use super::lookahead::{Lookahead, Patch, Requests};
use super::panels::{Panels, RowChoice};
use super::row_tiles::for_row_tiles;
use super::tile::{Ahead, Tile, panel_width};
use crate::Tensor;
use crate::epilogue::{TILE_ROWS, Values};
use crate::simd::{MAX_LANES, Simd};
use crate::tensor::Matrix;
use crate::work::{Context, Scratch, Split, Task, ThreadRegion, Work, chunks};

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

struct OuterProducts<S> {
    s: S,
    gradient: Matrix,
    band: Band,
    blocks: Blocks,
    /// The lines that are packed at one time.
    slab_lines: usize,
    panel_width: usize,
    pixels: ThreadRegion,
    panels: ThreadRegion,
    runs: ThreadRegion,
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
        } else if pixels.is_multiple_of(2) {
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
    let (cuts, slab_lines) = choose_cuts::<S>(&outer, band.lines(), threads);
    // The tile walks from pixel to pixel. An odd number of cache lines between them uses every set.
    band.pitch = match cuts.channels.longest() {
        few @ ..MAX_LANES => few,
        many => (many.div_ceil(MAX_LANES) | 1) * MAX_LANES,
    };
    let panel_width = panel_width::<S>(outer.columns);
    let width = cuts.columns.longest().next_multiple_of(panel_width);
    let mut scratch = Scratch::default();
    Box::new(OuterProducts {
        pixels: scratch.per_thread(band.size(slab_lines)),
        panels: scratch.per_thread(slab_lines * outer.across.outputs * width),
        runs: scratch.per_thread(slab_lines),
        blocks: Blocks::new(
            cuts,
            panel_width,
            band.lines() > slab_lines,
            stages,
            threads,
            &mut scratch,
        ),
        scratch,
        s,
        gradient: outer.gradient,
        band,
        slab_lines,
        panel_width,
    })
}

/// Large blocks pack each pixel fewer times, and small ones balance the threads without sharing.
/// This picks the best by a rough count of cycles, with the lines to pack at one time.
fn choose_cuts<S: Simd>(outer: &Outer, lines: usize, threads: usize) -> (Cuts, usize) {
    let (cache, panel, batches) = (S::CACHE / 4, panel_width::<S>(outer.columns), outer.batches);
    let (line, taps) = (outer.across.outputs, outer.down.kernel * outer.across.kernel);
    // A result too large for the cache leaves best in an even stream, not after a block's last slab.
    let streams_out = taps == 1 && outer.images.channels * outer.columns > cache;
    let pixels = lines * line;
    if pixels <= if streams_out { cache / 256 } else { 64 } {
        // All pixels fit at once, so no sums are kept. Long rows suit the memory that takes them.
        // The columns stay packed in up to half the cache, while a few channels at a time pass by.
        let columns = Split::at_most(outer.columns, panel, (cache / 4 / pixels).max(128));
        let most_channels = (cache / 10 / pixels).clamp(48, 384);
        let parts = (8 * threads)
            .div_ceil(batches * columns.parts)
            .max(outer.images.channels.div_ceil(most_channels));
        let channels = Split::new(outer.images.channels, 48, parts);
        return (Cuts { batches, taps, channels, columns, shares: Split::new(lines, 1, 1) }, lines);
    }
    let mut candidates = Vec::new();
    for width in [64, 128, 192, 256, 384, 512] {
        let columns = Split::at_most(outer.columns, panel, width);
        let fewest =
            Split::at_most(outer.images.channels, MAX_LANES, cache / 3 / taps / columns.longest())
                .parts;
        for parts in [fewest, fewest + 1, 2 * fewest, 4 * fewest] {
            let channels = Split::new(outer.images.channels, MAX_LANES, parts);
            let blocks = batches * channels.parts * columns.parts;
            let shares = [0, 1, 2, 4, 8]
                .map(|per_thread| Split::new(lines, 1, (per_thread * threads).div_ceil(blocks)));
            candidates.extend(shares.map(|shares| Cuts {
                batches,
                taps,
                channels,
                columns,
                shares,
            }));
        }
    }
    let packed_per_pixel = |cuts: &Cuts| {
        outer.down.step() * outer.across.step() * cuts.channels.longest() + cuts.columns.longest()
    };
    let time = |cuts: &Cuts| {
        let block =
            (taps * cuts.channels.longest()).next_multiple_of(TILE_ROWS) * cuts.columns.longest();
        let sharing = if cuts.shares.parts > 1 { 24 * block } else { 0 };
        let task = cuts.shares.longest() * line * (block + 8 * packed_per_pixel(cuts)) + sharing;
        // Threads run unevenly, which leaves one idle for part of a task at the end.
        task * (cuts.blocks() * cuts.shares.parts).div_ceil(threads)
            + if threads > 1 { task / 6 } else { 0 }
    };
    let cuts = candidates.into_iter().min_by_key(time).expect("there are candidates");
    (cuts, ((cache / 4 / packed_per_pixel(&cuts)).clamp(48, 384) / line).clamp(1, lines))
}

impl<S: Simd> OuterProducts<S> {
    /// The gradient's rows for `lines`, and for pairs those of their partners.
    fn gradient_rows(&self, block: &Block, lines: Range<usize>) -> [Range<usize>; 2] {
        let Band { images, down, across, .. } = &self.band;
        let image = down.outputs * across.outputs;
        let (base, distance) = (block.batch * images.count * image, self.band.layers() * image);
        let (first, end) = (base + lines.start * across.outputs, base + lines.end * across.outputs);
        [first..end, first + distance..(end + distance).min(base + images.count * image)]
    }

    /// What the first slab of `lines` reads: its pixels and, if it `packs` them, its gradients.
    fn sources(&self, block: &Block, lines: Range<usize>, packs: bool) -> [Patch; 4] {
        let lines = lines.start..lines.end.min(lines.start + self.slab_lines);
        let [pixels, partners] = self.band_of(block).sources(lines.clone(), block.channels.clone());
        let gradients = self.gradient_rows(block, lines).map(|rows| match packs {
            true => Patch::new(self.gradient, rows, block.columns.clone()),
            false => Patch::default(),
        });
        [pixels, partners, gradients[0], gradients[1]]
    }

    fn band_of(&self, block: &Block) -> Band {
        let (mut band, image) = (self.band, self.band.down.size * self.band.across.size);
        band.images.matrix = band.images.matrix.from(block.batch * band.images.count * image, 0);
        band
    }

    /// Packs the gradient of `lines`.
    unsafe fn pack(&self, block: &Block, lines: Range<usize>, to: Panels) {
        let [rows, partners] = self.gradient_rows(block, lines);
        let partners = (self.band.words == Words::ImagePairs)
            .then(|| (partners.start - rows.start, partners.len()));
        let (from, rows) = (
            self.gradient.from(rows.start, block.columns.start),
            RowChoice { count: rows.len(), step: 1, partners },
        );
        // SAFETY: the caller's promise.
        unsafe { to.pack_rows(self.s, from, rows, block.columns.len()) };
    }

    unsafe fn task(&self, task: &mut Task<'_>) {
        let (block, lines) = self.blocks.of_task(task);
        let (band, line) = (self.band_of(&block), self.band.across.outputs);
        let (pixels, sums) = (task.own(self.pixels), self.blocks.sums(task));
        let slabs = Split::at_most(lines.len(), 1, self.slab_lines);
        let tap_offset = |tap: usize| {
            tap / band.across.kernel * band.row_pitch() + tap % band.across.kernel * band.pitch
        };
        // SAFETY: the caller's promise, and the regions were sized for the longest parts.
        unsafe {
            let sink = self.blocks.sink_if_unshared(task, &block);
            let keeps_sums = sink.is_none() || slabs.parts > 1;
            let c_pitch = if keeps_sums { block.width } else { self.panel_width };
            let mut requests = Requests::new();
            for (number, slab) in slabs.iter().enumerate() {
                let slab = lines.start + slab.start..lines.start + slab.end;
                let panels = Panels {
                    first: task.own(self.panels),
                    width: self.panel_width,
                    depth: slab.len() * line,
                };
                band.fill(self.s, slab.clone(), block.channels.clone(), pixels);
                if keeps_sums
                    || task.worker.must_fill(0, task.index / self.blocks.cuts.channels.parts)
                {
                    self.pack(&block, slab.clone(), panels);
                }
                // Under a window of one, the lines of a band run on into each other.
                let (count, run_length) =
                    if self.blocks.cuts.taps == 1 { (1, panels.depth) } else { (slab.len(), line) };
                let runs = std::slice::from_raw_parts_mut(task.own(self.runs).cast::<u32>(), count);
                let ahead = match slab.end < lines.end {
                    true => self.sources(&block, slab.end..lines.end, true),
                    false => {
                        self.blocks.after(task).map_or_else(Default::default, |(next, lines)| {
                            self.sources(&next, lines, keeps_sums || next.columns != block.columns)
                        })
                    }
                };
                let tiles = self.blocks.cuts.taps * block.channels.len() / TILE_ROWS;
                let mut lookahead = Lookahead::new(ahead, tiles);
                runs.iter_mut()
                    .zip(band.walk(slab))
                    .for_each(|(run, (_, _, offset))| *run = offset as u32);
                let sink = sink.as_ref().filter(|_| number + 1 == slabs.parts);
                let words = panels.depth * (block.width / self.panel_width);
                for_row_tiles(self.blocks.row_runs(&block, tap_offset), |place, rows, next| {
                    if let Some(sink) = sink {
                        if place == 0 {
                            requests.push_epilogue(sink, &rows.rows, block.columns.clone());
                        }
                        requests.push_epilogue(sink, next, block.columns.clone());
                    }
                    lookahead.tick(&mut requests);
                    requests.start(words);
                    let mut tile = Tile {
                        a: rows.offsets.map(|offset| pixels.add(offset).cast_const()),
                        runs,
                        run_length,
                        a_step: band.across.step() * band.pitch,
                        b: panels.first,
                        b_pitch: self.panel_width,
                        c: sums,
                        c_pitch,
                        accumulate: number > 0,
                        rows: rows.rows.count,
                        vectors: 0,
                        pairs: band.words == Words::ImagePairs,
                    };
                    for panel in chunks(block.columns.clone(), self.panel_width) {
                        let column = panel.start - block.columns.start;
                        (tile.b, tile.vectors) =
                            (panels.panel(column), panel.len().div_ceil(S::LANES));
                        if keeps_sums {
                            tile.c = sums.add(place * TILE_ROWS * c_pitch + column);
                        }
                        tile.run(self.s, Ahead::Requests(&mut requests));
                        if let Some(sink) = sink {
                            let values = Values { first: tile.c, pitch: c_pitch };
                            sink.put(self.s, values, &rows.rows, panel);
                        }
                    }
                    requests.finish();
                });
            }
        }
    }
}

impl<S: Simd> Work for OuterProducts<S> {
    fn scratch(&self) -> Scratch {
        self.scratch
    }

    unsafe fn run(&self, context: &mut Context<'_>) {
        // SAFETY: the caller's promise.
        unsafe { self.blocks.run(self.s, context, |task| self.task(task)) }
    }
}
