//! The real binary, on data small enough that a run takes a moment.

mod bench;
mod refusals;
mod resuming;
mod support;
mod training;
