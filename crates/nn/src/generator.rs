//! PyTorch's CPU random numbers.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_PI_2, LN_2};

/// The words of the Mersenne Twister's state.
const WORDS: usize = 624;
/// How far ahead in the state each word's partner lies.
const PARTNER: usize = 397;
/// PyTorch turns uniforms into normals in blocks of this many.
const BLOCK: usize = 16;

/// The generator behind `torch.manual_seed`: MT19937, and PyTorch's ways of making real numbers
/// from it. Values agree with PyTorch's up to rounding.
#[derive(Clone, Debug)]
pub struct Generator {
    state: [u32; WORDS],
    /// How many words of the state have been drawn.
    used: usize,
    /// Single normals are made in pairs.
    spare_normal: Option<f64>,
}

impl Generator {
    /// The generator after `torch.manual_seed(seed)`. As there, only the low 32 bits count.
    pub fn new(seed: u64) -> Self {
        let mut state = [seed as u32; WORDS];
        for i in 1..WORDS {
            let previous = state[i - 1] ^ (state[i - 1] >> 30);
            state[i] = previous.wrapping_mul(1_812_433_253).wrapping_add(i as u32);
        }
        Self { state, used: WORDS, spare_normal: None }
    }

    /// `count` numbers in `[low, high)`, as `Tensor.uniform_` draws them.
    pub fn uniform(&mut self, count: usize, low: f32, high: f32) -> Vec<f32> {
        let mut values = vec![0.0; count];
        self.fill(&mut values, low, high - low);
        values
    }

    /// `count` normally distributed numbers, as `Tensor.normal_` draws them.
    pub fn normal(&mut self, count: usize, mean: f32, std: f32) -> Vec<f32> {
        if count < BLOCK {
            let (mean, std) = (f64::from(mean), f64::from(std));
            return (0..count).map(|_| (self.single_normal() * std + mean) as f32).collect();
        }
        let mut values = vec![0.0; count];
        // In pieces, so that the uniforms are still in cache when they become normals.
        for piece in values.chunks_mut(256 * BLOCK) {
            self.fill(piece, 0.0, 1.0);
            box_muller(piece, mean, std);
        }
        if !count.is_multiple_of(BLOCK) {
            let last = &mut values[count - BLOCK..];
            self.fill(last, 0.0, 1.0);
            box_muller(last, mean, std);
        }
        values
    }

    fn fill(&mut self, mut values: &mut [f32], low: f32, width: f32) {
        while !values.is_empty() {
            let words = self.take(values.len());
            let (now, later) = values.split_at_mut(words.len());
            for (value, &word) in now.iter_mut().zip(words) {
                let unit = (temper(word) & 0xff_ffff) as i32 as f32 / (1 << 24) as f32;
                *value = unit * width + low;
            }
            values = later;
        }
    }

    fn single_normal(&mut self) -> f64 {
        self.spare_normal.take().unwrap_or_else(|| {
            let angle = std::f64::consts::TAU * self.wide_uniform();
            let radius = (-2.0 * (-self.wide_uniform()).ln_1p()).sqrt();
            self.spare_normal = Some(radius * angle.sin());
            radius * angle.cos()
        })
    }

    fn wide_uniform(&mut self) -> f64 {
        let [high, low] = [(); 2].map(|()| u64::from(temper(self.take(1)[0])));
        ((high << 32 | low) & ((1 << 53) - 1)) as f64 / (1u64 << 53) as f64
    }

    /// The next untempered words: at least one and at most `wanted`.
    fn take(&mut self, wanted: usize) -> &[u32] {
        if self.used == WORDS {
            self.twist();
        }
        let start = self.used;
        self.used = WORDS.min(start + wanted);
        &self.state[start..self.used]
    }

