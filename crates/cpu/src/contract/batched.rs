//! Many products of small matrices, such as the interactions of a recommender's fields.
//!
//! Blocking each of them would take longer than its multiplications. So a task takes a run of whole
//! products, and copies each one's operands into its first-level cache.

use shardwise_graph::fused::Fused;
use shardwise_graph::ops::MatMul;

use super::plain::{Left, Plain, Product};
use crate::Tensor;
use crate::epilogue::{Epilogue, Rows, TILE_ROWS, Values};
use crate::simd::{MAX_LANES, Simd};
use crate::tensor::Matrix;
use crate::work::{Context, Scratch, Split, Task, ThreadRegion, Work, chunks, task_count};

/// No side of a small matrix is longer than this.
const LONGEST: usize = 3 * MAX_LANES;

struct Batched<S> {
    s: S,
    form: MatMul,
    operands: [Matrix; 2],
    /// The rows, the depth and the columns of one product.
    sizes: [usize; 3],
    batches: Split,
    /// For one product's operands and its result.
    regions: [ThreadRegion; 3],
    epilogue: Epilogue,
    scratch: Scratch,
}

/// The kernel for so many `batches` of products, if there are several and they are small.
pub(super) fn prepare<S: Simd>(
    s: S,
    form: MatMul,
    work: &Fused<Tensor>,
    batches: usize,
    threads: usize,
) -> Option<Box<dyn Work>> {
    let (a, b) = (&work.inputs[0], &work.inputs[1]);
    let sizes @ [rows, depth, columns] = match (form, work.shape[work.shape.len() - 1]) {
        (MatMul::LeftTransposed, columns) => [a.ty.columns(), a.ty.rows() / batches, columns],
        (_, columns) => [a.ty.rows() / batches, a.ty.columns(), columns],
    };
    if batches == 1 || sizes.iter().any(|&size| size > LONGEST) {
        return None;
    }
    let cycles = batches * rows * (depth + 16) * columns.div_ceil(S::LANES);
    let batches = Split::new(batches, 1, task_count(cycles, threads));
    let mut scratch = Scratch::default();
    Some(Box::new(Batched {
        s,
        form,
        operands: [a.matrix(), b.matrix()],
        sizes,
        batches,
        regions: [(); 3].map(|()| scratch.per_thread(LONGEST * LONGEST)),
        epilogue: Epilogue::new(&work.stages, columns, batches.parts, &mut scratch),
        scratch,
    }))
}

impl<S: Simd> Batched<S> {
    unsafe fn task(&self, task: &Task<'_>) {
        let (s, [rows, depth, columns]) = (self.s, self.sizes);
        let [a, b, c] = self.regions.map(|it| Plain { first: task.own(it), pitch: LONGEST });
        let a_size =
            if self.form == MatMul::LeftTransposed { [depth, rows] } else { [rows, depth] };
        // SAFETY: each product is within the tensors, and its rows of the result are this task's alone. The
        // copies have room for the longest sides, which are whole vectors and an even number of rows.
        unsafe {
            let sink = self.epilogue.sink(task, task.index, 0..columns);
            for batch in self.batches.part(task.index) {
                let from = |side: usize, rows: usize| self.operands[side].from(batch * rows, 0);
                a.load(s, from(0, a_size[0]), a_size);
                match self.form {
                    MatMul::RightTransposed => {
                        b.load_transposed(s, from(1, columns), [columns, depth])
                    }
                    _ => b.load(s, from(1, depth), [depth, columns]),
                }
                let left = match self.form {
                    MatMul::LeftTransposed => Left::Transposed(a),
                    _ => Left::Rows(a),
                };
                Product { a: left, b, sizes: self.sizes, pairs: false }.write(s, c, false);
                for tile in chunks(0..rows, TILE_ROWS) {
                    let values = Values { first: c.at(tile.start, 0), pitch: c.pitch };
                    let tile = batch * rows + tile.start..batch * rows + tile.end;
                    sink.put(s, values, &Rows::consecutive(tile), 0..columns);
                }
            }
        }
    }
}

impl<S: Simd> Work for Batched<S> {
    fn scratch(&self) -> Scratch {
        self.scratch
    }

    unsafe fn run(&self, context: &mut Context<'_>) {
        // SAFETY: the tensors are alive during `Work::run`, and each task has its own products.
        unsafe {
            self.epilogue.start();
            context.parallel(self.batches.parts, |task| self.task(task));
            self.epilogue.finish(self.s, context);
        }
    }
}
