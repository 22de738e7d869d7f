//! Running totals along an axis. They are kept in f64, so their length costs no accuracy.

use shardwise_graph::fused::Fused;
use shardwise_graph::ops::Scan;

use crate::Tensor;
use crate::tensor::Matrix;
use crate::work::{Context, Split, Work, task_count};

/// How many neighbouring elements are read at a time.
const WIDTH: usize = 64;

pub(crate) fn prepare(op: &Scan, work: &Fused<Tensor>, threads: usize) -> Box<dyn Work> {
    let (ty, count, reverse) = (&work.inputs[0].ty, work.shape[op.axis], op.reverse);
    let (sides, tasks) =
        ([&work.inputs[0], &work.outputs[0]], task_count(2 * ty.elements(), threads));
    let columns = Split::at_most(ty.columns(), 1, WIDTH);
    let Some(between) = work.shape.get(op.axis + 1..work.shape.len() - 1) else {
        let (sides, rows) = (sides.map(Tensor::matrix), Split::new(ty.rows(), 1, tasks));
        return Box::new(AlongRows { reverse, sides, rows, columns });
    };
    let between = between.iter().product();
    let sides = sides.map(|it| (it.matrix(), it.strides()[op.axis]));
    let tracks = Split::new(ty.rows() / count * columns.parts, 1, tasks);
    Box::new(AcrossRows { reverse, sides, count, between, columns, tracks })
}

/// Totals along the last axis.
struct AlongRows {
    reverse: bool,
    /// The input and the output.
    sides: [Matrix; 2],
    rows: Split,
    columns: Split,
}

impl Work for AlongRows {
    unsafe fn run(&self, context: &mut Context<'_>) {
        let (parts, [from, to]) = (self.columns.parts, self.sides);
        context.parallel(self.rows.parts, |task| {
            let mut buffer = [0.0; WIDTH];
            for row in self.rows.part(task.index) {
                let mut total = 0.0;
                for part in 0..parts {
                    let columns =
                        self.columns.part(if self.reverse { parts - 1 - part } else { part });
                    let values = &mut buffer[..columns.len()];
                    // SAFETY: these columns of the row lie in the input.
                    unsafe { from.from(row, columns.start).read_row(0, values) };
                    let add = |value: &mut f32| accumulate(&mut total, value);
                    match self.reverse {
                        true => values.iter_mut().rev().for_each(add),
                        false => values.iter_mut().for_each(add),
                    }
                    // SAFETY: the output has the input's shape, and no other task has this row.
                    unsafe { to.from(row, columns.start).write_row(0, values) };
                }
            }
        });
    }
}

/// The tensor as `[outer, count, between, columns]`, with the totals along `count`. A *track* is one
/// position of `outer` and `between`, with up to [`WIDTH`] columns.
struct AcrossRows {
    reverse: bool,
    /// The input and the output, each with its stride along `count`.
    sides: [(Matrix, usize); 2],
    count: usize,
    between: usize,
    columns: Split,
    tracks: Split,
}

impl Work for AcrossRows {
    unsafe fn run(&self, context: &mut Context<'_>) {
        let Self { count, between, .. } = *self;
        context.parallel(self.tracks.parts, |task| {
            for track in self.tracks.part(task.index) {
                let (position, columns) =
                    (track / self.columns.parts, self.columns.part(track % self.columns.parts));
                let row = position / between * count * between + position % between;
                let [from, to] =
                    self.sides.map(|(it, stride)| (it.from(row, columns.start), stride));
                let (mut totals, values) = ([0.0; WIDTH], &mut [0.0; WIDTH][..columns.len()]);
                for step in 0..count {
                    let step = if self.reverse { count - 1 - step } else { step };
                    // SAFETY: the track lies in the input.
                    unsafe { from.0.read(step * from.1, 1, values) };
                    totals
                        .iter_mut()
                        .zip(&mut *values)
                        .for_each(|(total, value)| accumulate(total, value));
                    // SAFETY: the output has the input's shape, and no other task has this track.
                    unsafe { to.0.write(step * to.1, 1, values) };
                }
            }
        });
    }
}

/// Adds `value` to `total`, and replaces it by that.
#[inline(always)]
fn accumulate(total: &mut f64, value: &mut f32) {
    *total += f64::from(*value);
    *value = *total as f32;
}
