//! Running totals along an axis. They are kept in f64, so their length costs no accuracy.

use shardwise_graph::fused::Fused;
use shardwise_graph::ops::Scan;

use crate::Tensor;
use crate::tensor::Matrix;
use crate::work::{Context, Split, Work, task_count};

/// How many neighbouring columns are summed side by side.
const WIDTH: usize = 64;

/// The tensor as `[outer, count, between, columns]`, with the totals along `count`. A *track* is one
/// position of `outer` and `between`, with up to [`WIDTH`] columns.
struct Totals {
    reverse: bool,
    /// The input and the output, each with its stride along `count`.
    sides: [(Matrix, usize); 2],
    count: usize,
    between: usize,
    /// How many rows of the tensor one position of `outer` has.
    outer_rows: usize,
    columns: Split,
    tracks: Split,
}

pub(crate) fn prepare(op: &Scan, work: &Fused<Tensor>, threads: usize) -> Box<dyn Work> {
    let (ty, count) = (&work.inputs[0].ty, work.shape[op.axis]);
    let sides = [&work.inputs[0], &work.outputs[0]].map(|it| (it.matrix(), it.strides()[op.axis]));
    let (between, outer_rows, width) = match work.shape.get(op.axis + 1..work.shape.len() - 1) {
        Some(axes) => (axes.iter().product(), count * axes.iter().product::<usize>(), ty.columns()),
        None => (1, 1, 1),
    };
    let columns = Split::at_most(width, 1, WIDTH);
    let tracks = ty.rows() / outer_rows * between * columns.parts;
    let tracks = Split::new(tracks, 1, task_count(2 * ty.elements(), threads));
    Box::new(Totals { reverse: op.reverse, sides, count, between, outer_rows, columns, tracks })
}

impl Work for Totals {
    unsafe fn run(&self, context: &mut Context<'_>) {
        context.parallel(self.tracks.parts, |task| {
            for track in self.tracks.part(task.index) {
                let (position, columns) =
                    (track / self.columns.parts, self.columns.part(track % self.columns.parts));
                let row = position / self.between * self.outer_rows + position % self.between;
                let [from, to] =
                    self.sides.map(|(it, stride)| (it.from(row, columns.start), stride));
                let (mut totals, values) = ([0.0f64; WIDTH], &mut [0.0; WIDTH][..columns.len()]);
                for step in 0..self.count {
                    let step = if self.reverse { self.count - 1 - step } else { step };
                    // SAFETY: the track lies in both tensors, and no other task has it.
                    unsafe { from.0.read(step * from.1, 1, values) };
                    for (total, value) in totals.iter_mut().zip(&mut *values) {
                        *total += f64::from(*value);
                        *value = *total as f32;
                    }
                    // SAFETY: the track lies in the result too, and only this task writes it.
                    unsafe { to.0.write(step * to.1, 1, values) };
                }
            }
        });
    }
}
