//! Sums over pixels. Each step of a product takes one strip.
//!
//! B's rows may lie any distance apart, so B is the band, in which every position of the window
//! and every stride is only an offset. A is then the gradient, transposed, and so are the sums.

use std::ops::Range;

use shardwise_graph::fused::Stage;

use super::pace::Pace;
use super::product::{Operand, Product, WIDTH};
use super::segments::{Pair, segments};
use super::strips::{self, Strip, strips};
use super::{CACHE, GROUP};
use crate::Tensor;
use crate::contract::band::Band;
use crate::contract::blocks::{Block, Blocks};
use crate::contract::pixel_sum::{Costs, PixelSum, WeightGradient};
use crate::epilogue::Values;
use crate::simd::{Element, MatrixUnit, SIDE, Simd};
use crate::work::{Context, Scratch, Task, ThreadRegion, Work, chunks};

/// The words of a register.
const SQUARE: usize = SIDE * SIDE;

const COSTS: Costs = Costs {
    cache: CACHE,
    rows: WIDTH,
    panel: WIDTH,
    channel_units: [WIDTH; 2],
    widest: 512,
    packing: 100,
    sharing: 150,
};

struct OuterProducts<S> {
    s: S,
    unit: MatrixUnit,
    sum: PixelSum,
    blocks: Blocks,
    most_strips: usize,
    pixels: ThreadRegion,
    /// The gradient, as `[columns / WIDTH][strip][WIDTH][slot]`.
    gradients: ThreadRegion,
    /// What a slot without a pixel reads as its gradient.
    zeros: ThreadRegion,
    steps: ThreadRegion,
    /// As `[two segments][column][WIDTH]`, and one group of them the right way round.
    sums: ThreadRegion,
    upright: ThreadRegion,
    scratch: Scratch,
}

pub(in crate::contract) fn prepare<S: Simd>(
    s: S,
    unit: MatrixUnit,
    problem: WeightGradient,
    stages: &[Stage<Tensor>],
    threads: usize,
) -> Box<dyn Work> {
    let (sum, cuts) = PixelSum::new(problem, true, &COSTS, threads);
    let (band, width) = (&sum.band, cuts.columns.longest().next_multiple_of(WIDTH));
    let most_strips = strips::most(band, sum.slab_lines);
    let kept = match band.lines() > sum.slab_lines {
        true => (cuts.taps * cuts.channels.longest().div_ceil(SIDE)).div_ceil(2) * width,
        false => WIDTH,
    };
    let mut scratch = Scratch::default();
    Box::new(OuterProducts {
        pixels: scratch.per_thread(band.size(sum.slab_lines) + SIDE * band.spacing()),
        gradients: scratch.per_thread(most_strips * SIDE * width),
        zeros: scratch.per_thread(width),
        steps: scratch.per_thread(2 * most_strips),
        sums: scratch.per_thread(kept * WIDTH),
        upright: scratch.per_thread(WIDTH * GROUP),
        blocks: Blocks::new(cuts, WIDTH, false, stages, threads, &mut scratch),
        scratch,
        s,
        unit,
        sum,
        most_strips,
    })
}

