//! Methods of [`Expr`](crate::Expr) that are plain arithmetic on primitives, as a user would write
//! them. They need no rule and no kernel: fusion makes them fast.

mod activations;
mod arithmetic;
mod losses;
mod operators;
mod parts;

pub use losses::Reduction;
