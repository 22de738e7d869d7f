//! The engine, on memory that Python owns. The package's own Python keeps that alive and to itself.

use std::collections::HashMap;
use std::sync::Mutex;

use pyo3::buffer::PyBuffer;
use pyo3::exceptions::{PyMemoryError, PyValueError};
use pyo3::prelude::*;
use shardwise::Precision;
use shardwise::engine::{self, EngineError, EngineOptions};
use shardwise::team::{self, Parallelism, StrategyChoice};
use shardwise_learner::memory::budget_for_plan;
use shardwise_learner::strategy::Step;
use shardwise_learner::units;
use shardwise_runtime::attached::{self, Port};
use shardwise_runtime::split::Split;

use crate::communicator::{World, lock};
use crate::errors::{of_comm, of_engine, of_graph, of_job};
use crate::graph::{Graph, name_of};
use crate::openmp;
use crate::waiting::interruptibly;

/// Each name's offset in the arena, shape and type.
type Ports = HashMap<String, (usize, Vec<usize>, &'static str)>;

fn precision_named(name: &str) -> PyResult<Precision> {
    match name {
        "f32" => Ok(Precision::F32),
        "bf16" => Ok(Precision::Bf16),
        "f16" => Ok(Precision::F16),
        _ => Err(PyValueError::new_err(format!("there is no precision `{name}`"))),
    }
}

/// The ranks that train one model.
#[pyclass(frozen, module = "shardwise._native")]
pub struct Team(team::Team);

#[pymethods]
impl Team {
    /// Takes over `world`. All of its ranks call this.
    #[new]
    fn new(py: Python<'_>, world: &World) -> PyResult<Self> {
        let world = world.take()?;
        interruptibly(py, move || team::Team::new(world))?.map(Self).map_err(of_comm)
    }

    #[getter]
    fn rank(&self) -> usize {
        self.0.rank()
    }

    #[getter]
    fn size(&self) -> usize {
        self.0.size()
    }

    #[getter]
    fn threads(&self) -> Option<usize> {
        self.0.threads()
    }

    #[getter]
    fn bytes_sent(&self) -> u64 {
        self.0.counters().bytes_sent
    }

    /// Every rank's `part`.
    fn gather(&self, py: Python<'_>, part: &[u8]) -> PyResult<Vec<Vec<u8>>> {
        py.detach(|| self.0.gather(part)).map_err(of_comm)
    }

    /// Replaces `bytes` by those of the rank `root`.
    fn broadcast(&self, py: Python<'_>, bytes: PyBuffer<u8>, root: usize) -> PyResult<()> {
        let mut values = bytes.to_vec(py)?;
        py.detach(|| self.0.broadcast_from(root, &mut values)).map_err(of_comm)?;
        bytes.copy_from_slice(py, &values)
    }
}

/// How a step's layers are split. It prints as a strategy file.
#[pyclass(frozen, module = "shardwise._native")]
pub struct Strategy(team::Strategy);

#[pymethods]
impl Strategy {
    fn __str__(&self) -> String {
        self.0.to_string()
    }
}

#[pyclass(frozen, module = "shardwise._native")]
pub struct Engine {
    engine: Mutex<engine::Engine>,
    options: EngineOptions,
}

#[pymethods]
impl Engine {
    /// `openmp` is the address of `GOMP_parallel`, whose threads then do the work.
    #[new]
    fn new(
        device: &str,
        threads: usize,
        team: Option<&Team>,
        openmp: Option<usize>,
    ) -> PyResult<Self> {
        let mut options = EngineOptions::default();
        options.device = device.parse().map_err(PyValueError::new_err)?;
        (options.threads, options.passes.inputs_in_place) = (Some(threads), true);
        options.team = team.map(|it| it.0.clone()).unwrap_or_default();
        // SAFETY: the package has found that function in PyTorch's library, which is never unloaded.
        options.lender = openmp.map(|address| unsafe { openmp::lender(address) });
        Ok(Self {
            engine: Mutex::new(engine::Engine::new(options.clone()).map_err(of_engine)?),
            options,
        })
    }

    /// One plan, or two with a pause before the input `late`. One plan keeps its states and arena within `memory`.
    #[pyo3(signature = (graph, precision, late, memory = None))]
    fn compile(
        &self,
        graph: &Graph,
        precision: &str,
        late: Option<&str>,
        memory: Option<u64>,
    ) -> PyResult<Vec<Plan>> {
        let precision = precision_named(precision)?;
        let plans = match late {
            None => Ok(vec![self.fitted(graph, memory, |it| it.compile(&graph.graph, precision))?]),
            Some(late) => {
                lock(&self.engine).compile_with_pause(&graph.graph, precision, late).map(Vec::from)
            }
        };
        Ok(plans.map_err(of_engine)?.into_iter().map(|plan| Plan(Mutex::new(plan))).collect())
    }

    /// The strategy for a step on so many samples. `choice` is `data`, `auto` or a file. All ranks call this.
    fn choose(
        &self,
        graph: &Graph,
        precision: &str,
        batch: (usize, Vec<String>),
        choice: &str,
        compression: &str,
        memory: Option<u64>,
    ) -> PyResult<Strategy> {
        let (samples, per_sample) = batch;
        let program = graph.graph.finish().map_err(of_graph)?;
        let mut parallelism = Parallelism::new(&[], choice.parse()?);
        (parallelism.per_sample, parallelism.compression) =
            (per_sample, compression.parse().map_err(of_comm)?);
        let (precision, allowed) =
            (precision_named(precision)?, state_bytes(graph) + self.room(graph, memory));
        let (engine, options) = (&*lock(&self.engine), &self.options);
        let step = Step {
            program,
            samples,
            keeps_states_whole: true,
            memory: allowed,
            parallelism: &parallelism,
            precision,
            engine,
            options,
        };
        let (chosen, _) = step.choose().map_err(of_job)?;
        if chosen.shard != team::Shard::Nothing {
            return Err(PyValueError::new_err(
                "the strategy has `shard`, but PyTorch's tensors stay whole",
            ));
        }
        let is_final = memory.is_none() || parallelism.strategy == StrategyChoice::Auto;
        Ok(Strategy(if is_final { chosen } else { step.fit(chosen).map_err(of_job)? }))
    }

    /// This rank's part of a step, where the ranks have these `shares` of the samples.
    fn compile_split(
        &self,
        graph: &Graph,
        precision: &str,
        batch: (Vec<usize>, Vec<String>),
        strategy: &Strategy,
        compression: &str,
        memory: Option<u64>,
    ) -> PyResult<Plan> {
        let (shares, by_sample) = batch;
        let mut split = Split {
            shares,
            by_sample,
            strategy: strategy.0.clone(),
            keeps_states_whole: true,
            ..Split::default()
        };
        let (precision, compression) =
            (precision_named(precision)?, compression.parse().map_err(of_comm)?);
        let compile = |it: &engine::Engine| {
            it.compile_split(&graph.graph, precision, &mut split, compression)
        };
        Ok(Plan(Mutex::new(self.fitted(graph, memory, compile)?)))
    }

    fn attach(
        &self,
        py: Python<'_>,
        plan: Py<Plan>,
        arena: u64,
        states: Vec<u64>,
    ) -> PyResult<Attached> {
        // SAFETY: the package passes an arena of the plan's size that is not in use, and tensors of the states'
        // types that are dense and aligned.
        let attached = py
            .detach(|| unsafe { lock(&self.engine).attach(&lock(&plan.get().0), arena, &states) });
        Ok(Attached { attached: Mutex::new(attached.map_err(of_engine)?), plan })
    }

    fn run(&self, py: Python<'_>, attached: &Attached) -> PyResult<()> {
        let Attached { attached, plan } = attached;
        // SAFETY: the package runs what this engine has attached, while it holds the arena and the tensors. It
        // refuses tensors that overlap one which is written.
        py.detach(|| unsafe {
            lock(&self.engine).run_attached(&mut lock(&plan.get().0), &mut lock(attached))
        })
        .map_err(of_engine)
    }
}

impl Engine {
    /// What a plan may work in: the `memory` that the states leave, or else what is free, as they exist already.
    fn room(&self, graph: &Graph, memory: Option<u64>) -> u64 {
        let free = || budget_for_plan(&lock(&self.engine), self.options.team.on_machine());
        memory.map_or_else(free, |bytes| bytes.saturating_sub(state_bytes(graph)))
    }

    /// Compiles `graph`, and again with some of it recomputed if that is too large.
    fn fitted(
        &self,
        graph: &Graph,
        memory: Option<u64>,
        mut compile: impl FnMut(&engine::Engine) -> Result<engine::Plan, EngineError>,
    ) -> PyResult<engine::Plan> {
        let (room, mut engine) = (self.room(graph, memory), lock(&self.engine));
        let plan = compile(&engine).and_then(|plan| engine.fit(plan, room, compile));
        let plan = plan.map_err(of_engine)?;
        let Some(memory) = memory.filter(|_| plan.working_bytes() as u64 > room) else {
            return Ok(plan);
        };
        let [needed, memory] =
            [state_bytes(graph) + plan.working_bytes() as u64, memory].map(units::bytes);
        Err(PyMemoryError::new_err(format!(
            "the step needs {needed}, and no way of saving fits it in {memory}; take a smaller batch"
        )))
    }
}

fn state_bytes(graph: &Graph) -> u64 {
    graph.graph.inspect(|program| program.states().map(|(_, ty)| ty.bytes() as u64).sum())
}

#[pyclass(frozen, module = "shardwise._native")]
pub struct Plan(Mutex<engine::Plan>);

fn ports<'a>(all: impl Iterator<Item = Port<'a>>) -> Ports {
    all.map(|Port { name, ty, offset }| {
        (name.into(), (offset, ty.shape.clone(), name_of(ty.dtype)))
    })
    .collect()
}

