//! Arm's NEON: 32 registers of 4 lanes, with or without the bf16 instructions.
//!
//! A vector is two registers. That gives the four pipelines of recent cores twice the independent
//! work, and makes 16-bit elements fill one register. The tile of 6 × 16 sums takes 24 registers, a row of B
//! four, and a word of A one: NEON multiplies by a single lane, and so needs no broadcast.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use super::element::{load_each, load_part, store_each, store_part};
use super::{Arithmetic, Bf16, Element, F16, MAX_LANES, Simd};

type Vector = [float32x4_t; 2];

#[derive(Clone, Copy)]
pub(crate) struct Neon<const BF16: bool>(());

impl<const BF16: bool> Neon<BF16> {
    pub fn detect() -> Option<Self> {
        (!BF16 || is_aarch64_feature_detected!("bf16")).then_some(Self(()))
    }

    /// The lanes as bf16, to the nearest, and ties to even.
    #[inline(always)]
    fn narrow(self, v: Vector) -> uint16x8_t {
        // SAFETY: every 64-bit Arm has NEON, and with `BF16` the token exists only where it has that too.
        unsafe {
            if BF16 {
                bfcvtn(v)
            } else {
                vuzp2q_u16(round_upper_half(v[0]), round_upper_half(v[1]))
            }
        }
    }
}

#[inline(never)]
fn compiled<R>(body: impl FnOnce() -> R) -> R {
    body()
}

#[target_feature(enable = "bf16")]
#[inline(never)]
fn compiled_with_bf16<R>(body: impl FnOnce() -> R) -> R {
    body()
}

/// Methods of [`Arithmetic`] that do the same to both registers.
macro_rules! on_both {
    ($($name:ident($($operand:ident: $kind:ident),+) -> $result:ident = $value:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($operand: Self::$kind),+) -> Self::$result {
            // SAFETY: every 64-bit Arm has NEON.
            unsafe {
                [{ $(let $operand = $operand[0];)+ $value }, { $(let $operand = $operand[1];)+ $value }]
            }
        }
    )*};
}

impl<const BF16: bool> Arithmetic for Neon<BF16> {
    type Vector = Vector;
    type Mask = [uint32x4_t; 2];

    intrinsics! {
        fn splat(x: f32) -> Vector { [vdupq_n_f32(x); 2] }
    }

    on_both! {
        add(a: Vector, b: Vector) -> Vector = vaddq_f32(a, b);
        sub(a: Vector, b: Vector) -> Vector = vsubq_f32(a, b);
        mul(a: Vector, b: Vector) -> Vector = vmulq_f32(a, b);
        div(a: Vector, b: Vector) -> Vector = vdivq_f32(a, b);
        sqrt(a: Vector) -> Vector = vsqrtq_f32(a);
        mul_add(a: Vector, b: Vector, c: Vector) -> Vector = vfmaq_f32(c, b, a);
        relu(a: Vector) -> Vector = vmaxq_f32(a, vdupq_n_f32(0.0));
        low_bits_as_exponent(a: Vector) -> Vector =
            vreinterpretq_f32_u32(vshlq_n_u32::<23>(vreinterpretq_u32_f32(a)));
        greater(a: Vector, b: Vector) -> Mask = vcgtq_f32(a, b);
        equal(a: Vector, b: Vector) -> Mask = vceqq_f32(a, b);
        beats(a: Vector, b: Vector) -> Mask = vornq_u32(vcgtq_f32(a, b), vceqq_f32(a, a));
        select(mask: Mask, yes: Vector, no: Vector) -> Vector = vbslq_f32(mask, yes, no);
    }
}

impl<const BF16: bool> Simd for Neon<BF16> {
    const LANES: usize = 8;
    const TILE_VECTORS: usize = 2;
    const HAS_PAIRS: bool = BF16;
    /// That of Neoverse N1 and V1. Later cores, and Apple's, have more.
    const CACHE: usize = 1 << 20;

    #[inline(always)]
    fn enable<R>(self, body: impl FnOnce() -> R) -> R {
        // SAFETY: with `BF16`, the token exists only where the CPU has those instructions.
        if BF16 { unsafe { compiled_with_bf16(body) } } else { compiled(body) }
    }

