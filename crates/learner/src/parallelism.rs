//! How a model is divided among workers.

use shardwise_comm::Compression;

use crate::strategy::StrategyChoice;

/// How the workers of a team share a [`Learner`](crate::Learner)'s steps.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Parallelism {
    /// The inputs and outputs whose first axis is the batch's samples. Each worker gives and gets
    /// only its own rows of these, and the whole of any other.
    pub per_sample: Vec<String>,
    /// How each layer is split.
    pub strategy: StrategyChoice,
    /// How closely the workers' steps are tied: exactly, by default.
    pub coupling: Coupling,
    /// What travels in place of f32 gradients or weights: nothing else, by default.
    pub compression: Compression,
    /// The batches whose gradients are accumulated for one update: 1 by default. Only the choice of
    /// a strategy heeds it, as gradients are kept meanwhile, and travel once for each update.
    pub accumulated: usize,
}

impl Parallelism {
    /// Gives one worker's result under `strategy`, where the inputs and outputs `per_sample` hold
    /// samples along their first axis.
    pub fn new(per_sample: &[&str], strategy: StrategyChoice) -> Self {
        Self {
            per_sample: per_sample.iter().map(|&name| name.into()).collect(),
            strategy,
            coupling: Coupling::Exact,
            compression: Compression::None,
            accumulated: 1,
        }
    }
}

/// How closely the workers' steps are tied.
///
/// With any but [`Exact`](Self::Exact), each worker holds the whole model, and the shape of a call
/// is that of its own samples.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Coupling {
    /// They compute one graph between them, with the result that one worker would get. The shape of
    /// a call is that of the whole batch.
    Exact,
    /// Each runs the model on its own samples, and they average their gradients, as PyTorch's
    /// `DistributedDataParallel` does. So batch norm sees one worker's samples.
    Gradients,
    /// Each takes steps of its own, and they [average their weights](crate::Learner::average_weights)
    /// now and then: Stich, "Local SGD Converges Fast and Communicates Little" (2019).
    Weights,
}
