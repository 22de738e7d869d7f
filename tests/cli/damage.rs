//! Damaged checkpoints and moved folders lose nothing.
