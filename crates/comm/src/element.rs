//! The types that can be reduced, and how two of them combine.

use bytemuck::{Pod, cast_slice, cast_slice_mut};

/// How the ranks' values combine.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Op {
    /// Their sum. Integers wrap around.
    #[default]
    Sum,
    /// The largest, or NaN if there is one.
    Max,
}

/// A number that can be reduced: `f32`, `f64`, `i32`, `i64`, `u32` or `u64`.
pub trait Element: Pod + Sealed {}

pub trait Sealed {
    const INDEX: usize;
    fn fold(op: Op) -> Fold;
}

/// An [`Op`] on the bytes of one type of [`Element`].
#[derive(Clone, Copy, Debug)]
pub struct Fold {
    op: Op,
    element: usize,
    width: usize,
    apply: fn(&mut [u8], &[u8]),
    apply_to_both: fn(&mut [u8], &mut [u8]),
}

impl Fold {
    /// Combines `next` into `total`. Panics unless both are whole, aligned elements.
    pub fn apply(&self, total: &mut [u8], next: &[u8]) {
        if !total.is_empty() {
            (self.apply)(total, next);
        }
    }

    /// As [`apply`](Self::apply), but leaves the result in `next` too, in the same pass.
    pub(crate) fn apply_to_both(&self, total: &mut [u8], next: &mut [u8]) {
        if !total.is_empty() {
            (self.apply_to_both)(total, next);
        }
    }

    /// What it computes.
    pub fn op(&self) -> Op {
        self.op
    }

    /// The name of the element's type, such as `f32`.
    pub fn element(&self) -> &'static str {
        NAMES[self.element]
    }

    /// The bytes of one element.
    pub fn width(&self) -> usize {
        self.width
    }
}

/// Runs `work`, which is inlined, with the widest vectors that pay.
#[inline(always)]
fn vectorised(work: impl FnOnce()) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn wide(work: impl FnOnce()) {
            work();
        }
        // SAFETY: `wide` needs only AVX2, which was detected above.
        return unsafe { wide(work) };
    }
    work();
}

fn combine<T: Pod>(total: &mut [u8], next: &[u8], op: impl Fn(T, T) -> T) {
    let pairs = cast_slice_mut(total).iter_mut().zip(cast_slice(next));
    vectorised(
        #[inline(always)]
        || {
            for (total, &next) in pairs {
                *total = op(*total, next);
            }
        },
    );
}

fn combine_to_both<T: Pod>(total: &mut [u8], next: &mut [u8], op: impl Fn(T, T) -> T) {
    let pairs = cast_slice_mut(total).iter_mut().zip(cast_slice_mut(next));
    vectorised(
        #[inline(always)]
        || {
            for (total, next) in pairs {
                let result = op(*total, *next);
                (*total, *next) = (result, result);
            }
        },
    );
}

macro_rules! elements {
    ($($index:literal $type:ident: $sum:expr, $max:expr;)*) => {
        pub(crate) const NAMES: &[&str] = &[$(stringify!($type)),*];
        $(
            impl Element for $type {}
            impl Sealed for $type {
                const INDEX: usize = $index;
                // Inlined into a crate that is optimised for size, its loops would not be vectorised.
                #[inline(never)]
                fn fold(op: Op) -> Fold {
                    let apply: fn(&mut [u8], &[u8]) = match op {
                        Op::Sum => |total, next| combine::<$type>(total, next, $sum),
                        Op::Max => |total, next| combine::<$type>(total, next, $max),
                    };
                    let apply_to_both: fn(&mut [u8], &mut [u8]) = match op {
                        Op::Sum => |total, next| combine_to_both::<$type>(total, next, $sum),
                        Op::Max => |total, next| combine_to_both::<$type>(total, next, $max),
                    };
                    Fold { op, element: $index, width: size_of::<$type>(), apply, apply_to_both }
                }
            }
        )*
    };
}

elements! {
    0 f32: |a, b| a + b, |a, b| if b > a || b.is_nan() { b } else { a };
    1 f64: |a, b| a + b, |a, b| if b > a || b.is_nan() { b } else { a };
    2 i32: i32::wrapping_add, Ord::max;
    3 i64: i64::wrapping_add, Ord::max;
    4 u32: u32::wrapping_add, Ord::max;
    5 u64: u64::wrapping_add, Ord::max;
}
