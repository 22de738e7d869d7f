//! Sums over pixels: a convolution's weight gradient, and the product `aᵀ · b`.
//!
//! The rows of a tile are input channels at one position of the window, and its columns output
//! channels. A task keeps a block of the result in cache while the pixels stream past.

use std::ops::Range;

use shardwise_graph::fused::Stage;

use super::band::Words;
use super::blocks::{Block, Blocks};
use super::lookahead::{Lookahead, Requests};
use super::panels::{Panels, RowChoice};
use super::pixel_sum::{Costs, PixelSum, WeightGradient};
use super::row_tiles::for_row_tiles;
use super::tile::{Tile, group_width, panel_width};
use crate::Tensor;
use crate::epilogue::{TILE_ROWS, Values};
use crate::simd::{MAX_LANES, Simd};
use crate::work::{Context, Scratch, Task, ThreadRegion, Work, chunks};

struct OuterProducts<S> {
    s: S,
    sum: PixelSum,
    blocks: Blocks,
    panel_width: usize,
    pixels: ThreadRegion,
    panels: ThreadRegion,
    runs: ThreadRegion,
    scratch: Scratch,
}

pub(super) fn prepare<S: Simd>(
    s: S,
    problem: WeightGradient,
    stages: &[Stage<Tensor>],
    pairs: bool,
    threads: usize,
) -> Box<dyn Work> {
    let panel_width = panel_width::<S>(problem.columns);
    let costs = Costs {
        cache: S::CACHE / 4,
        rows: TILE_ROWS,
        panel: panel_width,
        channel_units: [48, MAX_LANES],
        widest: usize::MAX,
        packing: 8,
        sharing: 24,
    };
    let (sum, cuts) = PixelSum::new(problem, pairs, &costs, threads);
    let PixelSum { band, slab_lines, .. } = sum;
    let width = cuts.columns.longest().next_multiple_of(panel_width);
    let mut scratch = Scratch::default();
    Box::new(OuterProducts {
        pixels: scratch.per_thread(band.size(slab_lines)),
        panels: scratch.per_thread(slab_lines * band.across.outputs * width),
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
        sum,
        panel_width,
    })
}

impl<S: Simd> OuterProducts<S> {
    /// Packs the gradient of `lines`.
    unsafe fn pack(&self, block: &Block, lines: Range<usize>, to: Panels) {
        let [rows, partners] = self.sum.gradient_rows(block, lines);
        let partners = (self.sum.band.words == Words::ImagePairs)
            .then(|| (partners.start - rows.start, partners.len()));
        let (from, rows) = (
            self.sum.gradient.from(rows.start, block.columns.start),
            RowChoice { count: rows.len(), step: 1, partners },
        );
        // SAFETY: a block's rows and columns are within the gradient, and the panels were sized for a slab.
        unsafe { to.pack_rows(self.s, from, rows, block.columns.len()) };
    }

    unsafe fn task(&self, task: &mut Task<'_>) {
        let (block, lines) = self.blocks.of_task(task);
        let (band, line) = (self.sum.band_of(&block), self.sum.band.across.outputs);
        let (pixels, sums) = (task.own(self.pixels), self.blocks.sums(task));
        let tap_offset =
            |tap: usize| band.tap_offset(tap / band.across.kernel, tap % band.across.kernel);
        // SAFETY: blocks lie within the tensors and never meet, and the regions were sized for the
        // longest parts.
        unsafe {
            let sink = self.blocks.sink_if_unshared(task, &block);
            let keeps_sums = sink.is_none() || lines.len() > self.sum.slab_lines;
            let group_width = group_width(self.panel_width);
            let c_pitch = if keeps_sums { block.width } else { group_width };
            let mut requests = Requests::new();
            for (number, slab) in self.sum.slabs(&lines).enumerate() {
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
                let ahead =
                    self.sum.upcoming(&self.blocks, task, &block, slab.end..lines.end, keeps_sums);
                let tiles = self.blocks.cuts.taps * block.channels.len() / TILE_ROWS;
                let mut lookahead = Lookahead::new(ahead, tiles);
                runs.iter_mut()
                    .zip(band.walk(slab.clone()))
                    .for_each(|(run, (_, _, offset))| *run = offset as u32);
                let sink = sink.as_ref().filter(|_| slab.end == lines.end);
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
                    for group in chunks(block.columns.clone(), group_width) {
                        let column = group.start - block.columns.start;
                        tile.b = panels.panel(column);
                        if keeps_sums {
                            tile.c = sums.add(place * TILE_ROWS * c_pitch + column);
                        }
                        tile.run_across(self.s, panels, group.len(), &mut requests);
                        if let Some(sink) = sink {
                            let values = Values { first: tile.c, pitch: c_pitch };
                            sink.put(self.s, values, &rows.rows, group);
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
        // SAFETY: the tensors are alive during `Work::run`, and `context` has the scratch memory of
        // `prepare`.
        unsafe { self.blocks.run(self.s, context, |task| self.task(task)) }
    }
}
