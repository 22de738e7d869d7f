//! The real device: NVIDIA's driver, NVRTC, cuBLASLt, cuDNN and NCCL, all loaded at run time.

mod choose;
mod context;
mod cublas;
mod cudnn;
mod descriptor;
mod foreign;
mod graph;
pub(crate) mod libraries;
mod nccl;
pub(crate) mod nvrtc;
mod peers;
mod report;
mod status;
mod stream;

use std::panic::RefUnwindSafe;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use cudarc::driver::sys::{CUevent_flags, CUresult};

pub use self::context::GpuReport;
pub use self::foreign::{ForeignCollective, ForeignGpu};
pub use self::report::{CudaReport, LibraryReport, cuda_report};

use self::context::Context;
use self::graph::Recording;
use self::libraries::driver::*;
use self::peers::Peers;
use self::status::{Status, call};
use self::stream::{Event, Stream};
use crate::driver::{Driver, Graph, Place, Queue};
use crate::launch::Addresses;
use crate::{CudaError, Group, Result, Schedule, Target, Tuning};

/// What the graph and the libraries' kernels take as they load.
const RESERVED_BYTES: u64 = 512 << 20;

/// One engine's streams on the GPU.
pub(crate) struct Gpu {
    context: &'static Context,
    /// One for each [`Queue`].
    streams: [Arc<Stream>; 2],
    event: Event,
    tuning: Mutex<Tuning>,
    group: Option<Group>,
    peers: OnceLock<Arc<Peers>>,
}

impl RefUnwindSafe for Gpu {}

impl Gpu {
    pub fn open(tuning: Tuning, group: Option<Group>) -> Result<Self> {
        let context = Context::shared(group.as_ref().map_or(0, |it| it.lock().local_rank()))?;
        context.enter()?;
        Ok(Self {
            context,
            streams: [Stream::new()?, Stream::new()?].map(Arc::new),
            event: Event::new(CUevent_flags::CU_EVENT_DISABLE_TIMING)?,
            tuning: Mutex::new(tuning),
            group,
            peers: OnceLock::new(),
        })
    }

    fn stream(&self, queue: Queue) -> Result<&Arc<Stream>> {
        self.context.enter().map(|()| &self.streams[queue as usize])
    }
}

impl Driver for Gpu {
    fn name(&self) -> &str {
        &self.context.gpu.name
    }

    fn target(&self) -> Target {
        self.context.target()
    }

    fn free_bytes(&self) -> u64 {
        let (mut free, mut all) = (0, 0);
        // SAFETY: this only writes the two sizes. A GPU that fails to answer has nothing free.
        let _ = self
            .context
            .enter()
            .and_then(|()| unsafe { call!(cuMemGetInfo_v2(&mut free, &mut all)) });
        (free as u64).saturating_sub(RESERVED_BYTES)
    }

    fn tuning(&self) -> Tuning {
        self.tuning.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    fn connect(&self) -> Result<()> {
        if let (Some(group), None) = (&self.group, self.peers.get()) {
            let _lock = self.context.lock()?;
            let _ = self.peers.set(Arc::new(Peers::join(group.clone(), self.context)?));
        }
        Ok(())
    }

    fn allocate(&self, place: Place, bytes: usize) -> Result<u64> {
        let (_lock, stream) = (self.context.lock()?, self.stream(Queue::Steps)?);
        let (mut on_device, mut on_host) = (0, std::ptr::null_mut());
        // SAFETY: the memory is new, and has `bytes` bytes.
        unsafe {
            match place {
                Place::Device => {
                    let status = cuMemAlloc_v2(&mut on_device, bytes);
                    if status == CUresult::CUDA_ERROR_OUT_OF_MEMORY {
                        return Err(CudaError::Memory(bytes));
                    } else if let Some(cause) = status.failure() {
                        return Err(CudaError::Call { function: "cuMemAlloc", cause });
                    }
                    call!(cuMemsetD8Async(on_device, 0, bytes, stream.raw()))?;
                    // The other queue may be the first to use it.
                    stream.wait().map(|()| on_device)
                }
                Place::Pinned => {
                    call!(cuMemHostAlloc(&mut on_host, bytes, 0))?;
                    on_host.write_bytes(0, bytes);
                    Ok(on_host as u64)
                }
            }
        }
    }

    unsafe fn free(&self, place: Place, address: u64) {
        let _lock = self.context.lock();
        // After a fault nothing runs any more, and nothing can be freed.
        let _ = [Queue::Steps, Queue::Uploads].map(|queue| self.wait(queue));
        // SAFETY: the address came from the allocator that belongs to `place`, and after the waits
        // no queued work uses it.
        let _ = unsafe {
            match place {
                Place::Device => cuMemFree_v2(address),
                Place::Pinned => cuMemFreeHost(address as *mut _),
            }
        };
    }

    unsafe fn copy(&self, queue: Queue, from: u64, to: u64, bytes: usize) -> Result<()> {
        let stream = self.stream(queue)?.raw();
        // SAFETY: both ranges stay alive, and untouched by the host, until this stream has been
        // waited for. The driver tells from an address whose memory it is.
        if bytes == 0 { Ok(()) } else { unsafe { call!(cuMemcpyAsync(to, from, bytes, stream)) } }
    }

    fn wait(&self, queue: Queue) -> Result<()> {
        let stream = self.stream(queue)?;
        self.peers.get().map_or_else(|| stream.wait(), |peers| peers.wait(stream))
    }

    fn put_first(&self, queue: Queue) -> Result<()> {
        self.stream(queue)?.mark(&self.event)?;
        self.streams[1 - queue as usize].follow(&self.event)
    }

    unsafe fn record(&self, schedule: &Schedule, addresses: Addresses) -> Result<Box<dyn Graph>> {
        let tuning = &mut self.tuning.lock().unwrap_or_else(PoisonError::into_inner);
        self.wait(Queue::Steps)?;
        let (stream, peers) = (self.stream(Queue::Steps)?, self.peers.get().cloned());
        // SAFETY: `addresses` has the schedule's sizes, and after the wait no earlier run uses the
        // arena that this overwrites.
        let recording =
            unsafe { Recording::new(self.context, stream, peers, tuning, schedule, &addresses) };
        Ok(Box::new(recording?))
    }
}
