//! Depthwise convolution, in all three passes.
//!
//! No channel meets another, so there is no matrix product: a vector holds neighbouring channels of one
//! pixel, and each is multiplied by its own tap. With 9 to 49 products for each number that is read,
//! memory matters as much as arithmetic. So images are read where they lie, a line at a time, and taps that
//! fall on padding are skipped. Compare Zhang, Lo and Lu, "High Performance Depthwise and Pointwise
//! Convolutions on Mobile Devices" (2020), whose register tile also stays on the output.
//!
//! The input's gradient is the same sum over `dy` with other [`geometry`], and the weight's gradient
//! visits the same triples of pixel, tap and output. So one [`tile`] serves all three.

mod geometry;
mod source;
mod tile;

use std::ops::Range;

use shardwise_graph::fused::Fused;
use shardwise_graph::ops::{Conv, Pass};

use self::geometry::Geometry;
use self::source::{Reader, Source};
use self::tile::{KernelRow, Tile, WIDTH};
use super::lookahead::Requests;
use crate::Tensor;
use crate::epilogue::{Epilogue, Rows, Sink, TILE_ROWS, Values};
use crate::simd::{MAX_LANES, Simd};
use crate::tensor::{Matrix, Normalizer};
use crate::work::{
    Context, Scratch, SharedRegion, Split, Task, ThreadRegion, Work, chunks, task_count,
};

/// The most channels of a task. Many repay the set-up of each tile, and are long runs in memory.
const MOST_CHANNELS: usize = 512;
/// The words of results that are made at one time: about half the nearest cache.
const PIECE_WORDS: usize = 4608;
/// The most rounds of a line that a task takes, so that long sequences divide too.
const LONGEST_STRIP: usize = 32 * WIDTH;
/// With fewer pixels to a task, packing its weights or adding up its sums would show.
const FEWEST_PIXELS: usize = 128;

/// What the pass does with the outputs and the weights.
enum Role {
    /// It makes the outputs, from this weight.
    Convolve(Matrix),
    /// It reads the outputs' gradient, and adds to each task's own sums for the weight.
    WeightGradient(Source, SharedRegion),
}

struct Depthwise<S> {
    s: S,
    geometry: Geometry,
    source: Source,
    role: Role,
    /// A task takes one part of each: of the output's rows of pixels over all images, of the rounds of
    /// such a line, and of the channels.
    lines: Split,
    strips: Split,
    channels: Split,
    /// Words from one pixel or tap to the next in scratch memory.
    pitch: usize,
    /// The rounds that are computed at one time, and the pixels that can wait for the epilogue.
    piece: usize,
    capacity: usize,
    /// A task's weights as `[vector][tap][lane]`, or their gradient as `[tap][channel]`.
    weights: ThreadRegion,
    pending: ThreadRegion,
    kernel_rows: ThreadRegion,
    epilogue: Epilogue,
    scratch: Scratch,
}

pub(super) fn prepare<S: Simd>(
    s: S,
    conv: &Conv,
    work: &Fused<Tensor>,
    threads: usize,
) -> Box<dyn Work> {
    let (images, second) = (&work.inputs[0], &work.inputs[1]);
    let is_gradient = conv.pass == Pass::WeightGradient;
    let output = if is_gradient { &second.ty.shape } else { &work.shape };
    let geometry = Geometry::new(conv, &images.ty.shape, output);
    let (taps, [height, width]) = (geometry.taps(), geometry.output);
    let (all_lines, pixels) = (output[0] * height, output[0] * height * width);

    let cycles = (pixels * (taps + 8) + 4 * images.ty.rows()) * conv.groups.div_ceil(S::LANES) / 2;
    let tasks = task_count(cycles, threads);
    let strips = Split::at_most(width.div_ceil(geometry.period), WIDTH, LONGEST_STRIP);
    let most_parts = (pixels / strips.parts / FEWEST_PIXELS).clamp(1, all_lines);
    let blocks = Split::at_most(conv.groups, MAX_LANES, MOST_CHANNELS).parts;
    let lines = Split::new(all_lines, 1, tasks.div_ceil(blocks * strips.parts).min(most_parts));
    let groups = lines.parts * strips.parts;
    let channels = Split::new(conv.groups, MAX_LANES, blocks.max(tasks.min(threads) / groups));

    let pitch = channels.longest().next_multiple_of(MAX_LANES);
    let piece = (PIECE_WORDS / pitch / geometry.period / WIDTH).clamp(1, 6) * WIDTH;
    let capacity = (piece * geometry.period).min(width).max(3 * WIDTH);
    let mut scratch = Scratch::default();
    let strip_sources = strips.iter().map(|rounds| geometry.sources(rounds).len());
    let source = Source::new::<S>(
        images,
        work.activation.as_ref().map(Normalizer::new),
        geometry.input[1],
        [geometry.rows_in_reach, strip_sources.max().unwrap_or(0), pitch],
        &mut scratch,
    );
    let role = if is_gradient {
        let ring = [1, (strips.longest() * geometry.period).min(width), pitch];
        let gradient = Source::new::<S>(second, None, width, ring, &mut scratch);
        Role::WeightGradient(gradient, scratch.shared(channels.parts * groups * taps * pitch))
    } else {
        Role::Convolve(second.matrix())
    };
    let sum_groups = if is_gradient { 1 } else { groups };
    Box::new(Depthwise {
        weights: scratch.per_thread(taps * pitch),
        pending: scratch.per_thread(if is_gradient { 0 } else { capacity * pitch }),
        kernel_rows: scratch
            .per_thread(geometry.kernel[0] * size_of::<KernelRow>() / size_of::<f32>()),
        epilogue: Epilogue::new(&work.stages, conv.groups, sum_groups, &mut scratch),
        scratch,
        s,
        geometry,
        source,
        role,
        lines,
        strips,
        channels,
        pitch,
        piece,
        capacity,
    })
}

