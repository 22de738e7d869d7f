//! Winograd's transforms for vectors of channels, on the points 0, ∞, and one or two pairs ±p.
//!
//! A tile of `SIDE` × `SIDE` pixels holds several windows. After the transforms, its convolution
//! is one product at each of as many points.

use crate::simd::{Arithmetic, Simd};

pub(super) const MAX_SIDE: usize = 6;

/// A row or a column of a tile. Entries past its length are never used.
type Line<S> = [<S as Arithmetic>::Vector; MAX_SIDE];

/// These are exact in binary and lie around 1. They round less than the textbook's 1 and 2, and
/// with fused multiply-adds they cost the same.
const A: f32 = 0.625;
const B: f32 = 1.5;

/// The positive point of each pair, with one over the product of its distances to the other
/// finite points.
#[inline(always)]
const fn pairs(side: usize) -> [(f32, f32); 2] {
    let (a, b) = (A * A, B * B);
    if side == 4 { [(1.0, 0.5); 2] } else { [(A, 0.5 / (a * (a - b))), (B, 0.5 / (b * (b - a)))] }
}

/// The same scale for the point 0.
#[inline(always)]
const fn scale_of_zero(side: usize) -> f32 {
    if side == 4 { -1.0 } else { 1.0 / (A * A * B * B) }
}

/// `Bᵀ d`: the pixels at the points.
#[inline(always)]
pub(super) fn transform_input<S: Simd, const SIDE: usize>(s: S, d: Line<S>) -> Line<S> {
    let mut out = d;
    if const { SIDE == 4 } {
        [out[0], out[1]] = [s.sub(d[2], d[0]), s.add(d[2], d[1])];
        [out[2], out[3]] = [s.sub(d[2], d[1]), s.sub(d[3], d[1])];
        return out;
    }
    let (product, minus_sum) = (s.splat(A * A * B * B), s.splat(-A * A - B * B));
    out[0] = s.mul_add(d[0], product, s.mul_add(d[2], minus_sum, d[4]));
    out[5] = s.mul_add(d[1], product, s.mul_add(d[3], minus_sum, d[5]));
    unroll!(pair < 2 => {
        let (point, other) = [(A, B), (B, A)][pair];
        let other = s.splat(-other * other);
        let (even, odd) = (s.mul_add(d[2], other, d[4]), s.mul_add(d[1], other, d[3]));
        out[1 + 2 * pair] = s.mul_add(odd, s.splat(point), even);
        out[2 + 2 * pair] = s.mul_add(odd, s.splat(-point), even);
    });
    out
}

/// The polynomial with the `N` coefficients `x` at the points: `A x`, or `G x` if `SCALED`.
#[inline(always)]
pub(super) fn evaluate<S: Simd, const SIDE: usize, const N: usize, const SCALED: bool>(
    s: S,
    x: Line<S>,
) -> Line<S> {
    let mut out = x;
    out[0] = s.mul(x[0], s.splat(if SCALED { scale_of_zero(SIDE) } else { 1.0 }));
    out[SIDE - 1] = x[N - 1];
    unroll!(pair < SIDE / 2 - 1 => {
        let (point, scale) = pairs(SIDE)[pair];
        let scale = if SCALED { scale } else { 1.0 };
        let mut halves = [x[0], x[1]];
        unroll!(i < N => if i >= 2 {
            halves[i % 2] = s.mul_add(x[i], s.splat(power(point, i - i % 2)), halves[i % 2]);
        });
        let even = s.mul(halves[0], s.splat(scale));
        out[1 + 2 * pair] = s.mul_add(halves[1], s.splat(point * scale), even);
        out[2 + 2 * pair] = s.mul_add(halves[1], s.splat(-point * scale), even);
    });
    out
}

/// The transpose of [`evaluate`]: `Aᵀ m`, or `Gᵀ m` if `SCALED`.
#[inline(always)]
pub(super) fn gather<S: Simd, const SIDE: usize, const N: usize, const SCALED: bool>(
    s: S,
    m: Line<S>,
) -> Line<S> {
    let mut out = m;
    out[0] = s.mul(m[0], s.splat(if SCALED { scale_of_zero(SIDE) } else { 1.0 }));
    out[N - 1] = m[SIDE - 1];
    unroll!(pair < SIDE / 2 - 1 => {
        let ((point, scale), plus, minus) = (pairs(SIDE)[pair], m[1 + 2 * pair], m[2 + 2 * pair]);
        let halves = [s.add(plus, minus), s.sub(plus, minus)];
        unroll!(i < N => {
            let factor = s.splat(power(point, i) * if SCALED { scale } else { 1.0 });
            out[i] = match pair > 0 || i == 0 || i == N - 1 {
                true => s.mul_add(halves[i % 2], factor, out[i]),
                false => s.mul(halves[i % 2], factor),
            };
        });
    });
    out
}

#[inline(always)]
fn power(x: f32, exponent: usize) -> f32 {
    [1.0, x, x * x, x * x * x, x * x * x * x][exponent]
}

/// Applies a transform from `$from` to `$to` values along both axes of a tile.
macro_rules! transform_tile {
    (
        $s:ident, $from:expr => $to:expr, $transform:expr,
        |$y:ident, $x:ident| $load:expr,
        |$i:ident, $j:ident, $v:ident| $store:expr
    ) => {{
        let blank = [$s.zero(); $crate::contract::winograd::transform::MAX_SIDE];
        let mut rows = [blank; $from];
        unroll!($y < $from => {
            let mut row = blank;
            unroll!($x < $from => row[$x] = $load);
            rows[$y] = $transform($s, row);
        });
        unroll!($j < $to => {
            let mut column = blank;
            unroll!(y < $from => column[y] = rows[y][$j]);
            let column = $transform($s, column);
            unroll!($i < $to => {
                let $v = column[$i];
                $store
            });
        });
    }};
}
pub(super) use transform_tile;
