//! Reshapes, permutes, slices, pads and concats, as formulas of one term over strided views.

use shardwise_graph::formula::{Formula, Term};
use shardwise_graph::fused::Fused;
use shardwise_graph::ops::{Concat, Op, Pad, Permute, Slice};

use super::View;
use super::standalone::{Pass, Passes};
use crate::simd::Simd;
use crate::work::{Scratch, Work, task_count};
use crate::{Tensor, transpose};

pub(crate) fn rearrange<S: Simd>(
    s: S,
    op: &Op,
    work: &Fused<Tensor>,
    threads: usize,
) -> Box<dyn Work> {
    let (mut passes, mut scratch) = (Vec::new(), Scratch::default());
    let mut write = |term: Term, from: Option<View>, to: View, shape: &[usize]| {
        let (formula, views) = (Formula::storing(vec![term]), [Vec::from_iter(from), vec![to]]);
        passes.push(Pass::new(&formula, views, shape, threads, &mut scratch));
    };
    let (input, output, copy) = (&work.inputs[0], &work.outputs[0], Term::Input(0));
    let (from, to) = (View::of(input), View::of(output));
    match *op {
        Op::Permute(Permute(ref order)) => {
            if let Some(kernel) = transpose::prepare(s, order, work, threads) {
                return kernel;
            }
            let strides = order.iter().map(|&axis| from.strides[axis]).collect();
            write(copy, Some(View { strides, ..from }), to, &work.shape);
        }
        Op::Slice(Slice { axis, ref range, step }) => {
            write(copy, Some(from.slice(axis, range.start, step)), to, &work.shape);
        }
        Op::Pad(ref pad @ Pad { axis, size, start, step, value }) => {
            let end = pad.slice(input.ty.shape[axis]).range.end;
            let margins = if step == 1 { [0..start, end..size] } else { [0..size, 0..0] };
            for margin in margins.into_iter().filter(|margin| !margin.is_empty()) {
                let mut shape = work.shape.clone();
                shape[axis] = margin.len();
                let place = to.clone().slice(axis, margin.start, 1);
                write(Term::Constant(value.to_bits()), None, place, &shape);
            }
            write(copy, Some(from), to.slice(axis, start, step), &input.ty.shape);
        }
        Op::Concat(Concat { axis }) => {
            let mut position = 0;
            for part in &work.inputs {
                let place = to.clone().slice(axis, position, 1);
                // A part may have been computed in its place.
                if place.matrix.data != part.data {
                    write(copy, Some(View::of(part)), place, &part.ty.shape);
                }
                position += part.ty.shape[axis];
            }
        }
        // A reshape's result is dense, so it can be written in the shape of its operand.
        _ => {
            let ty = output.ty.with_shape(&input.ty.shape[..]);
            let dense = Tensor { ty, data: output.data, pitch: input.ty.columns() };
            write(copy, Some(from), View::of(&dense), &input.ty.shape);
        }
    }
    // A spaced operand is written over its filling. A small result is not worth sharing out.
    let in_turn = matches!(op, Op::Pad(_)) || task_count(output.ty.elements(), threads) == 1;
    let rounds =
        if in_turn { passes.into_iter().map(|it| vec![it]).collect() } else { vec![passes] };
    Box::new(Passes::new(s, rounds, scratch))
}
