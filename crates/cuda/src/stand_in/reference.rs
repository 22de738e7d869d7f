//! What the libraries' calls mean, read from their descriptors alone.
//!
//! Every function needs the call's memory to be alive at `addresses`.

use std::collections::HashSet;

use half::{bf16, f16};
use shardwise_graph::DType;
use shardwise_graph::ops::{Pass, Window};

use crate::launch::{Addresses, Collective, Convolution, Product, Region, Span, Tensor};
use crate::{Group, Result};

pub(super) unsafe fn multiply(product: &Product, addresses: &Addresses) {
    let Product { operands, transposed, bias, addend, result, workspace } = product;
    let [count, rows, columns] = result.shape[..] else { panic!("a result has three axes") };
    let depth = operands[0].elements() / (count * rows);
    for (side, mut shape) in [[count, rows, depth], [count, depth, columns]].into_iter().enumerate()
    {
        shape[1..].rotate_left(usize::from(transposed[side]));
        assert_eq!(
            (&operands[side].shape[..], operands[side].dtype),
            (&shape[..], operands[0].dtype)
        );
    }
    assert!(bias.iter().chain(addend).all(|it| it.dtype == result.dtype));
    assert!(bias.iter().all(|bias| bias.offset.is_multiple_of(16) && bias.elements() == columns));
    assert!(result.dtype == DType::F32 || result.dtype == operands[0].dtype);
    assert!(operands.iter().all(|operand| are_apart(operand, result, addresses)));

    // SAFETY: only the product's own tensors are read, which are alive at `addresses`.
    let read = |tensor: &Tensor| unsafe { read(tensor, addresses) };
    let ([a, b], bias) = (operands.each_ref().map(read), bias.as_ref().map(read));
    let mut sums = addend.as_ref().map_or_else(|| vec![0.0; result.elements()], read);
    for (index, sum) in sums.iter_mut().enumerate() {
        let (matrix, row, column) =
            (index / (rows * columns), index / columns % rows, index % columns);
        let (a, b) = (&a[matrix * rows * depth..], &b[matrix * depth * columns..]);
        let left = |k| if transposed[0] { a[k * rows + row] } else { a[row * depth + k] };
        let right = |k| if transposed[1] { b[column * depth + k] } else { b[k * columns + column] };
        *sum += (0..depth).map(|k| left(k) * right(k)).sum::<f64>();
        *sum += bias.as_ref().map_or(0.0, |bias| bias[column]);
    }
    // SAFETY: the result and the workspace are alive at `addresses`, and the operands were copied.
    unsafe { finish(result, &sums, workspace, addresses) }
}

pub(super) unsafe fn convolve(convolution: &Convolution, addresses: &Addresses) {
    let Convolution { pass, window, x, filter, y, workspace } = convolution;
    let Window { kernel, stride, dilation, padding: [padding, after] } = window;
    assert_eq!(padding, after);
    let (from, to) = (filter.columns(), y.columns());
    let groups = x.columns() / from;
    assert!(x.columns() == groups * from && to.is_multiple_of(groups));
    let positions = |axis: usize| {
        (x.shape[1 + axis] + 2 * padding[axis] - dilation[axis] * (kernel[axis] - 1) - 1)
            / stride[axis]
            + 1
    };
    assert_eq!(y.shape, [x.shape[0], positions(0), positions(1), to]);
    assert_eq!(filter.shape, [to, kernel[0], kernel[1], from]);
    for tensor in [x, filter, y] {
        assert!(
            tensor.dtype == x.dtype
                && tensor.pitch == tensor.columns()
                && tensor.offset.is_multiple_of(16)
        );
    }
    let [first, second, result] = convolution.roles();
    assert!([first, second].iter().all(|operand| !operand.region().overlaps(&result.region())));

    // SAFETY: both operands are the convolution's, and so alive at `addresses`.
    let [first, second] = [first, second].map(|tensor| unsafe { read(tensor, addresses) });
    let (mut sums, taps) = (vec![0.0; result.elements()], kernel[0] * kernel[1]);
    for (pixel, tap) in (0..y.rows()).flat_map(|pixel| (0..taps).map(move |tap| (pixel, tap))) {
        let (image, at) = (
            pixel / (y.shape[1] * y.shape[2]),
            [pixel / y.shape[2] % y.shape[1], pixel % y.shape[2]],
        );
        let under = |axis: usize, tap: usize| {
            (at[axis] * stride[axis] + tap * dilation[axis])
                .checked_sub(padding[axis])
                .filter(|&it| it < x.shape[1 + axis])
        };
        let Some((down, across)) = under(0, tap / kernel[1]).zip(under(1, tap % kernel[1])) else {
            continue;
        };
        let pixel_of_x = (image * x.shape[1] + down) * x.shape[2] + across;
        for channel in 0..to {
            let in_x = (pixel_of_x * groups + channel / (to / groups)) * from;
            let (in_y, in_filter) = (pixel * to + channel, (channel * taps + tap) * from);
            let mut add = |start: usize, factor: f64, terms: &[f64]| {
                sums[start..][..from]
                    .iter_mut()
                    .zip(terms)
                    .for_each(|(sum, term)| *sum += factor * term);
            };
            match pass {
                Pass::InputGradient { .. } => add(in_x, first[in_y], &second[in_filter..]),
                Pass::WeightGradient => add(in_filter, second[in_y], &first[in_x..]),
                Pass::Forward => {
                    let pairs = first[in_x..][..from].iter().zip(&second[in_filter..]);
                    sums[in_y] += pairs.map(|(a, b)| a * b).sum::<f64>();
                }
            }
        }
    }
    // SAFETY: the result and the workspace are alive at `addresses`, and the operands were copied.
    unsafe { finish(result, &sums, workspace, addresses) }
}

