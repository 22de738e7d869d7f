//! Rows of tables by their ids, and the gradient of that.

use std::ops::Range;
use std::slice::from_raw_parts_mut;

use shardwise_graph::fused::{Fused, Stage};

use crate::Tensor;
use crate::epilogue::{Epilogue, Rows, Values};
use crate::simd::Simd;
use crate::tensor::Matrix;
use crate::work::{Context, Scratch, Split, Task, ThreadRegion, Work, task_count};

/// The ids, and how they name the rows of tables that lie one after another.
struct Ids {
    ids: Tensor,
    /// The ids that each table has rows for.
    held: Range<usize>,
    per_table: usize,
}

impl Ids {
    /// `tables` is their shape.
    fn new(ids: &Tensor, first: usize, tables: &[usize]) -> Self {
        let (batch, height) = (&tables[..tables.len() - 2], tables[tables.len() - 2]);
        let per_table = ids.ty.elements() / batch.iter().product::<usize>();
        Self { ids: ids.clone(), held: first..first + height, per_table }
    }

    /// The row of all tables that the id at `position` names, unless its table has no such row.
    ///
    /// # Safety
    /// The ids are alive.
    #[inline(always)]
    unsafe fn row(&self, position: usize) -> Option<usize> {
        // SAFETY: the graph has checked that they are integers.
        let id = unsafe { self.ids.integers() }[position] as usize;
        let table = if position < self.per_table { 0 } else { position / self.per_table };
        self.held.contains(&id).then(|| table * self.held.len() + id - self.held.start)
    }

    /// The positions of the ids for the tables that have any of `rows`.
    fn positions(&self, rows: &Range<usize>) -> Range<usize> {
        let height = self.held.len();
        rows.start / height * self.per_table..rows.end.div_ceil(height) * self.per_table
    }
}

struct Gather<S> {
    s: S,
    tables: Matrix,
    ids: Ids,
    /// The result. It has the tables' type, or is f32.
    to: Matrix,
    rows: Split,
    columns: usize,
}

/// Each task passes some rows of the table's gradient to the epilogue. A tied table's other
/// gradient and its update join there, so the mostly empty table is never stored.
struct ScatterAdd<S> {
    s: S,
    dy: Matrix,
    ids: Ids,
    rows: Split,
    columns: usize,
    /// The ids that name a task's rows, each with its position.
    hits: ThreadRegion,
    sum: ThreadRegion,
    term: ThreadRegion,
    epilogue: Epilogue,
    scratch: Scratch,
}

/// The same where the result is only stored. Each task clears its rows and adds to them where they
/// lie, so a row that no id names costs next to nothing, however narrow it is.
struct ScatterInPlace<S> {
    s: S,
    dy: Matrix,
    ids: Ids,
    /// The result, which is f32.
    to: Matrix,
    rows: Split,
    columns: usize,
    term: ThreadRegion,
    scratch: Scratch,
}

pub(crate) fn gather<S: Simd>(
    s: S,
    first_id: usize,
    work: &Fused<Tensor>,
    threads: usize,
) -> Box<dyn Work> {
    let (tables, to) = (&work.inputs[0], &work.outputs[0]);
    let ids = Ids::new(&work.inputs[1], first_id, &tables.ty.shape);
    let rows =
        Split::new(to.ty.rows(), 1, task_count(to.ty.elements() / 2 + 8 * to.ty.rows(), threads));
    let columns = to.ty.columns();
    Box::new(Gather { s, tables: tables.matrix(), ids, to: to.matrix(), rows, columns })
}

