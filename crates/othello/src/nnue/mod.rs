//! The NNUE: a net that is small enough for an alpha-beta search to run millions of times a second.
//!
//! It looks at the board from each of its four sides. In each such *view*, the discs on each of a few
//! sets of squares, the *patterns*, choose a row of a table. The rows' sum goes through an activation,
//! the four views are added, and one hidden layer gives the estimate. It trains in floats and plays in
//! integers.

mod graph;
mod integer;
mod patterns;
#[cfg(test)]
mod tests;
mod weights;

pub use graph::{Batch, forward, loss};
pub use integer::{DISC, Estimate};
pub use weights::Nnue;

/// The numbers in a pattern's row.
const WIDTH: usize = 32;
const HIDDEN: usize = 32;
/// Some weights have a set for each number of empty squares.
const STAGES: usize = 64;
/// Each side's number of moves chooses a bias. More moves than this count as this many.
const MOST_MOVES: usize = 31;
/// The share of the board's squares that an output of 1 stands for.
const OUTPUT_UNIT: f32 = 0.25;
