//! Trains neural networks by compiling the training step once and replaying it.
