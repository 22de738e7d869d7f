use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;
use std::sync::atomic::{AtomicU64, Ordering};

use shardwise_cpu::{Address, Buffer, Cpu, Isa};
use shardwise_graph::{Graph, Precision};

use crate::plan::Binding;
use crate::{EngineError, Input, Outputs, Plan};

/// How to set up an [`Engine`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct EngineOptions {
    /// The number of threads. By default, as many as affinity and cgroup limits allow.
    pub threads: Option<usize>,
    /// The instruction set. By default the one that `SHARDWISE_ISA` names, or else the best that
    /// this CPU has.
    pub isa: Option<Isa>,
}

/// Compiles graphs and runs them. It owns the states that they share by name, the arena, and the
/// threads.
pub struct Engine {
    cpu: Cpu,
    /// A state is never removed or moved: plans point into it.
    states: BTreeMap<String, State>,
    arena: Buffer,
    generation: u64,
}

struct State {
    shape: Vec<usize>,
    values: Buffer,
}

fn next_generation() -> u64 {
    static LAST: AtomicU64 = AtomicU64::new(0);
    LAST.fetch_add(1, Ordering::Relaxed) + 1
}

impl Engine {
    /// Starts an engine on the CPU.
    pub fn new(options: EngineOptions) -> Result<Self, EngineError> {
        let cpu = Cpu::new(options.isa, options.threads)?;
        Ok(Self {
            cpu,
            states: BTreeMap::new(),
            arena: Buffer::default(),
            generation: next_generation(),
        })
    }

    /// Fuses `graph` and plans its memory. Nothing large is allocated before the first run, so the
    /// plan's sizes can be checked first.
    pub fn compile(&self, graph: &Graph, precision: Precision) -> Result<Plan, EngineError> {
        Ok(Plan::new(shardwise_plan::Plan::new(&graph.finish()?, precision), precision, &self.cpu))
    }

    /// Runs `plan` on `inputs`, which name each of its inputs once. A state that was never set
    /// starts at zero. Only a plan's first run allocates, or the first after a larger plan's.
    pub fn run<'a>(
        &'a mut self,
        plan: &'a mut Plan,
        inputs: &[(&str, Input<'_>)],
    ) -> Result<Outputs<'a>, EngineError> {
        if plan.generation() != self.generation {
            self.bind(plan)?;
        }
        self.cpu.reserve(plan.kernels())?;
        self.feed(plan, inputs)?;
        // SAFETY: the generations agree, so the plan points into this engine's arena and states,
        // which are borrowed mutably.
        unsafe { plan.replay(&mut self.cpu) };
        Ok(Outputs { plan, engine: PhantomData })
    }

    /// The values of the state `name`, if it has been set or used.
    pub fn state(&self, name: &str) -> Option<&[f32]> {
        self.states.get(name).map(|state| bytemuck::cast_slice(state.values.bytes()))
    }

    /// The values of the state `name`, to be changed. A new state starts at zero.
    pub fn state_mut(&mut self, name: &str, shape: &[usize]) -> Result<&mut [f32], EngineError> {
        Ok(bytemuck::cast_slice_mut(self.ensure_state(name, shape)?.bytes_mut()))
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
        self.state_mut(name, shape)?.copy_from_slice(values);
        Ok(())
    }

    /// The name and shape of every state, sorted by name.
    pub fn states(&self) -> impl Iterator<Item = (&str, &[usize])> {
        self.states.iter().map(|(name, state)| (&name[..], &state.shape[..]))
    }

    /// The number of threads that run kernels.
    pub fn threads(&self) -> usize {
        self.cpu.threads()
    }

    /// The instruction set of the kernels.
    pub fn isa(&self) -> Isa {
        self.cpu.isa()
    }

    /// Whether [`Precision::Bf16`] has instructions of its own here. Without them it saves memory
    /// and little time.
    pub fn has_fast_bf16(&self) -> bool {
        self.isa() == Isa::Avx512Bf16
    }

    /// Times the innermost kernel on all threads, with its operands in cache, for a tenth of a
    /// second.
    pub fn measure_peak_gflops(&mut self, precision: Precision) -> f64 {
        self.cpu.measure_peak_gflops(precision)
    }

    fn ensure_state(&mut self, name: &str, shape: &[usize]) -> Result<&mut Buffer, EngineError> {
        use std::collections::btree_map::Entry;
        let state = match self.states.entry(name.into()) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let values = Buffer::zeroed(elements(shape).saturating_mul(size_of::<f32>()))?;
                new.insert(State { shape: shape.into(), values })
            }
        };
        if state.shape != shape {
            let cause = format!("it has the shape {:?}, not {shape:?}", state.shape);
            return Err(EngineError::State { name: name.into(), cause });
        }
        Ok(&mut state.values)
    }

    fn bind(&mut self, plan: &mut Plan) -> Result<(), EngineError> {
        let states = plan.layout.states.iter();
        let states = states
            .map(|(name, ty)| Ok(self.ensure_state(name, &ty.shape)?.address()))
            .collect::<Result<Vec<Address>, EngineError>>()?;
        if self.arena.len() < plan.arena_bytes() {
            // The old arena goes first, so that the two never count together.
            (self.arena, self.generation) = (Buffer::default(), next_generation());
            self.arena = Buffer::zeroed(plan.arena_bytes())?;
        }
        plan.bind(
            &self.cpu,
            Binding { generation: self.generation, arena: self.arena.address(), states },
        );
        Ok(())
    }

    fn feed(&mut self, plan: &Plan, inputs: &[(&str, Input<'_>)]) -> Result<(), EngineError> {
        let refuse = |name: &str, cause: String| EngineError::Input { name: name.into(), cause };
        let wanted = &plan.layout.inputs;
        if let Some((name, _)) =
            inputs.iter().find(|(name, _)| wanted.iter().all(|it| it.name != *name))
        {
            let known: Vec<_> = wanted.iter().map(|input| &input.name).collect();
            return Err(refuse(name, format!("the graph has no such input, only {known:?}")));
        }
        for input in wanted {
            let mut given = inputs.iter().filter(|(name, _)| *name == input.name);
            let checked = match (given.next(), given.next()) {
                (Some((_, values)), None) => values.checked(input),
                (Some(_), Some(_)) => Err("it was given twice".into()),
                (None, _) => Err("it was not given".into()),
            };
            let bytes = checked.map_err(|cause| refuse(&input.name, cause))?;
            self.cpu.copy(bytes, &mut self.arena.bytes_mut()[input.slot.offset..][..bytes.len()]);
        }
        Ok(())
    }
}

fn elements(shape: &[usize]) -> usize {
    shape.iter().fold(1, |product, &size| product.saturating_mul(size))
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Engine with {} states on {} threads of {}",
            self.states.len(),
            self.threads(),
            self.isa()
        )
    }
}
