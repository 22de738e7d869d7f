//! Layers, initialisers, optimisers, models and weight files for shardwise.
