//! The CPU kernels of shardwise.
