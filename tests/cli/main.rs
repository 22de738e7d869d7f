//! The real binary, on data small enough that a run takes a moment.

mod bench;
mod completions;
mod devices;
#[cfg(target_os = "linux")]
mod faults;
mod fuzzing;
#[cfg(target_os = "linux")]
mod othello;
mod refusals;
mod resuming;
mod running;
#[cfg(target_os = "linux")]
mod strategies;
mod support;
mod tables;
mod text;
mod training;
#[cfg(target_os = "linux")]
mod workers;
