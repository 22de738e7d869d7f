//! Splits a program over workers, so that each has a program of its own.
//!
//! Splitting is geometry. Each op is cut into tiles, and a tile reads and writes regions of its
//! tensors. Where a tensor does not lie as its reader needs it, a transfer moves it. That is decided
//! once for all workers, backward pass and update included, so they agree on every transfer and on
//! their order.
//!
//! The axes that a strategy cuts are the sample, attribute and parameter dimensions of Jia, Zaharia and
//! Aiken, "Beyond Data and Model Parallelism for Deep Neural Networks" (FlexFlow, 2019).
//!
//! [`Split::prepare`] finds the samples in each tensor, and repeats the step for each micro-batch (`unroll`).
//! [`Splitting::new`] then chooses each node's tiles (`choose`, `states`), adds the tasks that compute them and bring
//! their operands (`tasks`, `forms`), and orders those (`sequence`, `order`). [`Splitting::program_of`] writes out one
//! worker's part (`emit`, `route`).

mod choose;
mod emit;
mod factor;
mod flow;
mod forms;
mod layers;
mod memo;
mod order;
mod placement;
mod prepared;
mod replicas;
mod route;
mod sequence;
mod sharding;
mod span;
mod states;
mod tasks;
mod tiling;
mod unroll;

use std::collections::HashMap;

use shardwise_graph::ops::OutputLoss;
use shardwise_graph::{GraphError, Node, Program};
use shardwise_passes::{Optimization, Pipeline};

pub(crate) use self::factor::Factor;
use self::forms::{Form, Splitter, Task};
pub use self::layers::Layer;
pub use self::placement::{AXES, Placement, Placements, Shard, Strategy};
pub use self::prepared::Prepared;
pub use self::sharding::Sharding;
pub use self::span::{Region, Span, even_part};

/// A fused output layer holds the logits of this many rows at a time.
const FUSED_ROWS: usize = 512;

/// How to split a program.
#[derive(Clone, Debug, Default)]
pub struct Split {
    /// Each worker's samples, in the order of ranks. Some may have none.
    pub shares: Vec<usize>,
    /// The inputs and outputs of which each worker has its own samples, along the first dimension.
    /// Every worker has all of any other.
    pub by_sample: Vec<String>,
    /// How the step is split.
    pub strategy: Strategy,
    /// Where states lie that an earlier program has placed. A new one lies as it is first read.
    pub states: HashMap<String, Sharding>,
    /// States of which each worker keeps a partial sum, each with the state that it is sharded like.
    pub unsummed: HashMap<String, String>,
    /// Whether states are another framework's tensors, and so cannot be cut. Every worker then has all of them,
    /// but in a pipeline only those of its own stage.
    pub keeps_states_whole: bool,
}

impl Split {
    /// Prepares a recorded program for this split. A composite whose layer is cut along an axis that only
    /// its parts have is decomposed.
    pub fn prepare(&self, recorded: &Program, passes: Pipeline) -> Result<Prepared, GraphError> {
        let Strategy { placements, micro_batches, .. } = &self.strategy;
        let prepare = |passes: Pipeline| {
            let program = passes.prepare(recorded, |layer, axis| {
                placements.get(layer).is_some_and(|it| it.cuts().any(|(cut, _)| cut == axis))
            })?;
            Ok::<_, GraphError>(Prepared::new(program, &self.by_sample))
        };
        let whole = prepare(passes)?;
        // On few rows, a fused output layer saves no memory, and makes all of its weight's gradient each time. It does
        // skip the rows whose weight is zero.
        let parts = micro_batches * (self.shares.len() / self.strategy.stages()).max(1);
        let is_short = |node: &Node| {
            let has_no_weights =
                node.op.get::<OutputLoss>().is_some_and(|it| node.inputs.len() == it.labels() + 1);
            has_no_weights && whole.program.ty(node.inputs[0]).rows() <= FUSED_ROWS * parts
        };
        match *micro_batches > 1 && whole.program.nodes.iter().any(is_short) {
            true => prepare(passes.without(Optimization::Recognize))?,
            false => whole,
        }
        .unrolled(*micro_batches)
    }
}

/// A program as all workers compute it together.
pub struct Splitting<'a> {
    program: &'a Program,
    forms: Vec<Form>,
    tasks: Vec<Task>,
    /// The tasks in their order. A group of several is one all-reduce.
    order: Vec<order::Group>,
    /// The form of each output.
    outputs: Vec<usize>,
    /// The forms of each assigned state and of its next value.
    assignments: Vec<(usize, usize)>,
    states: Vec<(String, Sharding)>,
}

impl<'a> Splitting<'a> {
    /// Decides every tile and every transfer.
    pub fn new(prepared: &'a Prepared, split: &Split) -> Result<Self, GraphError> {
        memo::remembering(|| Splitter::new(prepared, split)?.finish())
    }

    /// Where the program's states lie.
    pub fn states(&self) -> &[(String, Sharding)] {
        &self.states
    }
}
