//! Rust's operators on expressions.

use std::ops::{Add, BitAnd, BitOr, Div, Mul, Neg, Not, Rem, Sub};

use crate::ops::Function;
use crate::primitives::numeric;
use crate::{DType, Expr};

/// Implements an operator for expressions and references to them, and for any kinds of numbers
/// beside them, each with the method of `Graph` that makes its constant.
macro_rules! operator {
    ($op:ident $method:ident $(, $number:ident $constant:ident)*: $body:expr) => {
        operator!(@pairs $op $method $body; (Expr, Expr), (Expr, &Expr), (&Expr, Expr), (&Expr, &Expr));
        $(operator!(@number $op $method $number $constant; Expr, &Expr);)*
    };
    (@pairs $op:ident $method:ident $body:expr; $(($left:ty, $right:ty)),*) => {$(
        impl $op<$right> for $left {
            type Output = Expr;
            fn $method(self, other: $right) -> Expr {
                let body: fn(&Expr, &Expr) -> Expr = $body;
                body(&self, &other)
            }
        }
    )*};
    (@number $op:ident $method:ident $number:ident $constant:ident; $($expr:ty),*) => {$(
        impl $op<$number> for $expr {
            type Output = Expr;
            fn $method(self, number: $number) -> Expr {
                let number = self.graph.$constant(number);
                self.$method(number)
            }
        }

        impl $op<$expr> for $number {
            type Output = Expr;
            fn $method(self, expr: $expr) -> Expr {
                expr.graph.$constant(self).$method(expr)
            }
        }
    )*};
}

operator!(Add add, f32 scalar, i32 integer: |a, b| numeric(Function::Add, &[a, b]));
operator!(Sub sub, f32 scalar, i32 integer: |a, b| numeric(Function::Sub, &[a, b]));
operator!(Mul mul, f32 scalar, i32 integer: |a, b| numeric(Function::Mul, &[a, b]));
operator!(Div div, f32 scalar, i32 integer: |a, b| a.graph.apply_real(Function::Div, &[a, b]));
operator!(Rem rem, f32 scalar, i32 integer: |a, b| a - a.floor_div(b) * b);
operator!(BitAnd bitand: |a, b| a.select(&b.cast(DType::Bool), &a.cast(DType::Bool)));
operator!(BitOr bitor: |a, b| a.select(&a.cast(DType::Bool), &b.cast(DType::Bool)));

impl Neg for &Expr {
    type Output = Expr;
    fn neg(self) -> Expr {
        numeric(Function::Neg, &[self])
    }
}

impl Neg for Expr {
    type Output = Expr;
    fn neg(self) -> Expr {
        -&self
    }
}

impl Not for &Expr {
    type Output = Expr;
    fn not(self) -> Expr {
        self.equal(&self.graph.scalar(0.0))
    }
}

impl Not for Expr {
    type Output = Expr;
    fn not(self) -> Expr {
        !&self
    }
}
