//! A device that stands in for a GPU in tests. It runs the kernels' own sources, compiled for the
//! host, and each library call's descriptors through plain loops.

mod captures;
mod compile;
mod reference;

use std::collections::HashMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use memmap2::MmapMut;

use self::captures::{Action, check_even};
use self::compile::Entry;
use crate::driver::{Driver, Graph, Place, Queue};
use crate::launch::{Addresses, Launch};
use crate::{CudaError, Group, Result, Schedule, Target, Tuning};

/// Its queues do their work at once.
pub(crate) struct StandIn {
    memory: Mutex<HashMap<u64, MmapMut>>,
    group: Option<Group>,
    /// The joint schedules that it has recorded.
    captures: AtomicU64,
}

impl StandIn {
    pub fn new(group: Option<Group>) -> Self {
        Self { memory: Mutex::default(), group, captures: 0.into() }
    }
}

impl Driver for StandIn {
    fn name(&self) -> &str {
        "the host"
    }

    /// Hopper runs every kind of kernel. With few multiprocessors, small tensors take a block's loop
    /// more than once.
    fn target(&self) -> Target {
        Target::alone(90, 1)
    }

    /// That of a small GPU.
    fn free_bytes(&self) -> u64 {
        let memory = self.memory.lock().expect("no holder panics");
        (4u64 << 30).saturating_sub(memory.values().map(|pages| pages.len() as u64).sum())
    }

    fn tuning(&self) -> Tuning {
        Tuning::new()
    }

    fn connect(&self) -> Result<()> {
        Ok(())
    }

    fn allocate(&self, _: Place, bytes: usize) -> Result<u64> {
        let mut pages = MmapMut::map_anon(bytes).map_err(|_| CudaError::Memory(bytes))?;
        let address = pages.as_mut_ptr() as u64;
        self.memory.lock().expect("no holder panics").insert(address, pages);
        Ok(address)
    }

    unsafe fn free(&self, _: Place, address: u64) {
        self.memory.lock().expect("no holder panics").remove(&address);
    }

    unsafe fn copy(&self, _: Queue, from: u64, to: u64, bytes: usize) -> Result<()> {
        // SAFETY: the stand-in's memory is all the host's, and nothing else uses either range
        // before this returns.
        unsafe { (to as *mut u8).copy_from(from as *const u8, bytes) };
        Ok(())
    }

    fn wait(&self, _: Queue) -> Result<()> {
        Ok(())
    }

    fn put_first(&self, _: Queue) -> Result<()> {
        Ok(())
    }

    unsafe fn record(&self, schedule: &Schedule, addresses: Addresses) -> Result<Box<dyn Graph>> {
        let orders = [(0..schedule.launches.len()).collect(), latest_first(&schedule.waits)];
        let (launches, entries) = (schedule.launches.clone(), compile::entries(schedule)?);
        let capture = schedule.is_joint().then(|| self.captures.fetch_add(1, Ordering::Relaxed));
        let group = self.group.clone();
        let recording = Recording { launches, entries, addresses, orders, group, capture };
        recording.meet(Action::Capture)?;
        Ok(Box::new(recording))
    }
}

struct Recording {
    launches: Vec<Launch>,
    /// One for each launch that is a kernel.
    entries: Vec<Option<Entry>>,
    addresses: Addresses,
    /// Runs take these in turns, so a missing wait changes a result.
    orders: [Vec<usize>; 2],
    group: Option<Group>,
    /// Its number among the joint ones.
    capture: Option<u64>,
}

/// The order that strays furthest from the schedule's: of the launches that are ready, the last.
fn latest_first(waits: &[Vec<usize>]) -> Vec<usize> {
    let mut followers = vec![Vec::new(); waits.len()];
    for (launch, waits) in waits.iter().enumerate() {
        waits.iter().for_each(|&wait| followers[wait].push(launch));
    }
    let mut missing: Vec<_> = waits.iter().map(Vec::len).collect();
    let mut ready: std::collections::BinaryHeap<_> =
        (0..waits.len()).filter(|&it| missing[it] == 0).collect();
    let next = || {
        let launch = ready.pop()?;
        for &follower in &followers[launch] {
            missing[follower] -= 1;
            ready.extend((missing[follower] == 0).then_some(follower));
        }
        Some(launch)
    };
    std::iter::from_fn(next).collect()
}

impl Recording {
    fn meet(&self, action: Action) -> Result<()> {
        let joint = self.group.as_ref().zip(self.capture);
        joint.map_or(Ok(()), |(group, capture)| check_even(group, action, capture))
    }

    unsafe fn run(&self, index: usize) -> Result<()> {
        // SAFETY: the memory at `addresses` is alive during a run, and the lowering keeps each
        // launch's regions within it. `KERNEL` asserts that the arguments fill the kernel's struct.
        unsafe {
            match &self.launches[index] {
                Launch::Product(product) => reference::multiply(product, &self.addresses),
                Launch::Convolution(convolution) => {
                    reference::convolve(convolution, &self.addresses)
                }
                Launch::Collective(collective) => {
                    let group = self.group.as_ref().expect("a collective has a group");
                    reference::exchange(collective, group, &self.addresses)?
                }
                Launch::Kernel(kernel) => {
                    let entry = self.entries[index].expect("every kernel is compiled");
                    let ([x, y, z], arguments) =
                        (kernel.grid.map(|it| it as u32), self.addresses.arguments(kernel));
                    let status = entry(
                        arguments.as_ptr(),
                        x,
                        y,
                        z,
                        kernel.threads as u32,
                        kernel.shared_bytes as u32,
                    );
                    if status != 0 {
                        let cause = format!("status {status} from {}", kernel.instance.ty);
                        return Err(CudaError::Call { function: "a kernel on the host", cause });
                    }
                }
            }
        }
        Ok(())
    }
}

impl Graph for Recording {
    unsafe fn start(&mut self) -> Result<()> {
        self.meet(Action::Launch)?;
        self.orders.rotate_left(1);
        // SAFETY: the recorded memory is alive during a run, and the launches run one at a time.
        self.orders[1].iter().try_for_each(|&index| unsafe { self.run(index) })
    }

    unsafe fn time(&mut self) -> Result<Vec<f64>> {
        self.meet(Action::Time)?;
        let timed = |index| {
            let start = Instant::now();
            // SAFETY: the recorded memory is alive during a run, and the launches run one at a
            // time.
            unsafe { self.run(index) }.map(|()| start.elapsed().as_secs_f64())
        };
        (0..self.launches.len()).map(timed).collect()
    }
}
