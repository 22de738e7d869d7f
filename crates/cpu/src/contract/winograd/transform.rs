//! Winograd's transforms on the six points 0, ±a, ±b and ∞, for vectors of channels.
//!
//! A square of 6 × 6 pixels holds 4 × 4 windows of 3 × 3, or 2 × 2 windows of 5 × 5. After the
//! transforms, its convolution is one product at each of the 36 points.

use crate::simd::Simd;

pub(super) const SIDE: usize = 6;
pub(super) const POINTS: usize = SIDE * SIDE;

/// Points that are exact in binary and lie around 1. They round less than the textbook's 1 and 2,
/// and with fused multiply-adds they cost the same.
const A: f32 = 0.625;
const B: f32 = 1.5;
const PAIRS: [f32; 2] = [A, B];

/// One over the product of a point's distances to the other finite ones.
const SCALES: [f32; SIDE] = {
    let (a, b) = (A * A, B * B);
    let (near, far) = (0.5 / (a * (a - b)), 0.5 / (b * (b - a)));
    [1.0 / (a * b), near, near, far, far, 1.0]
};

/// `Bᵀ d`: six pixels at the points.
#[inline(always)]
pub(super) fn spread<S: Simd>(s: S, d: [S::Vector; SIDE]) -> [S::Vector; SIDE] {
    let (product, minus_sum) = (s.splat(A * A * B * B), s.splat(-A * A - B * B));
    let mut out = d;
    out[0] = s.mul_add(d[0], product, s.mul_add(d[2], minus_sum, d[4]));
    out[5] = s.mul_add(d[1], product, s.mul_add(d[3], minus_sum, d[5]));
    unroll!(pair < 2 => {
        let (point, other) = (PAIRS[pair], s.splat(-PAIRS[1 - pair] * PAIRS[1 - pair]));
        let (even, odd) = (s.mul_add(d[2], other, d[4]), s.mul_add(d[1], other, d[3]));
        out[1 + 2 * pair] = s.mul_add(odd, s.splat(point), even);
        out[2 + 2 * pair] = s.mul_add(odd, s.splat(-point), even);
    });
    out
}

/// The polynomial with coefficients `x` at the points: `A x`, or `G x` if `SCALED`.
#[inline(always)]
pub(super) fn evaluate<S: Simd, const N: usize, const SCALED: bool>(
    s: S,
    x: [S::Vector; N],
) -> [S::Vector; SIDE] {
    let mut out = [x[0]; SIDE];
    out[5] = x[N - 1];
    unroll!(pair < 2 => {
        let point = PAIRS[pair];
        let mut halves = [x[0], x[1]];
        unroll!(i < N => if i >= 2 {
            halves[i % 2] = s.mul_add(x[i], s.splat(power(point, i - i % 2)), halves[i % 2]);
        });
        let scale = if SCALED { SCALES[1 + 2 * pair] } else { 1.0 };
        let even = s.mul(halves[0], s.splat(scale));
        out[1 + 2 * pair] = s.mul_add(halves[1], s.splat(point * scale), even);
        out[2 + 2 * pair] = s.mul_add(halves[1], s.splat(-point * scale), even);
    });
    if SCALED {
        out[0] = s.mul(x[0], s.splat(SCALES[0]));
    }
    out
}

/// The transpose of [`evaluate`]: `Aᵀ m`, or `Gᵀ m` if `SCALED`.
#[inline(always)]
pub(super) fn gather<S: Simd, const N: usize, const SCALED: bool>(
    s: S,
    m: [S::Vector; SIDE],
) -> [S::Vector; N] {
    let scales = if SCALED { SCALES } else { [1.0; SIDE] };
    let near = [s.add(m[1], m[2]), s.sub(m[1], m[2])];
    let far = [s.add(m[3], m[4]), s.sub(m[3], m[4])];
    let mut out = [m[0]; N];
    unroll!(i < N => {
        let (near_factor, far_factor) = (s.splat(scales[1] * power(A, i)), s.splat(scales[3] * power(B, i)));
        let first = match i {
            0 => s.mul_add(near[0], near_factor, s.mul(m[0], s.splat(scales[0]))),
            _ if i == N - 1 => s.mul_add(near[i % 2], near_factor, m[5]),
            _ => s.mul(near[i % 2], near_factor),
        };
        out[i] = s.mul_add(far[i % 2], far_factor, first);
    });
    out
}

#[inline(always)]
fn power(x: f32, exponent: usize) -> f32 {
    [1.0, x, x * x, x * x * x, x * x * x * x][exponent]
}

/// Applies a transform from `$from` to `$to` values along both axes of a square.
macro_rules! transform_square {
    ($s:ident, $from:expr => $to:expr, $transform:expr, |$y:ident, $x:ident| $load:expr, |$i:ident, $j:ident, $v:ident| $store:expr) => {{
        let mut rows = [[$s.zero(); $to]; $from];
        unroll!($y < $from => {
            let mut row = [$s.zero(); $from];
            unroll!($x < $from => row[$x] = $load);
            rows[$y] = $transform($s, row);
        });
        unroll!($j < $to => {
            let mut column = [$s.zero(); $from];
            unroll!(y < $from => column[y] = rows[y][$j]);
            let column = $transform($s, column);
            unroll!($i < $to => {
                let $v = column[$i];
                $store
            });
        });
    }};
}
pub(super) use transform_square;
