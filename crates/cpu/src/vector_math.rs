//! Functions of whole vectors, and sums along rows.

use crate::math;
use crate::simd::{MAX_LANES, Simd};

/// eˣ for `x` up to 88. What would be below the smallest normal number is zero.
#[inline(always)]
pub(crate) fn exp<S: Simd>(s: S, x: S::Vector) -> S::Vector {
    /// Adding this leaves the nearest integer, as a biased exponent, in the lowest bits.
    const ROUNDER: f32 = ((3 << 22) + 127) as f32;
    /// ln 2 in two parts, of which the first has few enough bits to multiply exactly.
    const LN_2: [f32; 2] = [355.0 / 512.0, (std::f64::consts::LN_2 - 355.0 / 512.0) as f32];
    const TAYLOR: [f32; 7] = [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];
    let vanishes = s.greater(s.splat(-87.0), x);
    let x = s.select(vanishes, s.zero(), x);
    let shifted = s.mul_add(x, s.splat(std::f32::consts::LOG2_E), s.splat(ROUNDER));
    let n = s.sub(shifted, s.splat(ROUNDER));
    let r = s.mul_add(n, s.splat(-LN_2[1]), s.mul_add(n, s.splat(-LN_2[0]), x));
    let mut series = s.splat(1.0 / 5040.0);
    unroll!(wide i < TAYLOR.len() => series = s.mul_add(series, r, s.splat(TAYLOR[i])));
    s.select(vanishes, s.zero(), s.mul(series, s.low_bits_as_exponent(shifted)))
}

/// GELU is `x · σ(z)`, where `z = x · (LINEAR + CUBIC · x²)`.
const LINEAR: f32 = 1.595_769_2;
const CUBIC: f32 = LINEAR * 0.044715;

/// GELU's `σ(z)` and `σ′(z)`.
#[inline(always)]
fn gelu_gate<S: Simd>(s: S, x: S::Vector) -> [S::Vector; 2] {
    sigmoid(s, s.mul(x, s.mul_add(s.mul(x, x), s.splat(CUBIC), s.splat(LINEAR))))
}

/// The logistic function and its slope. The exponential is of `−|z|`, so it cannot overflow.
#[inline(always)]
pub(crate) fn sigmoid<S: Simd>(s: S, z: S::Vector) -> [S::Vector; 2] {
    let (positive, one) = (s.greater(z, s.zero()), s.splat(1.0));
    let small = exp(s, s.select(positive, s.sub(s.zero(), z), z));
    let upper = s.div(one, s.add(one, small));
    let lower = s.mul(small, upper);
    [s.select(positive, upper, lower), s.mul(upper, lower)]
}

#[inline(always)]
pub(crate) fn gelu<S: Simd>(s: S, x: S::Vector) -> S::Vector {
    s.mul(x, gelu_gate(s, x)[0])
}

#[inline(always)]
pub(crate) fn gelu_slope<S: Simd>(s: S, x: S::Vector) -> S::Vector {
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
            for row in 0..count {
                let place = scores.add(row * pitch);
                let weight = exp(s, s.sub(s.load(place, S::LANES), self.largest));
                if REPLACE {
                    s.store(place, weight, S::LANES);
                }
                sum = s.add(sum, weight);
            }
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

    fn at<S: Simd>(s: S, x: f32) -> [f32; 3] {
        let x = s.splat(x);
        [exp(s, x), gelu(s, x), gelu_slope(s, x)].map(|v| {
            let mut first = 0.0;
            // SAFETY: one lane is stored.
            unsafe { s.store(&raw mut first, v, 1) };
            first
        })
    }

    #[test]
    fn they_match_f64_over_the_whole_range() {
        let exact_gelu = |x: f64| {
            let inner = std::f64::consts::FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3));
            0.5 * x * (1.0 + inner.tanh())
        };
        for isa in Isa::available() {
            for x in (-8_700..8_800).map(|i| i as f32 / 100.0) {
                let [exp, gelu, slope] = with_simd!(isa, |s| at(s, x)).unwrap().map(f64::from);
                let x = f64::from(x);
                let exact_slope = (exact_gelu(x + 1e-5) - exact_gelu(x - 1e-5)) / 2e-5;
                assert!((exp / x.exp() - 1.0).abs() < 2.4e-7, "exp({x}) on {isa}");
                assert!((gelu - exact_gelu(x)).abs() <= 2.4e-7 * x.abs(), "gelu({x}) on {isa}");
                assert!((slope - exact_slope).abs() < 4e-7, "gelu′({x}) on {isa}");
            }
            let exp = |x: f32| with_simd!(isa, |s| at(s, x)[0]).unwrap();
            assert_eq!([f32::NEG_INFINITY, -88.0, 0.0].map(exp), [0.0, 0.0, 1.0]);
            assert!(exp(f32::NAN).is_nan());
        }
    }
}
