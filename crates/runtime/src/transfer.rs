//! Runs a plan's transfers on the host's memory.

use std::collections::VecDeque;
use std::ops::Range;
use std::slice;
use std::sync::MutexGuard;

use bytemuck::{cast_slice, cast_slice_mut};
use shardwise_comm::{Bucket, Communicator, Compression, Error, Op, Pending};
use shardwise_cpu::Tensor;
use shardwise_graph::DType;
use shardwise_graph::fused::Fused;
use shardwise_graph::ops::{Piece, ReduceKind, Route, Transfer};

/// Memory for messages, which is kept from run to run.
#[derive(Default)]
pub(crate) struct MessageBuffers {
    outgoing: Vec<u32>,
    incoming: Vec<u32>,
}

/// The transfers of one run. It outlives all that it started.
pub(crate) struct Transfers<'a> {
    world: MutexGuard<'a, Communicator>,
    compression: Compression,
    buffers: &'a mut MessageBuffers,
    /// Each bucket on its way, with its step.
    in_flight: VecDeque<(usize, Pending<Lent>)>,
}

/// A dense tensor that the communicator's thread has to itself until it is waited for.
struct Lent(*mut [f32]);

// SAFETY: only one thread at a time uses the memory, as with a `&mut [f32]`, which is `Send`.
unsafe impl Send for Lent {}

impl AsMut<[f32]> for Lent {
    fn as_mut(&mut self) -> &mut [f32] {
        // SAFETY: no step touches it before the wait, and `Transfers` waits before the run ends.
        unsafe { &mut *self.0 }
    }
}

impl<'a> Transfers<'a> {
    pub fn new(
        world: MutexGuard<'a, Communicator>,
        compression: Compression,
        buffers: &'a mut MessageBuffers,
    ) -> Self {
        Self { world, compression, buffers, in_flight: VecDeque::new() }
    }

    /// Runs the transfer of step `step`, or starts it if it belongs in the background.
    ///
    /// # Safety
    /// Its tensors are alive while `self` is, and placed by the planner. Nothing touches the results
    /// of one in the background before [`wait`](Self::wait) has returned its step.
    pub unsafe fn run(&mut self, step: usize, work: &Fused<Tensor>) -> Result<(), Error> {
        let transfer = work.transfer().expect("the step is a transfer");
        let op = match transfer {
            Transfer::Route(route) => {
                // SAFETY: the step's tensors are alive, and the planner never lets a route's result
                // overlap its operand.
                return unsafe { self.route(route, &work.inputs[0], &work.outputs[0]) };
            }
            Transfer::AllReduce { kind: ReduceKind::Max, .. } => Op::Max,
            _ => Op::Sum,
        };
        let lend = |(from, to): (&Tensor, &Tensor)| {
            let values = std::ptr::slice_from_raw_parts_mut(to.data.0.cast(), to.ty.elements());
            if from.data.0 != to.data.0 {
                let all: Vec<_> = from.ty.shape.iter().map(|&size| 0..size).collect();
                // SAFETY: a result is dense f32, and apart from any operand that it does not replace.
                unsafe { pack(from, &all, cast_slice_mut::<f32, u8>(&mut *values)) };
            }
            Lent(values)
        };
        let mut bucket: Bucket<_> = work.inputs.iter().zip(&work.outputs).map(lend).collect();
        if let Transfer::CompressedSum = transfer {
            (bucket.accumulation, bucket.compression) = (bucket.tensors.pop(), self.compression);
        }
        if transfer.is_background() {
            self.in_flight.push_back((step, self.world.start(bucket.op(op))));
            return Ok(());
        }
        if let [only] = &mut bucket.tensors[..] {
            return self.world.all_reduce(only.as_mut(), op);
        }
        let joined = &mut self.buffers.outgoing;
        joined.clear();
        bucket.tensors.iter_mut().for_each(|it| joined.extend_from_slice(cast_slice(it.as_mut())));
        let mut joined = cast_slice_mut::<_, f32>(joined);
        self.world.all_reduce(joined, op)?;
        for tensor in bucket.tensors.iter_mut().map(Lent::as_mut) {
            tensor.copy_from_slice(joined.split_off_mut(..tensor.len()).expect("they were joined"));
        }
        Ok(())
    }

    /// Waits for the oldest bucket, if that was started by step `up_to` or before, and returns its
    /// step.
    pub fn wait(&mut self, up_to: usize) -> Result<Option<usize>, Error> {
        if self.in_flight.front().is_none_or(|(step, _)| *step > up_to) {
            return Ok(None);
        }
        let (step, pending) = self.in_flight.pop_front().expect("there is one");
        pending.wait().map(|_| Some(step))
    }

