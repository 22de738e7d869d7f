//! AVX2 with FMA and F16C: 16 registers of 8 lanes.

use std::arch::x86_64::*;

use super::element::{load_each, store_each};
use super::{Arithmetic, Bf16, F16, MAX_LANES, Simd};

#[derive(Clone, Copy)]
pub(crate) struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        present.then_some(Self(()))
    }
}

#[target_feature(enable = "avx2,fma,f16c")]
#[inline(never)]
fn compiled<R>(body: impl FnOnce() -> R) -> R {
    body()
}

impl Arithmetic for Avx2 {
    type Vector = __m256;
    type Mask = __m256;

    intrinsics! {
        fn splat(x: f32) -> __m256 { _mm256_set1_ps(x) }
        fn add(a: __m256, b: __m256) -> __m256 { _mm256_add_ps(a, b) }
        fn sub(a: __m256, b: __m256) -> __m256 { _mm256_sub_ps(a, b) }
        fn mul(a: __m256, b: __m256) -> __m256 { _mm256_mul_ps(a, b) }
        fn div(a: __m256, b: __m256) -> __m256 { _mm256_div_ps(a, b) }
        fn sqrt(a: __m256) -> __m256 { _mm256_sqrt_ps(a) }
        fn mul_add(a: __m256, b: __m256, c: __m256) -> __m256 { _mm256_fmadd_ps(a, b, c) }
        // The instruction returns its second operand if either is NaN.
        fn relu(a: __m256) -> __m256 { _mm256_max_ps(_mm256_setzero_ps(), a) }
        fn at_least(a: __m256, limit: __m256) -> __m256 { _mm256_max_ps(limit, a) }
        fn at_most(a: __m256, limit: __m256) -> __m256 { _mm256_min_ps(limit, a) }
        fn low_bits_as_exponent(a: __m256) -> __m256 {
            _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(a)))
        }
        fn greater(a: __m256, b: __m256) -> __m256 { _mm256_cmp_ps::<_CMP_GT_OQ>(a, b) }
        fn equal(a: __m256, b: __m256) -> __m256 { _mm256_cmp_ps::<_CMP_EQ_OQ>(a, b) }
        fn beats(a: __m256, b: __m256) -> __m256 {
            _mm256_or_ps(_mm256_cmp_ps::<_CMP_GT_OQ>(a, b), _mm256_cmp_ps::<_CMP_UNORD_Q>(a, a))
        }
        fn select(mask: __m256, yes: __m256, no: __m256) -> __m256 { _mm256_blendv_ps(no, yes, mask) }
    }
}

impl Simd for Avx2 {
    const LANES: usize = 8;
    const TILE_VECTORS: usize = 2;
    const HAS_PAIRS: bool = false;
    const CACHE: usize = 512 << 10;

    #[inline(always)]
    fn enable<R>(self, body: impl FnOnce() -> R) -> R {
        // SAFETY: the token exists only where the CPU has these instructions.
        unsafe { compiled(body) }
    }

    intrinsics! {
        fn transpose(rows: &mut [__m256; MAX_LANES]) -> () {
            let mut t = [rows[0]; 8];
            unroll!(i < 4 => {
                t[2 * i] = _mm256_unpacklo_ps(rows[2 * i], rows[2 * i + 1]);
                t[2 * i + 1] = _mm256_unpackhi_ps(rows[2 * i], rows[2 * i + 1]);
            });
            let mut u = t;
            unroll!(i < 4 => {
                let (a, b) = (t[i / 2 * 4 + i % 2], t[i / 2 * 4 + i % 2 + 2]);
                u[2 * i] = _mm256_shuffle_ps::<0x44>(a, b);
                u[2 * i + 1] = _mm256_shuffle_ps::<0xee>(a, b);
            });
            unroll!(i < 4 => {
                rows[i] = _mm256_permute2f128_ps::<0x20>(u[i], u[i + 4]);
                rows[i + 4] = _mm256_permute2f128_ps::<0x31>(u[i], u[i + 4]);
            });
        }
    }

    intrinsics! {
        unsafe fn load(from: *const f32, lanes: usize) -> __m256 {
            if lanes >= 8 { _mm256_loadu_ps(from) } else { _mm256_maskload_ps(from, first_lanes(lanes)) }
        }
        unsafe fn store(to: *mut f32, v: __m256, lanes: usize) -> () {
            if lanes >= 8 { _mm256_storeu_ps(to, v) } else { _mm256_maskstore_ps(to, first_lanes(lanes), v) }
        }
        unsafe fn load_bf16(from: *const Bf16, lanes: usize) -> __m256 {
            if lanes < 8 {
                return load_each(Avx2(()), from, lanes);
            }
            _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast()))))
        }
        unsafe fn store_bf16(to: *mut Bf16, v: __m256, lanes: usize) -> () {
            if lanes < 8 {
                return store_each(Avx2(()), to, v, lanes);
            }
            let bits = _mm256_castps_si256(v);
            let odd = _mm256_and_si256(_mm256_srli_epi32::<16>(bits), _mm256_set1_epi32(1));
            let rounded = _mm256_add_epi32(bits, _mm256_add_epi32(odd, _mm256_set1_epi32(0x7fff)));
            let quiet = _mm256_or_si256(bits, _mm256_set1_epi32(0x40_0000));
            let is_nan = _mm256_castps_si256(_mm256_cmp_ps::<_CMP_UNORD_Q>(v, v));
            _mm_storeu_si128(to.cast(), halve(_mm256_srli_epi32::<16>(_mm256_blendv_epi8(rounded, quiet, is_nan))))
        }
        unsafe fn load_f16(from: *const F16, lanes: usize) -> __m256 {
            if lanes < 8 {
                return load_each(Avx2(()), from, lanes);
            }
            _mm256_cvtph_ps(_mm_loadu_si128(from.cast()))
        }
        unsafe fn store_f16(to: *mut F16, v: __m256, lanes: usize) -> () {
            if lanes < 8 {
                return store_each(Avx2(()), to, v, lanes);
            }
            _mm_storeu_si128(to.cast(), _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(v))
        }
        unsafe fn load_u8(from: *const u8, lanes: usize) -> __m256 {
            if lanes < 8 {
                return load_each(Avx2(()), from, lanes);
            }
            _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadl_epi64(from.cast())))
        }
        unsafe fn store_u8(to: *mut u8, v: __m256, lanes: usize) -> () {
            if lanes < 8 {
                return store_each(Avx2(()), to, v, lanes);
            }
            let words = halve(_mm256_cvttps_epi32(v));
            _mm_storel_epi64(to.cast(), _mm_packus_epi16(words, words))
        }
    }
}

#[target_feature(enable = "avx2")]
#[inline]
fn first_lanes(lanes: usize) -> __m256i {
    _mm256_cmpgt_epi32(_mm256_set1_epi32(lanes as i32), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7))
}

/// Eight 32-bit integers as 16-bit ones.
#[target_feature(enable = "avx2")]
#[inline]
fn halve(v: __m256i) -> __m128i {
    _mm_packus_epi32(_mm256_castsi256_si128(v), _mm256_extracti128_si256::<1>(v))
}
