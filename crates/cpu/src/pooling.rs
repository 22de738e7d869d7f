//! Max and average pooling, interpolation, and their gradients.

use std::ops::Range;

use shardwise_graph::fused::{Fused, Support};
use shardwise_graph::ops::{Pool, PoolGradient, PoolKind, Regions};
use shardwise_graph::{DType, TensorType};

use crate::Tensor;
use crate::epilogue::{Epilogue, Rows, TILE_ROWS, Values};
use crate::kernels::{HasKernel, Target};
use crate::simd::{Element, MAX_LANES, Simd};
use crate::tensor::{Matrix, Normalizer};
use crate::work::{Context, Scratch, Split, ThreadRegion, Work, chunks, task_count};

/// The regions along one axis.
struct Axis {
    size: usize,
    /// For each output position, the input positions under it.
    spans: Vec<Range<usize>>,
    /// For each output position, this axis's factor of the weight of its first pixel in an average, and
    /// of each later one. They differ only in an interpolation.
    weights: Vec<[f32; 2]>,
    /// For each input position, the output positions over it.
    covers: Vec<Range<usize>>,
}

impl Axis {
    fn new(pool: &Pool, axis: usize, size: usize, outputs: usize) -> Self {
        let spans: Vec<_> =
            (0..outputs).map(|position| pool.regions.span(axis, position, size)).collect();
        let weights = spans.iter().enumerate().map(|(position, span)| {
            [span.start, span.end - 1].map(|pixel| pool.regions.weight(axis, position, size, pixel))
        });
        let weights = weights.collect();
        let cover = |at| {
            spans.partition_point(|span| span.end <= at)
                ..spans.partition_point(|span| span.start <= at)
        };
        Self { size, covers: (0..size).map(cover).collect(), spans, weights }
    }

    #[inline(always)]
    fn weight(&self, position: usize, pixel: usize) -> f32 {
        self.weights[position][usize::from(pixel != self.spans[position].start)]
    }
}

struct Geometry {
    down: Axis,
    across: Axis,
    channels: usize,
    /// The pooled tensor or its gradient.
    pooled: Matrix,
    /// The positions of the maxima. An average pool has none.
    winners: Option<Matrix>,
}

impl Geometry {
    fn new(pool: &Pool, input: &[usize], pooled: &[Tensor]) -> Self {
        let [_, height, width, channels] = pooled[0].image_axes();
        Self {
            down: Axis::new(pool, 0, input[1], height),
            across: Axis::new(pool, 1, input[2], width),
            channels,
            pooled: pooled[0].matrix(),
            winners: (pool.kind == PoolKind::Max).then(|| pooled[1].matrix()),
        }
    }
}

struct Forward<S> {
    s: S,
    geometry: Geometry,
    input: Matrix,
    activation: Option<Normalizer>,
    blends: bool,
    /// The output's lines: its rows of pixels, over all images.
    lines: Split,
}

impl HasKernel for Pool {
    fn support(&self, _: &[&TensorType]) -> Option<Support> {
        Some(Support { epilogue: false, activation: true })
    }

    fn prepare<S: Simd>(&self, target: Target<S>, work: &Fused<Tensor>) -> Box<dyn Work> {
        forward(target.s, self, work, target.threads)
    }
}

impl HasKernel for PoolGradient {
    fn support(&self, _: &[&TensorType]) -> Option<Support> {
        Some(Support::EPILOGUE)
    }

    fn prepare<S: Simd>(&self, target: Target<S>, work: &Fused<Tensor>) -> Box<dyn Work> {
        backward(target.s, &self.pool, work, target.threads)
    }
}

fn forward<S: Simd>(s: S, pool: &Pool, work: &Fused<Tensor>, threads: usize) -> Box<dyn Work> {
    let input = &work.inputs[0];
    Box::new(Forward {
        s,
        geometry: Geometry::new(pool, &input.ty.shape, &work.outputs),
        input: input.matrix(),
        activation: work.activation.as_ref().map(Normalizer::new),
        blends: matches!(pool.regions, Regions::Interpolated(_)),
        lines: Split::new(
            work.shape[0] * work.shape[1],
            1,
            task_count(input.ty.elements().max(work.outputs[0].ty.elements()), threads),
        ),
    })
}

