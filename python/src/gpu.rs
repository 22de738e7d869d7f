//! NCCL on the memory of CUDA tensors.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use pyo3::prelude::*;
use shardwise::comm::Canceller;
use shardwise_cuda::{ForeignCollective, ForeignGpu};

use crate::communicator::{World, lock};
use crate::errors::of_gpu;
use crate::waiting::interruptibly;

/// One rank's GPU. Its collectives take addresses, whose memory the caller keeps for its stream.
#[pyclass(frozen, module = "shardwise._native")]
pub struct Gpu {
    gpu: Arc<Mutex<ForeignGpu>>,
    canceller: Canceller,
    #[pyo3(get)]
    stream: usize,
}

#[pymethods]
impl Gpu {
    #[new]
    fn new(py: Python<'_>, world: &World, ordinal: u16) -> PyResult<Self> {
        let gpu =
            world.blocking(py, move |world| ForeignGpu::join(world, ordinal).map_err(of_gpu))?;
        Ok(Self {
            stream: gpu.stream(),
            gpu: Arc::new(Mutex::new(gpu)),
            canceller: world.canceller.clone(),
        })
    }

    fn sum(&self, py: Python<'_>, address: u64, bytes: usize) -> PyResult<()> {
        self.queue(py, ForeignCollective::Sum, address, bytes)
    }

    fn gather(&self, py: Python<'_>, address: u64, bytes: usize) -> PyResult<()> {
        self.queue(py, ForeignCollective::Gather, address, bytes)
    }

    fn transpose(&self, py: Python<'_>, address: u64, bytes: usize, result: u64) -> PyResult<()> {
        self.queue(py, ForeignCollective::Transpose(result), address, bytes)
    }

    fn wait(&self, py: Python<'_>) -> PyResult<()> {
        let (gpu, stop) = (self.gpu.clone(), Arc::new(AtomicBool::new(false)));
        let stopped = stop.clone();
        let waited = interruptibly(py, move || lock(&gpu).wait(&stopped)).inspect_err(|_| {
            stop.store(true, Ordering::Relaxed);
            self.canceller.cancel();
        });
        waited?.map_err(of_gpu)
    }
}

impl Gpu {
    fn queue(
        &self,
        py: Python<'_>,
        collective: ForeignCollective,
        address: u64,
        bytes: usize,
    ) -> PyResult<()> {
        // SAFETY: the package's own Python passes tensors of this GPU, and uses them on this stream.
        py.detach(|| unsafe { lock(&self.gpu).queue(collective, address, bytes) }).map_err(of_gpu)
    }
}