impl<S: Simd> OuterProducts<S> {
    /// Fills the band for `lines` and, if it `packs` them, their gradients. Returns the steps.
    unsafe fn load<'a>(
        &self,
        task: &Task<'_>,
        block: &Block,
        lines: Range<usize>,
        packs: bool,
    ) -> &'a [[u32; 2]] {
        let band = self.sum.band_of(block);
        let (Band { down, across, .. }, spacing) = (band, band.spacing());
        let [own, partners] = self.sum.gradient_rows(block, 0..band.lines());
        let row_steps = [down.outputs * across.outputs, across.outputs, 1];
        let (pixels, steps) = (task.own(self.pixels), task.own(self.steps).cast::<[u32; 2]>());
        let (mut count, mut last) = (0, 0);
        // SAFETY: the lines are within the tensors, and the regions were sized for the most strips.
        unsafe {
            let end = band.fill(self.s, lines.clone(), block.channels.clone(), pixels);
            if packs {
                task.own(self.zeros).write_bytes(0, block.columns.len());
            }
            for strip in strips(band.row_runs(lines, own.start, row_steps), spacing) {
                let offset = u32::try_from(strip.offset).expect("a band is under 16 GB");
                steps.add(count).write([(2 * count * SQUARE) as u32, offset]);
                if packs {
                    let to = task.own(self.gradients).add(2 * count * SQUARE);
                    with_element!(self.sum.gradient.dtype, E => if const { E::IN_PAIRS } {
                        self.pack::<E>(task, block, &strip, [partners.start - own.start, partners.end], to);
                    });
                }
                (count, last) = (count + 1, strip.offset);
            }
            // The last slots may pass the end. They meet zeros, but a NaN would outlast that.
            let window = band.tap_offset(down.kernel - 1, across.kernel - 1) + band.pitch;
            let reach = pixels.add(last + (SIDE - 1) * spacing + window);
            end.write_bytes(0, reach.offset_from(end).max(0).unsigned_abs());
            std::slice::from_raw_parts(steps, count)
        }
    }

    /// Packs a strip's gradients, each with the one `distance` rows on, if that is before `end`.
    unsafe fn pack<E: Element>(
        &self,
        task: &Task<'_>,
        block: &Block,
        strip: &Strip,
        [distance, end]: [usize; 2],
        to: *mut f32,
    ) {
        let (s, zeros) = (self.s, task.own(self.zeros).cast::<E>());
        let [low, high] = [0, distance].map(|further| {
            std::array::from_fn::<_, SIDE, _>(|slot| match strip.rows[slot] + further {
                row if strip.used >> slot & 1 == 0 || further > 0 && row >= end => zeros,
                row => self.sum.gradient.at(row, block.columns.start),
            })
        });
        // SAFETY: each slot reads the block's columns of a row of the gradient or of the zeros, and
        // the region has two registers for each strip and panel.
        s.enable(#[inline(always)] || unsafe {
            for columns in chunks(0..block.columns.len(), SIDE) {
                let (at, mut square) = (columns.start, [s.zero(); SIDE]);
                // The same loads, but the first have constant sizes.
                match columns.len() {
                    SIDE => unroll!(wide i < SIDE => square[i] = E::load_zipped(s, low[i].add(at), high[i].add(at), SIDE)),
                    lanes => unroll!(wide i < SIDE => square[i] = E::load_zipped(s, low[i].add(at), high[i].add(at), lanes)),
                }
                s.transpose(&mut square);
                let to = to.add((at / WIDTH * self.most_strips * WIDTH + at % WIDTH) * SIDE);
                unroll!(wide i < SIDE => s.store(to.add(i * SIDE), square[i], SIDE));
            }
        });
    }

    /// Transposes `columns` of a product's `sums`, and writes each segment's rows from `to` on.
    unsafe fn turn(
        &self,
        sums: *const f32,
        pair: &Pair,
        columns: usize,
        to: [*mut f32; 2],
        pitch: usize,
    ) {
        let s = self.s;
        // SAFETY: a product's sums are whole registers, and `to` has whole vectors in each of a
        // segment's rows.
        s.enable(#[inline(always)] move || unsafe {
            for half in (0..2).filter(|&half| pair.0[half].count > 0) {
                let (sums, rows, to) = (sums.add(half * SIDE), pair.0[half].count, to[half]);
                for column in (0..columns).step_by(SIDE) {
                    let mut square = [s.zero(); SIDE];
                    unroll!(wide i < SIDE => square[i] = s.load(sums.add((column + i) * WIDTH), SIDE));
                    s.transpose(&mut square);
                    unroll!(wide i < SIDE => if i < rows { s.store(to.add(i * pitch + column), square[i], SIDE) });
                }
            }
        });
    }

    /// Where the finished sums of `pair` go from `column` of the block on, with their pitch: to
    /// the block's own if it is shared, and else to the group that the epilogue takes next.
    #[inline(always)]
    fn destination(
        &self,
        task: &Task<'_>,
        block: &Block,
        pair: &Pair,
        column: usize,
    ) -> ([*mut f32; 2], usize) {
        let (first, rows, pitch) = match self.blocks.cuts.shares.parts {
            1 => (task.own(self.upright).wrapping_add(column % GROUP), [0, pair.0[0].count], GROUP),
            _ => (
                self.blocks.sums(task).wrapping_add(column),
                pair.0.map(|it| it.place),
                block.width,
            ),
        };
        (rows.map(|row| first.wrapping_add(row * pitch)), pitch)
    }

    unsafe fn task(&self, task: &mut Task<'_>) {
        let (Self { sum, blocks, .. }, (block, lines)) = (self, self.blocks.of_task(task));
        let (pixels, spacing) = (task.own(self.pixels), sum.band.spacing());
        let (keeps_sums, columns) = (lines.len() > sum.slab_lines, block.columns.clone());
        let size = [blocks.cuts.taps * block.channels.len(), columns.len()];
        // SAFETY: blocks lie within the tensors and never meet, and the regions were sized for the
        // longest parts.
        unsafe {
            let sink = blocks.sink_if_unshared(task, &block);
            let repacks = keeps_sums || sink.is_none();
            let (unit, mut pace) = (self.unit.shape(SIDE), Pace::new());
            for slab in sum.slabs(&lines) {
                let (accumulate, is_last) = (slab.start > lines.start, slab.end == lines.end);
                let sink = sink.as_ref().filter(|_| is_last);
                let packs =
                    repacks || task.worker.must_fill(0, task.index / blocks.cuts.channels.parts);
                let steps = self.load(task, &block, slab.clone(), packs);
                let upcoming = sum.upcoming(blocks, task, &block, slab.end..lines.end, repacks);
                pace.start(size, steps.len(), sink.is_some(), upcoming);

                let mut segments = segments(&sum.band, &blocks.cuts, &block);
                let (mut pair, mut c) = (Pair::take(&mut segments), task.own(self.sums));
                while pair.0[0].count > 0 {
                    let next = Pair::take(&mut segments);
                    pace.start_round(sink, next.rows(), &columns);
                    let b = Operand::new(
                        pixels,
                        pair.0.map(|it| it.offset),
                        pair.0[1].count > 0,
                        spacing,
                    );
                    for group in chunks(columns.clone(), GROUP) {
                        for part in chunks(group.clone(), WIDTH) {
                            let column = part.start - columns.start;
                            let first =
                                task.own(self.gradients).add(column * self.most_strips * SIDE);
                            let a = Operand::new(first, [0, SQUARE], part.len() > SIDE, SIDE);
                            Product { a, b, steps, keeps_a: false, c, c_pitch: WIDTH, accumulate }
                                .run(&unit, || pace.tick());
                            if is_last {
                                let (to, pitch) = self.destination(task, &block, &pair, column);
                                self.turn(c, &pair, part.len(), to, pitch);
                            }
                            if keeps_sums {
                                c = c.add(WIDTH * WIDTH);
                            }
                        }
                        let Some(sink) = sink else { continue };
                        for (row, rows) in pair.groups() {
                            pace.tick();
                            let first = task.own(self.upright).add(row * GROUP);
                            sink.put(self.s, Values { first, pitch: GROUP }, &rows, group.clone());
                        }
                    }
                    pair = next;
                }
                pace.finish();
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
