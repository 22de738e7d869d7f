//! GEMV: `a · b` and `a · bᵀ` where `a` has a few rows, as in generating text.
//!
//! Reading `b` takes all the time, so each task reads it where it lies, in long unbroken runs.

use shardwise_graph::fused::Fused;

use super::plain::Plain;
use crate::Tensor;
use crate::epilogue::{Epilogue, Rows, Values};
use crate::simd::{Element, MAX_LANES, Simd};
use crate::tensor::Matrix;
use crate::vector_math::total;
use crate::work::{Context, Scratch, SharedRegion, Split, Task, Work, task_count};

/// With more rows of `a` than this, packing `b` for the tile pays.
pub(super) const MOST_ROWS: usize = 4;
/// The rows of `b` that are read side by side. With this many runs the hardware keeps memory busy,
/// and explicit prefetches only get in its way.
const GROUP: usize = 8;

struct Gemv<S> {
    s: S,
    a: Matrix,
    b: Matrix,
    transposed: bool,
    rows: usize,
    /// Each part of the depth has its own sums, which are then added in order.
    depth: Split,
    columns: Split,
    /// The columns of each task that adds the sums and passes them on.
    finishers: Split,
    widened: SharedRegion,
    sums: SharedRegion,
    epilogue: Epilogue,
    scratch: Scratch,
}

/// `b` is one matrix, of any real type.
pub(super) fn prepare<S: Simd>(
    s: S,
    transposed: bool,
    work: &Fused<Tensor>,
    threads: usize,
) -> Box<dyn Work> {
    const SHALLOWEST: usize = 64;
    const WIDEST: usize = 4096;
    let (a, b) = (&work.inputs[0], &work.inputs[1]);
    let (rows, depth, columns) = (a.ty.rows(), a.ty.columns(), work.shape[work.shape.len() - 1]);
    let tasks = task_count(b.ty.elements() / 2, threads).min(4 * threads);
    let narrowest = if transposed { tasks } else { columns.div_ceil(WIDEST) };
    let depth = Split::new(depth, GROUP, (tasks / narrowest).min(depth / SHALLOWEST));
    let columns = Split::new(columns, MAX_LANES, narrowest.max(tasks / depth.parts));
    let sums = depth.parts * rows * columns.total.next_multiple_of(MAX_LANES);
    let mut scratch = Scratch::default();
    Box::new(Gemv {
        s,
        a: a.matrix(),
        b: b.matrix(),
        transposed,
        rows,
        depth,
        columns,
        finishers: Split::new(columns.total, MAX_LANES, task_count(sums / 2, threads)),
        widened: scratch.shared(rows * depth.total),
        sums: scratch.shared(sums),
        epilogue: Epilogue::new(&work.stages, columns.total, 1, &mut scratch),
        scratch,
    })
}

/// Runs `$body` for the `$count` rows of a matrix, with an array of `$size` of them in `$rows`.
/// These lie far apart, so that each continues a long run that the hardware can fetch ahead.
macro_rules! for_groups {
    ($count:expr, |$rows:ident, $size:ident| $body:expr) => {{
        let run = $count / GROUP;
        for first in 0..run {
            const $size: usize = GROUP;
            let $rows: [usize; GROUP] = std::array::from_fn(|i| first + i * run);
            $body;
        }
        for row in run * GROUP..$count {
            const $size: usize = 1;
            let $rows = [row];
            $body;
        }
    }};
}

/// Runs `$body` for each vector of a row, with a constant number of `$lanes` in all but the last.
macro_rules! for_vectors {
    ($simd:ty, $length:expr, |$at:ident, $lanes:ident| $body:expr) => {{
        let mut $at = 0;
        while $at + <$simd>::LANES <= $length {
            let $lanes = <$simd>::LANES;
            $body;
            $at += $lanes;
        }
        if $at < $length {
            let $lanes = $length - $at;
            $body;
        }
    }};
}

/// `out = a · bᵀ`.
///
/// # Safety
/// The matrices have these sizes.
pub(super) unsafe fn dots<S: Simd>(
    s: S,
    a: Plain,
    b: Matrix,
    out: Plain,
    [rows, depth, columns]: [usize; 3],
) {
    // SAFETY: every row, column and depth is below the sizes, and loads stop at the end of a row.
    with_element!(b.dtype, E => s.enable(#[inline(always)] move || unsafe {
        for_groups!(columns, |group, SIZE| for row in 0..rows {
            let mut sums = [s.zero(); SIZE];
            for_vectors!(S, depth, |at, lanes| {
                let x = s.load(a.at(row, at), lanes);
                unroll!(wide i < SIZE => sums[i] = s.mul_add(x, E::load(s, b.at(group[i], at), lanes), sums[i]));
            });
            unroll!(wide i < SIZE => *out.at(row, group[i]) = total(s, sums[i]));
        });
    }));
}

