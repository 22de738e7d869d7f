//! Matrix registers: Intel's AMX, and a stand-in with which any CPU tests the loops around it.
//!
//! There are eight registers of up to 16 rows of 16 words. The first four hold f32 sums, the next
//! two hold A and the last two B, both in bf16 pairs.

use super::StandIn;
#[cfg(all(target_arch = "x86_64", target_os = "linux"))]
use super::amx::Amx;
use super::stand_in::StandInRegisters;

/// The rows of a register, and the words in each.
pub(crate) const SIDE: usize = 16;

/// Proof that there are matrix registers.
#[derive(Clone, Copy)]
pub(crate) enum MatrixUnit {
    #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
    Amx(Amx),
    StandIn(StandIn),
}

impl MatrixUnit {
    /// The real one, if this CPU has it and the system allows its use.
    pub fn detect() -> Option<Self> {
        #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
        return Amx::detect().map(Self::Amx);
        #[cfg(not(all(target_arch = "x86_64", target_os = "linux")))]
        None
    }

    /// Shapes this thread's registers for products over `depth` words, from 1 to [`SIDE`].
    ///
    /// # Safety
    /// The thread holds no other [`Shaped`].
    pub unsafe fn shape(self, depth: usize) -> Shaped {
        assert!((1..=SIDE).contains(&depth));
        match self {
            #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
            Self::Amx(amx) => amx.configure(depth),
            Self::StandIn(_) => {}
        }
        Shaped { unit: self, depth }
    }
}

/// One thread's registers, ready for use. Dropping it spares the system from saving their 8 KB.
pub(crate) struct Shaped {
    unit: MatrixUnit,
    depth: usize,
}

/// Code that works on the registers of either unit.
pub(crate) trait Routine {
    /// # Safety
    /// All memory that the routine loads or stores exists, and no other thread uses what it stores.
    unsafe fn run(self, registers: impl Registers);
}

impl Shaped {
    /// # Safety
    /// All memory that `routine` loads or stores exists, and no other thread uses what it stores.
    #[inline(always)]
    pub unsafe fn run(&self, routine: impl Routine) {
        // SAFETY: the unit is configured while `self` lives, and the routine's own conditions are this function's.
        unsafe {
            match self.unit {
                #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
                MatrixUnit::Amx(amx) => routine.run(amx),
                MatrixUnit::StandIn(_) => routine.run(StandInRegisters::new(self.depth)),
            }
        }
    }
}

impl Drop for Shaped {
    fn drop(&mut self) {
        match self.unit {
            #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
            MatrixUnit::Amx(amx) => amx.release(),
            MatrixUnit::StandIn(_) => {}
        }
    }
}

/// The rows of `register` and the words in each, for products over `depth` words.
pub(super) fn extent(register: usize, depth: usize) -> [usize; 2] {
    match register {
        ..4 => [SIDE, SIDE],
        4..6 => [SIDE, depth],
        _ => [depth, SIDE],
    }
}

/// The operations. They are unsafe because the registers must be [`Shaped`], and because every
/// word of a register's shape must exist in memory. Pitches are in words.
pub(crate) trait Registers {
    unsafe fn clear<const R: usize>(&mut self);
    /// With `once`, the words need not stay in the nearest cache.
    unsafe fn load<const R: usize>(&mut self, from: *const f32, pitch: usize, once: bool);
    unsafe fn store<const R: usize>(&mut self, to: *mut f32, pitch: usize);
    /// `C += A · B`
    unsafe fn multiply<const C: usize, const A: usize, const B: usize>(&mut self);
}
