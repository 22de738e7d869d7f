//! AVX-512: 32 registers of 16 lanes, with or without the bf16 instructions.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::{Arithmetic, Bf16, F16, MAX_LANES, Simd};

#[derive(Clone, Copy)]
pub(crate) struct Avx512<const BF16: bool>(());

impl<const BF16: bool> Avx512<BF16> {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("bmi2")
            && (!BF16 || is_x86_feature_detected!("avx512bf16"));
        present.then_some(Self(()))
    }
}

#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,bmi2")]
#[inline(never)]
fn compiled<R>(body: impl FnOnce() -> R) -> R {
    body()
}

#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,bmi2,avx512bf16")]
#[inline(never)]
fn compiled_with_bf16<R>(body: impl FnOnce() -> R) -> R {
    body()
}

#[inline(always)]
fn first_lanes(lanes: usize) -> __mmask16 {
    ((1u32 << lanes.min(16)) - 1) as __mmask16
}

/// Takes 16-bit elements from the two halves of a register in turn.
const INTERLEAVE: [u16; 32] = {
    let (mut order, mut i) = ([0; 32], 0);
    while i < 32 {
        order[i] = (i / 2 + i % 2 * 16) as u16;
        i += 1;
    }
    order
};

impl<const BF16: bool> Arithmetic for Avx512<BF16> {
    type Vector = __m512;
    type Mask = __mmask16;

    intrinsics! {
        fn splat(x: f32) -> __m512 { _mm512_set1_ps(x) }
        fn add(a: __m512, b: __m512) -> __m512 { _mm512_add_ps(a, b) }
        fn sub(a: __m512, b: __m512) -> __m512 { _mm512_sub_ps(a, b) }
        fn mul(a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
        fn div(a: __m512, b: __m512) -> __m512 { _mm512_div_ps(a, b) }
        fn sqrt(a: __m512) -> __m512 { _mm512_sqrt_ps(a) }
        fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }
        // The instruction returns its second operand if either is NaN.
        fn relu(a: __m512) -> __m512 { _mm512_max_ps(_mm512_setzero_ps(), a) }
        fn at_least(a: __m512, limit: __m512) -> __m512 { _mm512_max_ps(limit, a) }
        fn at_most(a: __m512, limit: __m512) -> __m512 { _mm512_min_ps(limit, a) }
        fn low_bits_as_exponent(a: __m512) -> __m512 {
            _mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(a)))
        }
        fn greater(a: __m512, b: __m512) -> __mmask16 { _mm512_cmp_ps_mask::<_CMP_GT_OQ>(a, b) }
        fn equal(a: __m512, b: __m512) -> __mmask16 { _mm512_cmp_ps_mask::<_CMP_EQ_OQ>(a, b) }
        fn beats(a: __m512, b: __m512) -> __mmask16 {
            _mm512_cmp_ps_mask::<_CMP_GT_OQ>(a, b) | _mm512_cmp_ps_mask::<_CMP_UNORD_Q>(a, a)
        }
        fn select(mask: __mmask16, yes: __m512, no: __m512) -> __m512 { _mm512_mask_blend_ps(mask, no, yes) }
    }
}

impl<const BF16: bool> Simd for Avx512<BF16> {
    const LANES: usize = 16;
    const TILE_VECTORS: usize = 4;
    const HAS_PAIRS: bool = BF16;
    const CACHE: usize = 1 << 20;

    #[inline(always)]
    fn enable<R>(self, body: impl FnOnce() -> R) -> R {
        // SAFETY: the token exists only where the CPU has these instructions.
        unsafe { if BF16 { compiled_with_bf16(body) } else { compiled(body) } }
    }

