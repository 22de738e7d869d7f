//! Records a schedule as a CUDA graph.
//!
//! The launches are captured from one stream. Before each, the stream's dependencies are replaced
//! by those that the schedule found, so that the graph keeps only the order that is needed.

use std::collections::HashSet;
use std::ptr::{null, null_mut};
use std::sync::Arc;

use cudarc::driver::sys::{
    CUfunction, CUgraphExec, CUgraphNode, CUresult, CUstreamCaptureMode, CUstreamCaptureStatus,
    CUstreamUpdateCaptureDependencies_flags,
};

use super::choose::Chooser;
use super::context::{Context, Loaded};
use super::cublas::ProductCall;
use super::cudnn::ConvolutionCall;
use super::libraries::driver::*;
use super::peers::{CollectiveCall, Peers};
use super::status::{Owned, call, get};
use super::stream::Stream;
use crate::driver::Graph;
use crate::launch::{Addresses, Launch};
use crate::{Result, Schedule, Tuning};

pub(super) struct Recording {
    context: &'static Context,
    stream: Arc<Stream>,
    /// It is dropped before the calls, which own some of its kernels.
    graph: Option<Owned<CUgraphExec, CUresult>>,
    calls: Vec<Call>,
    /// None if it has no collectives.
    peers: Option<Arc<Peers>>,
    /// What NCCL sends in one run.
    bytes_sent: u64,
}

/// A launch with its addresses and its algorithm.
enum Call {
    Kernel {
        function: CUfunction,
        grid: [u32; 3],
        threads: u32,
        shared_bytes: u32,
        arguments: Vec<u64>,
    },
    Product(Box<ProductCall>),
    Convolution(ConvolutionCall),
    /// The graph may point to it.
    Collective(Box<CollectiveCall>),
}

// SAFETY: a function belongs to the context, and is never unloaded.
unsafe impl Send for Call {}
// SAFETY: a shared call is only read, and the libraries are given it under the context's lock.
unsafe impl Sync for Call {}

impl Recording {
    /// # Safety
    /// As for [`Driver::record`](crate::driver::Driver::record).
    pub unsafe fn new(
        context: &'static Context,
        stream: &Arc<Stream>,
        peers: Option<Arc<Peers>>,
        tuning: &mut Tuning,
        schedule: &Schedule,
        addresses: &Addresses,
    ) -> Result<Self> {
        context.load_kernels(schedule)?;
        let loaded = &mut *context.lock()?;
        let chooser = &mut Chooser { gpu: &context.gpu.name, stream, tuning };
        let (mut products, mut convolutions) = Default::default();
        let is_collective = |launch| matches!(launch, &Launch::Collective(_));
        let all_workers = peers.clone().filter(|_| schedule.is_joint());
        let peers = peers.filter(|_| schedule.launches.iter().any(is_collective));
        let staging = peers.as_ref().map_or(Ok(None), |peers| peers.staging(schedule))?;
        let mut bytes_sent = 0;
        let prepare = |launch: &Launch| {
            Ok(match launch {
                Launch::Kernel(kernel) => Call::Kernel {
                    function: loaded.function(kernel)?,
                    // The driver refuses a size that does not fit.
                    grid: kernel.grid.map(|size| size.try_into().unwrap_or(u32::MAX)),
                    threads: kernel.threads as u32,
                    shared_bytes: kernel.shared_bytes as u32,
                    arguments: addresses.arguments(kernel),
                },
                // SAFETY: the product lies within `addresses`. It writes only to the arena, which
                // holds nothing of value yet.
                Launch::Product(product) => Call::Product(Box::new(unsafe {
                    loaded.cublas.prepare(product, addresses, chooser, &mut products)?
                })),
                // SAFETY: the convolution too lies within `addresses`, and writes only to the
                // arena.
                Launch::Convolution(convolution) => Call::Convolution(unsafe {
                    loaded.cudnn.prepare(convolution, addresses, chooser, &mut convolutions)?
                }),
                Launch::Collective(collective) => {
                    let peers = peers.as_ref().expect("workers connect before they record");
                    let call = peers.prepare(collective, addresses, &staging);
                    bytes_sent += call.bytes_sent();
                    Call::Collective(Box::new(call))
                }
            })
        };
        let calls = schedule.launches.iter().map(prepare).collect::<Result<Vec<_>>>()?;
        stream.wait()?;
        all_workers.map_or(Ok(()), |it| it.meet())?;
        let mut recording =
            Self { context, stream: stream.clone(), calls, graph: None, peers, bytes_sent };
        recording.graph = Some(recording.capture(loaded, &schedule.waits)?);
        Ok(recording)
    }

    /// Waits for its stream, but not for ever if that has collectives.
    fn wait(&self) -> Result<()> {
        self.peers.as_ref().map_or_else(|| self.stream.wait(), |peers| peers.wait(&self.stream))
    }