impl<S: Simd> Forward<S> {
    /// Pools `VECTORS` vectors of channels along one line. If it `BLENDS`, each pixel has its own weight.
    #[inline(always)]
    unsafe fn line<E: Element, const VECTORS: usize, const BLENDS: bool>(
        &self,
        line: usize,
        column: usize,
        lanes: usize,
    ) {
        let Geometry { down, across, pooled, winners, .. } = &self.geometry;
        let (s, input, pooled, winners) = (self.s, self.input, *pooled, *winners);
        let (image, y) = (line / down.spans.len(), line % down.spans.len());
        let at = |j: usize| column + j * S::LANES;
        // SAFETY: the spans are inside the image, and the channels exist.
        unsafe {
            let mut norms = [None; VECTORS];
            if let Some(norm) = &self.activation {
                unroll!(j < VECTORS => norms[j] = Some(norm.load(s, at(j), lanes)));
            }
            for (x, span) in across.spans.iter().enumerate() {
                let start = if winners.is_some() { f32::NEG_INFINITY } else { 0.0 };
                let (mut kept, mut winner) = ([s.splat(start); VECTORS], [s.zero(); VECTORS]);
                let mut position = s.zero();
                for row in down.spans[y].clone() {
                    let first_pixel = (image * down.size + row) * across.size;
                    for pixel in first_pixel + span.start..first_pixel + span.end {
                        let weight = match BLENDS {
                            true => down.weight(y, row) * across.weight(x, pixel - first_pixel),
                            false => 1.0,
                        };
                        unroll!(j < VECTORS => {
                            let mut v = E::load(s, input.at(pixel, at(j)), lanes);
                            if let Some(norm) = &norms[j] {
                                v = s.relu(norm.apply(s, v));
                            }
                            if BLENDS {
                                kept[j] = s.mul_add(v, s.splat(weight), kept[j]);
                            } else if winners.is_some() {
                                let wins = s.beats(v, kept[j]);
                                (kept[j], winner[j]) = (s.select(wins, v, kept[j]), s.select(wins, position, winner[j]));
                            } else {
                                kept[j] = s.add(kept[j], v);
                            }
                        });
                        position = s.add(position, s.splat(1.0));
                    }
                }
                let pixel = line * across.spans.len() + x;
                match winners {
                    Some(to) if to.dtype == DType::U8 => {
                        unroll!(j < VECTORS => u8::store(s, to.at(pixel, at(j)), winner[j], lanes));
                    }
                    Some(to) => {
                        unroll!(j < VECTORS => i32::store(s, to.at(pixel, at(j)), winner[j], lanes))
                    }
                    None if BLENDS => {}
                    None => {
                        unroll!(j < VECTORS => kept[j] = s.mul(kept[j], s.splat(down.weights[y][0] * across.weights[x][0])))
                    }
                }
                with_element!(pooled.dtype, Out => unroll!(j < VECTORS => Out::store(s, pooled.at(pixel, at(j)), kept[j], lanes)));
            }
        }
    }
}

impl<S: Simd> Work for Forward<S> {
    unsafe fn run(&self, context: &mut Context<'_>) {
        context.parallel(self.lines.parts, |task| {
            with_element!(self.input.dtype, E => self.s.enable(
                #[inline(always)]
                || for line in self.lines.part(task.index) {
                    // SAFETY: the tensors are alive during `Work::run`, and each line belongs to one task.
                    for_vector_groups!(S, 0..self.geometry.channels, |column, VECTORS, lanes| unsafe {
                        match self.blends {
                            true => self.line::<E, VECTORS, true>(line, column, lanes),
                            false => self.line::<E, VECTORS, false>(line, column, lanes),
                        }
                    });
                },
            ));
        });
    }
}

struct Backward<S> {
    s: S,
    geometry: Geometry,
    /// The pixels of the input's gradient.
    pixels: Split,
    tile: ThreadRegion,
    epilogue: Epilogue,
    scratch: Scratch,
}

