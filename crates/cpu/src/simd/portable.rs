//! The vectors that every CPU of the target has, such as SSE2's on x86-64.

use wide::{f32x8, u32x8};

use super::element::{load_part, store_part};
use super::{Arithmetic, MAX_LANES, Simd};

#[derive(Clone, Copy)]
pub(crate) struct Portable;

macro_rules! lanewise {
    ($($name:ident($($operand:ident),+) = $value:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($operand: f32x8),+) -> f32x8 {
            $value
        }
    )*};
}

impl Arithmetic for Portable {
    type Vector = f32x8;
    type Mask = f32x8;

    #[inline(always)]
    fn splat(self, x: f32) -> f32x8 {
        f32x8::splat(x)
    }

    lanewise! {
        add(a, b) = a + b;
        sub(a, b) = a - b;
        mul(a, b) = a * b;
        div(a, b) = a / b;
        sqrt(a) = a.sqrt();
        mul_add(a, b, c) = a.mul_add(b, c);
        relu(a) = a & !a.simd_lt(f32x8::ZERO);
        low_bits_as_exponent(a) = bytemuck::cast(bytemuck::cast::<_, u32x8>(a) << 23u32);
        greater(a, b) = a.simd_gt(b);
        equal(a, b) = a.simd_eq(b);
        beats(a, b) = a.simd_gt(b) | a.is_nan();
        select(mask, yes, no) = mask.select(yes, no);
    }
}

impl Simd for Portable {
    const LANES: usize = 8;
    const TILE_VECTORS: usize = 2;
    const HAS_PAIRS: bool = false;
    const CACHE: usize = 512 << 10;

    #[inline(never)]
    fn enable<R>(self, body: impl FnOnce() -> R) -> R {
        body()
    }

    #[inline(always)]
    unsafe fn load(self, from: *const f32, lanes: usize) -> f32x8 {
        // SAFETY: a load's first `lanes` elements exist, and this reads no others.
        unsafe {
            if lanes >= 8 {
                from.cast::<f32x8>().read_unaligned()
            } else {
                load_part(self, from, lanes)
            }
        }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32, v: f32x8, lanes: usize) {
        // SAFETY: a store's first `lanes` elements exist, and this writes no others.
        unsafe {
            if lanes >= 8 {
                to.cast::<f32x8>().write_unaligned(v)
            } else {
                store_part(self, to, v, lanes)
            }
        }
    }

    #[inline(always)]
    fn transpose(self, rows: &mut [f32x8; MAX_LANES]) {
        let square = f32x8::transpose(std::array::from_fn(|i| rows[i]));
        rows[..8].copy_from_slice(&square);
    }
}