    /// Packs a message for each worker, exchanges them, and unpacks those that came.
    ///
    /// # Safety
    /// Both tensors are alive and have the shapes that `route` was made for. `to` is dense, and nothing
    /// else uses it.
    unsafe fn route(&mut self, route: &Route, from: &Tensor, to: &Tensor) -> Result<(), Error> {
        let (rank, size) = (self.world.rank(), self.world.size());
        let MessageBuffers { outgoing, incoming } = self.buffers;
        let mut sent = messages(outgoing, &route.sends, from, size, None);
        let mut unfilled: Vec<_> = sent.iter_mut().map(|message| &mut **message).collect();
        for Piece { worker, ranges, .. } in &route.sends {
            // SAFETY: a route's boxes lie within its operand, which is alive.
            let len = unsafe { pack(from, ranges, unfilled[*worker]) };
            unfilled[*worker] = &mut std::mem::take(&mut unfilled[*worker])[len..];
        }
        let mut received = messages(incoming, &route.receives, to, size, Some(rank));
        let moves = |worker: usize, message: &[u8]| worker != rank && !message.is_empty();
        let sends: Vec<_> =
            sent.iter().map(|it| &**it).enumerate().filter(|it| moves(it.0, it.1)).collect();
        let receives = received.iter_mut().map(|it| &mut **it).enumerate();
        self.world
            .exchange(&sends, &mut receives.filter(|it| moves(it.0, it.1)).collect::<Vec<_>>())?;

        if let Some(value) = route.fill {
            assert_eq!(to.ty.dtype, DType::F32, "only padding and partial results leave gaps");
            // SAFETY: `to` is dense f32, and nothing else uses it.
            unsafe { slice::from_raw_parts_mut(to.data.0.cast(), to.ty.elements()) }.fill(value);
        }
        let mut received: Vec<_> = received.iter().map(|message| &**message).collect();
        received[rank] = sent[rank];
        for Piece { worker, ranges, combine } in &route.receives {
            for_each_run(to, ranges, |start, len| {
                let theirs = received[*worker].split_off(..len).expect("both ends agree");
                // SAFETY: the box lies in the result, which nothing else uses.
                let own = unsafe { slice::from_raw_parts_mut(start, len) };
                let Some(kind) = combine else { return own.copy_from_slice(theirs) };
                let pairs =
                    cast_slice_mut::<_, f32>(own).iter_mut().zip(cast_slice::<_, f32>(theirs));
                match kind {
                    ReduceKind::Sum => pairs.for_each(|(total, next)| *total += next),
                    ReduceKind::Max => pairs
                        .filter(|(most, next)| **next > **most || next.is_nan())
                        .for_each(|(most, next)| *most = *next),
                }
            });
        }
        Ok(())
    }
}

impl Drop for Transfers<'_> {
    fn drop(&mut self) {
        if !self.in_flight.is_empty() {
            // The run has failed, so the other workers may never send their part.
            self.world.canceller().cancel();
        }
        self.in_flight.drain(..).for_each(|(_, pending)| drop(pending.wait()));
    }
}

/// Divides `memory` into a message for each worker's boxes of `tensor`, apart from those of `except`.
fn messages<'a>(
    memory: &'a mut Vec<u32>,
    pieces: &[Piece],
    tensor: &Tensor,
    workers: usize,
    except: Option<usize>,
) -> Vec<&'a mut [u8]> {
    let mut lengths = vec![0; workers];
    for piece in pieces.iter().filter(|piece| Some(piece.worker) != except) {
        lengths[piece.worker] += piece.elements() * tensor.ty.dtype.size();
    }
    memory.resize(memory.len().max(lengths.iter().sum::<usize>().div_ceil(4)), 0);
    let mut rest = cast_slice_mut(memory);
    lengths
        .into_iter()
        .map(|len| rest.split_off_mut(..len).expect("it was resized to fit"))
        .collect()
}

/// Copies a box of `tensor` to the start of `message`, and returns its size in bytes.
///
/// # Safety
/// The tensor is alive, the box lies within it, and `message` is apart from it.
unsafe fn pack(tensor: &Tensor, ranges: &[Range<usize>], message: &mut [u8]) -> usize {
    let mut used = 0;
    for_each_run(tensor, ranges, |start, len| {
        // SAFETY: a run lies within the box, and so within the live tensor.
        message[used..][..len].copy_from_slice(unsafe { slice::from_raw_parts(start, len) });
        used += len;
    });
    used
}

/// Visits the unbroken runs of a box in row-major order, each as its address and its bytes.
fn for_each_run(tensor: &Tensor, ranges: &[Range<usize>], mut visit: impl FnMut(*mut u8, usize)) {
    fn walk(
        start: *mut u8,
        dims: &[(usize, usize)],
        run: usize,
        visit: &mut impl FnMut(*mut u8, usize),
    ) {
        let Some((&(count, stride), inner)) = dims.split_last() else { return visit(start, run) };
        (0..count).for_each(|index| walk(start.wrapping_add(index * stride), inner, run, visit));
    }
    let element = tensor.ty.dtype.size();
    let (mut start, mut stride, mut run, mut dims) = (tensor.data.0, element, element, Vec::new());
    for (from_last, (range, &size)) in ranges.iter().zip(&tensor.ty.shape).rev().enumerate() {
        start = start.wrapping_add(range.start * stride);
        if dims.is_empty() && run == stride {
            run *= range.len();
        } else {
            dims.push((range.len(), stride));
        }
        stride *= if from_last == 0 { tensor.pitch } else { size };
    }
    walk(start, &dims, run, &mut visit);
}
