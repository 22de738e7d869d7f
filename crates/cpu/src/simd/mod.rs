//! The vector operations that kernels are written in, once for each instruction set.
//!
//! An instruction set is a token that exists only where the CPU has it. Code that uses vectors is
//! `#[inline(always)]` all the way up to a [`Simd::enable`], which compiles it for that set.

/// Repeats `$body` with `$index` as each constant below `$count`: a constant of at most 6, or of at
/// most 16 after `wide`, or a variable of at most 6 after `some`. An array of vectors stays in
/// registers only if every index is a constant.
macro_rules! unroll {
    (wide $index:ident < $count:expr => $body:expr) => {
        unroll!(@each $index, $count, $body, 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15)
    };
    (some $index:ident < $count:expr => $body:expr) => {
        unroll!($index < 6 => if $index < $count { $body })
    };
    ($index:ident < $count:expr => $body:expr) => {
        unroll!(@each $index, $count, $body, 0 1 2 3 4 5)
    };
    (@each $index:ident, $count:expr, $body:expr, $($value:literal)*) => {{
        $(if const { $count > $value } {
            let $index = $crate::simd::index($value);
            $body;
        })*
    }};
}

/// Hides a constant from the lint that would judge it in branches that are never compiled.
#[inline(always)]
pub(crate) const fn index(value: usize) -> usize {
    value
}

/// Evaluates `$body` with `$name` as the type that stores `$dtype`, which is a real one.
macro_rules! with_element {
    ($dtype:expr, $name:ident => $body:expr) => {
        match $dtype {
            shardwise_graph::DType::BF16 => {
                type $name = $crate::simd::Bf16;
                $body
            }
            shardwise_graph::DType::F16 => {
                type $name = $crate::simd::F16;
                $body
            }
            _ => {
                type $name = f32;
                $body
            }
        }
    };
}

/// As `with_element`, for integers too.
macro_rules! with_any_element {
    ($dtype:expr, $name:ident => $body:expr) => {
        match $dtype {
            shardwise_graph::DType::I32 => {
                type $name = i32;
                $body
            }
            shardwise_graph::DType::U8 | shardwise_graph::DType::Bool => {
                type $name = u8;
                $body
            }
            dtype => with_element!(dtype, $name => $body),
        }
    };
}

/// As `with_any_element`, for the lines of a formula, where an i32 is moved as the f32 with its bits.
macro_rules! with_word {
    ($dtype:expr, $name:ident => $body:expr) => {
        match $dtype {
            shardwise_graph::DType::U8 | shardwise_graph::DType::Bool => {
                type $name = u8;
                $body
            }
            dtype => with_element!(dtype, $name => $body),
        }
    };
}

/// Covers the `$columns` with groups of vectors. For each, `$body` sees the first `$column`, the
/// constant number of `$vectors`, and their `$lanes`, which is a constant too except at the very
/// end of a row.
macro_rules! for_vector_groups {
    ($simd:ty, $columns:expr, |$column:ident, $vectors:ident, $lanes:ident| $body:expr) => {{
        let std::ops::Range { start: mut $column, end } = $columns;
        while $column < end {
            let whole = ((end - $column) / <$simd>::LANES).min(<$simd>::TILE_VECTORS);
            let $lanes = <$simd>::LANES;
            if const { <$simd>::TILE_VECTORS == 4 } && whole == 4 {
                const $vectors: usize = 4;
                $body;
                $column += 4 * $lanes;
            } else if whole >= 2 {
                const $vectors: usize = 2;
                $body;
                $column += 2 * $lanes;
            } else {
                const $vectors: usize = 1;
                let $lanes = $lanes.min(end - $column);
                $body;
                $column += $lanes;
            }
        }
    }};
}

/// Methods of [`Simd`] whose bodies are intrinsics.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    ($(fn $name:ident($($operand:ident: $ty:ty),*) -> $result:ty $body:block)*) => {$(
        #[inline(always)]
        fn $name(self, $($operand: $ty),*) -> $result {
            // SAFETY: the token exists only where the CPU has these instructions.
            unsafe { $body }
        }
    )*};
    ($(unsafe fn $name:ident($($operand:ident: $ty:ty),*) -> $result:ty $body:block)*) => {$(
        #[inline(always)]
        unsafe fn $name(self, $($operand: $ty),*) -> $result {
            // SAFETY: the token exists only where the CPU has these instructions, and each body
            // touches only the elements that the method requires to exist.
            unsafe { $body }
        }
    )*};
}

#[cfg(all(target_arch = "x86_64", target_os = "linux"))]
mod amx;
mod arithmetic;
#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod element;
mod matrix_unit;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
mod stand_in;

