//! The types that tensors are stored in, and their conversions to and from f32.

use super::{MAX_LANES, Simd};

/// The upper half of an f32.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub(crate) struct Bf16(pub u16);

/// An IEEE half-precision number.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub(crate) struct F16(pub u16);

/// A stored number. Loads and stores have the contract of [`Simd`]'s.
pub(crate) trait Element: Copy {
    /// Whether it occurs in plans that multiply bf16 pairs. Where not, that code is left out.
    const IN_PAIRS: bool = true;

    fn widen(self) -> f32;
    fn narrow(x: f32) -> Self;

    #[inline(always)]
    unsafe fn load<S: Simd>(s: S, from: *const Self, lanes: usize) -> S::Vector {
        // SAFETY: a load's first `lanes` elements exist, and this reads no others.
        unsafe { load_each(s, from, lanes) }
    }

    #[inline(always)]
    unsafe fn store<S: Simd>(s: S, to: *mut Self, v: S::Vector, lanes: usize) {
        // SAFETY: a store's first `lanes` elements exist, and this writes no others.
        unsafe { store_each(s, to, v, lanes) }
    }

    /// Loads both, and pairs them as [`Simd::zip_pairs`] does.
    #[inline(always)]
    unsafe fn load_zipped<S: Simd>(
        s: S,
        low: *const Self,
        high: *const Self,
        lanes: usize,
    ) -> S::Vector {
        // SAFETY: both runs have `lanes` elements, and this reads no others.
        unsafe { s.zip_pairs(Self::load(s, low, lanes), Self::load(s, high, lanes)) }
    }

    /// Loads up to two vectors' worth of elements, and pairs neighbours as [`Simd::pack_pairs`] does.
    #[inline(always)]
    unsafe fn load_packed<S: Simd>(s: S, from: *const Self, count: usize) -> S::Vector {
        // SAFETY: `count` elements exist, and this reads no others.
        unsafe {
            let second = match count > S::LANES {
                true => Self::load(s, from.add(S::LANES), count - S::LANES),
                false => s.zero(),
            };
            s.pack_pairs(Self::load(s, from, count), second)
        }
    }
}

macro_rules! element {
    ($ty:ty, |$a:ident| $widen:expr, |$x:ident| $narrow:expr $(, $load:ident, $store:ident)? $(; $more:item)?) => {
        impl Element for $ty {
            $($more)?

            #[inline(always)]
            fn widen(self) -> f32 {
                let $a = self;
                $widen
            }

            #[inline(always)]
            fn narrow($x: f32) -> Self {
                $narrow
            }

            $(#[inline(always)]
            unsafe fn load<S: Simd>(s: S, from: *const Self, lanes: usize) -> S::Vector {
                // SAFETY: a load's first `lanes` elements exist, and this reads no others.
                unsafe { s.$load(from, lanes) }
            }

            #[inline(always)]
            unsafe fn store<S: Simd>(s: S, to: *mut Self, v: S::Vector, lanes: usize) {
                // SAFETY: a store's first `lanes` elements exist, and this writes no others.
                unsafe { s.$store(to, v, lanes) }
            })?
        }
    };
}

element!(f32, |a| a, |x| x, load, store);
element!(i32, |a| a as f32, |x| x as i32);
element!(u8, |a| f32::from(a), |x| x as u8, load_u8, store_u8);
element!(
    Bf16,
    |a| f32::from_bits(u32::from(a.0) << 16),
    |x| round_to_bf16(x),
    load_bf16,
    store_bf16;
    #[inline(always)]
    unsafe fn load_zipped<S: Simd>(s: S, low: *const Self, high: *const Self, lanes: usize) -> S::Vector {
        // SAFETY: both runs have `lanes` elements, and this reads no others.
        unsafe { s.load_zipped_bf16(low, high, lanes) }
    }
);

element!(F16, |a| widen_f16(a), |x| round_to_f16(x), load_f16, store_f16; const IN_PAIRS: bool = false;);

/// The difference of the two formats' exponent biases, in an f32's bits.
const REBIAS: u32 = (127 - 15) << 23;
/// The smallest normal f16.
const NORMAL: f32 = 1.0 / (1 << 14) as f32;

/// Like its inverse, this only selects among cheap results, so that loops over it vectorise.
#[inline(always)]
fn widen_f16(a: F16) -> f32 {
    let (sign, size) = (u32::from(a.0 & 0x8000) << 16, u32::from(a.0 & 0x7fff));
    let subnormal = (size as i32 as f32 * (NORMAL / 1024.0)).to_bits();
    let normal = (size << 13) + if size >= 0x7c00 { 2 * REBIAS } else { REBIAS };
    f32::from_bits(sign | if size < 0x400 { subnormal } else { normal })
}

/// To the nearest, and ties to even.
#[inline(always)]
fn round_to_f16(x: f32) -> F16 {
    let (sign, size) = (x.to_bits() >> 16 & 0x8000, x.abs().to_bits());
    // The last place of 0.5 is that of a subnormal f16, so the sum rounds as they do.
    let subnormal = (x.abs() + 0.5).to_bits() & 0x7ff;
    let normal = size.wrapping_sub(REBIAS).wrapping_add(0xfff + (size >> 13 & 1)) >> 13;
    let rounded = if x.abs() < NORMAL { subnormal } else { normal.min(0x7c00) };
    F16((sign | if x.is_nan() { 0x7e00 } else { rounded }) as u16)
}

