//! Runs the stages of a fused unit on a few rows at a time, while they are in registers.
//!
//! Every kernel that makes rows of channels hands them here, so each stage is written once for
//! convolutions, matrix products, pooling and passes of its own.

mod block;
mod standalone;
mod sums;
mod update;

use std::ops::Range;

use shardwise_graph::fused::Stage;

pub(crate) use self::standalone::standalone;
pub(crate) use self::sums::{Sums, Total};
use self::update::Updater;
use crate::formula::TileFormula;
use crate::simd::{Simd, prefetch};
use crate::tensor::{Matrix, Normalizer};
use crate::work::{Context, Scratch, Task, ThreadMemory};
use crate::{Address, Tensor};

/// The height of a register tile. Six rows of two vectors keep two multipliers busy through a
/// latency of up to six cycles, and six row pointers leave enough registers for the loops.
pub(crate) const TILE_ROWS: usize = 6;

/// Up to [`TILE_ROWS`] rows of the result. They need not be neighbours.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Rows {
    pub index: [usize; TILE_ROWS],
    pub count: usize,
}

impl Rows {
    #[inline(always)]
    pub fn consecutive(rows: Range<usize>) -> Self {
        Self { index: std::array::from_fn(|i| rows.start + i), count: rows.len() }
    }

    /// The rows, if there are any and they are neighbours. They always ascend.
    #[inline(always)]
    pub fn range(&self) -> Option<Range<usize>> {
        let range = self.index[0]..self.index[self.count.checked_sub(1)?] + 1;
        (range.len() == self.count).then_some(range)
    }

    #[inline(always)]
    pub fn push(&mut self, row: usize) {
        self.index[self.count] = row;
        self.count += 1;
    }
}

/// Values in scratch memory: those for the first of some [`Rows`] and columns, and the distance to
/// the next row. Each row has room for whole vectors.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Values {
    pub first: *const f32,
    pub pitch: usize,
}

/// A [`Stage`] with its addresses.
#[derive(Clone, Copy, Debug)]
enum Action {
    Load(Matrix),
    Normalize(Normalizer),
    Scale(Address),
    Shift(Address),
    Add(Matrix),
    AddScaled(Matrix, Address),
    Relu,
    Gate(Matrix),
    GateNormalized(Matrix, Normalizer),
    /// Its index among the formulas.
    Formula(usize),
    Store(Matrix),
    /// These three hold the first of their accumulators in [`Sums`].
    Sum(usize),
    Moments(usize),
    CenteredSums(usize, Matrix, Address),
}

pub(crate) struct Epilogue {
    actions: Vec<Action>,
    formulas: Vec<TileFormula>,
    update: Option<Updater>,
    sums: Sums,
    /// The tensors that are read or written row by row.
    streams: Vec<Matrix>,
}

/// An epilogue at work in one task.
pub(crate) struct Sink<'a> {
    epilogue: &'a Epilogue,
    sums: *mut f32,
    /// The scratch memory of the task's thread, which holds the formulas' slots.
    thread_memory: ThreadMemory,
}

