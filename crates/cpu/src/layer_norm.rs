//! Layer norm, RMS norm and their gradients, a row at a time in the first-level cache.
//!
//! The graph has checked that `x`, `dy` and the results have one shape, and that each vector has an element for
//! each column. [`Work::run`] requires that they are alive. So any row of a task may be read and written whole.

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
    op: LayerNorm,
    x: Matrix,
    weight: Matrix,
    rows: Split,
    columns: usize,
}

struct Forward<S> {
    norm: Norm<S>,
    bias: Option<Matrix>,
    y: Matrix,
    lines: ThreadRegion,
    scratch: Scratch,
}

struct Backward<S> {
    norm: Norm<S>,
    dy: Matrix,
    /// The unit's stages, and the sums that are the gradients of the weight and of any bias.
    epilogues: Vec<Epilogue>,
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
        forward(target.s, *self, work, target.threads)
    }
}

impl HasKernel for LayerNormGradient {
    fn support(&self, _: &[&TensorType]) -> Option<Support> {
        Some(Support::EPILOGUE)
    }

    fn prepare<S: Simd>(&self, target: Target<S>, work: &Fused<Tensor>) -> Box<dyn Work> {
        backward(target.s, self.0, work, target.threads)
    }
}

fn forward<S: Simd>(s: S, op: LayerNorm, work: &Fused<Tensor>, threads: usize) -> Box<dyn Work> {
    let (norm, mut scratch) = (Norm::new(s, op, &work.inputs, threads), Scratch::default());
    let (bias, y) = (work.inputs.get(2).map(Tensor::matrix), work.outputs[0].matrix());
    Box::new(Forward { lines: scratch.per_thread(3 * norm.columns), norm, bias, y, scratch })
}

fn backward<S: Simd>(s: S, op: LayerNorm, work: &Fused<Tensor>, threads: usize) -> Box<dyn Work> {
    let (norm, mut scratch) = (Norm::new(s, op, &work.inputs[1..], threads), Scratch::default());
    let sums = work.outputs.iter().map(|total| vec![Stage::Sum(total.clone())]);
    let all_stages = [work.stages.clone()].into_iter().chain(sums);
    let epilogues = all_stages
        .map(|stages| Epilogue::new(&stages, norm.columns, norm.rows.parts, &mut scratch))
        .collect();
    let pitch = norm.columns.next_multiple_of(MAX_LANES);
    let lines = scratch.per_thread((3 * TILE_ROWS + 1) * pitch);
    Box::new(Backward { norm, dy: work.inputs[0].matrix(), epilogues, lines, pitch, scratch })
}

impl<S: Simd> Norm<S> {
    /// `operands` start with `x` and the weight.
    fn new(s: S, op: LayerNorm, operands: &[Tensor], threads: usize) -> Self {
        let (x, weight) = (&operands[0], operands[1].matrix());
        let rows = Split::new(x.ty.rows(), TILE_ROWS, task_count(x.ty.elements(), threads));
        Self { s, op, x: x.matrix(), weight, rows, columns: x.ty.columns() }
    }

    /// Reads a row of `x` less any mean, and returns the factor that normalises it.
    ///
    /// # Safety
    /// The row exists, and `line` is as long as it.
    #[inline(always)]
    unsafe fn centered(&self, row: usize, line: &mut [f32]) -> f32 {
        // SAFETY: just the row's own elements are read.
        unsafe { self.x.read_row(row, line) };
        if self.op.centered {
            let mean = sum(self.s, line) / self.columns as f32;
            line.iter_mut().for_each(|x| *x -= mean);
        }
        1.0 / (dot(self.s, line, line) / self.columns as f32 + self.op.epsilon).sqrt()
    }
}

impl<S: Simd> Forward<S> {
    #[inline(always)]
    unsafe fn task(&self, task: &Task<'_>) {
        let Self { norm, .. } = self;
        // SAFETY: the region is this thread's and holds three rows, and the task's rows exist.
        unsafe {
            let [line, weight, bias] = [0, 1, 2].map(|i| {
                from_raw_parts_mut(task.own(self.lines).add(i * norm.columns), norm.columns)
            });
            norm.weight.read_row(0, weight);
            match self.bias {
                Some(given) => given.read_row(0, bias),
                None => bias.fill(0.0),
            }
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
                // SAFETY: there is one task for each part of the rows, so no two write the same row.
                || unsafe { self.task(task) },
            );
        });
    }
}

impl<S: Simd> Backward<S> {
    /// Makes a row of `dx`, and its terms of the other two gradients. With `z` for the normalised row and
    /// `dz = dy · weight`, it is `dz` less its mean and its part along `z`, over the deviation.
    ///
    /// # Safety
    /// The row exists, and each line is as long as it.
    #[inline(always)]
    unsafe fn differentiate(&self, row: usize, weight: &[f32], [dx, z, dy]: [&mut [f32]; 3]) {
        let Norm { s, op, columns, .. } = self.norm;
        // SAFETY: just the row's own elements are read, of `dy` and of `x`.
        let scale = unsafe {
            self.dy.read_row(row, dy);
            self.norm.centered(row, z)
        };
        for (((dz, z), dy), weight) in dx.iter_mut().zip(&mut *z).zip(&*dy).zip(weight) {
            (*dz, *z) = (dy * weight, *z * scale);
        }
        let shift = if op.centered { sum(s, dx) / columns as f32 } else { 0.0 };
        let stretch = dot(s, dx, z) / columns as f32;
        for ((dx, z), dy) in dx.iter_mut().zip(z).zip(&*dy) {
            (*dx, *z) = ((*dx - shift - *z * stretch) * scale, *z * dy);
        }
    }

    #[inline(always)]
    unsafe fn task(&self, task: &Task<'_>) {
        let Self { norm: Norm { s, columns, .. }, pitch, .. } = *self;
        // SAFETY: the region is this thread's, with a tile's rows for each epilogue and one for the weight. The
        // task's rows exist, and each epilogue has a group of sums for each task.
        unsafe {
            let line = |index: usize| task.own(self.lines).add(index * pitch);
            let weight = from_raw_parts_mut(line(3 * TILE_ROWS), columns);
            self.norm.weight.read_row(0, weight);
            let sinks =
                [0, 1, 2].map(|i| Some(self.epilogues.get(i)?.sink(task, task.index, 0..columns)));
            for tile in chunks(self.norm.rows.part(task.index), TILE_ROWS) {
                for (r, row) in tile.clone().enumerate() {
                    let lines =
                        [0, 1, 2].map(|i| from_raw_parts_mut(line(i * TILE_ROWS + r), columns));
                    self.differentiate(row, weight, lines);
                }
                let rows = Rows::consecutive(tile);
                for (i, sink) in sinks.iter().flatten().enumerate() {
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
        // SAFETY: each task has its own rows and sums, and all have ended before the sums are finished.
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
