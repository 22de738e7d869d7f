//! Batches that are too large for memory, or too small for batch norm.
