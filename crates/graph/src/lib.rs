//! What a shardwise model computes: shapes, ops, expressions and gradient rules.
