//! Rows of a table by their ids, and the gradient of that.

use shardwise_graph::fused::Fused;

use crate::Tensor;
use crate::simd::Simd;
use crate::tensor::Matrix;
use crate::work::{Context, Scratch, Split, Task, ThreadRegion, Work, task_count};

/// Each task writes some rows of the result.
struct Lookup<S> {
    s: S,
    is_gradient: bool,
    from: Matrix,
    ids: Tensor,
    /// The result, which is always f32.
    to: Matrix,
    rows: Split,
    columns: usize,
    line: ThreadRegion,
    scratch: Scratch,
}

pub(crate) fn prepare<S: Simd>(
    s: S,
    is_gradient: bool,
    work: &Fused<Tensor>,
    threads: usize,
) -> Box<dyn Work> {
    let (from, ids, to) = (&work.inputs[0], work.inputs[1].clone(), &work.outputs[0]);
    let rows = Split::new(to.ty.rows(), 1, task_count(to.ty.elements() / 2, threads));
    let (columns, mut scratch) = (to.ty.columns(), Scratch::default());
    let (from, to, line) = (from.matrix(), to.matrix(), scratch.per_thread(columns));
    Box::new(Lookup { s, is_gradient, from, ids, to, rows, columns, line, scratch })
}

impl<S: Simd> Lookup<S> {
    #[inline(always)]
    unsafe fn task(&self, task: &Task<'_>) {
        let rows = self.rows.part(task.index);
        // SAFETY: the caller's promise, and the engine has checked each id against the table.
        unsafe {
            let ids = self.ids.integers().iter().map(|&id| id as usize).enumerate();
            if !self.is_gradient {
                for (row, id) in ids.skip(rows.start).take(rows.len()) {
                    self.from.read_row(id, self.to.row(row, self.columns));
                }
                return;
            }
            let line = std::slice::from_raw_parts_mut(task.own(self.line), self.columns);
            rows.clone().for_each(|row| self.to.row(row, self.columns).fill(0.0));
            // Every task walks all ids, which fixes the order of each row's sum.
            for (row, id) in ids.filter(|(_, id)| rows.contains(id)) {
                self.from.read_row(row, line);
                self.to.row(id, self.columns).iter_mut().zip(&*line).for_each(|(sum, x)| *sum += x);
            }
        }
    }
}

impl<S: Simd> Work for Lookup<S> {
    fn scratch(&self) -> Scratch {
        self.scratch
    }

    unsafe fn run(&self, context: &mut Context<'_>) {
        context.parallel(self.rows.parts, |task| {
            self.s.enable(
                #[inline(always)]
                // SAFETY: the caller's promise, and the tasks write different rows.
                || unsafe { self.task(task) },
            );
        });
    }
}