/// `out = a · b`.
///
/// # Safety
/// The matrices have these sizes.
pub(super) unsafe fn multiples<S: Simd>(
    s: S,
    a: Plain,
    b: Matrix,
    out: Plain,
    [rows, depth, columns]: [usize; 3],
) {
    // SAFETY: every row and depth is below the sizes, loads of `b` stop at its last column, and
    // `out` has room for whole vectors.
    with_element!(b.dtype, E => s.enable(#[inline(always)] move || unsafe {
        (0..rows).for_each(|row| out.row(row, columns.next_multiple_of(S::LANES)).fill(0.0));
        for_groups!(depth, |group, SIZE| for row in 0..rows {
            let mut factors = [s.zero(); SIZE];
            unroll!(wide i < SIZE => factors[i] = s.splat(*a.at(row, group[i])));
            for_vectors!(S, columns, |at, lanes| {
                let mut sum = s.load(out.at(row, at), S::LANES);
                unroll!(wide i < SIZE => sum = s.mul_add(factors[i], E::load(s, b.at(group[i], at), lanes), sum));
                s.store(out.at(row, at), sum, S::LANES);
            });
        });
    }));
}

impl<S: Simd> Gemv<S> {
    fn sums(&self, task: &Task<'_>, part: usize) -> Plain {
        let pitch = self.columns.total.next_multiple_of(MAX_LANES);
        Plain { first: task.shared(self.sums), pitch }.from(part * self.rows, 0)
    }

    unsafe fn multiply(&self, task: &Task<'_>) {
        let part = task.index / self.columns.parts;
        let (depth, columns) =
            (self.depth.part(part), self.columns.part(task.index % self.columns.parts));
        let a = Plain { first: task.shared(self.widened), pitch: self.depth.total }
            .from(0, depth.start);
        let (out, sizes) =
            (self.sums(task, part).from(0, columns.start), [self.rows, depth.len(), columns.len()]);
        // SAFETY: the parts are within `a` and `b`, and no other task has these columns of this part's sums.
        unsafe {
            match self.transposed {
                true => dots(self.s, a, self.b.from(columns.start, depth.start), out, sizes),
                false => multiples(self.s, a, self.b.from(depth.start, columns.start), out, sizes),
            }
        }
    }

    #[inline(always)]
    unsafe fn finish(&self, task: &Task<'_>) {
        let (columns, rows) = (self.finishers.part(task.index), Rows::consecutive(0..self.rows));
        let sums = |part: usize| self.sums(task, part).from(0, columns.start);
        // SAFETY: every part has been written, and no other finisher has these columns.
        unsafe {
            for part in 1..self.depth.parts {
                for row in 0..self.rows {
                    let [total, terms] = [0, part].map(|it| sums(it).row(row, columns.len()));
                    total.iter_mut().zip(terms).for_each(|(total, term)| *total += *term);
                }
            }
            let values = Values { first: sums(0).first, pitch: sums(0).pitch };
            self.epilogue.sink(task, 0, columns.clone()).put(
                self.s,
                values,
                &rows,
                columns.clone(),
            );
        }
    }
}

impl<S: Simd> Work for Gemv<S> {
    fn scratch(&self) -> Scratch {
        self.scratch
    }

    unsafe fn run(&self, context: &mut Context<'_>) {
        let (s, a) =
            (self.s, Plain { first: context.shared(self.widened), pitch: self.depth.total });
        // SAFETY: the tensors are alive during `Work::run`, and each task has its own part of the sums.
        unsafe {
            self.epilogue.start();
            (0..self.rows).for_each(|row| self.a.read_row(row, a.row(row, a.pitch)));
            context.parallel(self.depth.parts * self.columns.parts, |task| self.multiply(task));
            context.parallel(self.finishers.parts, |task| {
                s.enable(
                    #[inline(always)]
                    || self.finish(task),
                )
            });
            self.epilogue.finish(s, context);
        }
    }
}
