//! Sums over pixels. Each step of a product takes one strip.
//!
//! B's rows may lie any distance apart, so B is the band, in which every position of the window
//! and every stride is only an offset. A is then the gradient, transposed, and so are the sums.

use std::ops::Range;

use shardwise_graph::fused::Stage;

use super::CACHE;
use super::product::{Operand, Product, WIDTH};
use super::strips::{self, Strip, strips};
use crate::Tensor;
use crate::contract::band::Band;
use crate::contract::blocks::{Block, Blocks};
use crate::contract::lookahead::Requests;
use crate::contract::pixel_sum::{Costs, Outer, PixelSum};
use crate::epilogue::{Rows, TILE_ROWS, Values};
use crate::simd::{Element, MatrixUnit, SIDE, Simd};
use crate::work::{Context, Scratch, Task, ThreadRegion, Work, chunks};

/// The columns that go to the epilogue together.
const GROUP: usize = 2 * WIDTH;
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

/// Up to a register's worth of the result's rows, which are neighbours in the band too.
#[derive(Clone, Copy, Default)]
struct Segment {
    /// Where they start in a window, in the block's sums and in the result.
    offset: usize,
    place: usize,
    row: usize,
    count: usize,
}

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
    outer: Outer,
    stages: &[Stage<Tensor>],
    threads: usize,
) -> Box<dyn Work> {
    let (sum, cuts) = PixelSum::new(outer, true, &COSTS, threads);
    let (band, width) = (&sum.band, cuts.columns.longest().next_multiple_of(WIDTH));
    let most_strips = strips::most(band, sum.slab_lines);
    let kept = match band.lines() > sum.slab_lines {
        true => (cuts.taps * cuts.channels.longest().div_ceil(SIDE)).div_ceil(2) * width,
        false => WIDTH,
    };
    let mut scratch = Scratch::default();
    Box::new(OuterProducts {
        pixels: scratch.per_thread(band.size(sum.slab_lines) + SIDE * strips::spacing(band)),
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
    /// The segments of `block` two by two, and then empty ones.
    #[inline(always)]
    fn segments(&self, block: &Block) -> impl FnMut() -> [Segment; 2] {
        let (band, cuts, channels) = (&self.sum.band, &self.blocks.cuts, block.channels.clone());
        // With so few channels that pixels touch, a row of the window is one span.
        let touch = band.pitch == channels.len() && cuts.channels.parts == 1;
        let (width, span) = (band.across.kernel, if touch { band.across.kernel } else { 1 });
        let mut all = (0..cuts.taps).step_by(span).flat_map(move |tap| {
            let offset = tap / width * band.row_pitch() + tap % width * band.pitch;
            let row = (block.batch * cuts.taps + tap) * cuts.channels.total + channels.start;
            let place = tap * channels.len();
            chunks(0..span * channels.len(), SIDE).map(move |part| Segment {
                offset: offset + part.start,
                place: place + part.start,
                row: row + part.start,
                count: part.len(),
            })
        });
        move || [(); 2].map(|()| all.next().unwrap_or_default())
    }

    /// Fills the band for `lines` and, if it `packs` them, their gradients. Returns the steps.
    unsafe fn load<'a>(
        &self,
        task: &Task<'_>,
        block: &Block,
        lines: Range<usize>,
        packs: bool,
    ) -> &'a [[u32; 2]] {
        let band = self.sum.band_of(block);
        let (Band { down, across, .. }, spacing) = (band, strips::spacing(&band));
        let [own, partners] = self.sum.gradient_rows(block, 0..band.lines());
        let row_steps = [down.outputs * across.outputs, across.outputs, 1];
        let (pixels, steps) = (task.own(self.pixels), task.own(self.steps).cast::<[u32; 2]>());
        let (mut count, mut last) = (0, 0);
        // SAFETY: the caller's promise, and the regions were sized for the most strips.
        unsafe {
            let end = band.fill(self.s, lines.clone(), block.channels.clone(), pixels);
            task.own(self.zeros).write_bytes(0, block.columns.len());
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
            let window = (down.kernel - 1) * band.row_pitch() + across.kernel * band.pitch;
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
        // SAFETY: the caller's promise.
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

    /// Transposes `columns` of the `sums` of a segment into `rows` rows that are `pitch` apart.
    unsafe fn turn(
        &self,
        sums: *const f32,
        [rows, columns]: [usize; 2],
        to: *mut f32,
        pitch: usize,
    ) {
        let s = self.s;
        // SAFETY: the caller's promise.
        s.enable(#[inline(always)] move || unsafe {
            for column in (0..columns).step_by(SIDE) {
                let mut square = [s.zero(); SIDE];
                unroll!(wide i < SIDE => square[i] = s.load(sums.add((column + i) * WIDTH), SIDE));
                s.transpose(&mut square);
                unroll!(wide i < SIDE => if i < rows { s.store(to.add(i * pitch + column), square[i], SIDE) });
            }
        });
    }

    unsafe fn task(&self, task: &mut Task<'_>) {
        let (block, lines) = self.blocks.of_task(task);
        let (pixels, spacing) = (task.own(self.pixels), strips::spacing(&self.sum.band));
        let (keeps_sums, columns) = (lines.len() > self.sum.slab_lines, block.columns.clone());
        // SAFETY: the caller's promise, and the regions were sized for the longest parts.
        unsafe {
            let sink = self.blocks.sink_if_unshared(task, &block);
            let repacks = keeps_sums || sink.is_none();
            let unit = self.unit.shape(SIDE);
            let [mut soon, mut later] = [Requests::new(), Requests::new()];
            for slab in self.sum.slabs(&lines) {
                let (accumulate, is_last) = (slab.start > lines.start, slab.end == lines.end);
                let sink = sink.as_ref().filter(|_| is_last);
                let packs = repacks
                    || task.worker.must_fill(0, task.index / self.blocks.cuts.channels.parts);
                let steps = self.load(task, &block, slab.clone(), packs);
                let groups = columns.len().div_ceil(GROUP);
                let ticks =
                    steps.len() * columns.len().div_ceil(WIDTH) + sink.map_or(0, |_| 6 * groups);
                let upcoming =
                    self.sum.upcoming(&self.blocks, task, &block, slab.end..lines.end, repacks);
                upcoming.into_iter().for_each(|patch| later.push(patch));
                later
                    .spread(ticks * (self.blocks.cuts.taps * block.channels.len()).div_ceil(WIDTH));

                let mut segments = self.segments(&block);
                let (mut pair, mut sums) = (segments(), task.own(self.sums));
                while pair[0].count > 0 {
                    let next = segments();
                    if let Some(sink) = sink {
                        soon.push_rows(
                            sink,
                            next.iter().map(|it| it.row..it.row + it.count),
                            columns.clone(),
                        );
                    }
                    soon.spread(ticks);
                    let mut ask = || (soon.ask(), later.ask()).0;
                    let start = |segment: usize| pixels.add(pair[segment].offset).cast_const();
                    let b = Operand {
                        first: start(0),
                        second: (pair[1].count > 0).then(|| start(1)),
                        pitch: spacing,
                    };
                    for group in chunks(0..columns.len(), GROUP) {
                        // The rows of each segment, in the group's columns.
                        let place = |segment: usize| match sink {
                            Some(_) => {
                                (task.own(self.upright).add(segment * pair[0].count * GROUP), GROUP)
                            }
                            None => (
                                self.blocks
                                    .sums(task)
                                    .wrapping_add(pair[segment].place * block.width + group.start),
                                block.width,
                            ),
                        };
                        for Range { start, end } in chunks(group.clone(), WIDTH) {
                            let first = task
                                .own(self.gradients)
                                .add(start * self.most_strips * SIDE)
                                .cast_const();
                            let a = Operand {
                                first,
                                second: (end - start > SIDE).then(|| first.add(SQUARE)),
                                pitch: SIDE,
                            };
                            Product {
                                a,
                                b,
                                steps,
                                keeps_a: false,
                                c: sums,
                                c_pitch: WIDTH,
                                accumulate,
                            }
                            .run(&unit, &mut ask);
                            for segment in (0..2).filter(|&it| is_last && pair[it].count > 0) {
                                let ((to, pitch), size) =
                                    (place(segment), [pair[segment].count, end - start]);
                                self.turn(
                                    sums.add(segment * SIDE),
                                    size,
                                    to.add(start - group.start),
                                    pitch,
                                );
                            }
                            if keeps_sums {
                                sums = sums.add(WIDTH * WIDTH);
                            }
                        }
                        let Some(sink) = sink else { continue };
                        for part in chunks(0..pair[0].count + pair[1].count, TILE_ROWS) {
                            ask();
                            let row = |r: usize| match r.checked_sub(pair[0].count) {
                                Some(r) => pair[1].row + r,
                                None => pair[0].row + r,
                            };
                            let rows = Rows {
                                index: std::array::from_fn(|r| row(part.start + r)),
                                count: part.len(),
                            };
                            let values =
                                Values { first: place(0).0.add(part.start * GROUP), pitch: GROUP };
                            sink.put(
                                self.s,
                                values,
                                &rows,
                                columns.start + group.start..columns.start + group.end,
                            );
                        }
                    }
                    soon.finish();
                    pair = next;
                }
                later.finish();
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
