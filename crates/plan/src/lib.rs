//! How a shardwise graph runs: fusion, order and memory.
//!
//! [`Plan::new`] turns a [`Program`] into a list of fused steps whose tensors all have a fixed
//! place. It is pure: no device is involved.

mod fuse;
mod place;
mod rematerialize;

use std::sync::Arc;

use shardwise_graph::fused::{Access, Fused, Support, is_stage};
use shardwise_graph::ops::{Op, Source, Transfer};
use shardwise_graph::{GraphError, Node, Origin, Precision, Program, TensorType, ValueId};
use shardwise_passes::Pipeline;

pub use place::arena::{Lifetime, lay_out};

use self::fuse::Steps;
use self::place::arena::lay_out_by_size;
use self::rematerialize::{Dataflow, rematerialize};

/// How often a plan that is still too large is made again with more repeats.
const MOST_ATTEMPTS: usize = 8;

/// Buffers in the arena start at multiples of this: a GPU's cache line, and two of a CPU's.
pub const ALIGNMENT: usize = 128;

/// What the planner needs to know of a back end.
#[derive(Clone, Copy, Debug)]
pub struct Backend {
    /// What its kernel for an op on operands of these types can do, if it has one. It has one for every
    /// primitive. The answer must not change where f32 is stored in 16 bits.
    pub kernel: fn(&Op, &[&TensorType]) -> Option<Support>,
    /// The passes that fit a program to it.
    pub passes: Pipeline,
    /// For how many steps after its last use a buffer is left alone. Steps that run side by side
    /// then need not wait for each other's memory.
    pub overlap: usize,
    /// The bytes that a plan's arena should stay within. Where it would not, the backward pass computes some
    /// results of the forward pass again.
    pub arena_limit: Option<usize>,
}

impl Backend {
    /// A device with these kernels that runs one step after another, with all passes.
    pub fn new(kernel: fn(&Op, &[&TensorType]) -> Option<Support>) -> Self {
        Self { kernel, passes: Pipeline::default(), overlap: 0, arena_limit: None }
    }

    /// Whether it can run `node` without decomposing it.
    pub fn runs_whole(&self, program: &Program, node: &Node) -> bool {
        is_stage(&node.op) || self.support(program, node).is_some()
    }

    fn lower(&self, program: &Program, precision: Precision) -> Result<Program, GraphError> {
        self.passes.lower(program, precision, |program, node| self.runs_whole(program, node))
    }

    pub(crate) fn support(&self, program: &Program, node: &Node) -> Option<Support> {
        (self.kernel)(&node.op, &program.operand_types(node))
    }
}

/// A program as a list of steps over fixed memory.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Plan {
    /// What to run, in order.
    pub steps: Vec<Step<Slot>>,
    /// The size of the arena that holds inputs, outputs and everything in between.
    pub arena_bytes: usize,
    /// What the caller gives to each run.
    pub inputs: Vec<Input>,
    /// What the caller can read after a run. These are dense f32 tensors in the arena.
    pub outputs: Vec<(String, Slot)>,
    /// The name and type of each [`Memory::State`].
    pub states: Vec<(String, TensorType)>,
    /// The bits of each [`Memory::Constant`].
    pub constants: Vec<Arc<[u32]>>,
}

/// One unit of work.
#[derive(Clone, Debug)]
pub struct Step<T> {
    /// What it computes.
    pub work: Fused<T>,
    /// The layer of its head.
    pub origin: Origin,
    /// Its operations, as [`Program::flops`] counts them.
    pub flops: u64,
    /// Whether it repeats an earlier step, whose results were dropped to save memory.
    pub is_repeat: bool,
}

/// A named input of a plan.
#[derive(Clone, Debug)]
pub struct Input {
    /// Its name.
    pub name: String,
    /// Its place, which is dense and in the arena.
    pub slot: Slot,
    /// For labels, the bound that each must stay below.
    pub classes: Option<usize>,
}

/// A block of memory that a plan refers to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Memory {
    /// The arena.
    Arena,
    /// The entry of [`Plan::states`] with this index.
    State(usize),
    /// The entry of [`Plan::constants`] with this index. It is never written.
    Constant(usize),
}

/// Where a tensor lies.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Slot {
    /// Its shape, and how it is stored.
    pub ty: TensorType,
    /// The block that holds it.
    pub memory: Memory,
    /// Bytes from the start of that block.
    pub offset: usize,
    /// Elements from one row to the next. It exceeds the last axis where the tensor is some of the
    /// channels of a wider one, which is how concats and slices cost nothing.
    pub pitch: usize,
}

