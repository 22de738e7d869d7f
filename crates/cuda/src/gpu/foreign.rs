//! NCCL on memory that another library, such as PyTorch, has allocated.

use std::mem::ManuallyDrop;
use std::sync::atomic::AtomicBool;

use cudarc::driver::sys::CUcontext;
use shardwise_comm::{Communicator, Op};

use super::context::gpus;
use super::libraries::driver::*;
use super::nccl::Nccl;
use super::status::{call, get};
use super::stream::Stream;
use crate::Result;
use crate::launch::{Exchange, Span};

/// A collective on bytes at an address of the GPU.
#[derive(Clone, Copy, Debug)]
pub enum ForeignCollective {
    /// Sums f32 values in place.
    Sum,
    /// Fills each equal part from its rank.
    Gather,
    /// Sends each equal part to its rank, and puts those that come at this address.
    Transpose(u64),
}

/// One rank's GPU. It loads nothing but the driver and NCCL.
pub struct ForeignGpu {
    nccl: Nccl,
    context: CUcontext,
    /// Never destroyed, as the other library's allocator remembers it.
    stream: ManuallyDrop<Stream>,
    ranks: usize,
}

// SAFETY: every call first makes the context current, and queueing takes `&mut self`.
unsafe impl Send for ForeignGpu {}

impl ForeignGpu {
    /// All ranks of `world` call this, each with the number of its visible GPU.
    pub fn join(world: &mut Communicator, ordinal: u16) -> Result<Self> {
        gpus()?;
        // SAFETY: the driver has started. The primary context is the one that PyTorch uses too.
        let (context, uuid) = unsafe {
            let device = get!(cuDeviceGet(ordinal.into()))?;
            let context = get!(cuDevicePrimaryCtxRetain(device))?;
            call!(cuCtxSetCurrent(context))?;
            (context, get!(cuDeviceGetUuid_v2(device))?)
        };
        let nccl = Nccl::join(world, bytemuck::cast(uuid.bytes))?;
        Ok(Self { nccl, context, stream: ManuallyDrop::new(Stream::new()?), ranks: world.size() })
    }

    /// The `CUstream` that collectives are queued on.
    pub fn stream(&self) -> usize {
        self.stream.raw() as usize
    }

    /// # Safety
    /// `address`, and the result of a transpose, each have `bytes` bytes on this GPU. They stay
    /// alive, and nothing off the stream touches them, until [`wait`](Self::wait).
    pub unsafe fn queue(
        &mut self,
        collective: ForeignCollective,
        address: u64,
        bytes: usize,
    ) -> Result<()> {
        let (whole, part) = (vec![Span { address, bytes }], bytes / self.ranks);
        let parts = |start: u64| {
            (0..self.ranks)
                .map(move |rank| Span { address: start + (rank * part) as u64, bytes: part })
        };
        let (exchange, spans) = match collective {
            ForeignCollective::Sum => (Exchange::Reduce(Op::Sum), whole),
            ForeignCollective::Gather => (Exchange::Gather, whole),
            ForeignCollective::Transpose(result) => {
                let all: Vec<_> = (0..self.ranks).collect();
                (
                    Exchange::Messages { to: all.clone(), from: all },
                    parts(address).chain(parts(result)).collect(),
                )
            }
        };
        self.enter()?;
        // SAFETY: the spans divide memory of this GPU that only this stream uses until `wait`, and
        // the GPU's context is current.
        unsafe { self.nccl.queue(&exchange, &spans, self.stream.raw()) }
    }

    /// Waits for all that is on the stream, for the communicator's time-out, or for `stop`.
    pub fn wait(&self, stop: &AtomicBool) -> Result<()> {
        self.enter().and_then(|()| self.nccl.wait_unless(&self.stream, stop))
    }

    fn enter(&self) -> Result<()> {
        // SAFETY: the context is never released.
        unsafe { call!(cuCtxSetCurrent(self.context)) }
    }
}

impl Drop for ForeignGpu {
    /// Aborts what is outstanding, as destroying the communicator would wait for it without end.
    fn drop(&mut self) {
        let _ = self.wait(&AtomicBool::new(true));
    }
}
