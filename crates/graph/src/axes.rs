//! How an op divides: its iteration axes, and what a tile of them reads and writes.
//!
//! An axis is a letter. Strategies know five of them: `n` (sample), `h` (height, or position in a
//! sequence), `w`, `c` (output channel) and `k` (input channel).

use std::ops::Range;

use crate::ops::{ReduceKind, Window};

/// How one dimension of a tensor follows a tile.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Dim {
    /// Every tile has all of it.
    Whole,
    /// It is this axis.
    Axis(char),
    /// It is this axis, of which a tile must have one unbroken run.
    Run(char),
    /// A window slides along it, once for each position of the axis. So neighbouring tiles
    /// overlap, and the outer ones reach into the padding.
    Window {
        /// The axis.
        axis: char,
        /// The positions from the window's first tap to its last.
        kernel: usize,
        /// The distance between its positions.
        stride: usize,
        /// The margin before the first position.
        padding: usize,
    },
    /// It is `[repeats, axis, width]`, as queries, keys and values are `[3, heads, width]`.
    Factored {
        /// The axis.
        axis: char,
        /// The size of the factor before it.
        repeats: usize,
        /// The size of the factor behind it.
        width: usize,
    },
}

impl Dim {
    /// The axis that it follows.
    pub fn axis(self) -> Option<char> {
        match self {
            Self::Whole => None,
            Self::Axis(axis)
            | Self::Run(axis)
            | Self::Window { axis, .. }
            | Self::Factored { axis, .. } => Some(axis),
        }
    }
}

/// How tiles that write the same element of a result make it up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Combine {
    /// By a sum or a maximum.
    Reduce(ReduceKind),
    /// The two results are a mean and a variance, each of the tile's own rows.
    Moments,
}

/// The dimensions of an op's operands and results.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Axes {
    /// Those of each operand.
    pub inputs: Vec<Vec<Dim>>,
    /// Those of each result.
    pub outputs: Vec<Vec<Dim>>,
    /// How partial results combine.
    pub combine: Combine,
    /// What a window sees outside its tensor.
    pub padding: f32,
}

impl Axes {
    /// A word for each tensor, with a letter for each dimension: an axis, or `.` for a whole one.
    pub(crate) fn new<S: AsRef<str>>(
        inputs: impl IntoIterator<Item = S>,
        outputs: impl IntoIterator<Item = S>,
    ) -> Self {
        let dim = |letter| if letter == '.' { Dim::Whole } else { Dim::Axis(letter) };
        let dims = |word: S| word.as_ref().chars().map(dim).collect();
        Self::of_dims(
            inputs.into_iter().map(dims).collect(),
            outputs.into_iter().map(dims).collect(),
        )
    }

    /// Partial results are summed, and padding is zero.
    pub fn of_dims(inputs: Vec<Vec<Dim>>, outputs: Vec<Vec<Dim>>) -> Self {
        Self { inputs, outputs, combine: Combine::Reduce(ReduceKind::Sum), padding: 0.0 }
    }

    /// Has `letter` stand for `dim`.
    pub(crate) fn with(mut self, letter: char, dim: Dim) -> Self {
        let all = self.inputs.iter_mut().chain(&mut self.outputs).flatten();
        all.filter(|it| **it == Dim::Axis(letter)).for_each(|it| *it = dim);
        self
    }

    /// Has `H` and `W` stand for what `window` covers from the positions `h` and `w`.
    pub(crate) fn sliding(self, window: Window) -> Self {
        let along = |side: usize, axis| Dim::Window {
            axis,
            kernel: window.extent(side),
            stride: window.stride[side],
            padding: window.padding[0][side],
        };
        self.with('H', along(0, 'h')).with('W', along(1, 'w'))
    }
}

/// The axes before the channels, for a tensor that has `count` of them.
pub(crate) fn rows(count: usize) -> &'static str {
    &"nhwabdeg"[..count]
}

/// The axes of a tensor of `rank` dimensions, the last of which is its channels.
pub(crate) fn elements(rank: usize) -> String {
    rank.checked_sub(1).map_or_else(String::new, |count| format!("{}c", rows(count)))
}

/// The axes of an operand that broadcasts to `result`.
pub(crate) fn stretched(operand: &[usize], result: &[usize]) -> String {
    let all = elements(result.len());
    let shared = all.chars().zip(result).skip(result.len() - operand.len());
    shared.zip(operand).map(|((axis, full), size)| if size == full { axis } else { '.' }).collect()
}

/// One tile of an op, from which it makes the op that computes just that.
#[derive(Clone, Copy, Debug)]
pub struct Part<'a> {
    /// The shape of the tile's first result.
    pub shape: &'a [usize],
    /// Each axis of which the tile lacks some, with its first position and that plus its count.
    pub cuts: &'a [(char, Range<usize>)],
}

impl Part<'_> {
    pub(crate) fn of(&self, axis: char) -> Option<Range<usize>> {
        self.cuts.iter().find(|(cut, _)| *cut == axis).map(|(_, range)| range.clone())
    }

    /// A tile's images come with their padding along any side that is cut.
    pub(crate) fn window(&self, window: Window) -> Window {
        let kept = |margin: usize, axis| self.of(axis).map_or(margin, |_| 0);
        Window { padding: window.padding.map(|[h, w]| [kept(h, 'h'), kept(w, 'w')]), ..window }
    }
}
