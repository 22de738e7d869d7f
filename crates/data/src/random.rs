//! Random numbers and digests that never change, because resumed runs depend on them.

/// What numbers are drawn for. Each purpose has streams of its own.
#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    Order = 1,
    Augmentation = 2,
    HeldOut = 3,
    Statistics = 4,
    Pattern = 5,
    Noise = 6,
    WindowShift = 7,
    Tokens = 8,
    Grouping = 9,
}

const GOLDEN_GAMMA: u64 = 0x9e37_79b9_7f4a_7c15;

/// SplitMix64's finaliser: a bijection in which every input bit affects every output bit.
fn mix(mut x: u64) -> u64 {
    x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

fn absorb(state: u64, word: u64) -> u64 {
    mix(state.wrapping_add(GOLDEN_GAMMA) ^ word)
}

/// A SplitMix64 stream that starts where its key says.
pub(crate) struct Random(u64);

impl Random {
    pub fn new(purpose: Purpose, key: &[u64]) -> Self {
        Self(key.iter().fold(mix(purpose as u64), |state, &word| absorb(state, word)))
    }

    pub fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(GOLDEN_GAMMA);
        mix(self.0)
    }

    pub fn coin(&mut self) -> bool {
        self.bits() >> 63 == 1
    }

    /// Uniform in `0..bound`.
    pub fn below(&mut self, bound: usize) -> usize {
        ((u128::from(self.bits()) * bound as u128) >> 64) as usize
    }

    /// Uniform in `low..high`.
    pub fn between(&mut self, low: f64, high: f64) -> f64 {
        low + (high - low) * ((self.bits() >> 11) as f64 / (1u64 << 53) as f64)
    }
}

/// A shuffle of `0..len` that is computed one place at a time, so that no thread builds or stores
/// an epoch's order. It is a Feistel network, applied again until the result is in range.
pub(crate) struct Permutation {
    len: u64,
    half_bits: u32,
    round_keys: [u64; 8],
}

impl Permutation {
    pub fn new(len: usize, mut random: Random) -> Self {
        // Halves narrower than three bits shuffle unevenly.
        let half_bits = len.next_power_of_two().ilog2().div_ceil(2).max(3);
        Self { len: len as u64, half_bits, round_keys: std::array::from_fn(|_| random.bits()) }
    }

    pub fn at(&self, place: usize) -> usize {
        assert!((place as u64) < self.len);
        let mask = (1 << self.half_bits) - 1;
        let mut value = place as u64;
        loop {
            let (mut left, mut right) = (value >> self.half_bits, value & mask);
            for key in self.round_keys {
                (left, right) = (right, left ^ (mix(right ^ key) & mask));
            }
            value = left << self.half_bits | right;
            if value < self.len {
                return value as usize;
            }
        }
    }
}

/// A running 64-bit digest. It notices accidents, not forgeries.
#[derive(Default)]
pub(crate) struct Digest(pub u64);

impl Digest {
    pub fn numbers(mut self, numbers: impl IntoIterator<Item = u64>) -> Self {
        self.0 = numbers.into_iter().fold(self.0, absorb);
        self
    }

    pub fn bytes(self, bytes: &[u8]) -> Self {
        self.checksum(bytes.len(), crc32fast::hash(bytes))
    }

    /// As [`bytes`](Self::bytes), for `len` bytes with this CRC-32.
    pub fn checksum(self, len: usize, crc: u32) -> Self {
        self.numbers([len as u64, crc.into()])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn streams_are_splitmix64() {
        let mut random = Random(0);
        assert_eq!([random.bits(), random.bits()], [0xe220a8397b1dcdaf, 0x6e789e6aa1b965f4]);
    }

    #[test]
    fn permutations_visit_every_place_once() {
        for len in (0..70).chain([255, 256, 257, 1000, 4097]) {
            let permutation = Permutation::new(len, Random::new(Purpose::Order, &[len as u64]));
            let mut values: Vec<_> = (0..len).map(|place| permutation.at(place)).collect();
            values.sort_unstable();
            assert!(values.into_iter().eq(0..len));
        }
    }

    #[test]
    fn all_orders_of_four_are_equally_likely() {
        let mut counts = std::collections::HashMap::new();
        for seed in 0..12_000 {
            let permutation = Permutation::new(4, Random::new(Purpose::Order, &[seed]));
            *counts.entry([0, 1, 2, 3].map(|place| permutation.at(place))).or_insert(0.0) += 1.0;
        }
        let chi_squared: f64 = counts.values().map(|n: &f64| (n - 500.0).powi(2) / 500.0).sum();
        assert_eq!(counts.len(), 24);
        assert!(chi_squared < 49.7, "{chi_squared} is past the 99.9th percentile");
    }
}
