//! GELU's stages. They need more registers than a block leaves, so they work on it in memory.

use super::Rows;
use crate::simd::{Element, Simd};
use crate::tensor::Matrix;
use crate::vector_math::{gelu, gelu_slope};

/// A block's values: `vectors` for each row, with `lanes` in each of them.
#[derive(Clone, Copy)]
pub(super) struct Spilled {
    pub first: *mut f32,
    pub vectors: usize,
    pub lanes: usize,
}

impl Spilled {
    /// Applies GELU, or multiplies by its slope at `x`, whose columns start with the block's.
    pub unsafe fn gelu<S: Simd>(self, s: S, rows: &Rows, x: Option<Matrix>) {
        let place = move |vector: usize| self.first.wrapping_add(vector * S::LANES);
        // SAFETY: the caller's promise.
        s.enable(#[inline(always)] move || unsafe {
            let Some(x) = x else {
                for vector in 0..rows.count * self.vectors {
                    s.store(place(vector), gelu(s, s.load(place(vector), S::LANES)), S::LANES);
                }
                return;
            };
            with_element!(x.dtype, E => for (r, &row) in rows.index[..rows.count].iter().enumerate() {
                for j in 0..self.vectors {
                    let slope = gelu_slope(s, E::load(s, x.at(row, j * S::LANES), self.lanes));
                    let place = place(r * self.vectors + j);
                    s.store(place, s.mul(s.load(place, S::LANES), slope), S::LANES);
                }
            });
        });
    }
}