    fn capture(
        &self,
        loaded: &Loaded,
        waits: &[Vec<usize>],
    ) -> Result<Owned<CUgraphExec, CUresult>> {
        let stream = &*self.stream;
        loaded.cudnn.follow(stream)?;
        let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: `self` keeps the stream alive.
        unsafe { call!(cuStreamBeginCapture_v2(stream.raw(), mode)) }?;
        // A library's call may be several nodes. These are the last ones of each launch.
        let mut ends: Vec<Vec<CUgraphNode>> = Vec::with_capacity(self.calls.len());
        let captured = self.calls.iter().zip(waits).try_for_each(|(launch, waits)| {
            capture_after(stream, waits.iter().flat_map(|&wait| &ends[wait]))?;
            // SAFETY: nothing runs during a capture.
            unsafe { launch.queue(loaded, stream) }?;
            last_captured(stream).map(|nodes| ends.push(nodes))
        });
        let mut graph = null_mut();
        // SAFETY: the graphs are new. A capture is ended after a failure too.
        unsafe {
            let ended = call!(cuStreamEndCapture(stream.raw(), &mut graph))
                .map(|()| Owned::new(graph, cuGraphDestroy));
            let graph = captured.and(ended)?;
            Ok(Owned::new(get!(cuGraphInstantiateWithFlags(graph.raw, 0))?, cuGraphExecDestroy))
        }
    }
}

/// Has what `stream` captures next wait for `nodes`, and for nothing else.
fn capture_after<'a>(stream: &Stream, nodes: impl Iterator<Item = &'a CUgraphNode>) -> Result<()> {
    let replace =
        CUstreamUpdateCaptureDependencies_flags::CU_STREAM_SET_CAPTURE_DEPENDENCIES as u32;
    let mut seen = HashSet::new();
    let mut nodes: Vec<_> = nodes.copied().filter(|&node| seen.insert(node)).collect();
    let first = if nodes.is_empty() { null_mut() } else { nodes.as_mut_ptr() };
    // SAFETY: the nodes are of the graph that the stream is capturing.
    unsafe {
        call!(cuStreamUpdateCaptureDependencies_v2(
            stream.raw(),
            first,
            null(),
            nodes.len(),
            replace
        ))
    }
}

/// The nodes that `stream` would have its next one wait for.
fn last_captured(stream: &Stream) -> Result<Vec<CUgraphNode>> {
    let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
    let (mut nodes, mut edges, mut count) = (null(), null(), 0);
    // SAFETY: the driver's list lasts until the next call on the stream.
    unsafe {
        call!(cuStreamGetCaptureInfo_v3(
            stream.raw(),
            &mut status,
            null_mut(),
            null_mut(),
            &mut nodes,
            &mut edges,
            &mut count
        ))?;
        Ok((0..count).map(|index| *nodes.add(index)).collect())
    }
}

impl Call {
    unsafe fn queue(&self, loaded: &Loaded, stream: &Stream) -> Result<()> {
        // SAFETY: the memory that the call was prepared for outlives the queued work, and so does
        // the boxed collective. A kernel's one parameter is a struct of its arguments, which the
        // driver copies.
        unsafe {
            match self {
                Self::Kernel { function, grid: [x, y, z], threads, shared_bytes, arguments } => {
                    let mut parameters = [arguments.as_ptr().cast_mut().cast()];
                    call!(cuLaunchKernel(
                        *function,
                        *x,
                        *y,
                        *z,
                        *threads,
                        1,
                        1,
                        *shared_bytes,
                        stream.raw(),
                        parameters.as_mut_ptr(),
                        null_mut()
                    ))
                }
                Self::Product(call) => loaded.cublas.queue(call, stream),
                Self::Convolution(call) => loaded.cudnn.queue(call, stream),
                Self::Collective(call) => call.queue(stream),
            }
        }
    }
}

impl Graph for Recording {
    unsafe fn start(&mut self) -> Result<()> {
        self.context.enter()?;
        let graph = self.graph.as_ref().expect("`new` has captured it");
        // SAFETY: the recorded memory outlives the run, and dropping `self` waits before it lets go
        // of the graph and the calls.
        unsafe { call!(cuGraphLaunch(graph.raw, self.stream.raw())) }?;
        self.peers.as_ref().map_or(Ok(()), |peers| peers.follow_run(&self.stream, self.bytes_sent))
    }

    unsafe fn time(&mut self) -> Result<Vec<f64>> {
        let (loaded, stream) = (self.context.lock()?, &self.stream);
        // SAFETY: the recorded memory is alive until the stream has been waited for, and `self`
        // keeps the calls.
        let queue = |index: usize| unsafe { self.calls[index].queue(&loaded, stream) };
        let times = stream.time(self.calls.len(), queue, || self.wait())?;
        self.peers.as_ref().map_or(Ok(()), |peers| peers.follow_run(stream, self.bytes_sent))?;
        Ok(times)
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        // A run may still be using the code of cuDNN's plans. A fault shows at the next wait.
        let _ = self.context.enter().and_then(|()| self.wait());
    }
}
