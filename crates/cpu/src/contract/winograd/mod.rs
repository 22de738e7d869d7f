//! Convolutions of 3 × 3 and 5 × 5 at stride 1 with far fewer products, in all three passes.
//!
//! The output is cut into *tiles*, and the usual register tile multiplies their transforms point by point.
//! See Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks" (2016), whose F(m×m, r×r) makes
//! m × m outputs of an r × r kernel from a tile whose side is m + r − 1.
//!
//! | Scheme | Side | Products | Saves |
//! | --- | --- | --- | --- |
//! | F(4×4, 3×3) | 6 | f32 | 4× |
//! | F(2×2, 5×5) | 6 | f32 | 2.8× |
//! | F(2×2, 3×3) | 4 | bf16 pairs | 2.25× |
//!
//! Only the last suits bf16: it enlarges rounding errors about 1.7 times, and the others far more.

/// Calls a method with the constants of the tiles' scheme: its side, kernel and outputs.
macro_rules! with_scheme {
    ($simd:ty, $tiles:expr, $this:ident.$method:ident($($argument:expr),*)) => {
        match ($tiles.side, $tiles.down.kernel) {
            (4, _) if const { <$simd>::HAS_PAIRS } => $this.$method::<4, 3, 2>($($argument),*),
            (_, 3) => $this.$method::<6, 3, 4>($($argument),*),
            _ => $this.$method::<6, 5, 2>($($argument),*),
        }
    };
}

pub(super) mod gemm;
mod tiles;
mod transform;
mod transformed;
pub(super) mod weight_gradient;

pub(super) use self::tiles::Tiles;
