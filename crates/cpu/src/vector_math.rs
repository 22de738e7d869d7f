//! Functions of whole vectors, and sums along rows.

use crate::math;
use crate::simd::{Arithmetic, Interleaved, MAX_LANES, Simd};

/// Adding this leaves the nearest integer, as a biased exponent, in the lowest bits.
const ROUNDER: f32 = ((3 << 22) + 127) as f32;

/// The polynomial with these coefficients, from the highest power down.
#[inline(always)]
fn polynomial<S: Arithmetic, const N: usize>(
    s: S,
    x: S::Vector,
    coefficients: [f32; N],
) -> S::Vector {
    let mut sum = s.splat(coefficients[0]);
    unroll!(wide i < N - 1 => sum = s.mul_add(sum, x, s.splat(coefficients[i + 1])));
    sum
}

#[inline(always)]
fn clamp<S: Arithmetic>(s: S, x: S::Vector, [low, high]: [f32; 2]) -> S::Vector {
    s.at_most(s.at_least(x, s.splat(low)), s.splat(high))
}

/// `m` and `n + ROUNDER`, where eˣ = m · 2ⁿ and `m` is near 1.
#[inline(always)]
fn exp_parts<S: Arithmetic>(s: S, x: S::Vector) -> [S::Vector; 2] {
    const TAYLOR: [f32; 8] =
        [1.0 / 5040.0, 1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];
    let shifted = s.mul_add(x, s.splat(std::f32::consts::LOG2_E), s.splat(ROUNDER));
    let n = s.sub(shifted, s.splat(ROUNDER));
    let r = s.mul_add(n, s.splat(-math::LN_2.1), s.mul_add(n, s.splat(-math::LN_2.0), x));
    [polynomial(s, r, TAYLOR), shifted]
}

/// eˣ for `x` up to 88. It is zero below −87.7, and infinite above 88.4.
#[inline(always)]
pub(crate) fn exp<S: Arithmetic>(s: S, x: S::Vector) -> S::Vector {
    // At these limits, the exponent's bits are those of zero and of infinity.
    let [mantissa, exponent] = exp_parts(s, clamp(s, x, [-88.0, 88.7]));
    s.mul(mantissa, s.low_bits_as_exponent(exponent))
}

/// eˣ over the whole range of f32.
#[inline(always)]
pub(crate) fn full_exp<S: Arithmetic>(s: S, x: S::Vector) -> S::Vector {
    let [mantissa, exponent] = exp_parts(s, clamp(s, x, [-104.0, 89.0]));
    // 2ⁿ as two factors, since it may itself be out of range.
    let rounder = s.splat(ROUNDER);
    let half = s.mul_add(s.sub(exponent, rounder), s.splat(0.5), rounder);
    let rest = s.sub(exponent, s.sub(half, rounder));
    s.mul(s.mul(mantissa, s.low_bits_as_exponent(half)), s.low_bits_as_exponent(rest))
}

/// `x · P(x²) / Q(x²)`, for an odd function that is ±1 in f32 from ±`reach` on. The coefficients
/// are minimax fits of the relative error below `reach`, by Lawson's algorithm.
#[inline(always)]
fn saturating<S: Arithmetic, const P: usize, const Q: usize>(
    s: S,
    x: S::Vector,
    reach: f32,
    numerator: [f32; P],
    denominator: [f32; Q],
) -> S::Vector {
    let square = s.at_most(s.mul(x, x), s.splat(reach * reach));
    let above = s.mul(x, polynomial(s, square, numerator));
    clamp(s, s.div(above, polynomial(s, square, denominator)), [-1.0, 1.0])
}

#[inline(always)]
pub(crate) fn tanh<S: Arithmetic>(s: S, x: S::Vector) -> S::Vector {
    let numerator = [1.335_464_7e-8, 2.060_907e-5, 3.495_587_3e-3, 0.133_810_25, 1.0];
    let denominator = [7.776_552e-7, 3.285_633_6e-4, 0.025_876_978, 0.467_143_42, 1.0];
    saturating(s, x, 9.0, numerator, denominator)
}

#[inline(always)]
pub(crate) fn erf<S: Arithmetic>(s: S, x: S::Vector) -> S::Vector {
    let slope = std::f32::consts::FRAC_2_SQRT_PI.next_down();
    let numerator = [2.300_051e-4, 3.540_264e-3, 0.051_369_58, 0.188_661_44, slope];
    let denominator = [
        -1.134_682_2e-7,
        2.324_144e-5,
        1.045_220_8e-3,
        0.014_342_328_5,
        0.112_372_71,
        0.500_529_35,
        1.0,
    ];
    saturating(s, x, 3.9, numerator, denominator)
}

#[inline(always)]
pub(crate) fn sigmoid<S: Arithmetic>(s: S, z: S::Vector) -> S::Vector {
    let one = s.splat(1.0);
    s.div(one, s.add(one, exp(s, s.sub(s.zero(), z))))
}