/// The part of the work that one task has. Tasks with the same channels are neighbours.
struct Part {
    /// Its number among the tasks with the same channels.
    group: usize,
    lines: Range<usize>,
    rounds: Range<usize>,
    channels: Range<usize>,
}

/// # Safety
/// Every `unsafe fn` here runs within [`Work::run`]. So the tensors have the shapes that the geometry was
/// made from, and the scratch regions the sizes that `prepare` gave them for the longest parts.
impl<S: Simd> Depthwise<S> {
    fn groups(&self) -> usize {
        self.lines.parts * self.strips.parts
    }

    fn part(&self, task: usize) -> Part {
        let group = task % self.groups();
        Part {
            group,
            lines: self.lines.part(group % self.lines.parts),
            rounds: self.strips.part(group / self.lines.parts),
            channels: self.channels.part(task / self.groups()),
        }
    }

    /// The tile for a line of `part`, with the rows of the image under that line fetched.
    unsafe fn tile<'a>(
        &'a self,
        task: &Task<'_>,
        reader: &Reader<'_>,
        part: &Part,
        line: usize,
        weights: *mut f32,
    ) -> Tile<'a> {
        let (first, mut count) = (task.own(self.kernel_rows).cast::<KernelRow>(), 0);
        for (kernel_row, row) in self.geometry.rows_under(line) {
            let first_tap = kernel_row * self.geometry.kernel[1];
            // SAFETY: the geometry names only rows that exist, and at most one for each of the kernel's.
            unsafe {
                first.add(count).write(KernelRow { pixels: reader.row(self.s, row), first_tap })
            };
            count += 1;
        }
        Tile {
            geometry: &self.geometry,
            // SAFETY: these were just written, and the tile is dropped before the next line's are.
            rows: unsafe { std::slice::from_raw_parts(first, count) },
            pitch: reader.pitch(),
            weights,
            vectors: part.channels.len().div_ceil(S::LANES),
        }
    }

    /// Copies the taps of `channels` to `to`, in the order in which tiles take them.
    unsafe fn pack(&self, weight: Matrix, channels: Range<usize>, mut to: *mut f32) {
        let (s, Geometry { kernel, tap_order, .. }) = (self.s, &self.geometry);
        s.enable(
            #[inline(always)]
            || {
                for vector in chunks(channels, S::LANES) {
                    for first in (0..kernel[0]).map(|row| row * kernel[1]) {
                        for tap in tap_order {
                            let from = weight.at(first + tap, vector.start);
                            // SAFETY: the weight has a row for each tap, and `to` a vector for each of these.
                            unsafe { s.store(to, s.load(from, vector.len()), S::LANES) };
                            to = to.wrapping_add(S::LANES);
                        }
                    }
                }
            },
        );
    }

    /// Passes these `rows` of the result, which lie in `values`, through the epilogue.
    unsafe fn emit(
        &self,
        sink: &Sink<'_>,
        values: *const f32,
        rows: Range<usize>,
        channels: &Range<usize>,
    ) {
        for some in chunks(rows.clone(), TILE_ROWS) {
            let first = values.wrapping_add((some.start - rows.start) * self.pitch);
            let values = Values { first, pitch: self.pitch };
            // SAFETY: the values are whole vectors, and no other task has these channels of these rows.
            unsafe { sink.put(self.s, values, &Rows::consecutive(some), channels.clone()) };
        }
    }

    unsafe fn convolve(&self, task: &mut Task<'_>, weight: Matrix) {
        let (geometry, part) = (&self.geometry, self.part(task.index));
        let (weights, values) = (task.own(self.weights), task.own(self.pending));
        // SAFETY: the parts of two tasks never meet, and the pending pixels stay within the capacity.
        unsafe {
            if task.worker.must_fill(0, part.channels.start) {
                self.pack(weight, part.channels.clone(), weights);
            }
            let sources = geometry.sources(part.rounds.clone());
            let reader = self.source.reader::<S>(task, sources, part.channels.clone());
            let sink = self.epilogue.sink(task, part.group, part.channels.clone());
            let (mut requests, mut pending) = (Requests::new(), 0..0);
            for line in part.lines.clone() {
                let tile = self.tile(task, &reader, &part, line, weights);
                let (first, upcoming) = (line * geometry.output[1], geometry.rows_after(line));
                for rounds in chunks(part.rounds.clone(), self.piece) {
                    let pixels = geometry.outputs(rounds.clone());
                    let pixels = first + pixels.start..first + pixels.end;
                    if pending.end != pixels.start || pending.len() + pixels.len() > self.capacity {
                        self.emit(&sink, values, pending, &part.channels);
                        pending = pixels.start..pixels.start;
                    }
                    reader.request(&mut requests, upcoming.clone(), geometry.share(rounds.clone()));
                    requests.push_rows(
                        &sink,
                        pixels.end..pixels.end + pixels.len(),
                        &part.channels,
                    );
                    let outputs = values.add(pending.len() * self.pitch);
                    tile.run::<S, false>(self.s, rounds, outputs, self.pitch, &mut requests);
                    pending.end = pixels.end;
                }
            }
            self.emit(&sink, values, pending, &part.channels);
        }
    }

    /// Sums one part's share of the weight's gradient, as `[vector][tap][lane]`.
    unsafe fn correlate(&self, task: &Task<'_>, gradient: &Source, sums: SharedRegion) {
        let (geometry, part) = (&self.geometry, self.part(task.index));
        let (size, mut requests) = (geometry.taps() * self.pitch, Requests::new());
        // SAFETY: each task has its own `size` words of sums, and only reads the tensors.
        unsafe {
            let sums = task.shared(sums).add(task.index * size);
            sums.write_bytes(0, size);
            let (sources, outputs) =
                (geometry.sources(part.rounds.clone()), geometry.outputs(part.rounds.clone()));
            let reader = self.source.reader::<S>(task, sources, part.channels.clone());
            let gradient = gradient.reader::<S>(task, outputs, part.channels.clone());
            for line in part.lines.clone() {
                let tile = self.tile(task, &reader, &part, line, sums);
                let (dy, upcoming) = (gradient.row(self.s, line), geometry.rows_after(line));
                for rounds in chunks(part.rounds.clone(), self.piece) {
                    let pixels = geometry.outputs(rounds.clone());
                    reader.request(&mut requests, upcoming.clone(), geometry.share(rounds.clone()));
                    gradient.request(&mut requests, line + 1..line + 2, pixels.clone());
                    let outputs = dy.wrapping_add(pixels.start * gradient.pitch()).cast_mut();
                    tile.run::<S, true>(self.s, rounds, outputs, gradient.pitch(), &mut requests);
                }
            }
        }
    }

    /// Adds up the shares of one block of channels in a fixed order, and passes them on.
    unsafe fn add_shares(&self, task: &Task<'_>, sums: SharedRegion) {
        let (s, taps, channels) = (self.s, self.geometry.taps(), self.channels.part(task.index));
        let (size, totals) = (taps * self.pitch, task.own(self.weights));
        // SAFETY: all shares have been written, and they and the totals have `size` words each.
        unsafe {
            let shares = task.shared(sums).add(task.index * self.groups() * size);
            s.enable(
                #[inline(always)]
                || {
                    for vector in 0..channels.len().div_ceil(S::LANES) {
                        for tap in 0..taps {
                            let first = shares.add((vector * taps + tap) * S::LANES);
                            let mut total = s.zero();
                            for group in 0..self.groups() {
                                total = s.add(total, s.load(first.add(group * size), S::LANES));
                            }
                            s.store(
                                totals.add(tap * self.pitch + vector * S::LANES),
                                total,
                                S::LANES,
                            );
                        }
                    }
                },
            );
            self.emit(&self.epilogue.sink(task, 0, channels.clone()), totals, 0..taps, &channels);
        }
    }
}

impl<S: Simd> Work for Depthwise<S> {
    fn scratch(&self) -> Scratch {
        self.scratch
    }

    unsafe fn run(&self, context: &mut Context<'_>) {
        let tasks = self.channels.parts * self.groups();
        // SAFETY: this is `Work::run`, and `parallel` returns only when all its tasks have ended.
        unsafe {
            self.epilogue.start();
            match &self.role {
                Role::Convolve(weight) => {
                    context.parallel(tasks, |task| self.convolve(task, *weight))
                }
                Role::WeightGradient(gradient, sums) => {
                    context.parallel(tasks, |task| self.correlate(task, gradient, *sums));
                    context.parallel(self.channels.parts, |task| self.add_shares(task, *sums));
                }
            }
            self.epilogue.finish(self.s, context);
        }
    }
}