    intrinsics! {
        fn transpose(rows: &mut [Vector; MAX_LANES]) -> () {
            let old = *rows;
            unroll!(down < 2 => unroll!(across < 2 => {
                let mut square = [old[0][0]; 4];
                unroll!(i < 4 => square[i] = old[4 * down + i][across]);
                let square = transposed(square);
                unroll!(i < 4 => rows[4 * across + i][down] = square[i]);
            }));
        }
    }

    #[inline(always)]
    fn pack_pairs(self, first: Vector, second: Vector) -> Vector {
        let (first, second) = (self.narrow(first), self.narrow(second));
        // SAFETY: every 64-bit Arm has NEON.
        unsafe { [vreinterpretq_f32_u16(first), vreinterpretq_f32_u16(second)] }
    }

    #[inline(always)]
    fn zip_pairs(self, low: Vector, high: Vector) -> Vector {
        // SAFETY: every 64-bit Arm has NEON.
        unsafe { zipped(self.narrow(low), self.narrow(high)) }
    }

    intrinsics! {
        fn dot_pairs(a: f32, b: Vector, c: Vector) -> Vector {
            assert!(BF16);
            [bfdot(a, b[0], c[0]), bfdot(a, b[1], c[1])]
        }
    }

    #[inline(always)]
    unsafe fn load(self, from: *const f32, lanes: usize) -> Vector {
        // SAFETY: a load's first `lanes` elements exist, and this reads no others.
        unsafe {
            match lanes {
                8.. => [vld1q_f32(from), vld1q_f32(from.add(4))],
                _ => load_part(self, from, lanes),
            }
        }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32, v: Vector, lanes: usize) {
        // SAFETY: a store's first `lanes` elements exist, and this writes no others.
        unsafe {
            if lanes < 8 {
                return store_part(self, to, v, lanes);
            }
            vst1q_f32(to, v[0]);
            vst1q_f32(to.add(4), v[1]);
        }
    }

    #[inline(always)]
    unsafe fn load_zipped_bf16(self, low: *const Bf16, high: *const Bf16, lanes: usize) -> Vector {
        // SAFETY: both runs have `lanes` elements, and this reads no others.
        unsafe {
            match lanes {
                8.. => zipped(vld1q_u16(low.cast()), vld1q_u16(high.cast())),
                _ => self.zip_pairs(Bf16::load(self, low, lanes), Bf16::load(self, high, lanes)),
            }
        }
    }

    #[inline(always)]
    unsafe fn store_bf16(self, to: *mut Bf16, v: Vector, lanes: usize) {
        // SAFETY: a store's first `lanes` elements exist, and this writes no others.
        unsafe {
            if lanes < 8 {
                store_each(self, to, v, lanes)
            } else {
                vst1q_u16(to.cast(), self.narrow(v))
            }
        }
    }

    intrinsics! {
        unsafe fn load_bf16(from: *const Bf16, lanes: usize) -> Vector {
            if lanes < 8 {
                return load_each(Self(()), from, lanes);
            }
            zipped(vdupq_n_u16(0), vld1q_u16(from.cast()))
        }
        unsafe fn load_f16(from: *const F16, lanes: usize) -> Vector {
            if lanes < 8 {
                return load_each(Self(()), from, lanes);
            }
            fcvtl(vld1q_u16(from.cast()))
        }
        unsafe fn store_f16(to: *mut F16, v: Vector, lanes: usize) -> () {
            if lanes < 8 {
                return store_each(Self(()), to, v, lanes);
            }
            vst1q_u16(to.cast(), fcvtn(v))
        }
        unsafe fn load_u8(from: *const u8, lanes: usize) -> Vector {
            if lanes < 8 {
                return load_each(Self(()), from, lanes);
            }
            let halves = vmovl_u8(vld1_u8(from));
            [vcvtq_f32_u32(vmovl_u16(vget_low_u16(halves))), vcvtq_f32_u32(vmovl_high_u16(halves))]
        }
        unsafe fn store_u8(to: *mut u8, v: Vector, lanes: usize) -> () {
            if lanes < 8 {
                return store_each(Self(()), to, v, lanes);
            }
            let halves = vqmovn_high_u32(vqmovn_u32(vcvtq_u32_f32(v[0])), vcvtq_u32_f32(v[1]));
            vst1_u8(to, vqmovn_u16(halves))
        }
    }
}