/// GELU is `x · σ(z)`, where `z = x · (LINEAR + CUBIC · x²)`.
const LINEAR: f32 = 1.595_769_2;
const CUBIC: f32 = LINEAR * 0.044715;

/// GELU's `σ(z)` and `σ′(z)`. The exponential is of `−|z|`, so it cannot overflow.
#[inline(always)]
fn gelu_gate<S: Arithmetic>(s: S, x: S::Vector) -> [S::Vector; 2] {
    let z = s.mul(x, s.mul_add(s.mul(x, x), s.splat(CUBIC), s.splat(LINEAR)));
    let (positive, one) = (s.greater(z, s.zero()), s.splat(1.0));
    let small = exp(s, s.select(positive, s.sub(s.zero(), z), z));
    let upper = s.div(one, s.add(one, small));
    let lower = s.mul(small, upper);
    [s.select(positive, upper, lower), s.mul(upper, lower)]
}

#[inline(always)]
pub(crate) fn gelu<S: Arithmetic>(s: S, x: S::Vector) -> S::Vector {
    s.mul(x, gelu_gate(s, x)[0])
}

#[inline(always)]
pub(crate) fn gelu_slope<S: Arithmetic>(s: S, x: S::Vector) -> S::Vector {
    let [gate, slope] = gelu_gate(s, x);
    let dz = s.mul_add(s.mul(x, x), s.splat(3.0 * CUBIC), s.splat(LINEAR));
    s.mul_add(s.mul(x, slope), dz, gate)
}

/// The sum of the lanes.
#[inline(always)]
pub(crate) fn total<S: Simd>(s: S, v: S::Vector) -> f32 {
    let mut lanes = [0.0; MAX_LANES];
    // SAFETY: the array holds any vector.
    unsafe { s.store(lanes.as_mut_ptr(), v, S::LANES) };
    let mut half = S::LANES / 2;
    while half > 0 {
        (0..half).for_each(|i| lanes[i] += lanes[i + half]);
        half /= 2;
    }
    lanes[0]
}

#[inline(always)]
pub(crate) fn sum<S: Simd>(s: S, values: &[f32]) -> f32 {
    let mut sums = s.zero();
    for part in values.chunks(S::LANES) {
        // SAFETY: the load reads only the `part.len()` elements of `part`.
        sums = s.add(sums, unsafe { s.load(part.as_ptr(), part.len()) });
    }
    total(s, sums)
}

/// The largest of `values`, or NaN if any is.
#[inline(always)]
pub(crate) fn largest<S: Simd>(s: S, values: &[f32]) -> f32 {
    let (parts, mut most) = (values.chunks_exact(2 * S::LANES), [s.splat(f32::NEG_INFINITY); 2]);
    let mut result = parts.remainder().iter().copied().fold(f32::NEG_INFINITY, math::max);
    for part in parts {
        unroll!(i < 2 => {
            // SAFETY: the part is two vectors long.
            let next = unsafe { s.load(part.as_ptr().add(i * S::LANES), S::LANES) };
            most[i] = s.select(s.beats(most[i], next), most[i], next);
        });
    }
    if values.len() >= 2 * S::LANES {
        let (mut lanes, most) =
            ([0.0; MAX_LANES], s.select(s.beats(most[0], most[1]), most[0], most[1]));
        // SAFETY: the array holds any vector.
        unsafe { s.store(lanes.as_mut_ptr(), most, S::LANES) };
        result = lanes[..S::LANES].iter().copied().fold(result, math::max);
    }
    result
}

#[inline(always)]
pub(crate) fn dot<S: Simd>(s: S, a: &[f32], b: &[f32]) -> f32 {
    let mut sums = s.zero();
    for (a, b) in a.chunks(S::LANES).zip(b[..a.len()].chunks(S::LANES)) {
        // SAFETY: both parts have this length.
        sums = unsafe { s.mul_add(s.load(a.as_ptr(), a.len()), s.load(b.as_ptr(), a.len()), sums) };
    }
    total(s, sums)
}

/// The denominator of a softmax in each lane, gathered a few scores at a time.
#[derive(Clone, Copy)]
pub(crate) struct RunningSoftmax<S: Simd> {
    pub largest: S::Vector,
    /// `Σ exp(score − largest)`
    pub sum: S::Vector,
}

impl<S: Simd> RunningSoftmax<S> {
    /// What `largest` starts as. It is finite, so that scores of −∞ make no NaN.
    pub const NONE: f32 = f32::MIN;

