//! Plain arrays, which the compiler turns into whatever vectors every CPU of the target has.

use std::array::from_fn;
use std::ops::{Add, BitAnd, BitOr, Not, Shl, Shr};

use bytemuck::cast;

use super::{LANES, Quad, Simd};

#[derive(Clone, Copy, Debug)]
pub struct Portable;

#[derive(Clone, Copy)]
pub struct Lanes([u64; 4]);

macro_rules! operators {
    ($($name:ident $method:ident $lane:path;)*) => {$(
        impl $name for Lanes {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                let (Self([a, b, c, d]), Self([e, f, g, h])) = (self, other);
                Self([$lane(a, e), $lane(b, f), $lane(c, g), $lane(d, h)])
            }
        }
    )*};
}

operators! {
    Add add u64::wrapping_add;
    BitAnd bitand u64::bitand;
    BitOr bitor u64::bitor;
    Shl shl u64::shl;
    Shr shr u64::shr;
}

impl Not for Lanes {
    type Output = Self;

    #[inline(always)]
    fn not(self) -> Self {
        Self(self.0.map(u64::not))
    }
}

impl Quad for Lanes {
    #[inline(always)]
    fn where_zero(self) -> Self {
        Self(self.0.map(|it| u64::from(it == 0).wrapping_neg()))
    }

    #[inline(always)]
    fn union(self) -> u64 {
        self.0[0] | self.0[1] | self.0[2] | self.0[3]
    }
}

impl Simd for Portable {
    type Quad = Lanes;
    type Vector = [i16; LANES];

    #[inline]
    fn run<R>(self, work: impl FnOnce() -> R) -> R {
        work()
    }

    #[inline(always)]
    fn quad(self, lanes: [u64; 4]) -> Lanes {
        Lanes(lanes)
    }

    #[inline(always)]
    fn widen(self, bytes: &[i8; LANES]) -> Self::Vector {
        from_fn(|at| bytes[at].into())
    }

    #[inline(always)]
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        from_fn(|at| a[at].wrapping_add(b[at]))
    }

    #[inline(always)]
    fn clamp(self, a: Self::Vector, low: i16, high: i16) -> Self::Vector {
        from_fn(|at| a[at].max(low).min(high))
    }

    #[inline(always)]
    fn multiply_high(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        from_fn(|at| ((i32::from(a[at]) * i32::from(b[at]) + (1 << 14)) >> 15) as i16)
    }

    #[inline(always)]
    fn add_pair_products(
        self,
        sums: Self::Vector,
        a: Self::Vector,
        b: Self::Vector,
    ) -> Self::Vector {
        let sums: [i32; LANES / 2] = cast(sums);
        let product = |at: usize| i32::from(a[at]) * i32::from(b[at]);
        cast::<[i32; LANES / 2], _>(from_fn(|at| {
            sums[at].wrapping_add(product(2 * at)).wrapping_add(product(2 * at + 1))
        }))
    }
}
