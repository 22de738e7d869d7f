//! Permutes that change the innermost axis.
//!
//! Such a copy is a batch of matrix transposes. A matrix's rows are some axes that lie together in the source,
//! and its columns some that lie together in the result, such as `[in, kernel h, kernel w]` and `[out]` of a
//! convolution's weight. Squares of it turn in registers, so both tensors are touched a vector at a time.

use std::ops::Range;

use shardwise_graph::fused::Fused;

use crate::Tensor;
use crate::simd::{Element, MAX_LANES, Simd};
use crate::tensor::Matrix;
use crate::work::{Context, Split, Work, task_count};

/// The side of a block of squares, whose cache lines are then all used whole.
const BLOCK: usize = 64;

#[derive(Clone, Copy)]
struct Axis {
    size: usize,
    /// In the source and in the result.
    strides: [usize; 2],
}

/// Elements that lie together in one tensor, and where they are in the other.
struct Run {
    length: usize,
    /// The offsets along all its axes but the outermost, and that one's stride.
    inner: Vec<usize>,
    stride: usize,
}

impl Run {
    fn offsets(&self, start: usize) -> impl Iterator<Item = usize> {
        let round = move |round: usize| self.inner.iter().map(move |it| it + round * self.stride);
        let rounds = (start / self.inner.len()..).flat_map(round);
        rounds.skip(start % self.inner.len()).take(self.length - start)
    }
}

struct Transpose<S> {
    s: S,
    tensors: [Matrix; 2],
    /// A run of the source, and one of the result.
    runs: [Run; 2],
    /// The other axes.
    batch: Vec<Axis>,
    blocks: Split,
}

/// The kernel for a permute by `order`, unless its rows are only moved, or are too short for a square.
pub(crate) fn prepare<S: Simd>(
    s: S,
    order: &[usize],
    work: &Fused<Tensor>,
    threads: usize,
) -> Option<Box<dyn Work>> {
    let (from, to) = (&work.inputs[0], &work.outputs[0]);
    let axes = order.iter().zip(&work.shape).zip(to.strides());
    let axes =
        axes.map(|((&old, &size), stride)| Axis { size, strides: [from.strides()[old], stride] });
    let mut batch: Vec<_> = axes.filter(|axis| axis.size > 1).collect();
    let mut runs = [(); 2].map(|()| Run { length: 1, inner: vec![0], stride: 0 });
    // The shorter run takes its next axis first, so that neither is left with a few elements.
    loop {
        let next = |side: usize| {
            let length = runs[side].length;
            let axis = batch.iter().position(|axis| axis.strides[side] == length)?;
            (length < BLOCK).then_some((length, side, axis))
        };
        let Some((_, side, axis)) = (0..2).filter_map(next).min() else { break };
        let Axis { size, strides } = batch.remove(axis);
        let (length, inner) = (runs[side].length * size, runs[side].offsets(0).collect());
        runs[side] = Run { length, inner, stride: strides[1 - side] };
    }
    let [rows, columns] = runs.each_ref().map(|run| run.length);
    if rows.min(columns) == 1 || rows.max(columns) < S::LANES {
        return None;
    }
    let matrices: usize = batch.iter().map(|axis| axis.size).product();
    let blocks = matrices * rows.div_ceil(BLOCK) * columns.div_ceil(BLOCK);
    let blocks = Split::new(blocks, 1, task_count(to.ty.elements(), threads));
    Some(Box::new(Transpose { s, tensors: [from.matrix(), to.matrix()], runs, batch, blocks }))
}

impl<S: Simd> Transpose<S> {
    /// # Safety
    /// The tensors are alive, and no other thread has this block.
    #[inline(always)]
    unsafe fn copy(&self, mut block: usize) {
        let mut take = |count: usize| {
            let position = block % count;
            block /= count;
            position
        };
        let mut offsets = [[0; BLOCK]; 2];
        let [in_source, in_result] = [0, 1].map(|side| {
            let run = &self.runs[side];
            let start = take(run.length.div_ceil(BLOCK)) * BLOCK;
            offsets[side].iter_mut().zip(run.offsets(start)).for_each(|(to, it)| *to = it);
            start..run.length.min(start + BLOCK)
        });
        let [mut from, mut to] = self.tensors;
        for axis in &self.batch {
            let position = take(axis.size);
            from = from.from(0, position * axis.strides[0]);
            to = to.from(0, position * axis.strides[1]);
        }
        let across = |side: usize, run: &Range<usize>| {
            run.clone().step_by(S::LANES).zip(offsets[side][..run.len()].chunks(S::LANES))
        };
        for (column, columns) in across(1, &in_result) {
            for (row, rows) in across(0, &in_source) {
                let tensors = [from.from(0, row), to.from(0, column)];
                // SAFETY: each position of the two runs is an element of both tensors.
                unsafe {
                    // The same call, but the first has constant sizes.
                    if rows.len() == S::LANES && columns.len() == S::LANES {
                        self.square(tensors, &rows[..S::LANES], &columns[..S::LANES]);
                    } else {
                        self.square(tensors, rows, columns);
                    }
                }
            }
        }
    }

    /// Reads a vector at each offset of `columns`, and writes one at each of `rows`.
    ///
    /// # Safety
    /// At each offset, its tensor has an element for each of the other offsets.
    #[inline(always)]
    unsafe fn square(&self, [from, to]: [Matrix; 2], rows: &[usize], columns: &[usize]) {
        let (s, mut square) = (self.s, [self.s.zero(); MAX_LANES]);
        // SAFETY: only those elements are touched.
        unsafe {
            with_word!(from.dtype, E => unroll!(wide i < S::LANES => if i < columns.len() {
                square[i] = E::load(s, from.at(0, columns[i]), rows.len());
            }));
            s.transpose(&mut square);
            with_word!(to.dtype, E => unroll!(wide i < S::LANES => if i < rows.len() {
                E::store(s, to.at(0, rows[i]), square[i], columns.len());
            }));
        }
    }
}

impl<S: Simd> Work for Transpose<S> {
    unsafe fn run(&self, context: &mut Context<'_>) {
        context.parallel(self.blocks.parts, |task| {
            self.s.enable(
                #[inline(always)]
                || {
                    for block in self.blocks.part(task.index) {
                        // SAFETY: this is `Work::run`, and the tasks have different blocks.
                        unsafe { self.copy(block) }
                    }
                },
            );
        });
    }
}