    /// Three loops in place of one with wrapping indices, so that they vectorise.
    fn twist(&mut self) {
        let mixed = |word: u32, next: u32| {
            let joined = (word & 0x8000_0000) | (next & 0x7fff_ffff);
            (joined >> 1) ^ ((joined & 1).wrapping_neg() & 0x9908_b0df)
        };
        let state = &mut self.state;
        for i in 0..WORDS - PARTNER {
            state[i] = state[i + PARTNER] ^ mixed(state[i], state[i + 1]);
        }
        for i in WORDS - PARTNER..WORDS - 1 {
            state[i] = state[i + PARTNER - WORDS] ^ mixed(state[i], state[i + 1]);
        }
        state[WORDS - 1] = state[PARTNER - 1] ^ mixed(state[WORDS - 1], state[0]);
        self.used = 0;
    }
}

#[inline]
fn temper(word: u32) -> u32 {
    let word = word ^ (word >> 11);
    let word = word ^ ((word << 7) & 0x9d2c_5680);
    let word = word ^ ((word << 15) & 0xefc6_0000);
    word ^ (word >> 18)
}

/// Turns each whole block of uniforms into normals.
///
/// The logarithm, sine and cosine are series without branches. They vectorise, and give the same
/// bits on every platform, which the system's versions do not.
fn box_muller(values: &mut [f32], mean: f32, std: f32) {
    for block in values.as_chunks_mut::<BLOCK>().0 {
        for j in 0..BLOCK / 2 {
            let radius = (-2.0 * ln(1.0 - block[j])).sqrt();
            let (sin, cos) = sin_cos_of_turn(block[j + BLOCK / 2]);
            block[j] = radius * cos * std + mean;
            block[j + BLOCK / 2] = radius * sin * std + mean;
        }
    }
}

/// The logarithm of a positive normal number.
#[inline(always)]
fn ln(x: f32) -> f32 {
    // x = 2^exponent · m with m in [√½, √2), and ln m = 2 artanh((m − 1) / (m + 1)).
    let exponent = (x.to_bits() as i32).wrapping_sub(FRAC_1_SQRT_2.to_bits() as i32) >> 23;
    let m = f32::from_bits((x.to_bits() as i32).wrapping_sub(exponent << 23) as u32);
    let s = (m - 1.0) / (m + 1.0);
    let z = s * s;
    let series = 2.0 + z * (2.0 / 3.0 + z * (2.0 / 5.0 + z * (2.0 / 7.0 + z * (2.0 / 9.0))));
    exponent as f32 * LN_2 + s * series
}

/// The sine and cosine of `2π · turn`, for a `turn` in `[0, 1)`.
#[inline(always)]
fn sin_cos_of_turn(turn: f32) -> (f32, f32) {
    // Adding 2²³ rounds to an integer, which is left in the lowest bits.
    const ROUNDER: f32 = (1 << 23) as f32;
    let rounded = turn * 4.0 + ROUNDER;
    let quadrant = rounded.to_bits();
    let x = (turn * 4.0 - (rounded - ROUNDER)) * FRAC_PI_2;
    let z = x * x;
    let sin = x + x * z * (-1.0 / 6.0 + z * (1.0 / 120.0 + z * (-1.0 / 5040.0 + z / 362_880.0)));
    let cos = 1.0 + z * (-0.5 + z * (1.0 / 24.0 + z * (-1.0 / 720.0 + z * (1.0 / 40_320.0))));
    let (sin, cos) = if quadrant & 1 == 0 { (sin, cos) } else { (cos, -sin) };
    let half_turned = |value: f32| f32::from_bits(value.to_bits() ^ ((quadrant & 2) << 30));
    (half_turned(sin), half_turned(cos))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_series_are_accurate_over_all_uniforms() {
        let last = (1 << 24) - 1;
        for draw in (0..last).step_by(251).chain([1, last]) {
            let u = draw as f32 / (1 << 24) as f32;
            let exact = f64::from(1.0 - u).ln();
            assert!((f64::from(ln(1.0 - u)) - exact).abs() <= 3e-7 * exact.abs(), "ln at {u}");
            let (sin, cos) = sin_cos_of_turn(u);
            let angle = std::f64::consts::TAU * f64::from(u);
            assert!((f64::from(sin) - angle.sin()).abs() < 2e-7, "sine at {u}");
            assert!((f64::from(cos) - angle.cos()).abs() < 2e-7, "cosine at {u}");
        }
    }
}
