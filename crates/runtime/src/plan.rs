use std::fmt;
use std::time::Instant;

use shardwise_cpu::{Address, Cpu, Kernel, Tensor};
use shardwise_graph::Precision;
use shardwise_plan::{Memory, Slot};

/// A compiled graph, for [`Engine::run`](crate::Engine::run).
pub struct Plan {
    pub(crate) layout: shardwise_plan::Plan,
    precision: Precision,
    scratch_bytes: usize,
    binding: Binding,
    kernels: Vec<Kernel>,
    timings: Option<Timings>,
}

/// The memory that a plan's kernels point into.
#[derive(Default)]
pub(crate) struct Binding {
    /// Names one engine for as long as its arena stays where it is. Never 0 once bound.
    pub generation: u64,
    pub arena: Address,
    pub states: Vec<Address>,
}

struct Timings {
    runs: usize,
    seconds: Vec<f64>,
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
    pub(crate) fn new(layout: shardwise_plan::Plan, precision: Precision, cpu: &Cpu) -> Self {
        /// A larger plan never runs, and its sizes could overflow the kernels' arithmetic.
        const LARGEST_ARENA: usize = 1 << 42;
        let binding =
            Binding { states: vec![Address::default(); layout.states.len()], ..Binding::default() };
        let mut plan = Self {
            layout,
            precision,
            scratch_bytes: 0,
            binding,
            kernels: Vec::new(),
            timings: None,
        };
        if plan.arena_bytes() <= LARGEST_ARENA {
            // With no memory bound yet, these kernels serve only to be measured.
            plan.scratch_bytes = cpu.scratch_bytes(&plan.prepare(cpu));
        }
        plan
    }

    /// All the memory that a run takes: states, arena, and the kernels' scratch memory.
    pub fn memory_bytes(&self) -> usize {
        self.state_bytes() + self.arena_bytes() + self.scratch_bytes
    }

    /// The memory for inputs, activations and gradients. All plans of an engine share one arena.
    pub fn arena_bytes(&self) -> usize {
        self.layout.arena_bytes
    }

    /// The memory of the states that the graph names.
    pub fn state_bytes(&self) -> usize {
        self.layout.states.iter().map(|(_, ty)| ty.bytes()).sum()
    }

    /// The operations of convolutions and matrix products in one run, counted for the direct
    /// algorithm.
    pub fn flops(&self) -> u64 {
        self.layout.flops()
    }

    /// Times each unit of work from now on, forgetting earlier timings.
    pub fn start_profile(&mut self) {
        self.timings = Some(Timings { runs: 0, seconds: vec![0.0; self.layout.steps.len()] });
    }

    /// The timings since [`start_profile`](Self::start_profile), in the order of the work.
    pub fn profile(&self) -> Vec<StepProfile> {
        let Some(timings) = &self.timings else { return Vec::new() };
        let steps = self.layout.steps.iter().zip(&timings.seconds);
        steps
            .map(|(step, seconds)| StepProfile {
                layer: step.origin.layer.to_string(),
                backward: step.origin.backward,
                description: step.work.describe(),
                shape: step.work.shape.clone(),
                flops: step.flops,
                seconds: seconds / timings.runs.max(1) as f64,
            })
            .collect()
    }

    pub(crate) fn generation(&self) -> u64 {
        self.binding.generation
    }

    /// Prepares every step's kernel for the memory in `binding`.
    pub(crate) fn bind(&mut self, cpu: &Cpu, binding: Binding) {
        self.binding = binding;
        self.kernels = self.prepare(cpu);
    }

    fn prepare(&self, cpu: &Cpu) -> Vec<Kernel> {
        let tensor = |slot: &Slot, _| Tensor {
            ty: slot.ty.clone(),
            data: Address(self.address(slot)),
            pitch: slot.pitch,
        };
        let steps = self.layout.steps.iter();
        steps.map(|step| cpu.prepare(&step.work.map(tensor), self.precision)).collect()
    }

    pub(crate) fn kernels(&self) -> &[Kernel] {
        &self.kernels
    }

    pub(crate) fn address(&self, slot: &Slot) -> *mut u8 {
        let base = match slot.memory {
            Memory::Arena => self.binding.arena.0,
            Memory::State(index) => self.binding.states[index].0,
            Memory::Constant(index) => self.layout.constants[index].as_ptr().cast_mut().cast(),
        };
        base.wrapping_add(slot.offset)
    }

    /// Runs every kernel.
    ///
    /// # Safety
    /// The memory that the plan was bound to is alive, and nothing else uses it.
    pub(crate) unsafe fn replay(&mut self, cpu: &mut Cpu) {
        for (index, kernel) in self.kernels.iter().enumerate() {
            let start = self.timings.is_some().then(Instant::now);
            // SAFETY: the caller vouches for the memory, and the planner for the places in it.
            unsafe { cpu.run(kernel) };
            if let (Some(timings), Some(start)) = (&mut self.timings, start) {
                timings.seconds[index] += start.elapsed().as_secs_f64();
            }
        }
        if let Some(timings) = &mut self.timings {
            timings.runs += 1;
        }
    }
}

impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Plan of {} steps in {} bytes", self.layout.steps.len(), self.arena_bytes())
    }
}
