//! Checkpoints of other libraries.

mod configs;
mod hub;
mod libraries;
mod mock;
mod opt;
