use shardwise_graph::fused::Fused;
use shardwise_graph::ops::Uniform;

use crate::Tensor;
use crate::simd::Simd;
use crate::work::{Context, Split, Work, task_count};

struct Draw<S> {
    s: S,
    op: Uniform,
    counter: Tensor,
    output: Tensor,
    rows: Split,
}

pub(crate) fn prepare<S: Simd>(
    s: S,
    op: &Uniform,
    work: &Fused<Tensor>,
    threads: usize,
) -> Box<dyn Work> {
    let (counter, output) = (work.inputs[0].clone(), work.outputs[0].clone());
    let rows = Split::new(output.ty.rows(), 1, task_count(2 * output.ty.elements(), threads));
    Box::new(Draw { s, op: op.clone(), counter, output, rows })
}

impl<S: Simd> Work for Draw<S> {
    unsafe fn run(&self, context: &mut Context<'_>) {
        // SAFETY: the graph has checked that the counter is integers.
        let counter = unsafe { self.counter.integers() };
        let (key, output, columns) =
            (self.op.key(counter), self.output.matrix(), self.output.ty.columns());
        context.parallel(self.rows.parts, |task| {
            for row in self.rows.part(task.index) {
                // SAFETY: the row is inside the output, and only this task has it.
                let values =
                    unsafe { std::slice::from_raw_parts_mut(output.at::<f32>(row, 0), columns) };
                self.s.enable(
                    #[inline(always)]
                    || {
                        for (column, value) in values.iter_mut().enumerate() {
                            *value = Uniform::draw(key, (row * columns + column) as u64);
                        }
                    },
                );
            }
        });
    }
}