/// Lanes with a lower half from `low` and an upper one from `high`.
#[target_feature(enable = "neon")]
#[inline]
fn zipped(low: uint16x8_t, high: uint16x8_t) -> Vector {
    [vreinterpretq_f32_u16(vzip1q_u16(low, high)), vreinterpretq_f32_u16(vzip2q_u16(low, high))]
}

/// Leaves each lane's value as bf16 in its upper half.
#[target_feature(enable = "neon")]
#[inline]
fn round_upper_half(v: float32x4_t) -> uint16x8_t {
    let bits = vreinterpretq_u32_f32(v);
    let odd = vandq_u32(vshrq_n_u32::<16>(bits), vdupq_n_u32(1));
    let rounded = vaddq_u32(bits, vaddq_u32(odd, vdupq_n_u32(0x7fff)));
    let quiet = vorrq_u32(bits, vdupq_n_u32(0x40_0000));
    vreinterpretq_u16_u32(vbslq_u32(vceqq_f32(v, v), rounded, quiet))
}

#[target_feature(enable = "neon")]
#[inline]
fn transposed([a, b, c, d]: [float32x4_t; 4]) -> [float32x4_t; 4] {
    let (ac_low, ac_high) = (vzip1q_f32(a, c), vzip2q_f32(a, c));
    let (bd_low, bd_high) = (vzip1q_f32(b, d), vzip2q_f32(b, d));
    [
        vzip1q_f32(ac_low, bd_low),
        vzip2q_f32(ac_low, bd_low),
        vzip1q_f32(ac_high, bd_high),
        vzip2q_f32(ac_high, bd_high),
    ]
}

// Stable Rust has no intrinsics for the instructions below.

#[target_feature(enable = "neon")]
#[inline]
fn fcvtl(halves: uint16x8_t) -> Vector {
    let (low, high): (float32x4_t, float32x4_t);
    // SAFETY: they touch only these registers.
    unsafe {
        asm!("fcvtl {0:v}.4s, {2:v}.4h", "fcvtl2 {1:v}.4s, {2:v}.8h",
            out(vreg) low, out(vreg) high, in(vreg) halves, options(pure, nomem, nostack));
    }
    [low, high]
}

#[target_feature(enable = "neon")]
#[inline]
fn fcvtn([low, high]: Vector) -> uint16x8_t {
    let halves;
    // SAFETY: they touch only these registers.
    unsafe {
        asm!("fcvtn {0:v}.4h, {1:v}.4s", "fcvtn2 {0:v}.8h, {2:v}.4s",
            out(vreg) halves, in(vreg) low, in(vreg) high, options(pure, nomem, nostack));
    }
    halves
}

#[target_feature(enable = "neon,bf16")]
#[inline]
fn bfcvtn([low, high]: Vector) -> uint16x8_t {
    let halves;
    // SAFETY: they touch only these registers.
    unsafe {
        asm!("bfcvtn {0:v}.4h, {1:v}.4s", "bfcvtn2 {0:v}.8h, {2:v}.4s",
            out(vreg) halves, in(vreg) low, in(vreg) high, options(pure, nomem, nostack));
    }
    halves
}

#[target_feature(enable = "neon,bf16")]
#[inline]
fn bfdot(pair: f32, pairs: float32x4_t, mut sums: float32x4_t) -> float32x4_t {
    // SAFETY: it touches only these registers.
    unsafe {
        asm!("bfdot {0:v}.4s, {1:v}.8h, {2:v}.2h[0]",
            inout(vreg) sums, in(vreg) pairs, in(vreg) pair, options(pure, nomem, nostack, preserves_flags));
    }
    sums
}
