//! Intel's Advanced Matrix Extensions, in assembly because their intrinsics are not stable.
//!
//! The compiler never uses these registers, so they keep their values from one block to the next.

use std::arch::asm;
use std::arch::x86_64::__cpuid_count;
use std::sync::LazyLock;

use super::Avx512;
use super::matrix_unit::{Registers, extent};

#[derive(Clone, Copy)]
pub(crate) struct Amx(());

/// The operand of `ldtilecfg`.
#[derive(Default)]
#[repr(C, align(64))]
struct Configuration {
    palette: u8,
    reserved: [u8; 15],
    row_bytes: [u16; 16],
    rows: [u8; 16],
}

impl Amx {
    pub fn detect() -> Option<Self> {
        const TILES_AND_BF16: u32 = 1 << 24 | 1 << 22;
        const ARCH_REQ_XCOMP_PERM: libc::c_long = 0x1023;
        const XFEATURE_XTILEDATA: libc::c_long = 18;
        // SAFETY: a CPU with AVX-512 has this leaf. Linux wants each process to ask, because the
        // registers enlarge its signal frames, and refuses if a signal stack is too small.
        static ALLOWED: LazyLock<bool> = LazyLock::new(|| unsafe {
            Avx512::<true>::detect().is_some()
                && __cpuid_count(7, 0).edx & TILES_AND_BF16 == TILES_AND_BF16
                && libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0
        });
        ALLOWED.then_some(Self(()))
    }

    pub(super) fn configure(self, depth: usize) {
        let mut configuration = Configuration { palette: 1, ..Default::default() };
        for register in 0..8 {
            let [rows, words] = extent(register, depth);
            configuration.rows[register] = rows as u8;
            configuration.row_bytes[register] = 4 * words as u16;
        }
        // SAFETY: the token exists only where the instruction does, and it reads these 64 bytes.
        unsafe { asm!("ldtilecfg [{}]", in(reg) &configuration, options(nostack, readonly)) };
    }

    pub(super) fn release(self) {
        // SAFETY: the token exists only where the instruction does.
        unsafe { asm!("tilerelease", options(nostack, nomem)) };
    }
}

/// One instruction, whose operands the caller has vouched for.
macro_rules! instruction {
    ($($operands:tt)*) => {
        // SAFETY: the token exists only where the instruction does. A load or store is given the rows
        // of a whole matrix register, which `Registers` requires to exist.
        unsafe { asm!($($operands)*, options(nostack, preserves_flags)) }
    };
}

impl Registers for Amx {
    #[inline(always)]
    unsafe fn clear<const R: usize>(&mut self) {
        instruction!("tilezero tmm{}", const R);
    }

    #[inline(always)]
    unsafe fn load<const R: usize>(&mut self, from: *const f32, pitch: usize, once: bool) {
        if once {
            instruction!("tileloaddt1 tmm{}, [{} + {} * 4]", const R, in(reg) from, in(reg) pitch);
        } else {
            instruction!("tileloadd tmm{}, [{} + {} * 4]", const R, in(reg) from, in(reg) pitch);
        }
    }

    #[inline(always)]
    unsafe fn store<const R: usize>(&mut self, to: *mut f32, pitch: usize) {
        instruction!("tilestored [{} + {} * 4], tmm{}", in(reg) to, in(reg) pitch, const R);
    }

    #[inline(always)]
    unsafe fn multiply<const C: usize, const A: usize, const B: usize>(&mut self) {
        instruction!("tdpbf16ps tmm{}, tmm{}, tmm{}", const C, const A, const B);
    }
}
