//! Runs plans on the CPU: one kernel after another, on memory that the host owns.

use shardwise_comm::Compression;
use shardwise_cpu::{Address, Buffer, Cpu, Kernel, Tensor};
use shardwise_graph::fused::Fused;
use shardwise_graph::{Precision, TensorType};
use shardwise_plan::{Memory, Plan as Layout, Slot};

use crate::engine::next_generation;
use crate::io::{Results, given};
use crate::plan::Executable;
use crate::states::States;
use crate::transfer::{MessageBuffers, Transfers};
use crate::{EngineError, Input, Outputs, Plan, Team};

pub(crate) struct OnCpu {
    pub states: States<Buffer>,
    arena: Buffer,
    generation: u64,
    buffers: MessageBuffers,
}

/// A plan's kernels, and the memory that they point into.
#[derive(Default)]
pub(crate) struct Kernels {
    pub scratch_bytes: usize,
    precision: Precision,
    generation: u64,
    arena: Address,
    states: Vec<Address>,
    /// The steps that compute, in order.
    kernels: Vec<Kernel>,
    /// For each step, its tensors if it is a transfer.
    transfers: Vec<Option<Fused<Tensor>>>,
    /// For each step, the last one in the background that it waits for.
    waits: Vec<Option<usize>>,
    compression: Compression,
}

impl OnCpu {
    pub fn new() -> Self {
        let (arena, buffers) = Default::default();
        Self { states: States::new(), arena, generation: next_generation(), buffers }
    }

    pub fn compile(
        cpu: &Cpu,
        layout: Layout,
        precision: Precision,
        compression: Compression,
    ) -> Plan {
        /// A larger plan never runs, and its sizes could overflow the kernels' arithmetic.
        const LARGEST_ARENA: usize = 1 << 42;
        let states = vec![Address::default(); layout.states.len()];
        let mut kernels =
            Kernels { precision, states, waits: layout.waits(), compression, ..Kernels::default() };
        if layout.arena_bytes <= LARGEST_ARENA {
            // With no memory bound yet, these kernels serve only to be measured.
            kernels.scratch_bytes = cpu.scratch_bytes(&kernels.prepare(cpu, &layout).0);
        }
        Plan::new(layout, Executable::Cpu(kernels))
    }

    pub fn state(&mut self, name: &str, ty: &TensorType) -> Result<&mut Buffer, EngineError> {
        self.states.ensure(name, ty, Buffer::zeroed)
    }

    pub fn run<'a>(
        &'a mut self,
        cpu: &mut Cpu,
        team: &Team,
        layout: &'a Layout,
        kernels: &'a mut Kernels,
        inputs: &[(&str, Input<'_>)],
        seconds: Option<&mut [f64]>,
    ) -> Result<Outputs<'a>, EngineError> {
        if kernels.generation != self.generation {
            self.bind(cpu, layout, kernels)?;
        }
        for input in &layout.inputs {
            let bytes = given(inputs, &input.name).bytes().ok_or_else(|| EngineError::Input {
                name: input.name.clone(),
                cause: "it was uploaded to a GPU, but this engine runs on the CPU".into(),
            })?;
            cpu.copy(bytes, &mut self.arena.bytes_mut()[input.slot.offset..][..bytes.len()]);
        }
        // SAFETY: the generations agree, so the kernels point into this engine's arena and states,
        // which are borrowed mutably.
        unsafe { self.replay(cpu, team, kernels, seconds) }?;
        Ok(Outputs { layout, results: Results::Cpu(kernels) })
    }

    /// Runs the steps, on inputs that are in the arena.
    ///
    /// # Safety
    /// The arena, the states and the constants that `kernels` point into are alive, and nothing else uses them.
    pub unsafe fn replay(
        &mut self,
        cpu: &mut Cpu,
        team: &Team,
        kernels: &Kernels,
        mut seconds: Option<&mut [f64]>,
    ) -> Result<(), EngineError> {
        let mut transfers =
            team.world().map(|world| Transfers::new(world, kernels.compression, &mut self.buffers));
        let mut clock = seconds.is_some().then(|| cpu.now());
        let mut charge = |step: usize, cpu: &Cpu| {
            if let (Some(seconds), Some(clock)) = (&mut seconds, &mut clock) {
                let began = std::mem::replace(clock, cpu.now());
                seconds[step] += (*clock - began).as_secs_f64();
            }
        };
        let mut computing = kernels.kernels.iter();
        for step in 0..=kernels.transfers.len() {
            // The end of the run waits for everything.
            let wait = kernels.waits.get(step).copied().unwrap_or(Some(step));
            if let (Some(transfers), Some(up_to)) = (&mut transfers, wait) {
                while let Some(arrived) = transfers.wait(up_to)? {
                    charge(arrived, cpu);
                }
            }
            let Some(transfer) = kernels.transfers.get(step) else { break };
            // SAFETY: the planner keeps each tensor within the memory of this function's contract, and
            // any transfer that was still using it has ended.
            unsafe {
                match (transfer, &mut transfers) {
                    (None, _) => cpu.run(computing.next().expect("each other step has a kernel")),
                    (Some(work), Some(transfers)) => transfers.run(step, work)?,
                    (Some(_), None) => return Err(EngineError::ForeignPlan),
                }
            }
            charge(step, cpu);
        }
        Ok(())
    }

    fn bind(
        &mut self,
        cpu: &mut Cpu,
        layout: &Layout,
        kernels: &mut Kernels,
    ) -> Result<(), EngineError> {
        let states = (layout.states.iter())
            .map(|(name, ty)| Ok(self.state(name, ty)?.address()))
            .collect::<Result<_, EngineError>>()?;
        if self.arena.len() < layout.arena_bytes {
            // The old arena goes first, so that the two never count together.
            (self.arena, self.generation) = (Buffer::default(), next_generation());
            self.arena = Buffer::zeroed(layout.arena_bytes)?;
        }
        *kernels = kernels.bound(cpu, layout, self.arena.address(), states)?;
        kernels.generation = self.generation;
        Ok(())
    }
}

impl Kernels {
    /// The same kernels for this memory.
    pub fn bound(
        &self,
        cpu: &mut Cpu,
        layout: &Layout,
        arena: Address,
        states: Vec<Address>,
    ) -> Result<Self, EngineError> {
        let (kernels, transfers, waits) = (Vec::new(), Vec::new(), self.waits.clone());
        let mut bound = Self { generation: 0, arena, states, kernels, transfers, waits, ..*self };
        (bound.kernels, bound.transfers) = bound.prepare(cpu, layout);
        cpu.reserve(&bound.kernels)?;
        Ok(bound)
    }

    fn prepare(&self, cpu: &Cpu, layout: &Layout) -> (Vec<Kernel>, Vec<Option<Fused<Tensor>>>) {
        let tensor = |slot: &Slot, _| Tensor {
            ty: slot.ty.clone(),
            data: Address(self.address(layout, slot)),
            pitch: slot.pitch,
        };
        let mut kernels = Vec::new();
        let transfers = layout.steps.iter().map(|step| {
            let work = step.work.map(tensor);
            if work.transfer().is_some() {
                return Some(work);
            }
            kernels.push(cpu.prepare(&work, self.precision));
            None
        });
        let transfers = transfers.collect();
        (kernels, transfers)
    }

    pub fn address(&self, layout: &Layout, slot: &Slot) -> *mut u8 {
        let base = match slot.memory {
            Memory::Arena => self.arena.0,
            Memory::State(index) => self.states[index].0,
            Memory::Constant(index) => layout.constants[index].as_ptr().cast_mut().cast(),
        };
        base.wrapping_add(slot.offset)
    }
}