impl Plan {
    /// Lowers, fuses, orders and places a program that has been [prepared](Pipeline::prepare). If there is no way
    /// to meet the [arena's limit](Backend::arena_limit), the plan is that without one.
    pub fn new(
        program: &Program,
        precision: Precision,
        backend: Backend,
    ) -> Result<Self, GraphError> {
        let program = backend.lower(program, precision)?;
        let steps = fuse::fuse(&program, backend, usize::MAX);
        let kept = backend.arena_limit.map(|limit| (limit, steps.all.clone()));
        let plain = place::place(&program, steps, backend.overlap, lay_out).0;
        let tight = kept.filter(|&(limit, _)| plain.arena_bytes > limit);
        Ok(tight.and_then(|(limit, steps)| Self::within(program, &steps, limit)).unwrap_or(plain))
    }

    /// The plan with the fewest repeats whose arena has at most `limit` bytes.
    fn within(mut program: Program, steps: &[Step<ValueId>], limit: usize) -> Option<Self> {
        let flow = Dataflow::new(&program, steps);
        let (mut steps, mut target) = (steps.to_vec(), limit);
        for attempt in 0..=MOST_ATTEMPTS {
            let all = Steps { before_pause: steps.len(), all: steps, pause: usize::MAX };
            let plan = place::place(&program, all, 0, lay_out_by_size).0;
            if plan.arena_bytes <= limit {
                return Some(plan);
            }
            // Only the layout shows what the gaps between buffers take.
            if attempt > 0 {
                target =
                    target.saturating_sub((plan.arena_bytes - limit).clamp(limit / 32, limit / 8));
            }
            steps = rematerialize(&flow, &mut program, target)?;
        }
        None
    }

    /// As [`new`](Self::new), with a pause where the input `late` was recorded: a forward pass, say, that waits
    /// for the gradients of its results. The two plans run one after the other in one arena, and differ only
    /// in their steps. That input and all later ones are given in the pause. An output that was computed
    /// before it can be read there.
    pub fn with_pause(
        program: &Program,
        precision: Precision,
        backend: Backend,
        late: &str,
    ) -> Result<[Self; 2], GraphError> {
        let program = backend.lower(program, precision)?;
        let is_late = |node: &Node| matches!(&node.op, Op::Source(Source::Input { name, .. }) if name == late);
        let pause = program.nodes.iter().position(is_late);
        let pause =
            pause.ok_or_else(|| GraphError::new("pause", format!("there is no input `{late}`")))?;
        let (mut first, steps) =
            place::place(&program, fuse::fuse(&program, backend, pause), backend.overlap, lay_out);
        let steps = first.steps.split_off(steps);
        let second = Self { steps, ..first.clone() };
        Ok([first, second])
    }

    /// For each step, the last earlier one whose background transfer must have ended first, because
    /// this step touches its results or overwrites its operand.
    pub fn waits(&self) -> Vec<Option<usize>> {
        let bytes = |slot: &Slot| {
            let last = (slot.ty.rows() - 1) * slot.pitch + slot.ty.columns();
            slot.offset..slot.offset + last * slot.ty.dtype.size()
        };
        let meet = |a: &Slot, b: &Slot| {
            a.memory == b.memory && bytes(a).start < bytes(b).end && bytes(b).start < bytes(a).end
        };
        let mut in_flight = Vec::<(usize, &Slot, Access)>::new();
        let mut waits = Vec::new();
        for (index, Step { work, .. }) in self.steps.iter().enumerate() {
            let mut last = None;
            work.map(|slot, access| {
                let met = in_flight.iter().rev().find(|&&(_, busy, other)| {
                    [access, other].contains(&Access::Write) && meet(slot, busy)
                });
                last = last.max(met.map(|(started, ..)| *started));
            });
            in_flight.retain(|(started, ..)| Some(*started) > last);
            if work.transfer().is_some_and(Transfer::is_background) {
                in_flight.extend(work.outputs.iter().map(|slot| (index, slot, Access::Write)));
            }
            if work.transfer().is_some_and(Transfer::reads_in_background) {
                in_flight.push((index, &work.inputs[0], Access::Read));
            }
            waits.push(last);
        }
        waits
    }

    /// The operations in one run, without those of repeats.
    pub fn flops(&self) -> u64 {
        self.flops_of(false)
    }

    /// The operations that it repeats to save memory.
    pub fn repeated_flops(&self) -> u64 {
        self.flops_of(true)
    }

    fn flops_of(&self, repeats: bool) -> u64 {
        let steps = self.steps.iter().filter(|step| step.is_repeat == repeats);
        steps.fold(0, |sum, step| sum.saturating_add(step.flops))
    }
}
