//! The softmax of a block's logits, and their gradient.
//!
//! The logits lie as `[class][row]`. So each row is a lane, nothing is summed across lanes, and the threads
//! divide the classes.

use std::slice::from_raw_parts_mut;

use super::MOST_ROWS;
use crate::Address;
use crate::simd::{Element, Simd};
use crate::vector_math::{RunningSoftmax, exp, total};
use crate::work::{Context, Scratch, SharedRegion, Split, Task, chunks, task_count};

/// The classes whose logits are searched for a maximum before their exponentials are summed.
const CLASSES_AT_ONCE: usize = 8;

/// The unsafe methods require that the tasks' or the context's scratch memory has its regions, that `rows` is at
/// most the pitch, and that any bias and its gradient have an element for each class.
pub(super) struct Softmax<S> {
    s: S,
    pub classes: Split,
    /// Words from one class's logits to the next's: whole vectors.
    pitch: usize,
    pub logits: SharedRegion,
    /// For each part of the classes, lines of the rows' maxima, sums of exponentials and sums of logits.
    parts: SharedRegion,
    /// A [`Summary`] for each row.
    summaries: SharedRegion,
    /// Whether the sums of logits are needed.
    smooths: bool,
    bias: Option<Address>,
}

/// What turns a row's logits into their gradient, `exp(logit − largest) · scale − floor`, outside the label's
/// class. It is zero for a row that only fills the block.
pub(super) struct Coefficients {
    pub largest: [f32; MOST_ROWS],
    pub scale: [f32; MOST_ROWS],
    pub floor: [f32; MOST_ROWS],
}

/// A row's largest logit, its sum of exponentials below that, and, if it smooths, its mean logit.
pub(super) type Summary = (f32, f64, f64);

impl<S: Simd> Softmax<S> {
    pub fn new(
        s: S,
        [classes, pitch]: [usize; 2],
        smooths: bool,
        bias: Option<Address>,
        threads: usize,
        scratch: &mut Scratch,
    ) -> Self {
        let classes = Split::new(classes, CLASSES_AT_ONCE, task_count(classes * pitch, threads));
        let (logits, parts) =
            (scratch.shared(classes.total * pitch), scratch.shared(classes.parts * 3 * pitch));
        let summaries = scratch.shared(pitch * size_of::<Summary>() / size_of::<f32>());
        Self { s, classes, pitch, logits, parts, summaries, smooths, bias }
    }

    /// Adds any bias to the logits of the task's classes, and writes that part's three lines.
    #[inline(always)]
    pub unsafe fn summarize(&self, task: &Task<'_>, rows: usize) {
        let Self { s, pitch, .. } = *self;
        // SAFETY: the part's lines and its classes' logits are this task's alone, and each has whole vectors.
        unsafe {
            let [maxima, sums, plain] =
                [0, 1, 2].map(|line| task.shared(self.parts).add((3 * task.index + line) * pitch));
            from_raw_parts_mut(maxima, pitch).fill(RunningSoftmax::<S>::NONE);
            from_raw_parts_mut(sums, 2 * pitch).fill(0.0);
            for classes in chunks(self.classes.part(task.index), CLASSES_AT_ONCE) {
                for class in classes.clone() {
                    let logits =
                        from_raw_parts_mut(task.shared(self.logits).add(class * pitch), rows);
                    if let Some(bias) = self.bias {
                        let bias = *bias.floats().add(class);
                        logits.iter_mut().for_each(|logit| *logit += bias);
                    }
                    if self.smooths {
                        from_raw_parts_mut(plain, rows)
                            .iter_mut()
                            .zip(logits)
                            .for_each(|(sum, logit)| *sum += *logit);
                    }
                }
                let logits = task.shared(self.logits).add(classes.start * pitch);
                for row in (0..rows).step_by(S::LANES) {
                    let (largest, sum) =
                        (s.load(maxima.add(row), S::LANES), s.load(sums.add(row), S::LANES));
                    let mut softmax = RunningSoftmax { largest, sum };
                    softmax.absorb::<false>(s, logits.add(row), [classes.len(), pitch]);
                    s.store(maxima.add(row), softmax.largest, S::LANES);
                    s.store(sums.add(row), softmax.sum, S::LANES);
                }
            }
        }
    }

    /// Once all parts are summarised: the summaries of the first `rows`, until the next call.
    pub unsafe fn combine<'a>(&self, context: &mut Context<'_>, rows: usize) -> &'a [Summary] {
        /// An exponential takes about so many cycles.
        const CYCLES: usize = 20;
        let tasks = task_count(CYCLES * rows * self.classes.parts, context.pool.threads());
        let parts = Split::new(rows, 8, tasks);
        // SAFETY: the region has room for each row's summary, and each task writes those of its own rows.
        unsafe {
            context.parallel(parts.parts, |task| {
                for row in parts.part(task.index) {
                    task.shared(self.summaries)
                        .cast::<Summary>()
                        .add(row)
                        .write(self.summary(task, row));
                }
            });
            std::slice::from_raw_parts(context.shared(self.summaries).cast(), rows)
        }
    }

    unsafe fn summary(&self, task: &Task<'_>, row: usize) -> Summary {
        let line = |line: usize| {
            let first = task.shared(self.parts).wrapping_add(line * self.pitch + row);
            // SAFETY: every part has written its three lines, and the row is within them.
            (0..self.classes.parts).map(move |part| unsafe { *first.add(3 * part * self.pitch) })
        };
        let largest = line(0).fold(f32::MIN, f32::max);
        let sum =
            line(0).zip(line(1)).map(|(own, sum)| f64::from(sum * (own - largest).exp())).sum();
        let plain: f64 = if self.smooths { line(2).map(f64::from).sum() } else { 0.0 };
        (largest, sum, plain / self.classes.total as f64)
    }

    /// Replaces the logits of the task's classes by what `by_row` makes of them, stored as `E`, and adds each
    /// class's total to any `dbias`.
    #[inline(always)]
    pub unsafe fn differentiate<E: Element>(
        &self,
        task: &Task<'_>,
        rows: usize,
        by_row: &Coefficients,
        dbias: Option<Address>,
    ) {
        let Self { s, pitch, .. } = *self;
        for class in self.classes.part(task.index) {
            // SAFETY: the class is this task's alone. A narrow result overwrites only what has been read.
            unsafe {
                let (logits, mut sum) = (task.shared(self.logits).add(class * pitch), s.zero());
                for rows in chunks(0..rows, S::LANES) {
                    let (row, lanes) = (rows.start, rows.len());
                    let largest = s.load(by_row.largest.as_ptr().add(row), lanes);
                    let weight = exp(s, s.sub(s.load(logits.add(row), lanes), largest));
                    let scaled = s.mul(weight, s.load(by_row.scale.as_ptr().add(row), lanes));
                    let gradient = s.sub(scaled, s.load(by_row.floor.as_ptr().add(row), lanes));
                    E::store(s, logits.cast::<E>().add(row), gradient, lanes);
                    sum = s.add(sum, gradient);
                }
                if let Some(dbias) = dbias {
                    *dbias.floats().add(class) += total(s, sum);
                }
            }
        }
    }
}
