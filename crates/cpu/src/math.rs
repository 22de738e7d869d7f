//! Elementary functions without branches or library calls, so that loops over them vectorise.

/// ln 2 in two parts, of which the first has few enough bits to multiply exactly.
const LN_2: (f32, f32) = (355.0 / 512.0, (std::f64::consts::LN_2 - 355.0 / 512.0) as f32);

/// eˣ, within 2 units in the last place down to the smallest normal number.
#[inline(always)]
pub(crate) fn exp(x: f32) -> f32 {
    /// Adding this leaves the nearest integer in the low bits of the mantissa.
    const ROUNDER: f32 = (3 << 22) as f32;
    let x = x.clamp(-104.0, 89.0);
    let shifted = x * std::f32::consts::LOG2_E + ROUNDER;
    let n = shifted - ROUNDER;
    let r = x - n * LN_2.0 - n * LN_2.1;
    // 2ⁿ as two factors, since it may itself be out of range.
    let n = shifted.to_bits().wrapping_sub(ROUNDER.to_bits()) as i32;
    let power = |n: i32| f32::from_bits((n.wrapping_add(127) as u32) << 23);
    (1.0 + small_exp_m1(r)) * power(n >> 1) * power(n.wrapping_sub(n >> 1))
}

/// eʳ − 1 for |r| ≤ ln 2 / 2, by its Taylor series.
#[inline(always)]
fn small_exp_m1(r: f32) -> f32 {
    let tail = 1.0 / 24.0 + r * (1.0 / 120.0 + r * (1.0 / 720.0 + r * (1.0 / 5040.0)));
    r + r * r * (0.5 + r * (1.0 / 6.0 + r * tail))
}

#[inline(always)]
pub(crate) fn tanh(x: f32) -> f32 {
    let r = -2.0 * x.abs();
    let m = if r > -0.34 { small_exp_m1(r) } else { exp(r) - 1.0 };
    (m / (m + 2.0)).copysign(x)
}

/// The natural logarithm, within 2 units in the last place.
#[inline(always)]
pub(crate) fn log(x: f32) -> f32 {
    const LOWEST_MANTISSA: u32 = std::f32::consts::FRAC_1_SQRT_2.to_bits();
    // x = m · 2ᵉ, with m between √½ and √2. A subnormal x is first scaled up.
    let is_subnormal = x < f32::MIN_POSITIVE;
    let bits = if is_subnormal { x * (1 << 23) as f32 } else { x }.to_bits();
    let shift = bits.wrapping_sub(LOWEST_MANTISSA) as i32 >> 23;
    let f = f32::from_bits(bits.wrapping_sub((shift as u32) << 23)) - 1.0;
    let e = (shift - if is_subnormal { 23 } else { 0 }) as f32;
    // log(1 + f) = 2 · artanh(t), and 2t = f − f · t, whose first term is exact.
    let t = f / (2.0 + f);
    let square = t * t;
    let tail = square * (2.0 / 3.0 + square * (0.4 + square * (2.0 / 7.0 + square * (2.0 / 9.0))));
    let result = e * LN_2.0 + (f - t * (f - tail) + e * LN_2.1);
    let special = if x == 0.0 {
        f32::NEG_INFINITY
    } else if x > 0.0 {
        x
    } else {
        f32::NAN
    };
    if (x > 0.0) & (x < f32::INFINITY) { result } else { special }
}

/// The error function: its Taylor series below 1, and above it formula 7.1.26 of Abramowitz and Stegun's
/// "Handbook of Mathematical Functions", which is off by at most 1.5 · 10⁻⁷.
#[inline(always)]
pub(crate) fn erf(x: f32) -> f32 {
    /// (−1)ⁿ / (n! · (2n + 1)) from n = 10 down.
    const DIVISORS: [f32; 11] = [
        76204800.0, -6894720.0, 685440.0, -75600.0, 9360.0, -1320.0, 216.0, -42.0, 10.0, -3.0, 1.0,
    ];
    const FIT: [f32; 5] = [1.061_405_4, -1.453_152_1, 1.421_413_8, -0.284_496_72, 0.254_829_6];
    let (square, t) = (x * x, 1.0 / (1.0 + 0.327_591_1 * x.abs()));
    let (mut series, mut fit) = (0.0, 0.0);
    unroll!(wide i < DIVISORS.len() => series = series * square + 1.0 / DIVISORS[i]);
    unroll!(i < FIT.len() => fit = (fit + FIT[i]) * t);
    let far = (1.0 - fit * exp(-square)).copysign(x);
    if square < 1.0 { series * x * std::f32::consts::FRAC_2_SQRT_PI } else { far }
}

/// ⌊a / b⌋, or 0 where `b` is. It wraps around where the quotient is 2³¹.
#[inline(always)]
pub(crate) fn floor_div(a: i32, b: i32) -> i32 {
    if b == 0 {
        return 0;
    }
    let is_rounded_up = a.wrapping_rem(b) != 0 && (a < 0) != (b < 0);
    a.wrapping_div(b) - i32::from(is_rounded_up)
}

/// The larger, or NaN if either is.
#[inline(always)]
pub(crate) fn max(a: f32, b: f32) -> f32 {
    if (a > b) | a.is_nan() { a } else { b }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn they_match_f64_over_the_whole_range() {
        for x in (-87_000..88_700).map(|i| i as f32 / 1000.0).chain([1e-20, -3e-6]) {
            let error =
                |ours: f32, exact: f64| (f64::from(ours) - exact).abs() / exact.abs().max(1e-300);
            assert!(error(exp(x), f64::from(x).exp()) < 2.4e-7, "exp({x})");
            assert!(error(tanh(x), f64::from(x).tanh()) < 5e-7, "tanh({x})");
            let positive = exp(x * 1.18);
            if positive.is_finite() && positive > 0.0 {
                assert!(error(log(positive), f64::from(positive).ln()) < 2.4e-7, "log({positive})");
            }
        }
    }

    #[test]
    fn erf_matches_its_integral() {
        // Simpson's rule over 2/√π · e^(−t²), a step at a time.
        let (step, mut exact) = (1.0 / 1024.0, 0.0);
        let slope = |t: f64| std::f64::consts::FRAC_2_SQRT_PI * (-t * t).exp();
        for x in (1..6000).map(|i| f64::from(i) * step) {
            exact += step / 6.0 * (slope(x - step) + 4.0 * slope(x - step / 2.0) + slope(x));
            assert!((f64::from(erf(x as f32)) / exact - 1.0).abs() < 3.6e-7, "erf({x})");
            assert_eq!(erf(-x as f32), -erf(x as f32));
        }
    }

    #[test]
    fn they_keep_limits_and_nan() {
        let ends = [f32::NEG_INFINITY, -200.0, 0.0, 89.0, f32::INFINITY];
        assert_eq!(ends.map(exp), [0.0, 0.0, 1.0, f32::INFINITY, f32::INFINITY]);
        assert_eq!(ends.map(tanh), [-1.0, -1.0, 0.0, 1.0, 1.0]);
        assert_eq!(ends.map(erf), [-1.0, -1.0, 0.0, 1.0, 1.0]);
        assert_eq!([0.0, 1.0, f32::INFINITY].map(log), [f32::NEG_INFINITY, 0.0, f32::INFINITY]);
        assert!([exp, tanh, erf, log].iter().all(|function| function(f32::NAN).is_nan()));
        assert!(log(-1.0).is_nan());
    }
}
