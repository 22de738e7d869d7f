//! Vectors as arrays, which the compiler maps to NEON or SSE2 registers.

use super::{Bf16, Element, MAX_LANES, Simd};

/// With 8 lanes the tile is 6 × 16: 24 of NEON's 32 registers. With 16 it imitates AVX-512.
#[derive(Clone, Copy)]
pub(crate) struct Portable<const LANES: usize>;

macro_rules! lanewise {
    ($($name:ident($($operand:ident),+) -> $result:ident = $value:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($operand: Self::Vector),+) -> Self::$result {
            let mut result = [Default::default(); LANES];
            for lane in 0..LANES {
                $(let $operand = $operand[lane];)+
                result[lane] = $value;
            }
            result
        }
    )*};
}

impl<const LANES: usize> Simd for Portable<LANES> {
    type Vector = [f32; LANES];
    type Mask = [bool; LANES];

    const LANES: usize = LANES;
    const TILE_VECTORS: usize = LANES / 4;
    const HAS_PAIRS: bool = LANES == 16;
    const CACHE: usize = LANES << 16;

    #[inline(never)]
    fn enable<R>(self, body: impl FnOnce() -> R) -> R {
        body()
    }

    #[inline(always)]
    fn splat(self, x: f32) -> Self::Vector {
        [x; LANES]
    }

    lanewise! {
        add(a, b) -> Vector = a + b;
        sub(a, b) -> Vector = a - b;
        mul(a, b) -> Vector = a * b;
        div(a, b) -> Vector = a / b;
        sqrt(a) -> Vector = a.sqrt();
        // Without the instruction, a fused multiply-add is a slow library call.
        mul_add(a, b, c) -> Vector = if cfg!(target_arch = "aarch64") { a.mul_add(b, c) } else { a * b + c };
        relu(a) -> Vector = if a < 0.0 { 0.0 } else { a };
        greater(a, b) -> Mask = a > b;
        equal(a, b) -> Mask = a == b;
        beats(a, b) -> Mask = (a > b) | a.is_nan();
        zip_pairs(low, high) -> Vector = pair(low, high);
        dot_pairs(a, b, c) -> Vector = c + high(a) * high(b) + low(a) * low(b);
    }

    #[inline(always)]
    fn select(self, mask: Self::Mask, yes: Self::Vector, no: Self::Vector) -> Self::Vector {
        std::array::from_fn(|lane| if mask[lane] { yes[lane] } else { no[lane] })
    }

    #[inline(always)]
    unsafe fn load(self, from: *const f32, lanes: usize) -> Self::Vector {
        let mut v = [0.0; LANES];
        // SAFETY: the caller's promise.
        unsafe { from.copy_to_nonoverlapping(v.as_mut_ptr(), lanes.min(LANES)) };
        v
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32, v: Self::Vector, lanes: usize) {
        // SAFETY: the caller's promise.
        unsafe { to.copy_from_nonoverlapping(v.as_ptr(), lanes.min(LANES)) };
    }

    #[inline(always)]
    fn transpose(self, rows: &mut [Self::Vector; MAX_LANES]) {
        let old = *rows;
        for (i, row) in rows[..LANES].iter_mut().enumerate() {
            *row = std::array::from_fn(|j| old[j][i]);
        }
    }

    #[inline(always)]
    fn pack_pairs(self, first: Self::Vector, second: Self::Vector) -> Self::Vector {
        let both = [first, second];
        let values = both.as_flattened();
        std::array::from_fn(|lane| pair(values[2 * lane], values[2 * lane + 1]))
    }
}

#[inline(always)]
fn pair(low: f32, high: f32) -> f32 {
    f32::from_bits(u32::from(Bf16::narrow(low).0) | u32::from(Bf16::narrow(high).0) << 16)
}

#[inline(always)]
fn low(pair: f32) -> f32 {
    f32::from_bits(pair.to_bits() << 16)
}

#[inline(always)]
fn high(pair: f32) -> f32 {
    f32::from_bits(pair.to_bits() & 0xffff_0000)
}
