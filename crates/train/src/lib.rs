//! The training loop, checkpoints, metrics and report of shardwise.
