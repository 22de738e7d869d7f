//! The real binary, on data small enough that a run takes a moment.

mod bench;
mod devices;
mod refusals;
mod resuming;
mod support;
mod tables;
mod text;
mod training;