    /// Takes in `count` vectors of scores that lie `pitch` apart, and with `REPLACE` leaves their
    /// exponentials in their place. Returns the factor by which earlier exponentials have shrunk.
    ///
    /// # Safety
    /// Those vectors exist.
    #[inline(always)]
    pub unsafe fn absorb<const REPLACE: bool>(
        &mut self,
        s: S,
        scores: *mut f32,
        [count, pitch]: [usize; 2],
    ) -> S::Vector {
        let (before, mut sum) = (self.largest, s.zero());
        // SAFETY: there are `count` whole vectors at `scores`, `pitch` apart.
        unsafe {
            for row in 0..count {
                let score = s.load(scores.add(row * pitch), S::LANES);
                self.largest = s.select(s.greater(score, self.largest), score, self.largest);
            }
            Interleaved(s).map(
                count,
                #[inline(always)]
                |row| s.sub(s.load(scores.add(row * pitch), S::LANES), self.largest),
                #[expect(clippy::redundant_closure, reason = "a bare function is not inlined")]
                #[inline(always)]
                |s, x| exp(s, x),
                #[inline(always)]
                |row, weight| {
                    if REPLACE {
                        s.store(scores.add(row * pitch), weight, S::LANES);
                    }
                    sum = s.add(sum, weight);
                },
            );
        }
        let shrink = exp(s, s.sub(before, self.largest));
        self.sum = s.mul_add(self.sum, shrink, sum);
        shrink
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Isa;
    use crate::isa::with_simd;

    /// The function of one number, on an instruction set.
    macro_rules! on {
        ($isa:expr, $function:ident) => {
            |x: f32| {
                let mut first = 0.0;
                // SAFETY: one lane is stored.
                with_simd!($isa, |s| unsafe {
                    s.store(&raw mut first, $function(s, s.splat(x)), 1)
                })
                .unwrap();
                first
            }
        };
    }

    fn error(ours: f32, exact: f64) -> f64 {
        (f64::from(ours) - exact).abs() / exact.abs().max(1e-300)
    }

    #[test]
    fn they_match_f64_over_the_whole_range() {
        let exact_gelu = |x: f64| {
            let inner = std::f64::consts::FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3));
            0.5 * x * (1.0 + inner.tanh())
        };
        for isa in Isa::available() {
            for x in (-87_000..88_700).map(|i| i as f32 / 1000.0).chain([1e-20, -3e-6]) {
                let wide = f64::from(x);
                assert!(error(on!(isa, full_exp)(x), wide.exp()) < 2.4e-7, "exp({x}) on {isa}");
                assert!(x > 88.0 || error(on!(isa, exp)(x), wide.exp()) < 2.4e-7, "exp({x})");
                assert!(error(on!(isa, tanh)(x), wide.tanh()) < 5e-7, "tanh({x}) on {isa}");
                let logistic = 1.0 / (1.0 + (-wide).exp());
                assert!(error(on!(isa, sigmoid)(x), logistic) < 2.4e-7, "sigmoid({x}) on {isa}");
            }
            for x in (-8_700..8_800).map(|i| i as f32 / 100.0) {
                let [gelu, slope] = [on!(isa, gelu)(x), on!(isa, gelu_slope)(x)].map(f64::from);
                let x = f64::from(x);
                let exact_slope = (exact_gelu(x + 1e-5) - exact_gelu(x - 1e-5)) / 2e-5;
                assert!((gelu - exact_gelu(x)).abs() <= 2.4e-7 * x.abs(), "gelu({x}) on {isa}");
                assert!((slope - exact_slope).abs() < 4e-7, "gelu′({x}) on {isa}");
            }
        }
    }

    #[test]
    fn erf_matches_its_integral() {
        for isa in Isa::available() {
            // Simpson's rule over 2/√π · e^(−t²), a step at a time.
            let (step, mut exact, erf) = (1.0 / 1024.0, 0.0, on!(isa, erf));
            let slope = |t: f64| std::f64::consts::FRAC_2_SQRT_PI * (-t * t).exp();
            for x in (1..6000).map(|i| f64::from(i) * step) {
                exact += step / 6.0 * (slope(x - step) + 4.0 * slope(x - step / 2.0) + slope(x));
                assert!(error(erf(x as f32), exact) < 3.6e-7, "erf({x}) on {isa}");
                assert_eq!(erf(-x as f32), -erf(x as f32));
            }
        }
    }

    #[test]
    fn they_keep_limits_and_nan() {
        const INFINITY: f32 = f32::INFINITY;
        for isa in Isa::available().into_iter().chain(Isa::stand_ins()) {
            let ends = [-INFINITY, -200.0, 0.0, 89.0, INFINITY, f32::NAN];
            let check = |found: [f32; 6], wanted: [f32; 5]| {
                assert!(found[..5] == wanted && found[5].is_nan(), "{found:?} on {isa}");
            };
            check(ends.map(on!(isa, exp)), [0.0, 0.0, 1.0, INFINITY, INFINITY]);
            check(ends.map(on!(isa, full_exp)), [0.0, 0.0, 1.0, INFINITY, INFINITY]);
            check(ends.map(on!(isa, tanh)), [-1.0, -1.0, 0.0, 1.0, 1.0]);
            check(ends.map(on!(isa, erf)), [-1.0, -1.0, 0.0, 1.0, 1.0]);
            check(ends.map(on!(isa, sigmoid)), [0.0, 0.0, 0.5, 1.0, 1.0]);
            assert_eq!(on!(isa, exp)(-88.0), 0.0);
        }
    }
}
