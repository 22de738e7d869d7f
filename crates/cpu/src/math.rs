//! Elementary functions without branches or library calls, so that loops over them vectorise.

/// ln 2 in two parts, of which the first has few enough bits to multiply exactly.
pub(crate) const LN_2: (f32, f32) =
    (355.0 / 512.0, (std::f64::consts::LN_2 - 355.0 / 512.0) as f32);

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
    fn log_matches_f64_over_the_whole_range() {
        for x in (-102_000..88_700).map(|i| (i as f32 / 1000.0).exp()).filter(|&x| x != 1.0) {
            assert!((f64::from(log(x)) / f64::from(x).ln() - 1.0).abs() < 2.4e-7, "log({x})");
        }
        assert_eq!([0.0, 1.0, f32::INFINITY].map(log), [f32::NEG_INFINITY, 0.0, f32::INFINITY]);
        assert!(log(-1.0).is_nan() && log(f32::NAN).is_nan());
    }
}
