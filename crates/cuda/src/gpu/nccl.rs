//! Collectives from GPU to GPU.

use std::ffi::c_void;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use shardwise_comm::{Communicator, Op};

use super::libraries::Part;
use super::nccl_library::*;
use super::status::{Status, call, get};
use super::stream::Stream;
use crate::launch::{Exchange, Span};
use crate::{CudaError, Result};

/// One communicator for everything. Two that run side by side can deadlock.
pub(super) struct Nccl {
    comm: Comm,
    rank: usize,
    ranks: usize,
    timeout: Duration,
    /// Why it was aborted.
    failure: OnceLock<CudaError>,
}

// SAFETY: collectives are queued under the context's lock, and the other calls suit any thread.
unsafe impl Send for Nccl {}
// SAFETY: as above.
unsafe impl Sync for Nccl {}

impl Nccl {
    /// Joins the ranks of `world`, for the GPU whose context is current and whose id is `gpu`.
    pub fn join(world: &mut Communicator, gpu: [u8; 16]) -> Result<Self> {
        let (rank, ranks) = (world.rank(), world.size());
        check_apart(&world.all_gather_uneven(&gpu)?)?;
        Part::Nccl.load()?;
        let mut id = UniqueId([0; 128]);
        // SAFETY: the library is loaded, and these only write their first argument.
        let comm = unsafe {
            if rank == 0 {
                id = get!(ncclGetUniqueId())?;
            }
            world.broadcast(&mut id.0, 0)?;
            get!(ncclCommInitRank(ranks as i32, id, rank as i32))?
        };
        Ok(Self { comm, rank, ranks, timeout: world.options().timeout, failure: OnceLock::new() })
    }

    /// # Safety
    /// The spans are alive until `stream` has been waited for.
    pub unsafe fn queue(&self, exchange: &Exchange, spans: &[Span], stream: &Stream) -> Result<()> {
        self.check()?;
        let (comm, stream) = (self.comm, stream.raw());
        let at = |span: &Span| span.address as *mut c_void;
        // SAFETY: the caller's promise. A group is ended after a failure too.
        unsafe {
            let reduce = |op| {
                spans.iter().try_for_each(|span| {
                    call!(ncclAllReduce(
                        at(span),
                        at(span),
                        span.bytes / 4,
                        FLOAT32,
                        op,
                        comm,
                        stream
                    ))
                })
            };
            call!(ncclGroupStart())?;
            let queued = match exchange {
                Exchange::Reduce(Op::Max) => reduce(MAX),
                Exchange::Reduce(_) | Exchange::SparseSum => reduce(SUM),
                Exchange::Gather => {
                    let (all, part) = (at(&spans[0]), spans[0].bytes / self.ranks);
                    call!(ncclAllGather(
                        all.wrapping_byte_add(self.rank * part),
                        all,
                        part,
                        UINT8,
                        comm,
                        stream
                    ))
                }
                Exchange::Messages { to, from } => {
                    let peers = to.iter().chain(from).map(|&peer| peer as i32);
                    peers.zip(spans).enumerate().try_for_each(|(index, (peer, span))| {
                        match index < to.len() {
                            true => {
                                call!(ncclSend(at(span), span.bytes, UINT8, peer, comm, stream))
                            }
                            false => {
                                call!(ncclRecv(at(span), span.bytes, UINT8, peer, comm, stream))
                            }
                        }
                    })
                }
            };
            queued.and(call!(ncclGroupEnd()))
        }
    }

    /// What this rank sends in `exchange`, if NCCL takes a ring.
    pub fn bytes_sent(&self, exchange: &Exchange, spans: &[Span]) -> u64 {
        let sizes = spans.iter().map(|span| span.bytes);
        let round = sizes.clone().sum::<usize>() * (self.ranks - 1) / self.ranks;
        let bytes = match exchange {
            Exchange::Reduce(_) | Exchange::SparseSum => 2 * round,
            Exchange::Gather => round,
            Exchange::Messages { to, .. } => {
                sizes.zip(to).filter(|(_, to)| **to != self.rank).map(|(bytes, _)| bytes).sum()
            }
        };
        bytes as u64
    }

    /// Waits for `stream`. NCCL's kernels would wait for a lost rank for ever, so this watches them.
    pub fn wait(&self, stream: &Stream) -> Result<()> {
        self.wait_unless(stream, &AtomicBool::new(false))
    }

    /// The same, but it aborts once `stop` is set.
    pub fn wait_unless(&self, stream: &Stream, stop: &AtomicBool) -> Result<()> {
        let began = Instant::now();
        while self.check().and_then(|()| stream.is_busy())? {
            let mut outcome = Outcome(0);
            // SAFETY: the communicator has not been aborted.
            unsafe { call!(ncclCommGetAsyncError(self.comm, &mut outcome)) }?;
            let late =
                || format!("a step has taken {:.0?}: a worker hangs, or has died", self.timeout);
            match outcome.failure().or_else(|| (began.elapsed() > self.timeout).then(late)) {
                Some(cause) => self.abort(cause),
                None if stop.load(Ordering::Relaxed) => self.abort("it was stopped".into()),
                None => thread::yield_now(),
            }
        }
        Ok(())
    }

    fn check(&self) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// Ends its kernels at once. The call returns only when the graphs that hold them are gone.
    fn abort(&self, cause: String) {
        if self.failure.set(CudaError::Call { function: "NCCL", cause }).is_ok() {
            let comm = self.comm as usize;
            // SAFETY: nothing uses the communicator after a failure.
            thread::spawn(move || unsafe { ncclCommAbort(comm as Comm) });
        }
    }
}

impl Drop for Nccl {
    fn drop(&mut self) {
        if self.failure.get().is_none() {
            // SAFETY: each graph that uses it holds it, and waits for its work before it goes.
            unsafe { ncclCommDestroy(self.comm) };
        }
    }
}

/// NCCL refuses two ranks on one GPU, in words that say less.
fn check_apart(gpus: &[Vec<u8>]) -> Result<()> {
    let earlier_twin =
        |rank: usize| Some((gpus[..rank].iter().position(|it| *it == gpus[rank])?, rank));
    (0..gpus.len()).find_map(earlier_twin).map_or(Ok(()), |(first, second)| {
        Err(CudaError::Unavailable(format!(
            "workers {first} and {second} have the same GPU, and NCCL needs one for each; start \
             fewer workers, or let them share GPUs with --transport shm"
        )))
    })
}

#[cfg(test)]
mod tests {
    use super::check_apart;

    #[test]
    fn workers_on_one_gpu_are_named() {
        assert!(check_apart(&[vec![7], vec![8], vec![9]]).is_ok());
        let refusal = check_apart(&[vec![7], vec![8], vec![9], vec![8]]).unwrap_err().to_string();
        assert!(refusal.contains("workers 1 and 3") && refusal.contains("--transport shm"));
    }
}
