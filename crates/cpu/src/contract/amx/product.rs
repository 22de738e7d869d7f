//! The micro-kernel: up to two registers of A by two of B, summed in the other four.

use crate::simd::{Registers, Routine, SIDE, Shaped};

/// The rows and the columns of a whole product.
pub(in crate::contract) const WIDTH: usize = 2 * SIDE;

/// One side of a product.
#[derive(Clone, Copy)]
pub(in crate::contract) struct Operand {
    first: *const f32,
    second: Option<*const f32>,
    pitch: usize,
}

impl Operand {
    /// The registers at `offsets` from `base`. The second is used only if there are `two`.
    #[inline(always)]
    pub fn new(base: *const f32, offsets: [usize; 2], two: bool, pitch: usize) -> Self {
        let [first, second] = offsets.map(|offset| base.wrapping_add(offset));
        Self { first, second: two.then_some(second), pitch }
    }
}

/// `C (+)= Σ A · B`, in whole registers.
#[derive(Clone, Copy)]
pub(in crate::contract) struct Product<'a> {
    pub a: Operand,
    pub b: Operand,
    /// For each term of the sum, its offsets in A and in B.
    pub steps: &'a [[u32; 2]],
    /// Whether the next product has the same A, or else the same B. That one stays in the cache.
    pub keeps_a: bool,
    pub c: *mut f32,
    pub c_pitch: usize,
    pub accumulate: bool,
}

impl Product<'_> {
    /// Calls `meanwhile` once in each step, while the unit is busy.
    ///
    /// # Safety
    /// Every word that the fields describe exists.
    #[inline(always)]
    pub unsafe fn run(self, unit: &Shaped, meanwhile: impl FnMut()) {
        // SAFETY: the routine touches only the words that the fields describe.
        unsafe { unit.run((self, meanwhile)) }
    }
}

impl<F: FnMut()> Routine for (Product<'_>, F) {
    #[inline(always)]
    unsafe fn run(self, mut registers: impl Registers) {
        let (Product { a, b, steps, keeps_a, c, c_pitch, accumulate }, mut meanwhile) = self;
        // Runs `$body` for each register of sums that is in use, with its `$place` in memory.
        macro_rules! for_sums {
            (|$sum:ident, $place:ident| $body:expr) => {
                for_sums!($sum, $place, $body, 0 true, 1 b.second.is_some(), 2 a.second.is_some(),
                    3 a.second.is_some() && b.second.is_some(),)
            };
            ($sum:ident, $place:ident, $body:expr, $($number:literal $used:expr,)*) => {$(
                if $used {
                    const $sum: usize = $number;
                    let $place = c.add((usize::from($sum >= 2) * c_pitch + $sum % 2) * SIDE);
                    $body;
                }
            )*};
        }
        // SAFETY: each load and store is a register that the fields describe, and an absent second
        // one is skipped.
        unsafe {
            for_sums!(|SUM, place| match accumulate {
                true => registers.load::<SUM>(place, c_pitch, true),
                false => registers.clear::<SUM>(),
            });
            for step in steps {
                let [in_a, in_b] = step.map(|offset| offset as usize);
                registers.load::<4>(a.first.add(in_a), a.pitch, !keeps_a);
                registers.load::<6>(b.first.add(in_b), b.pitch, keeps_a);
                registers.multiply::<0, 4, 6>();
                if let Some(second) = b.second {
                    registers.load::<7>(second.add(in_b), b.pitch, keeps_a);
                    registers.multiply::<1, 4, 7>();
                }
                if let Some(second) = a.second {
                    registers.load::<5>(second.add(in_a), a.pitch, !keeps_a);
                    registers.multiply::<2, 5, 6>();
                    if b.second.is_some() {
                        registers.multiply::<3, 5, 7>();
                    }
                }
                meanwhile();
            }
            for_sums!(|SUM, place| registers.store::<SUM>(place, c_pitch));
        }
    }
}
