//! Whole numbers that depend on the batch size and the length.

/// `constant + batch · n + length · t + product · n · t`, for `n` samples of `t` tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Size {
    pub constant: i64,
    pub batch: i64,
    pub length: i64,
    pub product: i64,
}

impl Size {
    pub const BATCH: Self = Self { batch: 1, ..Self::fixed(0) };
    pub const LENGTH: Self = Self { length: 1, ..Self::fixed(0) };

    pub const fn fixed(constant: i64) -> Self {
        Self { constant, batch: 0, length: 0, product: 0 }
    }

    pub fn as_fixed(self) -> Option<i64> {
        (self == Self::fixed(self.constant)).then_some(self.constant)
    }

    /// The one that has each value at its `[n, t]`, if any does. The first four are at `[n, t]`,
    /// `[n + 1, t]`, `[n, t − 1]` and `[n + 1, t − 1]`, and decide it. The others check it.
    pub fn solve(samples: &[([usize; 2], i64)]) -> Option<Self> {
        let &[([n, t], first), (_, wider), (_, shorter), (_, both), ..] = samples else {
            return None;
        };
        let (n, t) = (n as i64, t as i64);
        let product = (wider - first) - (both - shorter);
        let batch = wider - first - product * t;
        let length = first - shorter - product * n;
        let constant = first - batch * n - length * t - product * n * t;
        let fits = |&([n, t], value): &([usize; 2], i64)| {
            let (n, t) = (n as i64, t as i64);
            constant + batch * n + length * t + product * n * t == value
        };
        samples.iter().all(fits).then_some(Self { constant, batch, length, product })
    }
}