pub(crate) use self::arithmetic::{Arithmetic, Interleaved};
pub(crate) use self::matrix_unit::{MatrixUnit, Registers, Routine, SIDE, Shaped};
#[cfg(target_arch = "aarch64")]
pub(crate) use self::neon::Neon;
#[cfg(target_arch = "x86_64")]
pub(crate) use self::{avx2::Avx2, avx512::Avx512};
pub(crate) use self::{
    element::Bf16, element::Element, element::F16, portable::Portable, stand_in::StandIn,
};

/// The most lanes of any instruction set.
pub(crate) const MAX_LANES: usize = 16;

/// An instruction set.
///
/// Loads and stores touch the first `lanes` elements only, and loads zero the other lanes. They
/// are unsafe because those elements must exist.
pub(crate) trait Simd: Arithmetic + Send + Sync + 'static {
    const LANES: usize;
    /// The width of the register tile. Six rows of it, one row of B and a broadcast must fit in
    /// the registers: 2 with 16 of them, 4 with 32.
    const TILE_VECTORS: usize;
    /// Whether [`dot_pairs`](Self::dot_pairs) is worth using.
    const HAS_PAIRS: bool;
    /// The second-level cache of one core, in bytes, on the CPUs that typically have this set.
    const CACHE: usize;

    /// Runs `body`, which must be `#[inline(always)]`, compiled for this instruction set.
    fn enable<R>(self, body: impl FnOnce() -> R) -> R;

    unsafe fn load(self, from: *const f32, lanes: usize) -> Self::Vector;
    unsafe fn store(self, to: *mut f32, v: Self::Vector, lanes: usize);

    #[inline(always)]
    unsafe fn load_bf16(self, from: *const Bf16, lanes: usize) -> Self::Vector {
        // SAFETY: a load's first `lanes` elements exist, and this reads no others.
        unsafe { element::load_each(self, from, lanes) }
    }

    #[inline(always)]
    unsafe fn store_bf16(self, to: *mut Bf16, v: Self::Vector, lanes: usize) {
        // SAFETY: a store's first `lanes` elements exist, and this writes no others.
        unsafe { element::store_each(self, to, v, lanes) }
    }

    #[inline(always)]
    unsafe fn load_f16(self, from: *const F16, lanes: usize) -> Self::Vector {
        // SAFETY: a load's first `lanes` elements exist, and this reads no others.
        unsafe { element::load_each(self, from, lanes) }
    }

    #[inline(always)]
    unsafe fn store_f16(self, to: *mut F16, v: Self::Vector, lanes: usize) {
        // SAFETY: a store's first `lanes` elements exist, and this writes no others.
        unsafe { element::store_each(self, to, v, lanes) }
    }

    #[inline(always)]
    unsafe fn load_u8(self, from: *const u8, lanes: usize) -> Self::Vector {
        // SAFETY: a load's first `lanes` elements exist, and this reads no others.
        unsafe { element::load_each(self, from, lanes) }
    }

    #[inline(always)]
    unsafe fn store_u8(self, to: *mut u8, v: Self::Vector, lanes: usize) {
        // SAFETY: a store's first `lanes` elements exist, and this writes no others.
        unsafe { element::store_each(self, to, v, lanes) }
    }

    /// Transposes the first `LANES` vectors.
    fn transpose(self, rows: &mut [Self::Vector; MAX_LANES]);

    /// In each lane, the pair of `low`'s and `high`'s values, rounded to bf16.
    fn zip_pairs(self, _low: Self::Vector, _high: Self::Vector) -> Self::Vector {
        unreachable!("this instruction set has no pairs")
    }

    /// The same of stored values.
    #[inline(always)]
    unsafe fn load_zipped_bf16(
        self,
        low: *const Bf16,
        high: *const Bf16,
        lanes: usize,
    ) -> Self::Vector {
        // SAFETY: both runs have `lanes` elements, and this reads no others.
        unsafe { self.zip_pairs(self.load_bf16(low, lanes), self.load_bf16(high, lanes)) }
    }

    /// The values of `first` and then `second`, rounded to bf16, with neighbours paired.
    fn pack_pairs(self, _first: Self::Vector, _second: Self::Vector) -> Self::Vector {
        unreachable!("this instruction set has no pairs")
    }

    /// In each lane, `c` plus the dot product of the pair `a` and that lane's pair in `b`.
    fn dot_pairs(self, _a: f32, _b: Self::Vector, _c: Self::Vector) -> Self::Vector {
        unreachable!("this instruction set has no pairs")
    }
}

/// As [`prefetch`], into the nearest cache, for a line that is needed almost at once.
#[inline(always)]
pub(crate) fn prefetch_near(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: as in `prefetch`.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: as in `prefetch`.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = address;
}

/// Asks for the cache line at `address`, which need not be valid.
#[inline(always)]
pub(crate) fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and every x86-64 CPU has the instruction.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults, and changes no memory.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = address;
}
