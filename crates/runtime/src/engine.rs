use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use bytemuck::{cast_slice, cast_slice_mut};
use shardwise_comm::Compression;
use shardwise_cpu::{Cpu, ForkJoin, Isa};
use shardwise_cuda::{Cuda, Tuning};
use shardwise_graph::{DType, Graph, IndexCheck, Precision, TensorType};
use shardwise_passes::Pipeline;
use shardwise_shard::split::{Split, Splitting};

use crate::io::check_indices;
use crate::on_cpu::OnCpu;
use crate::on_cuda::OnCuda;
use crate::plan::Executable;
use crate::states::{elements, require_element};
use crate::{Device, Element, EngineError, Input, Outputs, Plan, Team, Upload};

/// How to set up an [`Engine`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct EngineOptions {
    /// Where to compute.
    pub device: Device,
    /// The number of threads. By default, one for each physical core that affinity and cgroup limits allow.
    pub threads: Option<usize>,
    /// The instruction set. By default the one that `SHARDWISE_ISA` names, or else the best that
    /// this CPU has.
    pub isa: Option<Isa>,
    /// An earlier engine's [`tuning`](Engine::tuning), with which this one gives the same bytes.
    pub tuning: Tuning,
    /// The workers among which this engine takes its share of the cores, and its GPU. A learner can
    /// split its model over them.
    pub team: Team,
    /// The passes that graphs go through. Tests leave some out.
    #[doc(hidden)]
    pub passes: Pipeline,
    /// Another pool, whose threads work in place of the engine's own.
    #[doc(hidden)]
    pub lender: Option<ForkJoin>,
    /// Has the caller do the work of all `threads`, and [`Engine::now`] tell how long they would take.
    #[doc(hidden)]
    pub simulates_threads: bool,
}

/// Set to anything, it has each pass print the program that it makes to standard error.
const PRINT_PASSES: &str = "SHARDWISE_PRINT_PASSES";

/// Compiles graphs and runs them. It owns the states that they share by name, the arena, and the
/// threads.
pub struct Engine {
    device: Device,
    pub(crate) cpu: Cpu,
    pub(crate) team: Team,
    pub(crate) passes: Pipeline,
    pub(crate) backend: Backend,
    arena_limit: Option<usize>,
}

pub(crate) enum Backend {
    Cpu(OnCpu),
    Cuda(OnCuda),
}

/// Names one engine for as long as its arena stays where it is. Never 0.
pub(crate) fn next_generation() -> u64 {
    static LAST: AtomicU64 = AtomicU64::new(0);
    LAST.fetch_add(1, Ordering::Relaxed) + 1
}

impl Engine {
    /// Starts an engine.
    pub fn new(options: EngineOptions) -> Result<Self, EngineError> {
        let threads = options.threads.or(options.team.threads());
        let cpu = match options.simulates_threads {
            true => Cpu::simulated(options.isa, threads),
            false => Cpu::new(options.isa, threads, options.lender),
        }?;
        let backend = match options.device {
            Device::Cpu => Backend::Cpu(OnCpu::new()),
            Device::Cuda => {
                Backend::Cuda(OnCuda::new(Cuda::open(options.tuning, options.team.group())?))
            }
            Device::CudaStandIn => Backend::Cuda(OnCuda::new(Cuda::stand_in(options.team.group()))),
        };
        let mut passes = options.passes;
        if std::env::var_os(PRINT_PASSES).is_some() {
            passes.observer = Some(|pass, program| eprintln!("== after {pass}\n{program}"));
        }
        Ok(Self {
            device: options.device,
            cpu,
            team: options.team,
            passes,
            backend,
            arena_limit: None,
        })
    }

    /// Has the plans that are compiled from now on keep their [arena](Plan::arena_bytes) within so many bytes, where
    /// that is possible. They then drop some results of the forward pass and compute them again, to the same bits.
    pub fn limit_arena(&mut self, bytes: Option<usize>) {
        self.arena_limit = bytes;
    }

    /// Returns `plan` if it [works](Plan::working_bytes) in so many `bytes`, or if no [limit](Self::limit_arena) would
    /// make it. Otherwise returns what `compile_again` gives under that limit, which may still be too large.
    pub fn fit(
        &mut self,
        plan: Plan,
        bytes: u64,
        compile_again: impl FnOnce(&Self) -> Result<Plan, EngineError>,
    ) -> Result<Plan, EngineError> {
        let Some(limit) = plan.arena_limit_for(bytes) else { return Ok(plan) };
        let usual = self.arena_limit.replace(limit);
        let smaller = compile_again(self);
        self.arena_limit = usual;
        smaller
    }

