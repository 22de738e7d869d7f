//! The shapes that a learner can take apart, to put the batches of several workers together.

/// A batch's shape that is a number of samples, and perhaps the length of each.
pub trait BatchShape: Copy + PartialEq {
    /// The shape of so many `samples` of this `length`.
    fn new(samples: usize, length: usize) -> Self;

    /// The samples, and their length or 0.
    fn sizes(self) -> [usize; 2];
}

impl BatchShape for usize {
    fn new(samples: usize, _: usize) -> Self {
        samples
    }

    fn sizes(self) -> [usize; 2] {
        [self, 0]
    }
}

impl BatchShape for [usize; 2] {
    fn new(samples: usize, length: usize) -> Self {
        [samples, length]
    }

    fn sizes(self) -> [usize; 2] {
        self
    }
}