#[pymethods]
impl Plan {
    #[getter]
    fn arena_bytes(&self) -> usize {
        lock(&self.0).arena_bytes()
    }

    #[getter]
    fn inputs(&self) -> Ports {
        ports(lock(&self.0).input_ports())
    }

    #[getter]
    fn outputs(&self) -> Ports {
        ports(lock(&self.0).output_ports())
    }

    #[getter]
    fn states(&self) -> Vec<(String, Vec<usize>)> {
        lock(&self.0).states().map(|(name, shape)| (name.into(), shape.into())).collect()
    }

    /// The layer, the index and the limit of the first index that `report` says was out of range.
    fn bad_index(&self, report: Vec<f32>) -> Option<(String, i32, usize)> {
        match lock(&self.0).check_indices(&report) {
            Err(EngineError::Index { layer, index, limit, .. }) => Some((layer, index, limit)),
            _ => None,
        }
    }

    fn start_profile(&self) {
        lock(&self.0).start_profile();
    }

    /// Stops timing, and gives each unit of work: its layer, whether it is backward, what it does, its shape, its
    /// operations and its seconds.
    fn stop_profile(&self) -> Vec<(String, bool, String, Vec<usize>, u64, f64)> {
        let mut plan = lock(&self.0);
        let units = plan.profile().into_iter();
        plan.stop_profile();
        units
            .map(|it| (it.layer, it.backward, it.description, it.shape, it.flops, it.seconds))
            .collect()
    }
}

/// A plan for one arena and one set of states.
#[pyclass(frozen, module = "shardwise._native")]
pub struct Attached {
    attached: Mutex<attached::Attached>,
    plan: Py<Plan>,
}
