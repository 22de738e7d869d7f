//! Checkpoints of other libraries.

mod configs;
mod families;
mod hub;
mod libraries;
mod mock;
