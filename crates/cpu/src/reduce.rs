//! Sums and maxima along any axes. Sums are kept in f64, so their length costs no accuracy.

use std::ops::Range;

use shardwise_graph::fused::Fused;
use shardwise_graph::ops::{Reduce, ReduceKind};

use crate::simd::Simd;
use crate::tensor::Matrix;
use crate::work::{Context, Scratch, SharedRegion, Split, Work, chunks, task_count};
use crate::{Tensor, math};

const CHUNK: usize = 256;

struct Reduction<S> {
    s: S,
    kind: ReduceKind,
    input: Matrix,
    columns: usize,
    output: Matrix,
    output_columns: usize,
    coverage: Coverage,
    /// The output's elements where the last axis is reduced, and otherwise its rows.
    results: Split,
    scratch: Scratch,
}

enum Coverage {
    /// Each result covers consecutive elements. Where there are few results, several tasks share
    /// each, and leave a partial one in `partials`.
    Runs { run: Split, partials: SharedRegion },
    /// Each row of results covers `count` rows that lie `inner` apart.
    Rows { count: usize, inner: usize },
}

pub(crate) fn prepare<S: Simd>(
    s: S,
    op: &Reduce,
    work: &Fused<Tensor>,
    threads: usize,
) -> Box<dyn Work> {
    let (input, output) = (&work.inputs[0], &work.outputs[0]);
    let (shape, tasks) = (&input.ty.shape, task_count(input.ty.elements(), threads));
    let count = shape[op.axes.clone()].iter().product();
    let mut scratch = Scratch::default();
    let (coverage, results) = match shape.get(op.axes.end..shape.len() - 1) {
        Some(between) => {
            (Coverage::Rows { count, inner: between.iter().product() }, output.ty.rows())
        }
        None => {
            let results = output.ty.elements();
            let run = Split::new(count, CHUNK, tasks / results);
            let partials = scratch.shared(if run.parts > 1 { 2 * results * run.parts } else { 0 });
            (Coverage::Runs { run, partials }, results)
        }
    };
    Box::new(Reduction {
        s,
        kind: op.kind,
        input: input.matrix(),
        columns: input.ty.columns(),
        output: output.matrix(),
        output_columns: output.ty.columns(),
        coverage,
        results: Split::new(results, 1, tasks),
        scratch,
    })
}

impl<S: Simd> Reduction<S> {
    fn identity(&self) -> f64 {
        if self.kind == ReduceKind::Sum { 0.0 } else { f64::NEG_INFINITY }
    }

    #[inline(always)]
    fn combine(&self, a: f64, b: f64) -> f64 {
        if self.kind == ReduceKind::Sum { a + b } else { f64::from(math::max(a as f32, b as f32)) }
    }

    /// Combines `totals` with the input from `column` of `row` on.
    #[inline(always)]
    unsafe fn take_in(
        &self,
        totals: &mut [f64],
        row: usize,
        column: usize,
        buffer: &mut [f32; CHUNK],
    ) {
        let values = &mut buffer[..totals.len()];
        // SAFETY: `totals` is no longer than what is left of this row of the input.
        unsafe { self.input.read(row * self.input.pitch + column, 1, values) };
        for (total, &value) in totals.iter_mut().zip(&*values) {
            *total = self.combine(*total, f64::from(value));
        }
    }

    /// The result over `elements` of the input, in row-major order.
    #[inline(always)]
    unsafe fn over_run(&self, elements: Range<usize>, buffer: &mut [f32; CHUNK]) -> f64 {
        const WIDTH: usize = 64;
        let mut totals = [self.identity(); WIDTH];
        let (mut row, mut column) = (elements.start / self.columns, elements.start % self.columns);
        let mut left = elements.len();
        while left > 0 {
            let length = left.min(WIDTH).min(self.columns - column);
            // SAFETY: `elements` lie in the input, and `length` stops at the end of a row.
            unsafe { self.take_in(&mut totals[..length], row, column, buffer) };
            (left, column) = (left - length, column + length);
            if column == self.columns {
                (row, column) = (row + 1, 0);
            }
        }
        totals[..WIDTH.min(self.columns)].iter().fold(self.identity(), |a, &b| self.combine(a, b))
    }

    #[inline(always)]
    unsafe fn over_rows(
        &self,
        result: usize,
        count: usize,
        inner: usize,
        buffer: &mut [f32; CHUNK],
    ) {
        let first = result / inner * count * inner + result % inner;
        for columns in chunks(0..self.columns, CHUNK) {
            let totals = &mut [self.identity(); CHUNK][..columns.len()];
            // SAFETY: `result` is a row of the output, and the `count` rows that it covers are the input's.
            unsafe {
                for step in 0..count {
                    self.take_in(totals, first + step * inner, columns.start, buffer);
                }
                for (column, &total) in columns.zip(&*totals) {
                    *self.output.at::<f32>(result, column) = total as f32;
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn write(&self, result: usize, total: f64) {
        let place =
            self.output.at::<f32>(result / self.output_columns, result % self.output_columns);
        // SAFETY: `result` is an element of the output that only one task has.
        unsafe { *place = total as f32 };
    }
}

impl<S: Simd> Work for Reduction<S> {
    fn scratch(&self) -> Scratch {
        self.scratch
    }

    unsafe fn run(&self, context: &mut Context<'_>) {
        let shares = if let Coverage::Runs { run, .. } = self.coverage { run.parts } else { 1 };
        context.parallel(self.results.parts * shares, |task| {
            let (mut buffer, share) = ([0.0; CHUNK], task.index % shares);
            self.s.enable(
                #[inline(always)]
                // SAFETY: the results are the output's, and each task has its own results or partials.
                || unsafe {
                    for result in self.results.part(task.index / shares) {
                        match self.coverage {
                            Coverage::Rows { count, inner } => {
                                self.over_rows(result, count, inner, &mut buffer)
                            }
                            Coverage::Runs { run, partials } => {
                                let (first, part) = (result * run.total, run.part(share));
                                let total = self
                                    .over_run(first + part.start..first + part.end, &mut buffer);
                                match shares {
                                    1 => self.write(result, total),
                                    _ => {
                                        *task
                                            .shared(partials)
                                            .cast::<f64>()
                                            .add(result * shares + share) = total
                                    }
                                }
                            }
                        }
                    }
                },
            );
        });
        if let (Coverage::Runs { partials, .. }, 2..) = (&self.coverage, shares) {
            // SAFETY: the tasks have written all of these.
            let partials = unsafe {
                std::slice::from_raw_parts(
                    context.shared(*partials).cast::<f64>(),
                    self.results.total * shares,
                )
            };
            for (result, shares) in partials.chunks(shares).enumerate() {
                // SAFETY: there is a chunk of partials for each element of the output, and all tasks have ended.
                unsafe {
                    self.write(
                        result,
                        shares.iter().fold(self.identity(), |a, &b| self.combine(a, b)),
                    )
                };
            }
        }
    }
}
