//! The numbers that change from step to step. They are inputs, so one plan serves a whole run.

use shardwise_graph::ops::UpdateInputs;
use shardwise_graph::{Expr, Graph};

const LEARNING_RATE: &str = "learning_rate";
const MOMENTUM: &str = "momentum";
const STEP: &str = "step";
const RANDOM_COUNTER: &str = "random_counter";

/// What changes from one training step to the next, besides the batch.
///
/// [`Optimizer::step_inputs`](crate::Optimizer::step_inputs) makes it. Each run of a graph that
/// was [`minimize`](crate::Optimizer::minimize)d takes its [`reals`](Self::reals) and its
/// [`integers`](Self::integers) as inputs.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct StepInputs {
    /// The learning rate.
    pub learning_rate: f32,
    /// SGD's momentum or Adam's first beta.
    pub momentum: f32,
    /// Counted from 1, for Adam's bias correction.
    step: i32,
    /// The halves of the seed and of the step.
    random_counter: [i32; 4],
}

impl StepInputs {
    pub(crate) fn new(learning_rate: f32, momentum: f32, step: u64, seed: u64) -> Self {
        Self {
            learning_rate,
            momentum,
            // The bias correction has long been 1 when this saturates.
            step: i32::try_from(step.saturating_add(1)).unwrap_or(i32::MAX),
            random_counter: [seed, seed >> 32, step, step >> 32].map(|half| half as i32),
        }
    }

    /// The real inputs by name: `learning_rate` and `momentum`.
    pub fn reals(&self) -> impl Iterator<Item = (&'static str, &[f32])> {
        use std::slice::from_ref;
        [(LEARNING_RATE, from_ref(&self.learning_rate)), (MOMENTUM, from_ref(&self.momentum))]
            .into_iter()
    }

    /// The integer inputs by name: `step`, and the `random_counter` that dropout draws from.
    pub fn integers(&self) -> impl Iterator<Item = (&'static str, &[i32])> {
        self.step_and_counter().into_iter()
    }

    /// For a graph that takes only one of them.
    #[doc(hidden)]
    pub fn step_and_counter(&self) -> [(&'static str, &[i32]); 2] {
        [(STEP, std::slice::from_ref(&self.step)), (RANDOM_COUNTER, &self.random_counter)]
    }

    /// The input that keys a step's random numbers, for [`Graph::uniform`].
    pub fn random_counter(graph: &Graph) -> Expr {
        graph.integer_input(RANDOM_COUNTER, [4])
    }

    /// Declares all four inputs, so that a loop is the same with and without dropout.
    pub(crate) fn declare(graph: &Graph, gradient_scale: Expr) -> UpdateInputs {
        Self::random_counter(graph);
        UpdateInputs {
            gradient_scale,
            learning_rate: graph.input(LEARNING_RATE, []),
            momentum: graph.input(MOMENTUM, []),
            step: graph.integer_input(STEP, []),
        }
    }
}
