use std::fmt;
use std::str::FromStr;

use crate::CpuError;
use crate::simd::{MatrixUnit, StandIn};

/// An instruction set that the kernels are built for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Isa {
    /// What every CPU of the target has, such as SSE2, in the tile shapes of AVX2.
    Portable,
    /// Plain Rust in the tile shapes and the bf16 arithmetic of AVX-512. It is slow, and exists so
    /// that any CPU can test them.
    PortableWide,
    /// The same with the matrix registers of AMX.
    PortableAmx,
    /// AVX2 with FMA and F16C.
    Avx2,
    /// AVX-512 F, BW, DQ and VL.
    Avx512,
    /// The same with bf16 dot products.
    Avx512Bf16,
    /// The same with the matrix registers of Intel's AMX for bf16 products, on Linux.
    Amx,
    /// The NEON of every 64-bit Arm.
    Neon,
    /// The same with bf16 dot products.
    NeonBf16,
}

const ALL: [Isa; 9] = [
    Isa::PortableWide,
    Isa::PortableAmx,
    Isa::Portable,
    Isa::Avx2,
    Isa::Avx512,
    Isa::Avx512Bf16,
    Isa::Amx,
    Isa::Neon,
    Isa::NeonBf16,
];

/// Evaluates `$body` with `$simd` bound to the token of `$isa`, or gives `None` if the CPU lacks it.
macro_rules! with_simd {
    ($isa:expr, |$simd:ident| $body:expr) => {
        match $isa {
            $crate::Isa::Portable => Some($crate::simd::Portable).map(|$simd| $body),
            $crate::Isa::PortableWide | $crate::Isa::PortableAmx => {
                Some($crate::simd::StandIn).map(|$simd| $body)
            }
            #[cfg(target_arch = "x86_64")]
            $crate::Isa::Avx2 => $crate::simd::Avx2::detect().map(|$simd| $body),
            #[cfg(target_arch = "x86_64")]
            $crate::Isa::Avx512 => $crate::simd::Avx512::<false>::detect().map(|$simd| $body),
            #[cfg(target_arch = "x86_64")]
            $crate::Isa::Avx512Bf16 | $crate::Isa::Amx => {
                $crate::simd::Avx512::<true>::detect().map(|$simd| $body)
            }
            #[cfg(target_arch = "aarch64")]
            $crate::Isa::Neon => $crate::simd::Neon::<false>::detect().map(|$simd| $body),
            #[cfg(target_arch = "aarch64")]
            $crate::Isa::NeonBf16 => $crate::simd::Neon::<true>::detect().map(|$simd| $body),
            _ => None,
        }
    };
}
pub(crate) use with_simd;

impl Isa {
    /// The instruction sets that this CPU runs, slowest first.
    pub fn available() -> Vec<Self> {
        ALL.into_iter().filter(|isa| !isa.is_stand_in() && isa.is_supported()).collect()
    }

    /// Portable imitations of the tile shapes that [`Portable`](Self::Portable) does not have.
    pub fn stand_ins() -> Vec<Self> {
        ALL.into_iter().filter(|isa| isa.is_stand_in()).collect()
    }

    /// The name that `SHARDWISE_ISA` takes.
    pub fn name(self) -> &'static str {
        match self {
            Self::Portable => "portable",
            Self::PortableWide => "portable-wide",
            Self::PortableAmx => "portable-amx",
            Self::Avx2 => "avx2",
            Self::Avx512 => "avx512",
            Self::Avx512Bf16 => "avx512-bf16",
            Self::Amx => "amx",
            Self::Neon => "neon",
            Self::NeonBf16 => "neon-bf16",
        }
    }

    /// The one that the environment names, or else the best.
    pub(crate) fn choose() -> Result<Self, CpuError> {
        match std::env::var_os("SHARDWISE_ISA").filter(|name| !name.is_empty()) {
            Some(name) => name.to_string_lossy().parse(),
            None => Ok(Self::available().pop().unwrap_or(Self::Portable)),
        }
    }

    pub(crate) fn is_supported(self) -> bool {
        with_simd!(self, |_simd| ()).is_some()
            && (self != Self::Amx || self.matrix_unit().is_some())
    }

    pub(crate) fn is_stand_in(self) -> bool {
        matches!(self, Self::PortableWide | Self::PortableAmx)
    }

    pub(crate) fn matrix_unit(self) -> Option<MatrixUnit> {
        match self {
            Self::Amx => MatrixUnit::detect(),
            Self::PortableAmx => Some(MatrixUnit::StandIn(StandIn)),
            _ => None,
        }
    }

    pub(crate) fn names() -> String {
        Self::available().into_iter().map(Self::name).collect::<Vec<_>>().join(", ")
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Isa {
    type Err = CpuError;

    fn from_str(name: &str) -> Result<Self, CpuError> {
        let known = ALL.into_iter().find(|isa| isa.name().eq_ignore_ascii_case(name));
        known.ok_or_else(|| CpuError::UnknownIsa(name.into()))
    }
}
