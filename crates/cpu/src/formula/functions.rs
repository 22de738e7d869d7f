//! Each elementwise function, as a loop over lines.

use shardwise_graph::DType;
use shardwise_graph::ops::Function;

use super::{Line, UNIT};
use crate::math;
use crate::simd::{Bf16, Element, F16, Interleaved, Simd};
use crate::vector_math::{erf, full_exp, gelu, gelu_slope, sigmoid, tanh};

/// Writes `units` units of `function` of the lines `from` to `to`.
///
/// # Safety
/// Each line has that many units or is uniform, and `to` has room for them. It may be one of the dense
/// lines, but overlaps none in any other way.
#[inline(always)]
pub(super) unsafe fn apply<S: Simd>(
    s: S,
    function: Function,
    on_integers: bool,
    from: &[Line; 3],
    to: *mut f32,
    units: usize,
) {
    s.enable(
        #[inline(always)]
        // SAFETY: the conditions are the same.
        move || unsafe { each(s, function, on_integers, *from, to, units) },
    );
}

/// # Safety
/// As for [`apply`].
#[inline(always)]
unsafe fn each<S: Simd>(
    s: S,
    function: Function,
    on_integers: bool,
    from: [Line; 3],
    to: *mut f32,
    units: usize,
) {
    /// The function in the operations of [`Simd`].
    macro_rules! vectors {
        (|$($x:ident: $index:literal),*| $value:expr) => {
            for unit in 0..units {
                for lane in (0..UNIT).step_by(S::LANES) {
                    // SAFETY: the unit is in each line, and is read before it is written.
                    unsafe {
                        $(let $x = s.load(from[$index].first.add(unit * from[$index].step + lane), S::LANES);)*
                        s.store(to.add(unit * UNIT + lane), $value, S::LANES);
                    }
                }
            }
        };
    }
    /// A long function of one line, which may then be multiplied by another.
    macro_rules! long {
        ($function:ident($index:literal) $(* $factor:literal)?) => {{
            let at = |line: Line, vector: usize| line.first.wrapping_add(vector * S::LANES * (line.step / UNIT));
            Interleaved(s).map(
                units * UNIT / S::LANES,
                #[inline(always)]
                // SAFETY: the vector is in the line.
                |vector| unsafe { s.load(at(from[$index], vector), S::LANES) },
                #[inline(always)]
                |s, x| $function(s, x),
                #[inline(always)]
                // SAFETY: the vector is in each line, and has been read before it is written.
                |vector, y| unsafe {
                    $(let y = s.mul(y, s.load(at(from[$factor], vector), S::LANES));)?
                    s.store(to.add(vector * S::LANES), y, S::LANES)
                },
            )
        }};
    }
    /// The function of single numbers, which the compiler vectorises over a unit.
    macro_rules! numbers {
        (|$($x:ident: $index:literal),*| $from:ty => $to:ty, $value:expr) => {
            for unit in 0..units {
                // SAFETY: the unit is in each line, and any bits are an f32 and an i32.
                $(let $x: [$from; UNIT] = unsafe { *from[$index].first.add(unit * from[$index].step).cast() };)*
                let mut results = [<$to>::default(); UNIT];
                for (lane, result) in results.iter_mut().enumerate() {
                    $(let $x = $x[lane];)*
                    *result = $value;
                }
                // SAFETY: `to` has room for the unit, whose operands have been read.
                unsafe { *to.add(unit * UNIT).cast() = results };
            }
        };
    }
    let (zero, one) = (s.zero(), s.splat(1.0));
    let truth = |holds: bool| if holds { 1.0 } else { 0.0 };
    use Function::*;
    match (function, on_integers) {
        (Select, _) => vectors!(|when: 0, a: 1, b: 2| s.select(s.greater(when, zero), a, b)),
        (Detach, _) | (Cast(DType::I32), true) | (Cast(DType::F32), false) => vectors!(|x: 0| x),
        (Cast(dtype), true) => {
            numbers!(|x: 0| i32 => f32, x as f32);
            if dtype != DType::F32 {
                // SAFETY: `to` now holds the units as reals.
                unsafe { round(dtype, Line::dense(to), to, units) }
            }
        }
        (Cast(DType::I32), false) => numbers!(|x: 0| f32 => i32, x as i32),
        // SAFETY: the line has `units` units or is uniform, and `to` has room for them.
        (Cast(dtype), false) => unsafe { round(dtype, from[0], to, units) },

        (Neg, true) => numbers!(|x: 0| i32 => i32, x.wrapping_neg()),
        (Abs, true) => numbers!(|x: 0| i32 => i32, x.wrapping_abs()),
        (Add, true) => numbers!(|a: 0, b: 1| i32 => i32, a.wrapping_add(b)),
        (Sub, true) => numbers!(|a: 0, b: 1| i32 => i32, a.wrapping_sub(b)),
        (Mul, true) => numbers!(|a: 0, b: 1| i32 => i32, a.wrapping_mul(b)),
        (FloorDiv, _) => numbers!(|a: 0, b: 1| i32 => i32, math::floor_div(a, b)),
        (Max, true) => numbers!(|a: 0, b: 1| i32 => i32, a.max(b)),
        (Min, true) => numbers!(|a: 0, b: 1| i32 => i32, a.min(b)),
        (Equal, true) => numbers!(|a: 0, b: 1| i32 => f32, truth(a == b)),
        (Greater, true) => numbers!(|a: 0, b: 1| i32 => f32, truth(a > b)),

        (Neg, false) => vectors!(|x: 0| s.sub(s.splat(-0.0), x)),
        (Abs, false) => numbers!(|x: 0| f32 => f32, x.abs()),
        (Floor, _) => numbers!(|x: 0| f32 => f32, x.floor()),
        (Exp, _) => long!(full_exp(0)),
        (Log, _) => numbers!(|x: 0| f32 => f32, math::log(x)),
        (Sqrt, _) => vectors!(|x: 0| s.sqrt(x)),
        (Rsqrt, _) => vectors!(|x: 0| s.div(one, s.sqrt(x))),
        (Sin, _) => numbers!(|x: 0| f32 => f32, x.sin()),
        (Cos, _) => numbers!(|x: 0| f32 => f32, x.cos()),
        (Tanh, _) => long!(tanh(0)),
        (Sigmoid, _) => long!(sigmoid(0)),
        (Erf, _) => long!(erf(0)),
        (Relu, _) => vectors!(|x: 0| s.relu(x)),
        (Gelu, _) => long!(gelu(0)),
        (Add, false) => vectors!(|a: 0, b: 1| s.add(a, b)),
        (Sub, false) => vectors!(|a: 0, b: 1| s.sub(a, b)),
        (Mul, false) => vectors!(|a: 0, b: 1| s.mul(a, b)),
        (Div, _) => vectors!(|a: 0, b: 1| s.div(a, b)),
        (Pow, _) => numbers!(|a: 0, b: 1| f32 => f32, a.powf(b)),
        (Max, false) => vectors!(|a: 0, b: 1| s.select(s.beats(a, b), a, b)),
        (Min, false) => numbers!(|a: 0, b: 1| f32 => f32, -math::max(-a, -b)),
        (Equal, false) => vectors!(|a: 0, b: 1| s.select(s.equal(a, b), one, zero)),
        (Greater, false) => vectors!(|a: 0, b: 1| s.select(s.greater(a, b), one, zero)),
        (Gate, _) => vectors!(|a: 0, b: 1| s.select(s.greater(b, zero), a, zero)),
        (GeluGradient, _) => long!(gelu_slope(1) * 0),
    }
}

/// Gives reals the values that they have as `dtype`.
///
/// # Safety
/// As for [`apply`].
#[inline(always)]
unsafe fn round(dtype: DType, from: Line, to: *mut f32, units: usize) {
    for unit in 0..units {
        // SAFETY: the unit is in both lines.
        let mut values: [f32; UNIT] = unsafe { *from.first.add(unit * from.step).cast() };
        let each = values.iter_mut();
        match dtype {
            DType::BF16 => each.for_each(|x| *x = Bf16::narrow(*x).widen()),
            DType::F16 => each.for_each(|x| *x = F16::narrow(*x).widen()),
            DType::U8 => each.for_each(|x| *x = u8::narrow(*x).widen()),
            DType::Bool => each.for_each(|x| *x = if *x == 0.0 { 0.0 } else { 1.0 }),
            DType::F32 | DType::I32 => {}
        }
        // SAFETY: `to` has room for the unit, whose operand has been read.
        unsafe { *to.add(unit * UNIT).cast() = values };
    }
}
