//! The real binary, on data small enough that a run takes a moment.

mod bench;
#[cfg(target_os = "linux")]
mod budgets;
mod chains;
mod columns;
mod completions;
mod damage;
mod devices;
mod export;
#[cfg(target_os = "linux")]
mod faults;
mod fine_tuning;
mod fuzzing;
mod image_files;
mod keeping;
#[cfg(target_os = "linux")]
mod launchers;
#[cfg(target_os = "linux")]
mod lending;
mod limits;
#[cfg(target_os = "linux")]
mod memory;
#[cfg(target_os = "linux")]
mod othello;
mod predictions;
mod pretrained;
mod refusals;
mod release;
mod reports;
mod resuming;
mod running;
mod sentences;
mod splitting;
mod strategies;
mod support;
mod tables;
mod tensorboard;
mod text;
mod training;
mod unseen;
mod workers;