fn backward<S: Simd>(s: S, pool: &Pool, work: &Fused<Tensor>, threads: usize) -> Box<dyn Work> {
    let geometry = Geometry::new(pool, &work.shape, &work.inputs);
    let count = work.shape[..3].iter().product::<usize>();
    let pixels =
        Split::new(count, 4 * TILE_ROWS, task_count(2 * count * geometry.channels, threads));
    let mut scratch = Scratch::default();
    let tile = scratch.per_thread(TILE_ROWS * geometry.channels.next_multiple_of(MAX_LANES));
    let epilogue = Epilogue::new(&work.stages, geometry.channels, pixels.parts, &mut scratch);
    Box::new(Backward { s, geometry, pixels, tile, epilogue, scratch })
}

impl<S: Simd> Backward<S> {
    /// Gathers one pixel's gradient from the regions over it, so that no two tasks write to one place.
    #[inline(always)]
    unsafe fn pixel<E: Element, const VECTORS: usize>(
        &self,
        [image, y, x]: [usize; 3],
        column: usize,
        lanes: usize,
        to: *mut f32,
    ) {
        let Geometry { down, across, pooled, winners, .. } = &self.geometry;
        let (s, at) = (self.s, |j: usize| column + j * S::LANES);
        let mut sum = [s.zero(); VECTORS];
        // SAFETY: the covers are inside the pooled image, and `to` has room for whole vectors.
        unsafe {
            for i in down.covers[y].clone() {
                for k in across.covers[x].clone() {
                    let pixel = (image * down.spans.len() + i) * across.spans.len() + k;
                    let Some(winners) = winners else {
                        let weight = s.splat(down.weight(i, y) * across.weight(k, x));
                        unroll!(j < VECTORS => sum[j] = s.mul_add(E::load(s, pooled.at(pixel, at(j)), lanes), weight, sum[j]));
                        continue;
                    };
                    let span = &across.spans[k];
                    let position =
                        (y - down.spans[i].start) * (span.end - span.start) + x - span.start;
                    let position = s.splat(position as i32 as f32);
                    unroll!(j < VECTORS => {
                        let winner = match winners.dtype {
                            DType::U8 => u8::load(s, winners.at(pixel, at(j)), lanes),
                            _ => i32::load(s, winners.at(pixel, at(j)), lanes),
                        };
                        let more = s.add(sum[j], E::load(s, pooled.at(pixel, at(j)), lanes));
                        sum[j] = s.select(s.equal(winner, position), more, sum[j]);
                    });
                }
            }
            unroll!(j < VECTORS => s.store(to.add(at(j)), sum[j], S::LANES));
        }
    }
}

impl<S: Simd> Work for Backward<S> {
    fn scratch(&self) -> Scratch {
        self.scratch
    }

    unsafe fn run(&self, context: &mut Context<'_>) {
        let Geometry { down, across, channels, pooled, .. } = &self.geometry;
        let pitch = channels.next_multiple_of(MAX_LANES);
        // SAFETY: the tensors are alive during `Work::run`, and each pixel belongs to one task.
        unsafe {
            self.epilogue.start();
            context.parallel(self.pixels.parts, |task| {
                let (sink, tile) = (self.epilogue.sink(task, task.index, 0..*channels), task.own(self.tile));
                let pixels = self.pixels.part(task.index);
                let line = pixels.start / across.size;
                let mut at = [line / down.size, line % down.size, pixels.start % across.size];
                with_element!(pooled.dtype, E => self.s.enable(
                    #[inline(always)]
                    || for rows in chunks(pixels, TILE_ROWS) {
                        sink.prefetch_rows(rows.end..rows.end + TILE_ROWS, 0..*channels);
                        for to in (0..rows.len()).map(|r| tile.add(r * pitch)) {
                            for_vector_groups!(S, 0..*channels, |column, VECTORS, lanes| {
                                self.pixel::<E, VECTORS>(at, column, lanes, to)
                            });
                            at = match at {
                                [image, y, x] if x + 1 < across.size => [image, y, x + 1],
                                [image, y, _] if y + 1 < down.size => [image, y + 1, 0],
                                [image, ..] => [image + 1, 0, 0],
                            };
                        }
                        sink.put(self.s, Values { first: tile, pitch }, &Rows::consecutive(rows), 0..*channels);
                    },
                ));
            });
            self.epilogue.finish(self.s, context);
        }
    }
}
