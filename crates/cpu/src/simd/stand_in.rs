//! AVX-512's lanes, tile shapes and bf16 pairs, and AMX's registers, in plain Rust, so that any CPU
//! can test them.
//!
//! Nothing here is inlined: that would multiply the time to compile, for speed that nobody needs.

use super::element::{load_each, store_each};
use super::matrix_unit::{Registers, SIDE, extent};
use super::{Arithmetic, Bf16, Element, F16, MAX_LANES, Simd};

const LANES: usize = 16;

#[derive(Clone, Copy)]
pub(crate) struct StandIn;

macro_rules! lanewise {
    ($($name:ident($($operand:ident),+) -> $result:ident = $value:expr;)*) => {$(
        #[inline(never)]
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

/// The trait's own loads and stores, but out of line.
macro_rules! elementwise {
    ($($load:ident, $store:ident: $element:ty;)*) => {$(
        #[inline(never)]
        unsafe fn $load(self, from: *const $element, lanes: usize) -> Self::Vector {
            // SAFETY: a load's first `lanes` elements exist, and this reads no others.
            unsafe { load_each(self, from, lanes) }
        }

        #[inline(never)]
        unsafe fn $store(self, to: *mut $element, v: Self::Vector, lanes: usize) {
            // SAFETY: a store's first `lanes` elements exist, and this writes no others.
            unsafe { store_each(self, to, v, lanes) }
        }
    )*};
}

impl Arithmetic for StandIn {
    type Vector = [f32; LANES];
    type Mask = [bool; LANES];

    #[inline(never)]
    fn splat(self, x: f32) -> Self::Vector {
        [x; LANES]
    }

    lanewise! {
        add(a, b) -> Vector = a + b;
        sub(a, b) -> Vector = a - b;
        mul(a, b) -> Vector = a * b;
        div(a, b) -> Vector = a / b;
        sqrt(a) -> Vector = a.sqrt();
        mul_add(a, b, c) -> Vector = a * b + c;
        relu(a) -> Vector = if a < 0.0 { 0.0 } else { a };
        low_bits_as_exponent(a) -> Vector = f32::from_bits(a.to_bits() << 23);
        greater(a, b) -> Mask = a > b;
        equal(a, b) -> Mask = a == b;
        beats(a, b) -> Mask = (a > b) | a.is_nan();
    }

    #[inline(never)]
    fn select(self, mask: Self::Mask, yes: Self::Vector, no: Self::Vector) -> Self::Vector {
        std::array::from_fn(|lane| if mask[lane] { yes[lane] } else { no[lane] })
    }
}

impl Simd for StandIn {
    const LANES: usize = LANES;
    const TILE_VECTORS: usize = 4;
    const HAS_PAIRS: bool = true;
    const CACHE: usize = 1 << 20;

    #[inline(never)]
    fn enable<R>(self, body: impl FnOnce() -> R) -> R {
        body()
    }

    lanewise! {
        zip_pairs(low, high) -> Vector = pair(low, high);
    }

    #[inline(never)]
    fn dot_pairs(self, a: f32, b: Self::Vector, c: Self::Vector) -> Self::Vector {
        std::array::from_fn(|lane| c[lane] + high(a) * high(b[lane]) + low(a) * low(b[lane]))
    }

    #[inline(never)]
    unsafe fn load(self, from: *const f32, lanes: usize) -> Self::Vector {
        let mut v = [0.0; LANES];
        // SAFETY: a load's first `lanes` elements exist, and this reads no others.
        unsafe { from.copy_to_nonoverlapping(v.as_mut_ptr(), lanes.min(LANES)) };
        v
    }

    #[inline(never)]
    unsafe fn store(self, to: *mut f32, v: Self::Vector, lanes: usize) {
        // SAFETY: a store's first `lanes` elements exist, and this writes no others.
        unsafe { to.copy_from_nonoverlapping(v.as_ptr(), lanes.min(LANES)) };
    }

    elementwise! {
        load_bf16, store_bf16: Bf16;
        load_f16, store_f16: F16;
        load_u8, store_u8: u8;
    }

    #[inline(never)]
    fn transpose(self, rows: &mut [Self::Vector; MAX_LANES]) {
        let old = *rows;
        for (i, row) in rows.iter_mut().enumerate() {
            *row = std::array::from_fn(|j| old[j][i]);
        }
    }

    #[inline(never)]
    fn pack_pairs(self, first: Self::Vector, second: Self::Vector) -> Self::Vector {
        let both = [first, second];
        let values = both.as_flattened();
        std::array::from_fn(|lane| pair(values[2 * lane], values[2 * lane + 1]))
    }
}

pub(super) struct StandInRegisters {
    words: [[[f32; SIDE]; SIDE]; 8],
    depth: usize,
}

impl StandInRegisters {
    /// They start as NaN, which shows if one is used before it is set.
    pub fn new(depth: usize) -> Self {
        Self { words: [[[f32::from_bits(u32::MAX); SIDE]; SIDE]; 8], depth }
    }
}

impl Registers for StandInRegisters {
    unsafe fn clear<const R: usize>(&mut self) {
        self.words[R] = Default::default();
    }

    #[inline(never)]
    unsafe fn load<const R: usize>(&mut self, from: *const f32, pitch: usize, _once: bool) {
        let [rows, words] = extent(R, self.depth);
        for (r, row) in self.words[R][..rows].iter_mut().enumerate() {
            // SAFETY: the register's rows exist at `from`, `pitch` apart, as on the real unit.
            unsafe { from.add(r * pitch).copy_to_nonoverlapping(row.as_mut_ptr(), words) };
        }
    }

    #[inline(never)]
    unsafe fn store<const R: usize>(&mut self, to: *mut f32, pitch: usize) {
        for (r, row) in self.words[R].iter().enumerate() {
            // SAFETY: there is room for the register's rows at `to`, `pitch` apart, as on the real unit.
            unsafe { to.add(r * pitch).copy_from_nonoverlapping(row.as_ptr(), SIDE) };
        }
    }

    #[inline(never)]
    unsafe fn multiply<const C: usize, const A: usize, const B: usize>(&mut self) {
        let (a, b) = (self.words[A], self.words[B]);
        for (sums, a) in self.words[C].iter_mut().zip(a) {
            for (&a, b) in a.iter().zip(&b[..self.depth]) {
                for (sum, &b) in sums.iter_mut().zip(b) {
                    *sum += low(a) * low(b) + high(a) * high(b);
                }
            }
        }
    }
}

fn pair(low: f32, high: f32) -> f32 {
    f32::from_bits(u32::from(Bf16::narrow(low).0) | u32::from(Bf16::narrow(high).0) << 16)
}

fn low(pair: f32) -> f32 {
    f32::from_bits(pair.to_bits() << 16)
}

fn high(pair: f32) -> f32 {
    f32::from_bits(pair.to_bits() & 0xffff_0000)
}
