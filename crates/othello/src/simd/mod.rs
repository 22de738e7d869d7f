//! The few vector operations that the rules and the NNUE need, on each instruction set.
//!
//! A value of a type that implements [`Simd`] proves that the CPU has its instructions.

mod portable;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::ops::{Add, BitAnd, BitOr, Not, Shl, Shr};

use bytemuck::Pod;

pub use self::portable::Portable;
#[cfg(target_arch = "x86_64")]
pub use self::x86::{Avx2, Avx512};

/// The `i16`s in a [`Simd::Vector`].
pub const LANES: usize = 32;

/// Four bitboards: one for each of the lines through a square.
pub trait Quad:
    Copy
    + Add<Output = Self>
    + BitAnd<Output = Self>
    + BitOr<Output = Self>
    + Not<Output = Self>
    + Shl<Self, Output = Self>
    + Shr<Self, Output = Self>
{
    /// All ones in the lanes that are zero, and zero in the others.
    fn where_zero(self) -> Self;
    fn union(self) -> u64;
}

pub trait Simd: Copy + Send + Sync {
    type Quad: Quad;
    /// 512 bits: 32 `i16`s, or 16 `i32`s. All arithmetic wraps.
    type Vector: Pod;

    /// Calls `work` in a function that may use this instruction set. Only what is inlined into it
    /// does, so `work` and all that it calls in its loops are `#[inline(always)]`.
    fn run<R>(self, work: impl FnOnce() -> R) -> R;

    fn quad(self, lanes: [u64; 4]) -> Self::Quad;
    fn widen(self, bytes: &[i8; LANES]) -> Self::Vector;
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn clamp(self, a: Self::Vector, low: i16, high: i16) -> Self::Vector;
    /// The products, rounded to multiples of 2¹⁵ and divided by that.
    fn multiply_high(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// Adds to each `i32` of `sums` the two products of the `i16`s in its place.
    fn add_pair_products(
        self,
        sums: Self::Vector,
        a: Self::Vector,
        b: Self::Vector,
    ) -> Self::Vector;

    #[inline(always)]
    fn splat(self, set: u64) -> Self::Quad {
        self.quad([set; 4])
    }

    /// Starts to fetch `place` into the cache.
    #[inline(always)]
    fn prefetch<T>(self, _place: &T) {}
}

/// An instruction set that this CPU has.
#[derive(Clone, Copy, Debug)]
pub enum Isa {
    Portable(Portable),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512),
}

impl Isa {
    /// From the fastest.
    pub fn available() -> impl Iterator<Item = Self> {
        #[cfg(target_arch = "x86_64")]
        let native = [Avx512::detect().map(Self::Avx512), Avx2::detect().map(Self::Avx2)];
        #[cfg(not(target_arch = "x86_64"))]
        let native: [Option<Self>; 0] = [];
        native.into_iter().flatten().chain([Self::Portable(Portable)])
    }

    pub fn fastest() -> Self {
        Self::available().next().expect("the portable one is always there")
    }
}

/// Evaluates `$work` with `$simd` as the [`Simd`] of an [`Isa`].
macro_rules! with_simd {
    ($isa:expr, |$simd:ident| $work:expr) => {
        match $isa {
            $crate::simd::Isa::Portable($simd) => $work,
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Isa::Avx2($simd) => $work,
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Isa::Avx512($simd) => $work,
        }
    };
}
pub(crate) use with_simd;

/// [`Simd::run`] on a block.
macro_rules! compiled_for {
    ($simd:expr, $work:expr) => {
        $simd.run(
            #[inline(always)]
            move || $work,
        )
    };
}
pub(crate) use compiled_for;
