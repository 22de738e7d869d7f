//! Collectives as nodes of a graph: NCCL's kernels, or else a trip through the host's memory.

use std::ffi::c_void;
use std::ptr::from_ref;
use std::sync::{Arc, OnceLock};

use cudarc::driver::sys::CUresult;
use shardwise_comm::Communicator;

use super::context::Context;
use super::libraries::driver::*;
use super::nccl::Nccl;
use super::status::{Owned, call, get};
use super::stream::Stream;
use crate::launch::{Addresses, Collective, Exchange, Launch, Span};
use crate::{CudaError, Group, Result, Schedule};

/// The way to the other workers.
pub(super) struct Peers {
    group: Group,
    nccl: Option<Nccl>,
    /// The first failure of the host's communicator, which a graph has no way to report.
    failure: OnceLock<CudaError>,
}

/// Pinned memory for one collective at a time.
pub(super) type Staging = Option<Arc<Owned<*mut c_void, CUresult>>>;

pub(super) struct CollectiveCall {
    peers: Arc<Peers>,
    exchange: Exchange,
    spans: Vec<Span>,
    staging: Staging,
}

impl Peers {
    pub fn join(group: Group, context: &Context) -> Result<Self> {
        let nccl =
            group.uses_nccl().then(|| Nccl::join(&mut group.lock(), context.uuid)).transpose()?;
        Ok(Self { group, nccl, failure: OnceLock::new() })
    }

    /// Waits for `stream`, and reports what went wrong in its collectives.
    pub fn wait(&self, stream: &Stream) -> Result<()> {
        self.nccl.as_ref().map_or_else(|| stream.wait(), |nccl| nccl.wait(stream))?;
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// Waits for the other workers, so that their compiling does not count against NCCL's time-out.
    pub fn meet(&self) -> Result<()> {
        Ok(self.group.lock().patiently(Communicator::barrier)?)
    }

    /// What all collectives of `schedule` share.
    pub fn staging(&self, schedule: &Schedule) -> Result<Staging> {
        let sizes = schedule.launches.iter().filter_map(|launch| match launch {
            Launch::Collective(collective) if self.nccl.is_none() => Some(collective.bytes()),
            _ => None,
        });
        // SAFETY: the memory is new, so this is its only owner, and `cuMemFreeHost` is what frees
        // it.
        let allocate = |bytes| unsafe {
            Ok(Arc::new(Owned::new(get!(cuMemHostAlloc(bytes, 0))?, cuMemFreeHost)))
        };
        sizes.max().map(allocate).transpose()
    }

    pub fn prepare(
        self: &Arc<Self>,
        collective: &Collective,
        addresses: &Addresses,
        staging: &Staging,
    ) -> CollectiveCall {
        let (exchange, spans) = (collective.exchange.clone(), addresses.spans(collective));
        CollectiveCall { peers: self.clone(), exchange, spans, staging: staging.clone() }
    }

    /// Follows the start of a run, in which NCCL sends this much. Without NCCL the run calls the
    /// host's communicator, and must be over before the program does.
    pub fn follow_run(&self, stream: &Stream, bytes_sent: u64) -> Result<()> {
        if self.nccl.is_none() {
            return self.wait(stream);
        }
        self.group.lock().count_sent(bytes_sent);
        Ok(())
    }
}

impl CollectiveCall {
    /// What it sends past the host's communicator.
    pub fn bytes_sent(&self) -> u64 {
        self.peers.nccl.as_ref().map_or(0, |nccl| nccl.bytes_sent(&self.exchange, &self.spans))
    }

    /// # Safety
    /// `self` stays where it is, and its memory alive, for as long as the queued work can run.
    pub unsafe fn queue(&self, stream: &Stream) -> Result<()> {
        // SAFETY: the spans and `self`, which the host function is given, outlive the queued work.
        // The staging holds the largest collective, and those run one after the other.
        unsafe {
            if let Some(nccl) = &self.peers.nccl {
                return nccl.queue(&self.exchange, &self.spans, stream.raw());
            }
            let copy = |is_to_host: bool| {
                let mut on_host = self.staged() as u64;
                self.spans.iter().try_for_each(|&Span { address: on_gpu, bytes }| {
                    let (to, from) = if is_to_host { (on_host, on_gpu) } else { (on_gpu, on_host) };
                    on_host += bytes as u64;
                    call!(cuMemcpyAsync(to, from, bytes, stream.raw()))
                })
            };
            copy(true)?;
            let own = from_ref(self).cast_mut().cast();
            call!(cuLaunchHostFunc(stream.raw(), Some(Self::exchange_on_host), own))?;
            copy(false)
        }
    }

    fn staged(&self) -> *mut u32 {
        self.staging.as_ref().expect("there is staging where there is no NCCL").raw.cast()
    }

    /// Runs on a thread of the driver, where no call of CUDA is allowed.
    unsafe extern "C" fn exchange_on_host(own: *mut c_void) {
        // SAFETY: `own` is the call that `queue` passed, which stays in place while its work can
        // run. The stream's copies to and from the staging do not run meanwhile.
        let (own, data) = unsafe {
            let own = &*own.cast::<Self>();
            let bytes: usize = own.spans.iter().map(|span| span.bytes).sum();
            (own, std::slice::from_raw_parts_mut(own.staged(), bytes / size_of::<u32>()))
        };
        let Peers { group, failure, .. } = &*own.peers;
        if failure.get().is_none()
            && let Err(cause) = group.exchange(&own.exchange, &own.spans, data)
        {
            let _ = failure.set(cause);
        }
    }
}