impl Epilogue {
    /// An epilogue for rows of `columns` channels. Each task adds to one of `groups` partial sums,
    /// and tasks that share a group have different columns.
    pub fn new(
        stages: &[Stage<Tensor>],
        columns: usize,
        groups: usize,
        scratch: &mut Scratch,
    ) -> Self {
        let (mut actions, mut update, mut totals) = (Vec::new(), None, Vec::<Total>::new());
        let (mut streams, mut formulas) = (Vec::<Matrix>::new(), Vec::new());
        let mut stream = |tensor: &Tensor| {
            if streams.iter().all(|known| known.data != tensor.data) {
                streams.push(tensor.matrix());
            }
            tensor.matrix()
        };
        let mut total = |total: Total| {
            totals.push(total);
            totals[..totals.len() - 1].iter().map(Total::accumulators).sum()
        };
        for stage in stages {
            actions.push(match stage {
                Stage::Normalize(norm) => Action::Normalize(Normalizer::new(norm)),
                Stage::Scale(vector) => Action::Scale(vector.data),
                Stage::Shift(vector) => Action::Shift(vector.data),
                Stage::Add(tensor, None) => Action::Add(stream(tensor)),
                Stage::Add(tensor, Some(scale)) => Action::AddScaled(stream(tensor), scale.data),
                Stage::Relu => Action::Relu,
                Stage::Formula { formula, shape, inputs, outputs } => {
                    let whole = inputs.iter().chain(outputs).filter(|it| it.ty.shape == *shape);
                    whole.for_each(|tensor| _ = stream(tensor));
                    formulas.push(TileFormula::new(formula, shape, [inputs, outputs], scratch));
                    Action::Formula(formulas.len() - 1)
                }
                Stage::Gate(tensor, None) => Action::Gate(stream(tensor)),
                Stage::Gate(tensor, Some(norm)) => {
                    Action::GateNormalized(stream(tensor), Normalizer::new(norm))
                }
                Stage::Store(tensor) => Action::Store(stream(tensor)),
                Stage::Sum(sum) => Action::Sum(total(Total::Sum(sum.data))),
                Stage::Moments([mean, variance]) => {
                    Action::Moments(total(Total::Moments(mean.data, variance.data)))
                }
                Stage::CenteredSums { x, mean, sums } => {
                    let first = total(Total::Sum(sums[0].data));
                    total(Total::Sum(sums[1].data));
                    Action::CenteredSums(first, stream(x), mean.data)
                }
                Stage::Update { rule, scalars, states, next } => {
                    let states =
                        states.iter().zip(next).map(|(old, new)| [stream(old), stream(new)]);
                    update = Some(Updater::new(*rule, scalars, states.collect()));
                    continue;
                }
            });
        }
        Self {
            actions,
            formulas,
            update,
            sums: Sums::new(totals, columns, groups, scratch),
            streams,
        }
    }

    /// Reads the scalars that hold for one run. It comes before any task.
    ///
    /// # Safety
    /// As for [`Work::run`](crate::work::Work::run), like every `unsafe fn` here.
    pub unsafe fn start(&self) {
        if let Some(update) = &self.update {
            // SAFETY: the update's scalars are alive, and earlier steps have written them.
            unsafe { update.start() };
        }
    }

    /// Starts a task's partial sums for `columns`, which begin at a multiple of the vector length.
    pub unsafe fn sink(&self, task: &Task<'_>, group: usize, columns: Range<usize>) -> Sink<'_> {
        // SAFETY: the group is one of `groups`, and no other task has these columns of it.
        let sums = unsafe { self.sums.clear(task, group, columns) };
        Sink { epilogue: self, sums, thread_memory: task.thread_memory }
    }

    /// Writes the sums. It comes after all tasks.
    pub unsafe fn finish<S: Simd>(&self, s: S, context: &mut Context<'_>) {
        // SAFETY: all tasks have ended, and each sum's tensor has a value for each channel.
        unsafe { self.sums.finish(s, context) }
    }
}

impl Sink<'_> {
    /// Passes `values` through the stages, as `columns` of `rows`.
    ///
    /// # Safety
    /// They lie in the unit's result and within this sink's columns, and no other task has them.
    #[inline(always)]
    pub unsafe fn put<S: Simd>(&self, s: S, values: Values, rows: &Rows, columns: Range<usize>) {
        // SAFETY: these rows and columns lie in every stage's tensors, and are this task's alone.
        unsafe {
            match &self.epilogue.update {
                Some(update) if self.epilogue.actions.is_empty() => {
                    update.apply(s, values, rows, columns)
                }
                _ => block::apply(s, self, Some(values), rows, columns),
            }
        }
    }

    /// The tensors that [`put`](Self::put) reads or writes row by row.
    #[inline(always)]
    pub fn streams(&self) -> &[Matrix] {
        &self.epilogue.streams
    }

    /// Asks for the memory that [`put`](Self::put) will touch, so that it arrives while the values
    /// are being computed.
    #[inline(always)]
    pub fn prefetch(&self, rows: &Rows, columns: Range<usize>) {
        self.prefetch_rows(rows.index[..rows.count].iter().copied(), columns);
    }

    #[inline(always)]
    pub fn prefetch_rows(&self, rows: impl Iterator<Item = usize> + Clone, columns: Range<usize>) {
        for stream in &self.epilogue.streams {
            let bytes = columns.len() * stream.dtype.size();
            for row in rows.clone() {
                let first = stream.from(row, columns.start).data.0;
                (0..bytes.div_ceil(64)).for_each(|line| prefetch(first.wrapping_add(64 * line)));
            }
        }
    }
}
