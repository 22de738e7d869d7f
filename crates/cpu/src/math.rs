//! Elementary functions without branches or library calls, so that loops over them vectorise.

/// eˣ, within 2 units in the last place down to the smallest normal number.
#[inline(always)]
pub(crate) fn exp(x: f32) -> f32 {
    /// Adding this leaves the nearest integer in the low bits of the mantissa.
    const ROUNDER: f32 = (3 << 22) as f32;
    /// ln 2 in two parts, of which the first has few enough bits to multiply exactly.
    const LN_2: (f32, f32) = (355.0 / 512.0, (std::f64::consts::LN_2 - 355.0 / 512.0) as f32);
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
        }
    }

    #[test]
    fn they_keep_limits_and_nan() {
        let ends = [f32::NEG_INFINITY, -200.0, 0.0, 89.0, f32::INFINITY];
        assert_eq!(ends.map(exp), [0.0, 0.0, 1.0, f32::INFINITY, f32::INFINITY]);
        assert_eq!(ends.map(tanh), [-1.0, -1.0, 0.0, 1.0, 1.0]);
        assert!(exp(f32::NAN).is_nan() && tanh(f32::NAN).is_nan());
    }
}
