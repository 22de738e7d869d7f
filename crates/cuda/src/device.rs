use std::collections::BTreeMap;
use std::sync::Arc;

use shardwise_graph::Precision;
use shardwise_plan::Plan;

use crate::driver::{Driver, Place};
use crate::gpu::Gpu;
use crate::launch::Addresses;
use crate::stand_in::StandIn;
use crate::{Allocation, Group, Replay, Result, Schedule, State, Target, Upload};

/// The choices that were made by timing: for each call of a library, on one kind of GPU and one
/// version of the library, the rank of the fastest algorithm among those that it proposes.
pub type Tuning = BTreeMap<String, usize>;

/// One GPU as a device.
pub struct Cuda {
    pub(crate) driver: Arc<dyn Driver>,
    target: Target,
}

impl Cuda {
    /// Loads the driver and the libraries, and opens the first visible GPU. The workers of a `group`
    /// take their machine's GPUs in turn.
    pub fn open(tuning: Tuning, group: Option<Group>) -> Result<Self> {
        Ok(Self::new(Arc::new(Gpu::open(tuning, group.clone())?), group))
    }

    /// A device that compiles the kernels for the host, and runs library calls through plain loops.
    pub fn stand_in(group: Option<Group>) -> Self {
        Self::new(Arc::new(StandIn::new(group.clone())), group)
    }

    fn new(driver: Arc<dyn Driver>, group: Option<Group>) -> Self {
        let mut target = driver.target();
        if let Some(world) = group.as_ref().map(Group::lock) {
            (target.rank, target.ranks) = (world.rank(), world.size());
        }
        Self { driver, target }
    }

    /// Opens the way to the other workers, which all call this before they record a transfer.
    pub fn connect(&self) -> Result<()> {
        self.driver.connect()
    }

    /// The GPU's name.
    pub fn name(&self) -> &str {
        self.driver.name()
    }

    /// What its schedules are made for.
    pub fn target(&self) -> Target {
        self.target
    }

    /// The memory that plans can still take.
    pub fn free_bytes(&self) -> u64 {
        self.driver.free_bytes()
    }

    /// The choices that it was opened with, and those made since.
    pub fn tuning(&self) -> Tuning {
        self.driver.tuning()
    }

    /// Memory for an arena.
    pub fn allocate(&self, bytes: usize) -> Result<Allocation> {
        Allocation::new(&self.driver, Place::Device, bytes)
    }

    /// A state of zeros.
    pub fn state(&self, bytes: usize) -> Result<State> {
        self.allocate(bytes).map(State::new)
    }

    /// An empty upload, which copies with up to `threads` threads.
    pub fn upload(&self, threads: usize) -> Upload {
        Upload::new(self.driver.clone(), threads)
    }

    /// Records `schedule`, which was made from `plan`, for this memory.
    ///
    /// # Safety
    /// `arena` is the address of as many bytes as the schedule needs, which hold nothing of value.
    /// `states` are those of the plan's states, each with its type's size.
    pub unsafe fn record(
        &self,
        plan: &Plan,
        schedule: &Schedule,
        arena: u64,
        states: Vec<u64>,
    ) -> Result<Replay> {
        // SAFETY: the arena and the states have their sizes by this function's contract.
        unsafe { Replay::new(&self.driver, plan, schedule, arena, states) }
    }

    /// The rate of one large product of random matrices.
    pub fn measure_peak_gflops(&self, precision: Precision) -> Result<f64> {
        let (schedule, flops) = Schedule::large_product(precision, self.target());
        let arena = self.allocate(schedule.arena_bytes())?;
        let addresses = Addresses::new(&schedule, arena.address(), Vec::new(), Vec::new());
        // SAFETY: the schedule uses only the arena, which outlives the graph.
        let mut graph = unsafe { self.driver.record(&schedule, addresses) }?;
        let mut fastest = f64::INFINITY;
        for _ in 0..5 {
            // SAFETY: the graph uses only the arena, which is dropped after it.
            fastest = fastest.min(unsafe { graph.time() }?.pop().unwrap_or(f64::NAN));
        }
        Ok(flops / fastest / 1e9)
    }
}
