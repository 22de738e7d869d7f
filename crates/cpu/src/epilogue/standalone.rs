//! An epilogue with no head: one pass over a tensor that is already in memory.

use shardwise_graph::fused::Fused;

use super::{Action, Epilogue, Rows, TILE_ROWS, block};
use crate::Tensor;
use crate::simd::{MAX_LANES, Simd};
use crate::work::{Context, Scratch, Split, Work, chunks, task_count};

struct Pass<S> {
    s: S,
    rows: Split,
    columns: Split,
    epilogue: Epilogue,
    scratch: Scratch,
}

pub(crate) fn standalone<S: Simd>(s: S, work: &Fused<Tensor>, threads: usize) -> Box<dyn Work> {
    /// With fewer rows to a task, combining the partial sums would show.
    const FEWEST_ROWS: usize = 16 * TILE_ROWS;
    let source = &work.inputs[0];
    let tasks = task_count(source.ty.elements(), threads);
    let rows = Split::new(source.ty.rows(), TILE_ROWS, tasks.min(source.ty.rows() / FEWEST_ROWS));
    let columns = Split::new(source.ty.columns(), 16 * MAX_LANES, tasks / rows.parts);
    let mut scratch = Scratch::default();
    let mut epilogue = Epilogue::new(&work.stages, columns.total, rows.parts, &mut scratch);
    epilogue.actions.insert(0, Action::Load(source.matrix()));
    if epilogue.streams.iter().all(|stream| stream.data != source.data) {
        epilogue.streams.push(source.matrix());
    }
    Box::new(Pass { s, rows, columns, epilogue, scratch })
}

impl<S: Simd> Work for Pass<S> {
    fn scratch(&self) -> Scratch {
        self.scratch
    }

    unsafe fn run(&self, context: &mut Context<'_>) {
        // SAFETY: the stages' tensors have the source's shape, of which the tasks have disjoint parts.
        unsafe {
            self.epilogue.start();
            context.parallel(self.rows.parts * self.columns.parts, |task| {
                let group = task.index / self.columns.parts;
                let columns = self.columns.part(task.index % self.columns.parts);
                let sink = self.epilogue.sink(task, group, columns.clone());
                for rows in chunks(self.rows.part(group), TILE_ROWS) {
                    // The hardware's own prefetcher loses track of six rows at a time.
                    let (next, rows) = (rows.end..rows.end + TILE_ROWS, Rows::consecutive(rows));
                    for columns in chunks(columns.clone(), 4 * MAX_LANES) {
                        sink.prefetch_rows(next.clone(), columns.clone());
                        block::apply(self.s, &sink, None, &rows, columns);
                    }
                }
            });
            self.epilogue.finish(self.s, context);
        }
    }
}
