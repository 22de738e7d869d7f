//! Attention's products, whose operands are f32, or bf16 in pairs along the sum.
//!
//! Each method that makes an operand returns it. It lies in `spare` if it had to be copied, and is not to be written.
//! All are unsafe because `from` must have the sizes that are given, and `spare` room for the operand.

use shardwise_graph::DType;

use crate::contract::Multiplier;
use crate::contract::panels::RowChoice;
use crate::contract::plain::{Left, Plain, Product};
use crate::simd::{Element, Simd};
use crate::tensor::Matrix;
use crate::work::chunks;

#[derive(Clone, Copy)]
pub(super) struct Products<S> {
    s: S,
    pairs: bool,
}

impl<S: Simd> Products<S> {
    /// A CPU with matrix registers stays with f32, as Intel's vectors multiply pairs more slowly.
    pub fn new(s: S, multiplier: Multiplier) -> Self {
        Self { s, pairs: matches!(multiplier, Multiplier::Pairs) }
    }

    #[inline(always)]
    fn has_pairs(self) -> bool {
        S::HAS_PAIRS && self.pairs
    }

    /// The words that so many terms of a sum take.
    #[inline(always)]
    pub fn words(self, terms: usize) -> usize {
        if self.has_pairs() { terms.div_ceil(2) } else { terms }
    }

    /// The rows of `from` as a left operand.
    pub unsafe fn left(self, spare: Plain, from: Matrix, [rows, depth]: [usize; 2]) -> Left {
        let (s, first) = (self.s, from.data.floats());
        // SAFETY: only the rows' own elements are read, and `spare` has whole vectors for them.
        unsafe {
            match (from.dtype, self.has_pairs()) {
                (DType::F32, false) => return Left::Rows(Plain { first, pitch: from.pitch }),
                (DType::BF16, true) if depth % 2 == 0 && from.pitch.is_multiple_of(2) => {
                    return Left::Rows(Plain { first, pitch: from.pitch / 2 });
                }
                (_, false) => spare.load(s, from, [rows, depth]),
                (_, true) => {
                    with_element!(from.dtype, E => if const { S::HAS_PAIRS && E::IN_PAIRS } {
                        s.enable(#[inline(always)] move || for row in 0..rows {
                            for part in chunks(0..depth, 2 * S::LANES) {
                                let pairs = E::load_packed(s, from.at(row, part.start), part.len());
                                s.store(spare.at(row, part.start / 2), pairs, S::LANES);
                            }
                        })
                    } else {
                        unreachable!("a plan that multiplies pairs has no f16")
                    })
                }
            }
        }
        Left::Rows(spare)
    }

    /// A right operand, which is also the transpose of a left one.
    pub unsafe fn right(self, spare: Plain, from: Matrix, [depth, columns]: [usize; 2]) -> Plain {
        let rows = RowChoice::first(depth, self.has_pairs());
        // SAFETY: `from` has these rows and columns, and `spare` has room for whole vectors.
        unsafe { spare.panel().pack_rows(self.s, from, rows, columns) };
        spare
    }

    /// The same of what is in scratch memory already.
    #[inline(always)]
    pub unsafe fn right_of_own(self, spare: Plain, from: Plain, sizes: [usize; 2]) -> Plain {
        // SAFETY: `right` has this method's contract.
        if self.has_pairs() { unsafe { self.right(spare, from.matrix(), sizes) } } else { from }
    }

    /// The transpose of `from` as a right operand.
    pub unsafe fn transposed(
        self,
        spare: Plain,
        from: Plain,
        [columns, depth]: [usize; 2],
    ) -> Plain {
        // SAFETY: `from` has these rows and columns, and `spare` has room for their transpose.
        unsafe { spare.panel().pack_transposed(self.s, from.matrix(), depth, columns, self.pairs) };
        spare
    }

    /// Sets `c` to `a · b`, or with `accumulate` adds that to it.
    #[inline(always)]
    pub unsafe fn multiply(
        self,
        c: Plain,
        (a, b): (Left, Plain),
        [rows, depth, columns]: [usize; 3],
        accumulate: bool,
    ) {
        let product =
            Product { a, b, sizes: [rows, self.words(depth), columns], pairs: self.pairs };
        // SAFETY: the operands were made for these sizes, and have a word for each pair.
        unsafe { product.write(self.s, c, accumulate) }
    }
}
