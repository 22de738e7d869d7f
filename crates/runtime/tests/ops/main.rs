//! Every op's value and gradient, and the chains that the planner fuses, against a naive f64 twin:
//! on every instruction set, in both precisions, on one thread and on three.
//!
//! `harness/mod.rs` says how a case is checked, and `harness/rounding.rs` states the error bounds.

mod attention;
mod chains;
mod conv;
mod elementwise;
mod engine;
mod formulas;
mod harness;
mod indexing;
mod losses;
mod matmul;
mod movement;
mod norms;
mod pool;
mod random_graphs;
mod reduce;
mod training;
mod transformer;
mod types;
