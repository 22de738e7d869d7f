//! AVX2 and AVX-512. Both come with the instructions that count and find bits.

use std::arch::x86_64::*;
use std::ops::{Add, BitAnd, BitOr, Not, Shl, Shr};

use bytemuck::cast;

use super::{LANES, Quad, Simd};

/// Intrinsics, in a method of a type of this file.
macro_rules! native {
    ($intrinsics:expr) => {
        // SAFETY: none of them touches memory. `self` comes from a `detect` that has found their
        // instruction set: `Avx512` implies `Avx2`, and only those two make a `Ymm`.
        unsafe { $intrinsics }
    };
}

/// Declares the proof of some features, and the function that is compiled for them.
macro_rules! instruction_set {
    ($name:ident: $($feature:tt)*) => {
        #[derive(Clone, Copy, Debug)]
        pub struct $name(());

        impl $name {
            pub(super) fn detect() -> Option<Self> {
                ($(is_x86_feature_detected!($feature))&&*).then_some(Self(()))
            }

            $(#[target_feature(enable = $feature)])*
            #[inline]
            fn call<R>(work: impl FnOnce() -> R) -> R {
                work()
            }
        }
    };
}

instruction_set!(Avx2: "avx2" "bmi1" "bmi2" "lzcnt" "popcnt");
instruction_set!(Avx512: "avx2" "bmi1" "bmi2" "lzcnt" "popcnt" "avx512f" "avx512bw" "avx512vl");

#[derive(Clone, Copy)]
pub struct Ymm(__m256i);

macro_rules! operators {
    ($($name:ident $method:ident $intrinsic:ident;)*) => {$(
        impl $name for Ymm {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self(native!($intrinsic(self.0, other.0)))
            }
        }
    )*};
}

operators! {
    Add add _mm256_add_epi64;
    BitAnd bitand _mm256_and_si256;
    BitOr bitor _mm256_or_si256;
    Shl shl _mm256_sllv_epi64;
    Shr shr _mm256_srlv_epi64;
}

impl Not for Ymm {
    type Output = Self;

    #[inline(always)]
    fn not(self) -> Self {
        Self(native!(_mm256_xor_si256(self.0, _mm256_set1_epi8(-1))))
    }
}

impl Quad for Ymm {
    #[inline(always)]
    fn where_zero(self) -> Self {
        Self(native!(_mm256_cmpeq_epi64(self.0, _mm256_setzero_si256())))
    }

    #[inline(always)]
    fn union(self) -> u64 {
        native!({
            let (low, high) =
                (_mm256_castsi256_si128(self.0), _mm256_extracti128_si256::<1>(self.0));
            let two = _mm_or_si128(low, high);
            _mm_cvtsi128_si64(_mm_or_si128(two, _mm_unpackhi_epi64(two, two))) as u64
        })
    }
}

/// The methods of [`Simd`] that are the same for both.
macro_rules! common_methods {
    () => {
        type Quad = Ymm;

        #[inline(always)]
        fn run<R>(self, work: impl FnOnce() -> R) -> R {
            // SAFETY: `self` comes from `detect`, which has found all features that `call` enables.
            unsafe { Self::call(work) }
        }

        #[inline(always)]
        fn quad(self, lanes: [u64; 4]) -> Ymm {
            Ymm(cast(lanes))
        }

        #[inline(always)]
        fn prefetch<T>(self, place: &T) {
            native!(_mm_prefetch::<_MM_HINT_T0>(std::ptr::from_ref(place).cast()))
        }
    };
}

/// Both halves of an AVX2 vector, with `$half` as 0 and as 1.
macro_rules! halves {
    (|$half:ident| $intrinsics:expr) => {
        native!([
            {
                let $half = 0;
                $intrinsics
            },
            {
                let $half = 1;
                $intrinsics
            },
        ])
    };
}

impl Simd for Avx2 {
    type Vector = [__m256i; 2];

    common_methods!();

    #[inline(always)]
    fn widen(self, bytes: &[i8; LANES]) -> Self::Vector {
        let bytes: [__m128i; 2] = cast(*bytes);
        halves!(|half| _mm256_cvtepi8_epi16(bytes[half]))
    }

    #[inline(always)]
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        halves!(|half| _mm256_add_epi16(a[half], b[half]))
    }

    #[inline(always)]
    fn clamp(self, a: Self::Vector, low: i16, high: i16) -> Self::Vector {
        let (low, high) = (cast([low; LANES / 2]), cast([high; LANES / 2]));
        halves!(|half| _mm256_min_epi16(_mm256_max_epi16(a[half], low), high))
    }

    #[inline(always)]
    fn multiply_high(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        halves!(|half| _mm256_mulhrs_epi16(a[half], b[half]))
    }

    #[inline(always)]
    fn add_pair_products(
        self,
        sums: Self::Vector,
        a: Self::Vector,
        b: Self::Vector,
    ) -> Self::Vector {
        halves!(|half| _mm256_add_epi32(sums[half], _mm256_madd_epi16(a[half], b[half])))
    }
}

impl Simd for Avx512 {
    type Vector = __m512i;

    common_methods!();

    #[inline(always)]
    fn widen(self, bytes: &[i8; LANES]) -> __m512i {
        native!(_mm512_cvtepi8_epi16(cast(*bytes)))
    }

    #[inline(always)]
    fn add(self, a: __m512i, b: __m512i) -> __m512i {
        native!(_mm512_add_epi16(a, b))
    }

    #[inline(always)]
    fn clamp(self, a: __m512i, low: i16, high: i16) -> __m512i {
        native!(_mm512_min_epi16(_mm512_max_epi16(a, cast([low; LANES])), cast([high; LANES])))
    }

    #[inline(always)]
    fn multiply_high(self, a: __m512i, b: __m512i) -> __m512i {
        native!(_mm512_mulhrs_epi16(a, b))
    }

    #[inline(always)]
    fn add_pair_products(self, sums: __m512i, a: __m512i, b: __m512i) -> __m512i {
        native!(_mm512_add_epi32(sums, _mm512_madd_epi16(a, b)))
    }
}
