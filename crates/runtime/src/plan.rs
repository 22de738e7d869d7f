use std::fmt;

use shardwise_graph::IndexCheck;
use shardwise_graph::ops::Transfer;

use crate::io::check_inputs;
use crate::on_cpu::Kernels;
use crate::on_cuda::Launches;
use crate::route::staging_bytes;
use crate::{EngineError, Input};

/// A compiled graph, for [`Engine::run`](crate::Engine::run).
pub struct Plan {
    pub(crate) layout: shardwise_plan::Plan,
    pub(crate) executable: Executable,
    pub(crate) timings: Option<Timings>,
    /// The inputs of which this worker has no samples. It ignores them.
    pub(crate) absent_inputs: Vec<String>,
    pub(crate) index_checks: Vec<IndexCheck>,
    pub(crate) is_joint: bool,
}

pub(crate) enum Executable {
    Cpu(Kernels),
    Cuda(Launches),
}

pub(crate) struct Timings {
    runs: usize,
    seconds: Vec<f64>,
}

impl Timings {
    /// Counts a run, and returns each step's total for it to add to.
    pub fn next_run(&mut self) -> &mut [f64] {
        self.runs += 1;
        &mut self.seconds
    }
}

/// The cost of one unit of fused work.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StepProfile {
    /// The layer, or empty outside any.
    pub layer: String,
    /// Whether it belongs to the backward pass.
    pub backward: bool,
    /// What it does: `conv + bias + relu`.
    pub description: String,
    /// The shape that it produces.
    pub shape: Vec<usize>,
    /// Its operations in one run, counted for the direct algorithm.
    pub flops: u64,
    /// Its average time in one run.
    pub seconds: f64,
}

impl Plan {
    pub(crate) fn new(layout: shardwise_plan::Plan, executable: Executable) -> Self {
        Self {
            layout,
            executable,
            timings: None,
            absent_inputs: Vec::new(),
            index_checks: Vec::new(),
            is_joint: false,
        }
    }

    /// Whether all workers of the team run it together.
    #[doc(hidden)]
    pub fn is_joint(&self) -> bool {
        self.is_joint
    }

    /// Refuses the `inputs` that a run would refuse.
    #[doc(hidden)]
    pub fn check_inputs(&self, inputs: &[(&str, Input<'_>)]) -> Result<(), EngineError> {
        check_inputs(&self.layout.inputs, &self.absent_inputs, inputs)
    }

    /// All the device's memory that a run takes: states, arena, and the kernels' scratch memory.
    pub fn memory_bytes(&self) -> usize {
        let scratch = match &self.executable {
            Executable::Cpu(kernels) => kernels.scratch_bytes,
            Executable::Cuda(_) => 0,
        };
        self.state_bytes() + self.arena_bytes() + scratch
    }

    /// The memory in which its messages to and from other workers are packed and unpacked.
    pub fn message_bytes(&self) -> usize {
        let mut most = [0; 2];
        for step in &self.layout.steps {
            if let Some(Transfer::Route(route)) = step.work.transfer() {
                let own = &mut most[usize::from(route.background)];
                *own = staging_bytes(route).max(*own);
            }
        }
        most.iter().sum()
    }

    /// The memory for inputs, activations and gradients. All plans of an engine share one arena.
    pub fn arena_bytes(&self) -> usize {
        match &self.executable {
            Executable::Cpu(_) => self.layout.arena_bytes,
            Executable::Cuda(launches) => launches.schedule.arena_bytes(),
        }
    }

    /// The memory of the states that the graph names.
    pub fn state_bytes(&self) -> usize {
        self.layout.states.iter().map(|(_, ty)| ty.bytes()).sum()
    }

    /// The name and the shape of each state that it uses.
    pub fn states(&self) -> impl Iterator<Item = (&str, &[usize])> {
        self.layout.states.iter().map(|(name, ty)| (&name[..], &ty.shape[..]))
    }

    /// The name and the bytes of each of those.
    pub fn state_sizes(&self) -> impl Iterator<Item = (&str, usize)> {
        self.layout.states.iter().map(|(name, ty)| (&name[..], ty.bytes()))
    }

    /// The operations of convolutions and matrix products in one run, counted for the direct
    /// algorithm.
    pub fn flops(&self) -> u64 {
        self.layout.flops()
    }

    /// The operations that it repeats besides, to stay within a [limit](crate::Engine::limit_arena).
    pub fn repeated_flops(&self) -> u64 {
        self.layout.repeated_flops()
    }

    /// Whether it computes anything again to stay within such a limit.
    pub fn recomputes(&self) -> bool {
        self.layout.steps.iter().any(|step| step.is_repeat)
    }

    /// All the memory that it takes beside its states.
    pub fn working_bytes(&self) -> usize {
        self.memory_bytes() - self.state_bytes() + self.message_bytes()
    }

    /// The limit under which it would work in so many `bytes`, unless it does already or no limit would do.
    pub(crate) fn arena_limit_for(&self, bytes: u64) -> Option<usize> {
        let excess =
            self.working_bytes().checked_sub(bytes.try_into().ok()?).filter(|&it| it > 0)?;
        self.layout.arena_bytes.checked_sub(excess)
    }

    /// Times each unit of work from now on, forgetting earlier timings.
    pub fn start_profile(&mut self) {
        self.timings = Some(Timings { runs: 0, seconds: vec![0.0; self.units().len()] });
    }

    /// Stops timing, and forgets the timings.
    pub fn stop_profile(&mut self) {
        self.timings = None;
    }

    /// The timings since [`start_profile`](Self::start_profile), in the order of the work.
    pub fn profile(&self) -> Vec<StepProfile> {
        let Some(timings) = &self.timings else { return Vec::new() };
        let runs = timings.runs.max(1) as f64;
        let units = self.units().into_iter().zip(&timings.seconds);
        units.map(|(unit, seconds)| StepProfile { seconds: seconds / runs, ..unit }).collect()
    }

    /// What is timed: each step on the CPU, and each launch on a GPU.
    fn units(&self) -> Vec<StepProfile> {
        let steps = self.layout.steps.iter().map(|step| StepProfile {
            layer: step.origin.layer.to_string(),
            backward: step.origin.mirror.is_some() || step.is_repeat,
            description: step.work.describe() + if step.is_repeat { " again" } else { "" },
            shape: step.work.shape.clone(),
            flops: step.flops,
            seconds: 0.0,
        });
        match &self.executable {
            Executable::Cpu(_) => steps.collect(),
            Executable::Cuda(launches) => launches.units(&steps.collect::<Vec<_>>()),
        }
    }
}

impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Plan of {} steps in {} bytes", self.layout.steps.len(), self.arena_bytes())
    }
}