    /// Fuses `graph` and plans its memory. Nothing large is allocated before the first run, so the
    /// plan's sizes can be checked first.
    pub fn compile(&self, graph: &Graph, precision: Precision) -> Result<Plan, EngineError> {
        let program = self.passes.prepare(&graph.finish()?, |_, _| false)?;
        let layout = shardwise_plan::Plan::new(&program, precision, self.planning())?;
        let plan = self.lower(layout, precision, Compression::None, false);
        Ok(Plan { index_checks: program.index_checks, ..plan })
    }

    /// This worker's part of `graph`. Every worker of the team compiles the same graph in the same
    /// way, and runs its plan when the others do. `split` learns where any new state lies. With only
    /// one share, the plan is this worker's alone.
    #[doc(hidden)]
    pub fn compile_split(
        &self,
        graph: &Graph,
        precision: Precision,
        split: &mut Split,
        compression: Compression,
    ) -> Result<Plan, EngineError> {
        let is_joint = split.shares.len() > 1;
        assert!(!is_joint || split.shares.len() == self.team.size(), "each worker has a share");
        self.cuda().filter(|_| is_joint).map_or(Ok(()), Cuda::connect)?;
        let rank = if is_joint { self.team.rank() } else { 0 };
        let whole = split.prepare(&graph.finish()?, self.passes)?;
        let splitting = Splitting::new(&whole, split)?;
        let own = splitting.program_of(rank)?;
        let layout = shardwise_plan::Plan::new(&own, precision, self.planning())?;
        let mut plan = self.lower(layout, precision, compression, is_joint);
        plan.is_joint = is_joint;
        plan.index_checks.clone_from(&whole.program.index_checks);
        if split.shares[rank] == 0 {
            plan.absent_inputs.clone_from(&split.by_sample);
        }
        split.states.extend(splitting.states().iter().cloned());
        Ok(plan)
    }

    /// All workers run a plan that `is_joint` together.
    pub(crate) fn lower(
        &self,
        layout: shardwise_plan::Plan,
        precision: Precision,
        compression: Compression,
        is_joint: bool,
    ) -> Plan {
        match &self.backend {
            Backend::Cpu(_) => OnCpu::compile(&self.cpu, layout, precision, compression),
            Backend::Cuda(backend) => backend.compile(layout, precision, compression, is_joint),
        }
    }

    /// Runs `plan` on `inputs`, which name each of its inputs once. A state that was never set
    /// starts at zero. Only a plan's first run allocates, or the first after a larger plan's.
    ///
    /// On a GPU this returns once the work has started, and reading an output or a state waits.
    /// So does a run of a graph that computes indices, to check them.
    pub fn run<'a>(
        &'a mut self,
        plan: &'a mut Plan,
        inputs: &[(&str, Input<'_>)],
    ) -> Result<Outputs<'a>, EngineError> {
        plan.check_inputs(inputs)?;
        let Plan { layout, executable, timings, index_checks, .. } = plan;
        let seconds = timings.as_mut().map(|timings| timings.next_run());
        let outputs = match (&mut self.backend, executable) {
            (Backend::Cpu(backend), Executable::Cpu(kernels)) => {
                let team = &self.team;
                self.cpu.with_helpers(move |cpu| {
                    backend.run(cpu, team, layout, kernels, inputs, seconds)
                })
            }
            (Backend::Cuda(backend), Executable::Cuda(launches)) => {
                backend.run(&self.team, layout, launches, inputs, seconds)
            }
            _ => Err(EngineError::ForeignPlan),
        }?;
        if !index_checks.is_empty() {
            check_indices(index_checks, outputs.get(IndexCheck::OUTPUT)?)?;
        }
        Ok(outputs)
    }

    /// Whether the state `name` has been set or used.
    pub fn has_state(&self, name: &str) -> bool {
        match &self.backend {
            Backend::Cpu(backend) => backend.states.contains(name),
            Backend::Cuda(backend) => backend.states.contains(name),
        }
    }

    /// The values of the state `name`. From a GPU they are copied, and kept until the next run.
    pub fn state(&self, name: &str) -> Result<&[f32], EngineError> {
        self.typed_state(name)
    }

    /// As [`state`](Self::state), for one of [any type](Graph::typed_state).
    pub fn typed_state<E: Element>(&self, name: &str) -> Result<&[E], EngineError> {
        let (words, count) = match &self.backend {
            Backend::Cpu(backend) => {
                backend.states.get::<E>(name).map(|(it, count)| (cast_slice(it.bytes()), count))?
            }
            Backend::Cuda(backend) => {
                let (state, count) = backend.states.get::<E>(name)?;
                (state.values()?, count)
            }
        };
        Ok(&cast_slice::<f32, E>(words)[..count])
    }

    /// The values of the state `name`, to be changed. A new state starts at zero.
    pub fn state_mut(&mut self, name: &str, shape: &[usize]) -> Result<&mut [f32], EngineError> {
        self.typed_state_mut(name, shape, DType::F32)
    }

