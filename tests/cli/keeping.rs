//! A run holds its best weights.
