//! Plans on memory that the caller owns, such as the tensors of another framework.
//!
//! The caller gives the address of an arena and of each state, writes the inputs into the arena, and reads the
//! outputs from there. On a GPU these are the GPU's addresses. Nothing reads an input before a run, so such an
//! engine's passes have [`inputs_in_place`](shardwise_passes::Pipeline::inputs_in_place) set.

use shardwise_comm::Compression;
use shardwise_cpu::Address;
use shardwise_cuda::Replay;
use shardwise_graph::{Graph, Precision, TensorType};

use crate::engine::Backend;
use crate::io::check_indices;
use crate::on_cpu::Kernels;
use crate::plan::Executable;
use crate::{Engine, EngineError, Plan};

/// A plan, ready to run on one arena and one set of states.
pub struct Attached(Prepared);

enum Prepared {
    Cpu(Kernels),
    Cuda(Replay),
}

/// An input or an output: a dense tensor in the arena.
#[derive(Clone, Copy, Debug)]
pub struct Port<'a> {
    /// Its name.
    pub name: &'a str,
    /// Its shape and element type.
    pub ty: &'a TensorType,
    /// Its distance in bytes from the start of the arena.
    pub offset: usize,
}

impl Plan {
    /// Where its inputs go.
    #[doc(hidden)]
    pub fn input_ports(&self) -> impl Iterator<Item = Port<'_>> {
        (self.layout.inputs.iter()).map(|it| Port {
            name: &it.name,
            ty: &it.slot.ty,
            offset: it.slot.offset,
        })
    }

    /// Where its outputs are after a run. Two may be the same memory.
    #[doc(hidden)]
    pub fn output_ports(&self) -> impl Iterator<Item = Port<'_>> {
        self.layout.outputs.iter().map(|(name, slot)| Port {
            name,
            ty: &slot.ty,
            offset: slot.offset,
        })
    }

    /// Refuses a run whose output [`IndexCheck::OUTPUT`](shardwise_graph::IndexCheck::OUTPUT) has these values, if
    /// they tell of an index out of range.
    #[doc(hidden)]
    pub fn check_indices(&self, report: &[f32]) -> Result<(), EngineError> {
        check_indices(&self.index_checks, report)
    }
}

impl Engine {
    /// Compiles `graph` as two plans for one arena, with a [pause](shardwise_plan::Plan::with_pause) before its
    /// input `late`. They run only [attached](Self::attach).
    #[doc(hidden)]
    pub fn compile_with_pause(
        &self,
        graph: &Graph,
        precision: Precision,
        late: &str,
    ) -> Result<[Plan; 2], EngineError> {
        let program = self.passes.prepare(&graph.finish()?, |_, _| false)?;
        let parts = shardwise_plan::Plan::with_pause(&program, precision, self.planning(), late)?;
        Ok(parts.map(|layout| Plan {
            index_checks: program.index_checks.clone(),
            ..self.lower(layout, precision, Compression::None, false)
        }))
    }

    /// Prepares `plan` for an arena and for its [states](Plan::states), in their order. On GPUs, all workers
    /// attach a joint plan at the same moment, and run what they attached together.
    ///
    /// # Safety
    /// The arena has [`Plan::arena_bytes`], and holds nothing of value, as a GPU tries algorithms out in it.
    /// Each state has its type's size. All are aligned as the device's own allocations are, or on a CPU as their
    /// elements are.
    #[doc(hidden)]
    pub unsafe fn attach(
        &mut self,
        plan: &Plan,
        arena: u64,
        states: &[u64],
    ) -> Result<Attached, EngineError> {
        assert!(self.passes.inputs_in_place, "indices among the inputs would go unchecked");
        assert_eq!(states.len(), plan.layout.states.len(), "each state has an address");
        let address =
            |&address: &u64| Address(std::ptr::with_exposed_provenance_mut(address as usize));
        Ok(Attached(match (&self.backend, &plan.executable) {
            (Backend::Cpu(_), Executable::Cpu(kernels)) => {
                let states = states.iter().map(address).collect();
                Prepared::Cpu(kernels.bound(
                    &mut self.cpu,
                    &plan.layout,
                    address(&arena),
                    states,
                )?)
            }
            (Backend::Cuda(backend), Executable::Cuda(launches))
                if launches.schedule.target() == backend.cuda.target() =>
            {
                // SAFETY: the arena and the states have their sizes, and the arena may be overwritten.
                Prepared::Cuda(unsafe {
                    backend.cuda.record(&plan.layout, &launches.schedule, arena, states.into())
                }?)
            }
            _ => return Err(EngineError::ForeignPlan),
        }))
    }

    /// Runs `plan` to its end. The caller then [checks its indices](Plan::check_indices).
    ///
    /// # Safety
    /// This engine has made `attached` from `plan`. Its arena and its states are alive, and nothing else uses them
    /// meanwhile. No state that the plan assigns overlaps another.
    #[doc(hidden)]
    pub unsafe fn run_attached(
        &mut self,
        plan: &mut Plan,
        attached: &mut Attached,
    ) -> Result<(), EngineError> {
        let seconds = plan.timings.as_mut().map(|timings| timings.next_run());
        match (&mut self.backend, &mut attached.0) {
            (Backend::Cpu(backend), Prepared::Cpu(kernels)) => self.cpu.with_helpers(|cpu| {
                // SAFETY: the kernels point into the arena, the states and the constants of `plan`.
                unsafe { backend.replay(cpu, &self.team, kernels, seconds) }
            }),
            (Backend::Cuda(_), Prepared::Cuda(replay)) => {
                // SAFETY: the graph points into the arena, the states and constants of its own.
                Ok(unsafe { replay.run_in_place(seconds) }?)
            }
            _ => Err(EngineError::ForeignPlan),
        }
    }
}
