//! Follows an axis through ops that move, merge and divide the dimensions of a tensor.

use std::ops::Range;

use super::span::Span;

/// One digit of a row-major index: element `i` is at its position `i / stride % count`.
///
/// In `[n, t, c]` the samples are the factor with stride `t · c` and count `n`. A reshape keeps every
/// index, so they are the same factor of `[n · t, c]`. A factor can also be of one axis: of channels
/// that are `[3, heads, width]`, the heads have the stride `width`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Factor {
    pub stride: usize,
    pub count: usize,
}

impl Factor {
    /// All of an axis of this size.
    pub fn whole(count: usize) -> Self {
        Self { stride: 1, count }
    }

    /// One dimension of a tensor.
    pub fn of_dim(shape: &[usize], dim: usize) -> Self {
        Self { stride: shape[dim + 1..].iter().product(), count: shape[dim] }
    }

    /// The dimension of a tensor within which it lies.
    pub fn dim_in(self, shape: &[usize]) -> Option<usize> {
        (0..shape.len()).find(|&dim| self.within(Self::of_dim(shape, dim)).is_some())
    }

    /// The distance after which its positions repeat.
    fn period(self) -> usize {
        self.stride * self.count
    }

    /// This factor as one of the positions of `outer`, if it lies within that.
    pub fn within(self, outer: Self) -> Option<Self> {
        (self.stride.is_multiple_of(outer.stride) && outer.period().is_multiple_of(self.period()))
            .then(|| Self { stride: self.stride / outer.stride, ..self })
    }

    /// The reverse of [`within`](Self::within).
    pub fn placed_in(self, outer: Self) -> Self {
        Self { stride: self.stride * outer.stride, ..self }
    }

    /// The factor that lies within both, if that has several positions.
    pub fn intersect(self, other: Self) -> Option<Self> {
        let stride = self.stride.max(other.stride);
        let both = Self { stride, count: self.period().min(other.period()) / stride };
        (both.count > 1 && both.within(self).is_some() && both.within(other).is_some())
            .then_some(both)
    }

    /// What `positions` of this factor are along its axis, which has `size`.
    pub(super) fn span(self, positions: Range<usize>, size: usize) -> Span {
        let once = Span::from(positions.start * self.stride..positions.end * self.stride);
        Span::from(0..size / self.period()).flatten(&once, self.period())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_span_has_the_indices_whose_digit_is_in_range() {
        let heads = Factor::of_dim(&[3, 4, 5], 1);
        let found: Vec<_> = heads.span(1..3, 60).runs().iter().cloned().flatten().collect();
        assert_eq!(found, (0..60).filter(|i| (1..3).contains(&(i / 5 % 4))).collect::<Vec<_>>());
    }

    #[test]
    fn samples_lie_within_merged_rows_but_not_within_halves_of_themselves() {
        let samples = Factor::of_dim(&[7, 6, 6], 1);
        let rows = Factor::of_dim(&[42, 6], 0);
        assert_eq!(samples.within(rows), Some(Factor::whole(6)));
        assert_eq!(Factor::whole(6).placed_in(rows), samples);
        assert_eq!(samples.within(Factor::of_dim(&[42, 6], 1)), None);

        let pairs = Factor::of_dim(&[21, 2, 6], 1);
        assert_eq!((samples.within(pairs), samples.intersect(pairs)), (None, Some(pairs)));
        assert_eq!(samples.intersect(Factor::of_dim(&[9, 28], 0)), None);
    }
}
