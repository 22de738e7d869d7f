//! Rows of tables by their ids, and the gradient of that.

use std::ops::Range;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use shardwise_graph::fused::{Fused, Stage};

use crate::Tensor;
use crate::epilogue::{Epilogue, Rows, TILE_ROWS, Values};
use crate::simd::Simd;
use crate::tensor::Matrix;
use crate::work::{Context, Scratch, Split, Task, ThreadRegion, Work, task_count};

/// Rows that are narrower than this go to the epilogue several at a time, as each call has a cost.
const WIDE_ROW: usize = 256;

/// The ids, and how they name the rows of tables that lie one after another.
struct Ids {
    ids: Tensor,
    count: usize,
    /// The ids that each table has rows for.
    held: Range<usize>,
    per_table: usize,
}

impl Ids {
    /// `tables` is their shape.
    fn new(ids: &Tensor, first: usize, tables: &[usize]) -> Self {
        let (batch, height) = (&tables[..tables.len() - 2], tables[tables.len() - 2]);
        let count = ids.ty.elements();
        let per_table = count / batch.iter().product::<usize>();
        Self { ids: ids.clone(), count, held: first..first + height, per_table }
    }

    /// [`Tensor::integers`], without counting them again for each id.
    ///
    /// # Safety
    /// The ids are alive.
    #[inline(always)]
    unsafe fn all(&self) -> &[i32] {
        // SAFETY: the graph has checked that they are integers, and the planner keeps those dense.
        unsafe { from_raw_parts(self.ids.data.0.cast(), self.count) }
    }

    /// The row of all tables that the id at `position` names, unless its table has no such row.
    ///
    /// # Safety
    /// The ids are alive.
    #[inline(always)]
    unsafe fn row(&self, position: usize) -> Option<usize> {
        // SAFETY: the ids are alive.
        let id = unsafe { self.all() }[position] as usize;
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
    hits: ThreadRegion,
    /// The rows that go to the epilogue at once, and the distance between their sums.
    tile: usize,
    pitch: usize,
    sums: ThreadRegion,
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
    let tile = if columns < WIDE_ROW { TILE_ROWS } else { 1 };
    let pitch = columns.next_multiple_of(S::LANES);
    Box::new(ScatterAdd {
        hits: scratch.per_thread(most_hits * size_of::<u64>() / size_of::<f32>()),
        tile,
        pitch,
        sums: scratch.per_thread(tile * pitch),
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
    /// The low bits of a hit, which hold its position.
    fn position_bits(&self) -> u32 {
        usize::BITS - self.ids.count.leading_zeros()
    }

    /// The ids that name the task's rows, each as its row among those and its position in one number.
    /// They are sorted, which fixes the order of each sum.
    unsafe fn hits<'a>(&self, task: &Task<'_>) -> &'a [u64] {
        let (rows, first) = (self.rows.part(task.index), task.own(self.hits).cast::<u64>());
        let (Ids { held, per_table, .. }, bits) = (&self.ids, self.position_bits());
        // SAFETY: the positions are those of ids, and this thread's region has room for all of them.
        unsafe {
            let mut count = 0;
            for table in rows.start / held.len()..rows.end.div_ceil(held.len()) {
                let top = table * held.len();
                let own = rows.start.max(top)..rows.end.min(top + held.len());
                let (least_id, start) = (held.start + own.start - top, table * per_table);
                for (position, &id) in (start..).zip(&self.ids.all()[start..][..*per_table]) {
                    // Each is written and only a hit is kept, as no branch could predict which those are.
                    let place = (id as usize).wrapping_sub(least_id);
                    let row = place.wrapping_add(own.start - rows.start) as u64;
                    first.add(count).write(row << bits | position as u64);
                    count += usize::from(place < own.len());
                }
            }
            let hits = from_raw_parts_mut(first, count);
            hits.sort_unstable();
            hits
        }
    }

    #[inline(always)]
    unsafe fn task(&self, task: &Task<'_>) {
        let (rows, bits) = (self.rows.part(task.index), self.position_bits());
        // SAFETY: a hit's position is a row of `dy`. This thread's regions hold a tile and a row.
        unsafe {
            let sums = from_raw_parts_mut(task.own(self.sums), self.tile * self.pitch);
            let term = from_raw_parts_mut(task.own(self.term), self.columns);
            let hit =
                |&it: &u64| (rows.start + (it >> bits) as usize, (it & ((1 << bits) - 1)) as usize);
            let mut hits = self.hits(task).iter().map(hit).peekable();
            let sink = self.epilogue.sink(task, task.index, 0..self.columns);
            let mut is_zero = false;
            // In order, so that each of the epilogue's tensors is one unbroken stream.
            for top in rows.clone().step_by(self.tile) {
                let tile = top..rows.end.min(top + self.tile);
                if !std::mem::replace(&mut is_zero, true) {
                    sums.fill(0.0);
                }
                while let Some((row, position)) = hits.next_if(|it| it.0 < tile.end) {
                    self.dy.read_row(position, term);
                    let sum = &mut sums[(row - top) * self.pitch..];
                    sum.iter_mut().zip(&*term).for_each(|(sum, term)| *sum += term);
                    is_zero = false;
                }
                let values = Values { first: sums.as_ptr(), pitch: self.pitch };
                sink.put(self.s, values, &Rows::consecutive(tile), 0..self.columns);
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
