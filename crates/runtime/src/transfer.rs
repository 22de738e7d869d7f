//! Runs a plan's transfers on the host's memory.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytemuck::cast_slice_mut;
use shardwise_comm::{Bucket, Communicator, Compression, Error, Op, Pending};
use shardwise_cpu::Tensor;
use shardwise_graph::fused::Fused;
use shardwise_graph::ops::{ReduceKind, Route, Transfer};

use crate::route::{Messages, Staging, pack};

/// Memory for messages, which is kept from run to run.
#[derive(Default)]
pub(crate) struct MessageBuffers {
    joined: Vec<f32>,
    routes: Staging,
    background: Arc<Mutex<Staging>>,
}

/// The transfers of one run. It outlives all that it started.
pub(crate) struct Transfers<'a> {
    world: MutexGuard<'a, Communicator>,
    compression: Compression,
    buffers: &'a mut MessageBuffers,
    /// Each bucket or route on its way, with its step.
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
    /// of one in the background, or writes a route's operand, before [`wait`](Self::wait) has returned its step.
    pub unsafe fn run(&mut self, step: usize, work: &Fused<Tensor>) -> Result<(), Error> {
        let transfer = work.transfer().expect("the step is a transfer");
        let op = match transfer {
            // SAFETY: that function has the contract of this one.
            Transfer::Route(route) => return unsafe { self.route(step, route, work) },
            Transfer::AllReduce { kind: ReduceKind::Max, .. } => Op::Max,
            _ => Op::Sum,
        };
        let lend = |(from, to): (&Tensor, &Tensor)| {
            let values = std::ptr::slice_from_raw_parts_mut(to.data.0.cast(), to.ty.elements());
            if from.data.0 != to.data.0 {
                // SAFETY: a result is dense f32, and apart from any operand that it does not replace.
                unsafe { pack(from, cast_slice_mut::<f32, u8>(&mut *values)) };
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
        let joined = &mut self.buffers.joined;
        joined.clear();
        bucket.tensors.iter_mut().for_each(|it| joined.extend_from_slice(it.as_mut()));
        let mut joined = &mut joined[..];
        self.world.all_reduce(joined, op)?;
        for tensor in bucket.tensors.iter_mut().map(Lent::as_mut) {
            tensor.copy_from_slice(joined.split_off_mut(..tensor.len()).expect("they were joined"));
        }
        Ok(())
    }

    /// Waits for the oldest transfer, if that was started by step `up_to` or before, and returns its
    /// step.
    pub fn wait(&mut self, up_to: usize) -> Result<Option<usize>, Error> {
        if self.in_flight.front().is_none_or(|(step, _)| *step > up_to) {
            return Ok(None);
        }
        let (step, pending) = self.in_flight.pop_front().expect("there is one");
        pending.wait().map(|_| Some(step))
    }

    /// # Safety
    /// As for [`run`](Self::run).
    unsafe fn route(
        &mut self,
        step: usize,
        route: &Route,
        work: &Fused<Tensor>,
    ) -> Result<(), Error> {
        let messages = Messages::new(route, &work.inputs[0], &work.outputs[0], self.world.size());
        if !route.background {
            // SAFETY: the step's tensors are alive, and the planner lets the operand overlap only its own box of the result.
            return self
                .world
                .run_exchanges(|link| unsafe { messages.run(link, &mut self.buffers.routes) });
        }
        let staging = Arc::clone(&self.buffers.background);
        let pending = self.world.start_exchanges(move |link| {
            let mut staging = staging.lock().unwrap_or_else(PoisonError::into_inner);
            // SAFETY: as above, and no step writes the operand or touches the result before the wait.
            unsafe { messages.run(link, &mut staging) }
        });
        self.in_flight.push_back((step, pending));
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
