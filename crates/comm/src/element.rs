//! The types that can be reduced, and how two of them combine.

use bytemuck::{Pod, cast_slice, cast_slice_mut};

/// How the ranks' values combine.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Op {
    /// Their sum, in the order of ranks. Integers wrap around.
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
}

impl Fold {
    /// Combines `next` into `total`. Panics unless both are whole, aligned elements.
    pub fn apply(&self, total: &mut [u8], next: &[u8]) {
        if !total.is_empty() {
            (self.apply)(total, next);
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

#[inline(always)]
fn combine<T: Pod>(total: &mut [u8], next: &[u8], op: impl Fn(T, T) -> T) {
    #[inline(always)]
    fn portable<T: Pod>(total: &mut [T], next: &[T], op: impl Fn(T, T) -> T) {
        total.iter_mut().zip(next).for_each(|(total, &next)| *total = op(*total, next));
    }
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn wide<T: Pod>(total: &mut [T], next: &[T], op: impl Fn(T, T) -> T) {
            portable(total, next, op);
        }
        // SAFETY: `wide` needs only AVX2, which was detected above.
        return unsafe { wide(cast_slice_mut(total), cast_slice(next), op) };
    }
    portable(cast_slice_mut(total), cast_slice(next), op);
}

macro_rules! elements {
    ($($index:literal $type:ident: $sum:expr, $max:expr;)*) => {
        pub(crate) const NAMES: &[&str] = &[$(stringify!($type)),*];
        $(
            impl Element for $type {}
            impl Sealed for $type {
                const INDEX: usize = $index;
                fn fold(op: Op) -> Fold {
                    let apply: fn(&mut [u8], &[u8]) = match op {
                        Op::Sum => |total, next| combine::<$type>(total, next, $sum),
                        Op::Max => |total, next| combine::<$type>(total, next, $max),
                    };
                    Fold { op, element: $index, width: size_of::<$type>(), apply }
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