pub(super) unsafe fn exchange(
    collective: &Collective,
    group: &Group,
    addresses: &Addresses,
) -> Result<()> {
    // SAFETY: a collective's regions are alive at `addresses`, and are whole aligned words. Each
    // slice is dropped before the next is made.
    let words = |Span { address, bytes }| unsafe {
        std::slice::from_raw_parts_mut(address as *mut u32, bytes / size_of::<u32>())
    };
    let (spans, mut staged) = (addresses.spans(collective), Vec::new());
    spans.iter().for_each(|&span| staged.extend_from_slice(words(span)));
    group.exchange(&collective.exchange, &spans, &mut staged)?;
    let targets = spans.into_iter().flat_map(words);
    targets.zip(staged).for_each(|(target, word)| *target = word);
    Ok(())
}

/// The address of each element, in row-major order.
fn elements(tensor: &Tensor, addresses: &Addresses) -> impl Iterator<Item = u64> {
    let (first, columns, size) =
        (addresses.of(&tensor.region()), tensor.columns(), tensor.dtype.size());
    let row =
        move |row: usize| (0..columns).map(move |column| first + ((row + column) * size) as u64);
    (0..tensor.rows()).map(|index| index * tensor.pitch).flat_map(row)
}

/// Different channels of one concat lie between each other, and are apart.
fn are_apart(a: &Tensor, b: &Tensor, addresses: &Addresses) -> bool {
    !a.region().overlaps(&b.region()) || {
        let taken: HashSet<_> = elements(a, addresses).collect();
        elements(b, addresses).all(|at| !taken.contains(&at))
    }
}

unsafe fn read(tensor: &Tensor, addresses: &Addresses) -> Vec<f64> {
    // SAFETY: `elements` gives only addresses in the tensor, which is alive and aligned for its
    // type.
    let value = |at: u64| unsafe {
        match tensor.dtype {
            DType::F32 => f64::from(*(at as *const f32)),
            DType::BF16 => f64::from(*(at as *const bf16)),
            DType::F16 => f64::from(*(at as *const f16)),
            DType::I32 | DType::U8 | DType::Bool => panic!("a library is given integers"),
        }
    };
    elements(tensor, addresses).map(value).collect()
}

/// Writes the result, and spoils the workspace as a library may.
unsafe fn finish(result: &Tensor, values: &[f64], workspace: &Region, addresses: &Addresses) {
    let start = addresses.of(workspace);
    assert!(start.is_multiple_of(256));
    // SAFETY: `elements` gives only addresses in the result. It and the workspace are alive, and no
    // other launch runs meanwhile.
    unsafe {
        for (at, &value) in elements(result, addresses).zip(values) {
            match result.dtype {
                DType::F32 => *(at as *mut f32) = value as f32,
                DType::BF16 => *(at as *mut bf16) = bf16::from_f64(value),
                DType::F16 => *(at as *mut f16) = f16::from_f64(value),
                DType::I32 | DType::U8 | DType::Bool => panic!("a library is asked for integers"),
            }
        }
        (start as *mut u8).write_bytes(u8::MAX, workspace.bytes);
    }
}
