//! One run of a recorded plan: inputs in, the graph, outputs out.

use std::sync::Arc;

use shardwise_plan::{Plan, Slot};

use crate::driver::{Driver, Graph, Place, Queue};
use crate::launch::{Addresses, Tensor};
use crate::{Allocation, Result, Schedule, Upload};

/// The values of one input.
#[derive(Clone, Copy)]
pub enum Feed<'a> {
    /// They are on the host.
    Host(&'a [u8]),
    /// They were sent ahead.
    Uploaded(&'a Upload),
}

/// A schedule, recorded for one arena and one set of states.
pub struct Replay {
    driver: Arc<dyn Driver>,
    graph: Box<dyn Graph>,
    inputs: Vec<Port>,
    outputs: Vec<Port>,
    _constants: Allocation,
}

/// A tensor that crosses between the host and the GPU.
struct Port {
    address: u64,
    bytes: usize,
    /// An input that is always uploaded never needs this.
    pinned: Option<Allocation>,
}

impl Replay {
    /// # Safety
    /// The arena and the states have the sizes that `schedule` needs, and the arena holds nothing
    /// of value.
    pub(crate) unsafe fn new(
        driver: &Arc<dyn Driver>,
        plan: &Plan,
        schedule: &Schedule,
        arena: u64,
        states: Vec<u64>,
    ) -> Result<Self> {
        let (mut values, mut starts) = (Vec::new(), Vec::new());
        for constant in &plan.constants {
            starts.push(size_of_val(&values[..]) as u64);
            values.extend_from_slice(constant);
            values.resize(values.len().next_multiple_of(shardwise_plan::ALIGNMENT / 4), 0);
        }
        let mut constants = Allocation::new(driver, Place::Device, size_of_val(&values[..]))?;
        constants.write(bytemuck::cast_slice(&values))?;
        starts.iter_mut().for_each(|start| *start += constants.address());

        let addresses = Addresses::new(schedule, arena, states, starts);
        let port = |slot: &Slot| Port {
            address: addresses.of(&Tensor::from(slot).region()),
            bytes: slot.ty.bytes(),
            pinned: None,
        };
        Ok(Self {
            driver: driver.clone(),
            inputs: plan.inputs.iter().map(|input| port(&input.slot)).collect(),
            outputs: plan.outputs.iter().map(|(_, slot)| port(slot)).collect(),
            // SAFETY: the arena and the states have their sizes by this function's contract, and
            // the constants were just laid out from the plan.
            graph: unsafe { driver.record(schedule, addresses) }?,
            _constants: constants,
        })
    }

    /// Starts a run on `feeds`, which are the plan's inputs in order. With `seconds` it runs the
    /// launches one by one, and adds each one's time to its total.
    ///
    /// # Safety
    /// The arena and the states that it was recorded for are alive until the run has been waited
    /// for.
    pub unsafe fn run<'a>(
        &mut self,
        feeds: impl Iterator<Item = Feed<'a>>,
        seconds: Option<&mut [f64]>,
    ) -> Result<()> {
        let driver = &self.driver;
        // The last run may still be using the pinned memory.
        driver.wait(Queue::Steps)?;
        for (port, feed) in self.inputs.iter_mut().zip(feeds) {
            let (address, bytes) = (port.address, port.bytes);
            match feed {
                // SAFETY: the queue was waited for, and is again before either is used or freed.
                Feed::Host(values) => unsafe {
                    let pinned = port.pinned(driver)?;
                    pinned.on_host().copy_from_slice(values);
                    driver.copy(Queue::Steps, pinned.address(), address, bytes)?;
                },
                Feed::Uploaded(upload) => {
                    assert_eq!(upload.bytes(), bytes);
                    // SAFETY: the port lies in the arena, which outlives the run, and has the
                    // upload's size by the assertion.
                    unsafe { upload.deliver(driver, address) }?;
                }
            }
        }
        // SAFETY: the arena and the states outlive the run.
        unsafe { self.launch(seconds) }?;
        let driver = &self.driver;
        for port in &mut self.outputs {
            let pinned = port.pinned(driver)?.address();
            // SAFETY: `output` waits for this copy, and nothing else reads the pinned memory.
            unsafe { driver.copy(Queue::Steps, port.address, pinned, port.bytes) }?;
        }
        Ok(())
    }

    /// Runs to the end on inputs that are in the arena already, and leaves the outputs there.
    ///
    /// # Safety
    /// The arena and the states that it was recorded for are alive, and no other queue uses them.
    pub unsafe fn run_in_place(&mut self, seconds: Option<&mut [f64]>) -> Result<()> {
        // SAFETY: the arena and the states are alive until the wait below is over.
        unsafe { self.launch(seconds) }?;
        self.driver.wait(Queue::Steps)
    }

    /// # Safety
    /// As for [`run`](Self::run).
    unsafe fn launch(&mut self, seconds: Option<&mut [f64]>) -> Result<()> {
        let Some(seconds) = seconds else {
            // SAFETY: the arena and the states outlive the run, and `self` keeps the constants.
            return unsafe { self.graph.start() };
        };
        // SAFETY: the arena, the states and the constants are alive throughout this call, which waits
        // for the launches.
        let times = unsafe { self.graph.time() }?;
        seconds.iter_mut().zip(times).for_each(|(total, time)| *total += time);
        Ok(())
    }

    /// Waits for the last run, and returns the plan's output with this index.
    pub fn output(&self, index: usize) -> Result<&[f32]> {
        self.driver.wait(Queue::Steps)?;
        let pinned = self.outputs[index].pinned.as_ref().expect("a run comes before its outputs");
        let (first, count) = (pinned.address() as *const f32, pinned.bytes() / size_of::<f32>());
        // SAFETY: the copy is done, and the next one needs `self` mutably.
        Ok(unsafe { std::slice::from_raw_parts(first, count) })
    }
}

impl Port {
    fn pinned(&mut self, driver: &Arc<dyn Driver>) -> Result<&mut Allocation> {
        Ok(match &mut self.pinned {
            Some(pinned) => pinned,
            none => none.insert(Allocation::new(driver, Place::Pinned, self.bytes)?),
        })
    }
}
