//! How the weights of transformers, and of the networks that took after them, start.

use shardwise_nn::{Init, Linear};

pub(crate) const WEIGHT: Init = Init::Normal { mean: 0.0, std: 0.02 };

pub(crate) fn linear(outputs: usize) -> Linear {
    Linear::new(outputs).init(WEIGHT).bias(Init::ZEROS)
}
