//! The stages themselves. A block of rows stays in registers from the first to the last, so
//! choosing each stage at run time costs one jump for up to 24 vectors.

use std::mem::MaybeUninit;
use std::ops::Range;

use super::{Action, Rows, Sink, TILE_ROWS, Values};
use crate::simd::{Element, Simd};

/// Runs the stages on `values`, or with none on what the first stage loads.
pub(super) unsafe fn apply<S: Simd>(
    s: S,
    sink: &Sink<'_>,
    values: Option<Values>,
    rows: &Rows,
    columns: Range<usize>,
) {
    s.enable(
        #[inline(always)]
        move || {
            let start = columns.start;
            for_vector_groups!(S, columns, |column, VECTORS, lanes| {
                let values =
                    values.map(|it| Values { first: it.first.wrapping_add(column - start), ..it });
                // SAFETY: the group's columns are among `columns`, which lie in every stage's tensors.
                unsafe { block::<S, VECTORS>(s, sink, values, rows, column, lanes) }
            });
        },
    );
}

#[inline(always)]
unsafe fn block<S: Simd, const VECTORS: usize>(
    s: S,
    sink: &Sink<'_>,
    values: Option<Values>,
    rows: &Rows,
    column: usize,
    lanes: usize,
) {
    let zero = s.zero();
    let mut v = [[zero; VECTORS]; TILE_ROWS];
    let count = rows.count;
    let at = |j: usize| column + j * S::LANES;
    let accumulator =
        |index: usize, j: usize| sink.sums.wrapping_add(index * sink.epilogue.sums.pitch + at(j));

    macro_rules! read {
        ($element:ty, $matrix:ident, $r:ident, $j:ident) => {
            <$element>::load(s, $matrix.at(rows.index[$r], at($j)), lanes)
        };
    }
    macro_rules! channels {
        ($vector:ident, $j:ident) => {
            s.load($vector.floats().add(at($j)), lanes)
        };
    }
    macro_rules! accumulate {
        ($index:expr, $j:ident, $sum:expr) => {{
            let place = accumulator($index, $j);
            s.store(place, s.add(s.load(place, S::LANES), $sum), S::LANES)
        }};
    }

    // SAFETY: the rows and columns are inside every operand. Accumulators and `values` are
    // scratch memory, with room for whole vectors.
    unsafe {
        if let Some(Values { first, pitch }) = values {
            unroll!(some r < count => unroll!(j < VECTORS => v[r][j] = s.load(first.add(r * pitch + j * S::LANES), S::LANES)));
        }
        for &action in &sink.epilogue.actions {
            match action {
                Action::Load(from) => with_element!(from.dtype, E => {
                    unroll!(some r < count => unroll!(j < VECTORS => v[r][j] = read!(E, from, r, j)))
                }),
                Action::Store(to) => with_element!(to.dtype, E => {
                    unroll!(some r < count => unroll!(j < VECTORS => E::store(s, to.at(rows.index[r], at(j)), v[r][j], lanes)))
                }),
                Action::Normalize(norm) => unroll!(j < VECTORS => {
                    let norm = norm.load(s, at(j), lanes);
                    unroll!(r < TILE_ROWS => v[r][j] = norm.apply(s, v[r][j]));
                }),
                Action::Scale(scale) => unroll!(j < VECTORS => {
                    let scale = channels!(scale, j);
                    unroll!(r < TILE_ROWS => v[r][j] = s.mul(v[r][j], scale));
                }),
                Action::Shift(shift) => unroll!(j < VECTORS => {
                    let shift = channels!(shift, j);
                    unroll!(r < TILE_ROWS => v[r][j] = s.add(v[r][j], shift));
                }),
                Action::Relu => {
                    unroll!(r < TILE_ROWS => unroll!(j < VECTORS => v[r][j] = s.relu(v[r][j])))
                }
                Action::Add(other) => with_element!(other.dtype, E => {
                    unroll!(some r < count => unroll!(j < VECTORS => v[r][j] = s.add(v[r][j], read!(E, other, r, j))))
                }),
                Action::AddScaled(other, scale) => {
                    with_element!(other.dtype, E => unroll!(j < VECTORS => {
                        let scale = channels!(scale, j);
                        unroll!(some r < count => v[r][j] = s.mul_add(read!(E, other, r, j), scale, v[r][j]));
                    }))
                }
                Action::Gate(gate) => with_element!(gate.dtype, E => {
                    unroll!(some r < count => unroll!(j < VECTORS => {
                        v[r][j] = s.select(s.greater(read!(E, gate, r, j), zero), v[r][j], zero);
                    }))
                }),
                Action::GateNormalized(x, norm) => {
                    with_element!(x.dtype, E => unroll!(j < VECTORS => {
                        let norm = norm.load(s, at(j), lanes);
                        unroll!(some r < count => {
                            let open = s.greater(norm.apply(s, read!(E, x, r, j)), zero);
                            v[r][j] = s.select(open, v[r][j], zero);
                        });
                    }))
                }
                // A formula needs the registers for itself, so the block goes to it through memory.
                Action::Formula(index) => {
                    let (formula, pitch) = (&sink.epilogue.formulas[index], VECTORS * S::LANES);
                    let line = sink.thread_memory.at(formula.slots);
                    unroll!(r < TILE_ROWS => unroll!(j < VECTORS => s.store(line.add(r * pitch + j * S::LANES), v[r][j], S::LANES)));
                    let columns = [column, (VECTORS - 1) * S::LANES + lanes];
                    let next = formula.run::<S, VECTORS>(s, &rows.index[..count], columns, line);
                    unroll!(r < TILE_ROWS => unroll!(j < VECTORS => v[r][j] = s.load(next.add(r * pitch + j * S::LANES), S::LANES)));
                }
                Action::Sum(first) => unroll!(j < VECTORS => {
                    let mut sum = zero;
                    unroll!(some r < count => sum = s.add(sum, v[r][j]));
                    accumulate!(first, j, sum);
                }),
                Action::Moments(first) => unroll!(j < VECTORS => {
                    // Sums around the task's first value do not cancel, however large the mean is.
                    let started = s.greater(s.load(accumulator(first, j), S::LANES), zero);
                    let pivot = s.select(started, s.load(accumulator(first + 1, j), S::LANES), v[0][j]);
                    s.store(accumulator(first + 1, j), pivot, S::LANES);
                    let (mut sum, mut squares) = (zero, zero);
                    unroll!(some r < count => {
                        let deviation = s.sub(v[r][j], pivot);
                        (sum, squares) = (s.add(sum, deviation), s.mul_add(deviation, deviation, squares));
                    });
                    accumulate!(first, j, s.splat(count as f32));
                    accumulate!(first + 2, j, sum);
                    accumulate!(first + 3, j, squares);
                }),
                Action::CenteredSums(first, x, mean) => {
                    with_element!(x.dtype, E => unroll!(j < VECTORS => {
                        let (mean, mut sum, mut products) = (channels!(mean, j), zero, zero);
                        unroll!(some r < count => {
                            sum = s.add(sum, v[r][j]);
                            products = s.mul_add(v[r][j], s.sub(read!(E, x, r, j), mean), products);
                        });
                        accumulate!(first, j, sum);
                        accumulate!(first + 1, j, products);
                    }))
                }
            }
        }
        if let Some(update) = &sink.epilogue.update {
            let mut spilled = MaybeUninit::<[[S::Vector; VECTORS]; TILE_ROWS]>::uninit();
            let (first, pitch) = (spilled.as_mut_ptr().cast::<f32>(), VECTORS * S::LANES);
            unroll!(r < TILE_ROWS => unroll!(j < VECTORS => s.store(first.add(r * pitch + j * S::LANES), v[r][j], S::LANES)));
            update.apply(s, Values { first, pitch }, rows, column..at(VECTORS - 1) + lanes);
        }
    }
}
