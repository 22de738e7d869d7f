//! Turns data sets into batches for shardwise.
