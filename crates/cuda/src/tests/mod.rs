//! What can be checked of whole models without a GPU. The op tests, which the runtime's crate has,
//! check the kernels' results.

mod graphs;
mod libraries;
pub mod mocks;
mod schedules;
mod search;
mod transfers;
