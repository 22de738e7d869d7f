//! How a shardwise graph runs: fusion, order and memory.
