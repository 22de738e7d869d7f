//! Runs plans on the CPU: one kernel after another, on memory that the host owns.

use std::time::Instant;

use shardwise_cpu::{Address, Buffer, Cpu, Kernel, Tensor};
use shardwise_graph::{Precision, Program};
use shardwise_plan::{Backend, Memory, Plan as Layout, Slot};

use crate::engine::next_generation;
use crate::io::{Results, given};
use crate::plan::Executable;
use crate::states::States;
use crate::{EngineError, Input, Outputs, Plan};

pub(crate) struct OnCpu {
    pub states: States<Buffer>,
    arena: Buffer,
    generation: u64,
}

/// A plan's kernels, and the memory that they point into.
#[derive(Default)]
pub(crate) struct Kernels {
    pub scratch_bytes: usize,
    precision: Precision,
    generation: u64,
    arena: Address,
    states: Vec<Address>,
    kernels: Vec<Kernel>,
}

impl OnCpu {
    pub fn new() -> Self {
        Self { states: States::new(), arena: Buffer::default(), generation: next_generation() }
    }

    pub fn compile(cpu: &Cpu, program: &Program, precision: Precision) -> Plan {
        /// A larger plan never runs, and its sizes could overflow the kernels' arithmetic.
        const LARGEST_ARENA: usize = 1 << 42;
        let layout = Layout::new(program, precision, Backend::CPU);
        let states = vec![Address::default(); layout.states.len()];
        let mut kernels = Kernels { precision, states, ..Kernels::default() };
        if layout.arena_bytes <= LARGEST_ARENA {
            // With no memory bound yet, these kernels serve only to be measured.
            kernels.scratch_bytes = cpu.scratch_bytes(&kernels.prepare(cpu, &layout));
        }
        Plan::new(layout, Executable::Cpu(kernels))
    }

    pub fn state(&mut self, name: &str, shape: &[usize]) -> Result<&mut Buffer, EngineError> {
        self.states.ensure(name, shape, Buffer::zeroed)
    }

    pub fn run<'a>(
        &'a mut self,
        cpu: &mut Cpu,
        layout: &'a Layout,
        kernels: &'a mut Kernels,
        inputs: &[(&str, Input<'_>)],
        mut seconds: Option<&mut [f64]>,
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
        for (index, kernel) in kernels.kernels.iter().enumerate() {
            let start = seconds.is_some().then(Instant::now);
            // SAFETY: the generations agree, so the kernel points into this engine's arena and
            // states, which are borrowed mutably. The planner vouches for the places in them.
            unsafe { cpu.run(kernel) };
            if let (Some(seconds), Some(start)) = (&mut seconds, start) {
                seconds[index] += start.elapsed().as_secs_f64();
            }
        }
        Ok(Outputs { layout, results: Results::Cpu(kernels) })
    }

    fn bind(
        &mut self,
        cpu: &mut Cpu,
        layout: &Layout,
        kernels: &mut Kernels,
    ) -> Result<(), EngineError> {
        kernels.generation = 0;
        kernels.states = (layout.states.iter())
            .map(|(name, ty)| Ok(self.state(name, &ty.shape)?.address()))
            .collect::<Result<_, EngineError>>()?;
        if self.arena.len() < layout.arena_bytes {
            // The old arena goes first, so that the two never count together.
            (self.arena, self.generation) = (Buffer::default(), next_generation());
            self.arena = Buffer::zeroed(layout.arena_bytes)?;
        }
        kernels.arena = self.arena.address();
        kernels.kernels = kernels.prepare(cpu, layout);
        cpu.reserve(&kernels.kernels)?;
        kernels.generation = self.generation;
        Ok(())
    }
}

impl Kernels {
    fn prepare(&self, cpu: &Cpu, layout: &Layout) -> Vec<Kernel> {
        let tensor = |slot: &Slot, _| Tensor {
            ty: slot.ty.clone(),
            data: Address(self.address(layout, slot)),
            pitch: slot.pitch,
        };
        let steps = layout.steps.iter();
        steps.map(|step| cpu.prepare(&step.work.map(tensor), self.precision)).collect()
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