/// To the nearest, and ties to even. Free of branches, so that loops over it vectorise.
#[inline(always)]
fn round_to_bf16(x: f32) -> Bf16 {
    let bits = x.to_bits();
    let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
    Bf16((if x.is_nan() { bits | 0x40_0000 } else { rounded } >> 16) as u16)
}

/// A load, element by element.
#[inline(always)]
pub(super) unsafe fn load_each<S: Simd, E: Element>(
    s: S,
    from: *const E,
    lanes: usize,
) -> S::Vector {
    // Out of line, because kernels are unrolled and this is their rare case.
    #[inline(never)]
    fn widen<E: Element>(elements: &[E]) -> [f32; MAX_LANES] {
        let mut values = [0.0; MAX_LANES];
        values.iter_mut().zip(elements).for_each(|(value, element)| *value = element.widen());
        values
    }
    // SAFETY: a load's first `lanes` elements exist, and the array holds any vector.
    unsafe {
        s.load(widen(std::slice::from_raw_parts(from, lanes.min(S::LANES))).as_ptr(), S::LANES)
    }
}

/// A store, element by element.
#[inline(always)]
pub(super) unsafe fn store_each<S: Simd, E: Element>(s: S, to: *mut E, v: S::Vector, lanes: usize) {
    #[inline(never)]
    fn narrow<E: Element>(values: &[f32; MAX_LANES], elements: &mut [E]) {
        elements.iter_mut().zip(values).for_each(|(element, &value)| *element = E::narrow(value));
    }
    let mut values = [0.0; MAX_LANES];
    // SAFETY: a store's first `lanes` elements exist, and the array holds any vector.
    unsafe {
        s.store(values.as_mut_ptr(), v, S::LANES);
        narrow(&values, std::slice::from_raw_parts_mut(to, lanes.min(S::LANES)));
    }
}

/// A load of less than a vector of f32, for an instruction set that has no masks. It cannot be inlined, as it
/// ends in a load of a whole one.
#[cold]
pub(super) unsafe fn load_part<S: Simd>(s: S, from: *const f32, lanes: usize) -> S::Vector {
    // SAFETY: a load's first `lanes` elements exist, and this reads no others.
    unsafe { load_each(s, from, lanes) }
}

/// The same of a store.
#[cold]
pub(super) unsafe fn store_part<S: Simd>(s: S, to: *mut f32, v: S::Vector, lanes: usize) {
    // SAFETY: a store's first `lanes` elements exist, and this writes no others.
    unsafe { store_each(s, to, v, lanes) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Isa;
    use crate::isa::with_simd;

    /// `x` as f16, and that as f32 again.
    fn through_f16<S: Simd>(s: S, x: f32) -> (u16, f32) {
        let (mut halves, mut values) = ([F16(0); MAX_LANES], [0.0; MAX_LANES]);
        // SAFETY: both arrays hold any vector.
        unsafe {
            s.store_f16(halves.as_mut_ptr(), s.splat(x), S::LANES);
            s.store(values.as_mut_ptr(), s.load_f16(halves.as_ptr(), S::LANES), S::LANES);
        }
        (halves[0].0, values[0])
    }

    #[test]
    fn every_f16_and_every_tie_between_two_converts_as_defined() {
        let value = |bits: u16| match (i32::from(bits >> 10), f32::from(bits & 0x3ff)) {
            (0, fraction) => fraction * 2f32.powi(-24),
            (exponent, fraction) => (1024.0 + fraction) * 2f32.powi(exponent - 25),
        };
        for isa in Isa::available() {
            let through = |x: f32| with_simd!(isa, |s| through_f16(s, x)).unwrap();
            for bits in 0..0x7c00 {
                let (x, tie) = (value(bits), (value(bits) + value(bits + 1)) / 2.0);
                assert_eq!([through(x), through(-x)], [(bits, x), (bits | 0x8000, -x)], "{isa}");
                let around = [tie.next_down(), tie, tie.next_up()].map(|x| through(x).0);
                assert_eq!(around, [bits, bits + bits % 2, bits + 1], "{isa}");
            }
            assert_eq!([1e9, f32::INFINITY].map(through), [(0x7c00, f32::INFINITY); 2], "{isa}");
            assert!(through(f32::NAN).1.is_nan(), "{isa}");
        }
    }

    #[test]
    fn every_instruction_set_rounds_to_nearest_even_and_keeps_nan() {
        let cases: [(u32, u16); 8] = [
            (0x3f80_8000, 0x3f80),
            (0x3f81_8000, 0x3f82),
            (0x3f80_8001, 0x3f81),
            (0xbf80_7fff, 0xbf80),
            (0x7f7f_ffff, 0x7f80),
            (0xff80_0000, 0xff80),
            (0x7fff_ffff, 0x7fff),
            (0x7f80_0001, 0x7fc0),
        ];
        let values = cases.map(|(bits, _)| f32::from_bits(bits));
        for isa in Isa::available() {
            let mut rounded = [Bf16(0); 8];
            // SAFETY: both arrays have 8 elements.
            with_simd!(isa, |s| unsafe {
                s.store_bf16(rounded.as_mut_ptr(), s.load(values.as_ptr(), 8), 8)
            });
            assert_eq!(rounded.map(|x| x.0), cases.map(|case| case.1), "{isa}");
        }
    }
}