pub(crate) fn scatter_add<S: Simd>(
    s: S,
    first_id: usize,
    work: &Fused<Tensor>,
    threads: usize,
) -> Box<dyn Work> {
    let (dy, columns) = (work.inputs[0].matrix(), work.inputs[0].ty.columns());
    let ids = Ids::new(&work.inputs[1], first_id, &work.shape);
    let rows: usize = work.shape[..work.shape.len() - 1].iter().product();
    let rows = Split::new(rows, 1, task_count(rows * (columns / 2 + 8), threads));
    let mut scratch = Scratch::default();
    if let [Stage::Store(result)] = &work.stages[..] {
        let (to, term) = (result.matrix(), scratch.per_thread(columns));
        return Box::new(ScatterInPlace { s, dy, ids, to, rows, columns, term, scratch });
    }
    let most_hits = rows.iter().map(|own| ids.positions(&own).len()).max().unwrap_or(0);
    Box::new(ScatterAdd {
        hits: scratch.per_thread(most_hits * size_of::<(usize, usize)>() / size_of::<f32>()),
        sum: scratch.per_thread(columns),
        term: scratch.per_thread(columns),
        epilogue: Epilogue::new(&work.stages, columns, rows.parts, &mut scratch),
        s,
        dy,
        ids,
        rows,
        columns,
        scratch,
    })
}

impl<S: Simd> Work for Gather<S> {
    unsafe fn run(&self, context: &mut Context<'_>) {
        context.parallel(self.rows.parts, |task| {
            self.s.enable(
                #[inline(always)]
                // SAFETY: `Ids::row` gives only rows that exist, and the tasks write different ones.
                || unsafe {
                    let bytes = self.columns * self.to.dtype.size();
                    for position in self.rows.part(task.index) {
                        let to = self.to.from(position, 0);
                        match self.ids.row(position) {
                            None => to.data.0.write_bytes(0, bytes),
                            Some(row) if self.tables.dtype == to.dtype => to
                                .data
                                .0
                                .copy_from_nonoverlapping(self.tables.from(row, 0).data.0, bytes),
                            Some(row) => self.tables.read_row(row, to.row(0, self.columns)),
                        }
                    }
                },
            );
        });
    }
}

impl<S: Simd> ScatterAdd<S> {
    /// The task's ids in order, and equal ones by position, which fixes the order of each sum.
    unsafe fn hits<'a>(&self, task: &Task<'_>) -> &'a [(usize, usize)] {
        let (rows, first) =
            (self.rows.part(task.index), task.own(self.hits).cast::<(usize, usize)>());
        // SAFETY: the positions are those of ids, and this thread's region has room for all of them.
        unsafe {
            let named = self.ids.positions(&rows).filter_map(|at| Some((self.ids.row(at)?, at)));
            let mut count = 0;
            for hit in named.filter(|(row, _)| rows.contains(row)) {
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
        // SAFETY: a hit's position is a row of `dy`, and this thread's regions have a row each.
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

impl<S: Simd> Work for ScatterAdd<S> {
    fn scratch(&self) -> Scratch {
        self.scratch
    }

    unsafe fn run(&self, context: &mut Context<'_>) {
        // SAFETY: the stages' tensors have the tables' shape, and each task has its own rows and sums.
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

impl<S: Simd> ScatterInPlace<S> {
    /// Adds the rows in the order of their ids' positions, as [`ScatterAdd`] does.
    ///
    /// # Safety
    /// As for [`Work::run`], and no other task has this one's index.
    #[inline(always)]
    unsafe fn task(&self, task: &Task<'_>) {
        let (rows, to, columns) = (self.rows.part(task.index), self.to, self.columns);
        // SAFETY: these rows of the result are this task's alone. The positions are those of ids, and
        // so rows of `dy`, and this thread's region holds one row.
        unsafe {
            if to.pitch == columns {
                to.row(rows.start, rows.len() * columns).fill(0.0);
            } else {
                rows.clone().for_each(|row| to.row(row, columns).fill(0.0));
            }
            let term = from_raw_parts_mut(task.own(self.term), columns);
            for position in self.ids.positions(&rows) {
                if let Some(row) = self.ids.row(position).filter(|row| rows.contains(row)) {
                    self.dy.read_row(position, term);
                    let sum = to.row(row, columns);
                    sum.iter_mut().zip(&*term).for_each(|(sum, term)| *sum += term);
                }
            }
        }
    }
}

impl<S: Simd> Work for ScatterInPlace<S> {
    fn scratch(&self) -> Scratch {
        self.scratch
    }

    unsafe fn run(&self, context: &mut Context<'_>) {
        context.parallel(self.rows.parts, |task| {
            self.s.enable(
                #[inline(always)]
                // SAFETY: this is `Work::run`, and there is one task for each part of the rows.
                || unsafe { self.task(task) },
            );
        });
    }
}
