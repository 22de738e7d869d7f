//! Layer norm and its gradient, a row at a time in the first-level cache.

use std::slice::from_raw_parts_mut;

use shardwise_graph::TensorType;
use shardwise_graph::fused::{Fused, Stage, Support};
use shardwise_graph::ops::{LayerNorm, LayerNormGradient};

use crate::Tensor;
use crate::epilogue::{Epilogue, Rows, TILE_ROWS, Values};
use crate::kernels::{HasKernel, Target};
use crate::simd::{MAX_LANES, Simd};
use crate::tensor::Matrix;
use crate::vector_math::{dot, sum};
use crate::work::{Context, Scratch, Split, Task, ThreadRegion, Work, chunks, task_count};

/// What both directions share.
struct Norm<S> {
    s: S,
    epsilon: f32,
    x: Matrix,
    weight: Matrix,
    rows: Split,
    columns: usize,
}

struct Forward<S> {
    norm: Norm<S>,
    bias: Matrix,
    y: Matrix,
    lines: ThreadRegion,
    scratch: Scratch,
}

struct Backward<S> {
    norm: Norm<S>,
    dy: Matrix,
    /// The unit's stages, and the sums that are the weight's and the bias's gradient.
    epilogues: [Epilogue; 3],
    /// A tile's rows for each epilogue, and the weight.
    lines: ThreadRegion,
    pitch: usize,
    scratch: Scratch,
}

impl HasKernel for LayerNorm {
    fn support(&self, _: &[&TensorType]) -> Option<Support> {
        Some(Support::ALONE)
    }

    fn prepare<S: Simd>(&self, target: Target<S>, work: &Fused<Tensor>) -> Box<dyn Work> {
        forward(target.s, self.epsilon, work, target.threads)
    }
}

impl HasKernel for LayerNormGradient {
    fn support(&self, _: &[&TensorType]) -> Option<Support> {
        Some(Support::EPILOGUE)
    }

    fn prepare<S: Simd>(&self, target: Target<S>, work: &Fused<Tensor>) -> Box<dyn Work> {
        backward(target.s, self.epsilon, work, target.threads)
    }
}

fn forward<S: Simd>(s: S, epsilon: f32, work: &Fused<Tensor>, threads: usize) -> Box<dyn Work> {
    let (norm, mut scratch) = (Norm::new(s, epsilon, &work.inputs, threads), Scratch::default());
    let (bias, y) = (work.inputs[2].matrix(), work.outputs[0].matrix());
    Box::new(Forward { lines: scratch.per_thread(3 * norm.columns), norm, bias, y, scratch })
}

fn backward<S: Simd>(s: S, epsilon: f32, work: &Fused<Tensor>, threads: usize) -> Box<dyn Work> {
    let (norm, mut scratch) =
        (Norm::new(s, epsilon, &work.inputs[1..], threads), Scratch::default());
    let [weight, bias] = [0, 1].map(|output| [Stage::Sum(work.outputs[output].clone())]);
    let epilogues = [&work.stages[..], &weight, &bias]
        .map(|stages| Epilogue::new(stages, norm.columns, norm.rows.parts, &mut scratch));
    let pitch = norm.columns.next_multiple_of(MAX_LANES);
    let lines = scratch.per_thread((3 * TILE_ROWS + 1) * pitch);
    Box::new(Backward { norm, dy: work.inputs[0].matrix(), epilogues, lines, pitch, scratch })
}

impl<S: Simd> Norm<S> {
    /// `operands` start with `x` and the weight.
    fn new(s: S, epsilon: f32, operands: &[Tensor], threads: usize) -> Self {
        let (x, weight) = (&operands[0], operands[1].matrix());
        let rows = Split::new(x.ty.rows(), TILE_ROWS, task_count(x.ty.elements(), threads));
        Self { s, epsilon, x: x.matrix(), weight, rows, columns: x.ty.columns() }
    }

    /// Reads a row of `x` less its mean, and returns one over its standard deviation.
    #[inline(always)]
    unsafe fn centered(&self, row: usize, line: &mut [f32]) -> f32 {
        // SAFETY: the caller's promise.
        unsafe { self.x.read_row(row, line) };
        let mean = sum(self.s, line) / self.columns as f32;
        line.iter_mut().for_each(|x| *x -= mean);
        1.0 / (dot(self.s, line, line) / self.columns as f32 + self.epsilon).sqrt()
    }
}