    /// As [`state_mut`](Self::state_mut), for one of [any type](Graph::typed_state).
    pub fn typed_state_mut<E: Element>(
        &mut self,
        name: &str,
        shape: &[usize],
        dtype: DType,
    ) -> Result<&mut [E], EngineError> {
        let ty = TensorType { shape: shape.into(), dtype };
        require_element::<E>(name, &ty)?;
        let words = match &mut self.backend {
            Backend::Cpu(backend) => cast_slice_mut(backend.state(name, &ty)?.bytes_mut()),
            Backend::Cuda(backend) => backend.state(name, &ty)?.values_mut()?,
        };
        Ok(&mut cast_slice_mut::<f32, E>(words)[..ty.elements()])
    }

    /// Sets the state `name`, whose shape stays the one that it was first given.
    pub fn set_state(
        &mut self,
        name: &str,
        shape: &[usize],
        values: &[f32],
    ) -> Result<(), EngineError> {
        if elements(shape) != values.len() {
            let cause = format!("{} values do not fill the shape {shape:?}", values.len());
            return Err(EngineError::State { name: name.into(), cause });
        }
        match &mut self.backend {
            Backend::Cpu(_) => self.state_mut(name, shape)?.copy_from_slice(values),
            Backend::Cuda(backend) => backend.state(name, &TensorType::f32(shape))?.set(values)?,
        }
        Ok(())
    }

    /// A way to send an input ahead while a run is under way. The CPU needs none.
    pub fn upload(&self) -> Option<Upload> {
        self.cuda().map(|cuda| Upload(cuda.upload(self.threads())))
    }

    /// The workers that compute together.
    pub fn team(&self) -> &Team {
        &self.team
    }

    /// How plans are made for this device.
    #[doc(hidden)]
    pub fn planning(&self) -> shardwise_plan::Backend {
        let backend = match self.cuda() {
            Some(_) => shardwise_cuda::Schedule::backend(),
            None => shardwise_plan::Backend::new(shardwise_cpu::support),
        };
        shardwise_plan::Backend { passes: self.passes, arena_limit: self.arena_limit, ..backend }
    }

    /// Where this engine computes.
    pub fn device(&self) -> Device {
        self.device
    }

    /// The device in words: `cpu (avx2), threads 8` or `cuda (NVIDIA H100 80GB HBM3)`.
    pub fn describe(&self) -> String {
        match self.cuda() {
            None => {
                let threads = if self.cpu.is_simulated() { "simulated threads" } else { "threads" };
                format!("{} ({}), {threads} {}", self.device, self.isa(), self.threads())
            }
            Some(cuda) => format!("{} ({})", self.device, cuda.name()),
        }
    }

    /// The memory that is free on a device that has its own, which the CPU has not.
    pub fn free_device_bytes(&self) -> Option<u64> {
        self.cuda().map(Cuda::free_bytes)
    }

    /// The algorithms that a GPU has chosen by timing them. The CPU chooses none that way.
    pub fn tuning(&self) -> Tuning {
        self.cuda().map(Cuda::tuning).unwrap_or_default()
    }

    /// The number of the host's threads that work.
    pub fn threads(&self) -> usize {
        self.cpu.threads()
    }

    /// The time. Where the threads are simulated, it passes as if they were real.
    #[doc(hidden)]
    pub fn now(&self) -> Instant {
        self.cpu.now()
    }

    /// The instruction set of the CPU's kernels.
    pub fn isa(&self) -> Isa {
        self.cpu.isa()
    }

    /// Whether [`Precision::Bf16`] has instructions of its own here. Without them it saves memory
    /// and little time.
    pub fn has_fast_bf16(&self) -> bool {
        self.cuda().is_some() || matches!(self.isa(), Isa::Avx512Bf16 | Isa::Amx | Isa::NeonBf16)
    }

    /// The rate of the CPU's innermost kernel on all threads, with its operands in cache, or of one
    /// large matrix product on a GPU. It is NaN if the GPU has no room left for that.
    pub fn measure_peak_gflops(&mut self, precision: Precision) -> f64 {
        match self.cuda() {
            None => self.cpu.measure_peak_gflops(precision),
            Some(cuda) => cuda.measure_peak_gflops(precision).unwrap_or(f64::NAN),
        }
    }

    /// The time in which the CPU can read these states once. `None` on a GPU, or if one of
    /// them does not exist.
    pub fn measure_read_seconds(&mut self, states: &[&str]) -> Option<f64> {
        let Backend::Cpu(backend) = &self.backend else { return None };
        let values = |name| Some(cast_slice(backend.states.untyped(name)?.bytes()));
        let tensors = states.iter().copied().map(values).collect::<Option<Vec<_>>>()?;
        Some(self.cpu.measure_read_seconds(&tensors))
    }

    fn cuda(&self) -> Option<&Cuda> {
        match &self.backend {
            Backend::Cpu(_) => None,
            Backend::Cuda(backend) => Some(&backend.cuda),
        }
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Engine on {}", self.describe())
    }
}
