//! Rows of a table by their ids, and the gradient of that.

use std::ops::Range;
use std::slice::from_raw_parts_mut;

use shardwise_graph::fused::Fused;

use crate::Tensor;
use crate::epilogue::{Epilogue, Rows, Values};
use crate::simd::Simd;
use crate::tensor::Matrix;
use crate::work::{Context, Scratch, Split, Task, ThreadRegion, Work, task_count};

struct Forward<S> {
    s: S,
    table: Matrix,
    /// The ids that it has rows for.
    held: Range<usize>,
    ids: Tensor,
    /// The result, which is always f32.
    to: Matrix,
    rows: Split,
    columns: usize,
}

/// Each task passes some rows of the table's gradient to the epilogue. A tied table's other
/// gradient and its update join there, so the mostly empty table is never stored.
struct Backward<S> {
    s: S,
    dy: Matrix,
    first_id: usize,
    ids: Tensor,
    rows: Split,
    columns: usize,
    /// The ids that name a task's rows, each with its position.
    hits: ThreadRegion,
    sum: ThreadRegion,
    term: ThreadRegion,
    epilogue: Epilogue,
    scratch: Scratch,
}

pub(crate) fn forward<S: Simd>(
    s: S,
    first_id: usize,
    work: &Fused<Tensor>,
    threads: usize,
) -> Box<dyn Work> {
    let (table, ids, to) = (work.inputs[0].matrix(), work.inputs[1].clone(), &work.outputs[0]);
    let rows = Split::new(to.ty.rows(), 1, task_count(to.ty.elements() / 2, threads));
    let held = first_id..first_id + work.inputs[0].ty.rows();
    Box::new(Forward { s, table, held, ids, to: to.matrix(), rows, columns: to.ty.columns() })
}

pub(crate) fn backward<S: Simd>(
    s: S,
    first_id: usize,
    work: &Fused<Tensor>,
    threads: usize,
) -> Box<dyn Work> {
    let (dy, ids, columns) = (work.inputs[0].matrix(), work.inputs[1].clone(), work.shape[1]);
    let rows = Split::new(work.shape[0], 1, task_count(work.shape[0] * columns / 2, threads));
    let mut scratch = Scratch::default();
    Box::new(Backward {
        hits: scratch
            .per_thread(ids.ty.elements() * size_of::<(usize, usize)>() / size_of::<f32>()),
        sum: scratch.per_thread(columns),
        term: scratch.per_thread(columns),
        epilogue: Epilogue::new(&work.stages, columns, rows.parts, &mut scratch),
        s,
        dy,
        first_id,
        ids,
        rows,
        columns,
        scratch,
    })
}

impl<S: Simd> Work for Forward<S> {
    unsafe fn run(&self, context: &mut Context<'_>) {
        context.parallel(self.rows.parts, |task| {
            self.s.enable(
                #[inline(always)]
                // SAFETY: the caller's promise, and the tasks write different rows.
                || unsafe {
                    for row in self.rows.part(task.index) {
                        let id = self.ids.integers()[row] as usize;
                        let to = self.to.row(row, self.columns);
                        match self.held.contains(&id) {
                            true => self.table.read_row(id - self.held.start, to),
                            false => to.fill(0.0),
                        }
                    }
                },
            );
        });
    }
}

impl<S: Simd> Backward<S> {
    /// The task's ids in order, and equal ones by position, which fixes the order of each sum.
    unsafe fn hits<'a>(&self, task: &Task<'_>) -> &'a [(usize, usize)] {
        let (rows, first) =
            (self.rows.part(task.index), task.own(self.hits).cast::<(usize, usize)>());
        // SAFETY: the caller's promise, and the region has room for every id.
        unsafe {
            let ids = self
                .ids
                .integers()
                .iter()
                .map(|&id| (id as usize).wrapping_sub(self.first_id))
                .zip(0..);
            let mut count = 0;
            for hit in ids.filter(|(id, _)| rows.contains(id)) {
                first.add(count).write(hit);
                count += 1;
            }
            let hits = from_raw_parts_mut(first, count);
            hits.sort_unstable();
            hits
        }
    }

    #[inline(always)]
    unsafe fn task(&self, task: &Task<'_>) {
        // SAFETY: the caller's promise, and the regions have a row each.
        unsafe {
            let [sum, term] =
                [self.sum, self.term].map(|it| from_raw_parts_mut(task.own(it), self.columns));
            let mut hits = self.hits(task).chunk_by(|a, b| a.0 == b.0).peekable();
            let sink = self.epilogue.sink(task, task.index, 0..self.columns);
            sum.fill(0.0);
            // One row at a time, so that each of the epilogue's tensors is one unbroken stream.
            for row in self.rows.part(task.index) {
                let own = hits.next_if(|hits| hits[0].0 == row);
                for &(_, position) in own.unwrap_or_default() {
                    self.dy.read_row(position, term);
                    sum.iter_mut().zip(&*term).for_each(|(sum, term)| *sum += term);
                }
                let values = Values { first: sum.as_ptr(), pitch: 0 };
                sink.put(self.s, values, &Rows::consecutive(row..row + 1), 0..self.columns);
                if own.is_some() {
                    sum.fill(0.0);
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
            self.epilogue.start();
            context.parallel(self.rows.parts, |task| {
                self.s.enable(
                    #[inline(always)]
                    || self.task(task),
                );
            });
            self.epilogue.finish(self.s, context);
        }
    }
}