impl<S: Simd> Forward<S> {
    #[inline(always)]
    unsafe fn task(&self, task: &Task<'_>) {
        let Self { norm, .. } = self;
        // SAFETY: the caller's promise, and the region has these three lines.
        unsafe {
            let [line, weight, bias] = [0, 1, 2].map(|i| {
                from_raw_parts_mut(task.own(self.lines).add(i * norm.columns), norm.columns)
            });
            norm.weight.read_row(0, weight);
            self.bias.read_row(0, bias);
            for row in norm.rows.part(task.index) {
                let scale = norm.centered(row, line);
                for ((x, weight), bias) in line.iter_mut().zip(&*weight).zip(&*bias) {
                    *x = *x * scale * weight + bias;
                }
                self.y.write_row(row, line);
            }
        }
    }
}

impl<S: Simd> Work for Forward<S> {
    fn scratch(&self) -> Scratch {
        self.scratch
    }

    unsafe fn run(&self, context: &mut Context<'_>) {
        context.parallel(self.norm.rows.parts, |task| {
            self.norm.s.enable(
                #[inline(always)]
                // SAFETY: the caller's promise, and the tasks write different rows.
                || unsafe { self.task(task) },
            );
        });
    }
}

impl<S: Simd> Backward<S> {
    /// Makes a row of `dx`, and its terms of the other two gradients.
    #[inline(always)]
    unsafe fn differentiate(&self, row: usize, weight: &[f32], [dx, z, dy]: [&mut [f32]; 3]) {
        let Norm { s, columns, .. } = self.norm;
        // SAFETY: the caller's promise.
        let scale = unsafe {
            self.dy.read_row(row, dy);
            self.norm.centered(row, z)
        };
        for (((dz, z), dy), weight) in dx.iter_mut().zip(&mut *z).zip(&*dy).zip(weight) {
            (*dz, *z) = (dy * weight, *z * scale);
        }
        let (shift, stretch) = (sum(s, dx) / columns as f32, dot(s, dx, z) / columns as f32);
        for ((dx, z), dy) in dx.iter_mut().zip(z).zip(&*dy) {
            (*dx, *z) = ((*dx - shift - *z * stretch) * scale, *z * dy);
        }
    }

    #[inline(always)]
    unsafe fn task(&self, task: &Task<'_>) {
        let Self { norm: Norm { s, columns, .. }, pitch, .. } = *self;
        // SAFETY: the caller's promise, and the region has these lines.
        unsafe {
            let line = |index: usize| task.own(self.lines).add(index * pitch);
            let weight = from_raw_parts_mut(line(3 * TILE_ROWS), columns);
            self.norm.weight.read_row(0, weight);
            let sinks = self.epilogues.each_ref().map(|it| it.sink(task, task.index, 0..columns));
            for tile in chunks(self.norm.rows.part(task.index), TILE_ROWS) {
                for (r, row) in tile.clone().enumerate() {
                    let lines =
                        [0, 1, 2].map(|i| from_raw_parts_mut(line(i * TILE_ROWS + r), columns));
                    self.differentiate(row, weight, lines);
                }
                let rows = Rows::consecutive(tile);
                for (i, sink) in sinks.iter().enumerate() {
                    sink.put(s, Values { first: line(i * TILE_ROWS), pitch }, &rows, 0..columns);
                }
            }
        }
    }
}

impl<S: Simd> Work for Backward<S> {
    fn scratch(&self) -> Scratch {
        self.scratch
    }

    unsafe fn run(&self, context: &mut Context<'_>) {
        // SAFETY: the caller's promise, and each task has its own rows and sums.
        unsafe {
            self.epilogues[0].start();
            context.parallel(self.norm.rows.parts, |task| {
                self.norm.s.enable(
                    #[inline(always)]
                    || self.task(task),
                );
            });
            self.epilogues.iter().for_each(|it| it.finish(self.norm.s, context));
        }
    }
}
