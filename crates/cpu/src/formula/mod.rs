//! Formulas: elementwise arithmetic and row reductions, as a pass of their own or in an epilogue.
//!
//! In an epilogue, a formula runs on one register [`tile`] at a time.
//!
//! A pass of its own is interpreted a *block* at a time, as in Boncz, Zukowski and Nes, "MonetDB/X100" (2005). Each
//! term's values for the block are a *line* of a few hundred numbers in the first-level cache, and each
//! instruction is a tight loop over lines. Choosing the instruction so costs little beside running it,
//! and memory is passed over once, however long the formula is.

mod compile;
mod copies;
mod functions;
mod interpreter;
mod operand;
mod schedule;
mod standalone;
mod tile;

pub(crate) use self::copies::rearrange;
use self::operand::{Operand, View};
pub(crate) use self::standalone::evaluate;
pub(crate) use self::tile::TileFormula;
use crate::simd::MAX_LANES;

/// Lines are worked on in whole units of this many numbers, so that no loop has a remainder.
const UNIT: usize = MAX_LANES;

/// The values of one term for one block, as 32-bit words.
#[derive(Clone, Copy)]
struct Line {
    first: *const f32,
    /// The distance between its units: [`UNIT`], or 0 if one unit of equal numbers stands for all.
    step: usize,
}

impl Line {
    fn dense(first: *const f32) -> Self {
        Self { first, step: UNIT }
    }

    fn uniform(first: *const f32) -> Self {
        Self { first, step: 0 }
    }
}