    intrinsics! {
        fn transpose(rows: &mut [__m512; MAX_LANES]) -> () {
            // First 4 × 4 blocks within each 128-bit quarter, then the quarters themselves.
            let mut t = *rows;
            unroll!(group < 4 => {
                let [a, b, c, d] = [rows[4 * group], rows[4 * group + 1], rows[4 * group + 2], rows[4 * group + 3]];
                let (ab_low, ab_high) = (_mm512_unpacklo_ps(a, b), _mm512_unpackhi_ps(a, b));
                let (cd_low, cd_high) = (_mm512_unpacklo_ps(c, d), _mm512_unpackhi_ps(c, d));
                t[4 * group] = _mm512_shuffle_ps::<0x44>(ab_low, cd_low);
                t[4 * group + 1] = _mm512_shuffle_ps::<0xee>(ab_low, cd_low);
                t[4 * group + 2] = _mm512_shuffle_ps::<0x44>(ab_high, cd_high);
                t[4 * group + 3] = _mm512_shuffle_ps::<0xee>(ab_high, cd_high);
            });
            unroll!(i < 4 => {
                let [a, b, c, d] = [t[i], t[i + 4], t[i + 8], t[i + 12]];
                let (ab_even, ab_odd) = (_mm512_shuffle_f32x4::<0x88>(a, b), _mm512_shuffle_f32x4::<0xdd>(a, b));
                let (cd_even, cd_odd) = (_mm512_shuffle_f32x4::<0x88>(c, d), _mm512_shuffle_f32x4::<0xdd>(c, d));
                rows[i] = _mm512_shuffle_f32x4::<0x88>(ab_even, cd_even);
                rows[i + 4] = _mm512_shuffle_f32x4::<0x88>(ab_odd, cd_odd);
                rows[i + 8] = _mm512_shuffle_f32x4::<0xdd>(ab_even, cd_even);
                rows[i + 12] = _mm512_shuffle_f32x4::<0xdd>(ab_odd, cd_odd);
            });
        }

        fn pack_pairs(first: __m512, second: __m512) -> __m512 {
            assert!(BF16);
            transmute::<__m512bh, __m512>(_mm512_cvtne2ps_pbh(second, first))
        }
        fn zip_pairs(low: __m512, high: __m512) -> __m512 {
            assert!(BF16);
            let halves = transmute::<__m512bh, __m512i>(_mm512_cvtne2ps_pbh(high, low));
            _mm512_castsi512_ps(_mm512_permutexvar_epi16(transmute::<[u16; 32], __m512i>(INTERLEAVE), halves))
        }
        fn dot_pairs(a: f32, b: __m512, c: __m512) -> __m512 {
            assert!(BF16);
            _mm512_dpbf16_ps(c, transmute::<__m512, __m512bh>(_mm512_set1_ps(a)), transmute::<__m512, __m512bh>(b))
        }
    }

    intrinsics! {
        unsafe fn load(from: *const f32, lanes: usize) -> __m512 {
            _mm512_maskz_loadu_ps(first_lanes(lanes), from)
        }
        unsafe fn store(to: *mut f32, v: __m512, lanes: usize) -> () {
            _mm512_mask_storeu_ps(to, first_lanes(lanes), v)
        }
        unsafe fn load_bf16(from: *const Bf16, lanes: usize) -> __m512 {
            let halves = _mm256_maskz_loadu_epi16(first_lanes(lanes), from.cast());
            _mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(halves)))
        }
        unsafe fn load_zipped_bf16(low: *const Bf16, high: *const Bf16, lanes: usize) -> __m512 {
            let low = _mm256_maskz_loadu_epi16(first_lanes(lanes), low.cast());
            let high = _mm256_maskz_loadu_epi16(first_lanes(lanes), high.cast());
            let halves = _mm512_inserti64x4::<1>(_mm512_castsi256_si512(low), high);
            _mm512_castsi512_ps(_mm512_permutexvar_epi16(transmute::<[u16; 32], __m512i>(INTERLEAVE), halves))
        }
        unsafe fn store_bf16(to: *mut Bf16, v: __m512, lanes: usize) -> () {
            let halves = if BF16 {
                transmute::<__m256bh, __m256i>(_mm512_cvtneps_pbh(v))
            } else {
                let bits = _mm512_castps_si512(v);
                let odd = _mm512_and_si512(_mm512_srli_epi32::<16>(bits), _mm512_set1_epi32(1));
                let rounded = _mm512_add_epi32(bits, _mm512_add_epi32(odd, _mm512_set1_epi32(0x7fff)));
                let is_nan = _mm512_cmp_ps_mask::<_CMP_UNORD_Q>(v, v);
                let kept = _mm512_mask_or_epi32(rounded, is_nan, bits, _mm512_set1_epi32(0x40_0000));
                _mm512_cvtepi32_epi16(_mm512_srli_epi32::<16>(kept))
            };
            _mm256_mask_storeu_epi16(to.cast(), first_lanes(lanes), halves)
        }
        unsafe fn load_f16(from: *const F16, lanes: usize) -> __m512 {
            _mm512_cvtph_ps(_mm256_maskz_loadu_epi16(first_lanes(lanes), from.cast()))
        }
        unsafe fn store_f16(to: *mut F16, v: __m512, lanes: usize) -> () {
            _mm256_mask_storeu_epi16(to.cast(), first_lanes(lanes), _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(v))
        }
        unsafe fn load_u8(from: *const u8, lanes: usize) -> __m512 {
            _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(_mm_maskz_loadu_epi8(first_lanes(lanes), from.cast())))
        }
        unsafe fn store_u8(to: *mut u8, v: __m512, lanes: usize) -> () {
            _mm_mask_storeu_epi8(to.cast(), first_lanes(lanes), _mm512_cvtepi32_epi8(_mm512_cvttps_epi32(v)))
        }
    }
}
