//! Checkpoints of other libraries.

mod hub;
mod libraries;
mod mock;
