//! Rotary positions, a token at a time in the first-level cache.

use std::slice::from_raw_parts_mut;

use shardwise_graph::TensorType;
use shardwise_graph::fused::{Fused, Support};
use shardwise_graph::ops::Rotary;

use crate::Tensor;
use crate::kernels::{HasKernel, Target};
use crate::simd::Simd;
use crate::tensor::Matrix;
use crate::work::{Context, Scratch, Split, Task, ThreadRegion, Work, task_count};

struct Rotation<S> {
    s: S,
    /// `x`, the cosines, the sines and the result.
    tensors: [Matrix; 4],
    /// The channels of a token, those of a head, and a head's pairs.
    sizes: [usize; 3],
    /// The rows of the angles, which repeat if all samples share them.
    period: usize,
    rows: Split,
    /// A token, its cosines and its sines.
    lines: ThreadRegion,
    scratch: Scratch,
}

impl HasKernel for Rotary {
    fn support(&self, _: &[&TensorType]) -> Option<Support> {
        Some(Support::ALONE)
    }

    fn prepare<S: Simd>(&self, target: Target<S>, work: &Fused<Tensor>) -> Box<dyn Work> {
        let (x, cos, sin) = (&work.inputs[0], &work.inputs[1], &work.inputs[2]);
        let (channels, pairs, mut scratch) = (x.ty.columns(), cos.ty.columns(), Scratch::default());
        Box::new(Rotation {
            s: target.s,
            tensors: [x, cos, sin, &work.outputs[0]].map(Tensor::matrix),
            sizes: [channels, self.width, pairs],
            period: cos.ty.rows(),
            rows: Split::new(x.ty.rows(), 1, task_count(x.ty.elements(), target.threads)),
            lines: scratch.per_thread(channels + 2 * pairs),
            scratch,
        })
    }
}

impl<S: Simd> Rotation<S> {
    /// # Safety
    /// The tensors are alive, and no other task has this one's index.
    #[inline(always)]
    unsafe fn task(&self, task: &Task<'_>) {
        let Self { tensors: [x, cosines, sines, y], sizes: [channels, width, pairs], .. } = *self;
        // SAFETY: the region is this thread's, and has this length.
        let lines = unsafe { from_raw_parts_mut(task.own(self.lines), channels + 2 * pairs) };
        let (token, angles) = lines.split_at_mut(channels);
        let (cos, sin) = angles.split_at_mut(pairs);
        for row in self.rows.part(task.index) {
            // SAFETY: each row exists, and is as long as its line.
            unsafe {
                x.read_row(row, token);
                cosines.read_row(row % self.period, cos);
                sines.read_row(row % self.period, sin);
            }
            for head in token.chunks_exact_mut(width) {
                let (first, second) = head.split_at_mut(pairs);
                for (((a, b), cos), sin) in first.iter_mut().zip(second).zip(&*cos).zip(&*sin) {
                    (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
                }
            }
            // SAFETY: the result has the shape of `x`, and this row is only this task's.
            unsafe { y.write_row(row, token) };
        }
    }
}

impl<S: Simd> Work for Rotation<S> {
    fn scratch(&self) -> Scratch {
        self.scratch
    }

    unsafe fn run(&self, context: &mut Context<'_>) {
        context.parallel(self.rows.parts, |task| {
            self.s.enable(
                #[inline(always)]
                // SAFETY: `run` requires live tensors, and there is one task for each part of the rows.
                || unsafe { self.task(task) },
            );
        });
    }
}
