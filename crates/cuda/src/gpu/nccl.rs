//! Collectives from GPU to GPU.

use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{OnceLock, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use cudarc::driver::sys::CUstream;
use shardwise_comm::{Communicator, Op};

use super::libraries::Part;
use super::libraries::nccl::*;
use super::status::{Status, call, get};
use super::stream::Stream;
use crate::launch::{Exchange, Span};
use crate::{CudaError, Result};

/// How long a worker waits for the others to leave too, before it leaves alone.
const LEAVING: Duration = Duration::from_secs(10);
/// This version's non-blocking calls hang at random, so its communicator blocks, as PyTorch's does.
const BLOCKING_VERSION: [usize; 2] = [2, 26];

/// One communicator for everything. Two that run side by side can deadlock.
///
/// Its calls return at once and are then polled, so that none waits for a lost worker for ever.
pub(super) struct Nccl {
    comm: Comm,
    rank: usize,
    ranks: usize,
    timeout: Duration,
    is_blocking: bool,
    /// Why it was aborted.
    failure: OnceLock<CudaError>,
}

// SAFETY: collectives are queued under the context's lock, and the other calls suit any thread.
unsafe impl Send for Nccl {}
// SAFETY: shared calls queue only under that lock, and NCCL lets any thread poll or abort.
unsafe impl Sync for Nccl {}

impl Nccl {
    /// Joins the ranks of `world`, for the GPU whose context is current and whose id is `gpu`.
    pub fn join(world: &mut Communicator, gpu: [u8; 16]) -> Result<Self> {
        let (rank, ranks) = (world.rank(), world.size());
        let library = Part::Nccl.load();
        let release = library.as_ref().map_or(0, |it| it.release as u64);
        // Another worker may still be loading its libraries or its weights.
        let releases = world.patiently(|world| world.all_gather_uneven(&[release]))?.concat();
        check_apart(&world.all_gather_uneven(&gpu)?)?;
        let is_blocking = library?.version == BLOCKING_VERSION;
        check_alike(&releases)?;
        let (mut id, mut config) = (UniqueId([0; 128]), Config::new(is_blocking));
        // SAFETY: the library is loaded, and these only write their first argument.
        let comm = unsafe {
            if rank == 0 {
                id = get!(ncclGetUniqueId())?;
            }
            world.broadcast(&mut id.0, 0)?;
            get!(ncclCommInitRankConfig(ranks as i32, id, rank as i32, &mut config))?
        };
        let timeout = world.options().timeout;
        let nccl = Self { comm, rank, ranks, timeout, is_blocking, failure: OnceLock::new() };
        nccl.complete("connecting", timeout).map(|()| nccl)
    }

    /// # Safety
    /// The spans are alive until `stream` has been waited for.
    pub unsafe fn queue(
        &self,
        exchange: &Exchange,
        spans: &[Span],
        stream: CUstream,
    ) -> Result<()> {
        self.check()?;
        let comm = self.comm;
        let at = |span: &Span| span.address as *mut c_void;
        // SAFETY: the communicator has not been aborted, and each call stays within a span, which
        // outlives the queued work. A group is ended after a failure too.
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
            queued.and(call!(ncclGroupEnd()))?;
        }
        // The first collective of a kind connects to its peers, and a capture may wait for them.
        self.complete("queueing a collective", self.timeout)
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
        let mut waited = Waited::new();
        while self.check().and_then(|()| stream.is_busy())? {
            self.is_in_progress()?;
            if waited.until(Instant::now()) > self.timeout {
                self.abort(late("a step", self.timeout));
            } else if stop.load(Ordering::Relaxed) {
                self.abort("it was stopped".into());
            }
            thread::yield_now();
        }
        Ok(())
    }

    /// Waits until the last call, which does `what`, is complete, and aborts if that outlasts `limit`.
    fn complete(&self, what: &str, limit: Duration) -> Result<()> {
        let mut waited = Waited::new();
        while self.is_in_progress()? {
            match waited.until(Instant::now()) {
                waited if waited > limit => self.abort(late(what, limit)),
                waited => thread::sleep((waited / 32).min(Duration::from_millis(10))),
            }
        }
        Ok(())
    }

    /// Whether a call is still under way. It aborts if one has failed.
    fn is_in_progress(&self) -> Result<bool> {
        self.check()?;
        let mut outcome = SUCCESS;
        // SAFETY: the communicator has not been aborted.
        unsafe { call!(ncclCommGetAsyncError(self.comm, &mut outcome)) }?;
        if let Some(cause) = outcome.failure() {
            self.abort(cause);
        }
        self.check().map(|()| outcome == IN_PROGRESS)
    }

    /// Leaves together with the other workers, if they do so in time.
    fn leave(&self) -> Result<()> {
        self.check()?;
        let limit = LEAVING.min(self.timeout);
        if !self.is_blocking {
            // SAFETY: the communicator has not been aborted, and this is its last use but one.
            unsafe { call!(ncclCommFinalize(self.comm)) }?;
            self.complete("leaving", limit)?;
        }
        // This too can wait for the others, and cannot be aborted. It is then left to its thread.
        let (comm, (done, destroyed)) = (self.comm as usize, mpsc::channel());
        // SAFETY: each graph that uses it holds it, and waits for its work before it goes.
        thread::spawn(move || done.send(unsafe { ncclCommDestroy(comm as Comm) }));
        let _ = destroyed.recv_timeout(limit);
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
        if thread::panicking() || self.leave().is_err() {
            self.abort("this worker has left alone".into());
        }
    }
}

/// The time that a thread has polled for, without that in which its job was suspended.
struct Waited {
    total: Duration,
    last_poll: Instant,
}

impl Waited {
    /// A longer gap between two polls is a suspension, as by Ctrl-Z or a scheduler.
    const LONGEST_GAP: Duration = Duration::from_secs(2);

    fn new() -> Self {
        Self { total: Duration::ZERO, last_poll: Instant::now() }
    }

    fn until(&mut self, now: Instant) -> Duration {
        let gap = now - std::mem::replace(&mut self.last_poll, now);
        if gap <= Self::LONGEST_GAP {
            self.total += gap;
        }
        self.total
    }
}

fn late(what: &str, limit: Duration) -> String {
    format!("{what} has taken {limit:.0?}: a worker hangs, has died, or cannot be reached")
}

/// NCCL's versions do not work with each other. A worker that has none gives 0.
fn check_alike(releases: &[u64]) -> Result<()> {
    let name = |release: u64| match release {
        0 => "no usable NCCL".into(),
        _ => format!("NCCL {}.{}.{}", release / 10_000, release / 100 % 100, release % 100),
    };
    releases.iter().position(|&it| it != releases[0]).map_or(Ok(()), |rank| {
        Err(CudaError::Unavailable(format!(
            "worker 0 has {}, but worker {rank} has {}; install the same for all",
            name(releases[0]),
            name(releases[rank])
        )))
    })
}

/// NCCL refuses two ranks on one GPU, in words that say less.
fn check_apart(gpus: &[Vec<u8>]) -> Result<()> {
    let earlier_twin =
        |rank: usize| Some((gpus[..rank].iter().position(|it| *it == gpus[rank])?, rank));
    (0..gpus.len()).find_map(earlier_twin).map_or(Ok(()), |(first, second)| {
        Err(CudaError::Unavailable(format!(
            "workers {first} and {second} have the same GPU, and NCCL needs one for each; start \
             fewer workers, or let them share GPUs by the transport `shm`"
        )))
    })
}

#[cfg(test)]
mod tests {
    use shardwise_comm::{GroupId, Options};

    use super::*;
    use crate::tests::mocks::{self, Machine};

    /// How the mock behaves, as in its source.
    #[derive(Clone, Copy)]
    enum Hang {
        Never,
        Connecting,
        Queueing,
        Finalizing,
        Destroying,
    }

    #[test]
    #[ignore = "needs a C++ compiler"]
    fn no_call_waits_for_a_lost_worker_beyond_the_time_out() {
        if !mocks::is_child() {
            let machine = Machine::new();
            machine.install("system", Part::Nccl, 23_000, 13);
            return drop(machine.run_this_test());
        }
        let mut options = Options::default();
        options.timeout = Duration::from_millis(300);
        let join = |hang: Hang| {
            // SAFETY: the mock defines `hang_at` with this type.
            unsafe { Part::Nccl.function::<extern "C" fn(i32)>("hang_at")(hang as i32) };
            Nccl::join(&mut Communicator::join(0, 1, &GroupId::random(), &options)?, [0; 16])
        };
        // SAFETY: there is no memory to keep alive.
        let queue =
            |nccl: &Nccl| unsafe { nccl.queue(&Exchange::SparseSum, &[], std::ptr::null_mut()) };
        // An abort has a thread of its own, so the count may take a moment.
        let expect = |name: &str, count: i32| {
            // SAFETY: the mock defines both counters with this type.
            let counter = unsafe { Part::Nccl.function::<extern "C" fn() -> i32>(name) };
            let began = Instant::now();
            while counter() != count {
                assert!(began.elapsed().as_secs() < 30, "{name}: {} for {count}", counter());
                thread::sleep(Duration::from_millis(1));
            }
        };
        let message = |result: Result<()>| result.unwrap_err().to_string();

        queue(&join(Hang::Never).unwrap()).unwrap();
        expect("destroyed", 1);
        expect("aborted", 0);
        assert!(message(join(Hang::Connecting).map(drop)).contains("connecting has taken 300ms"));
        expect("aborted", 1);
        assert!(message(queue(&join(Hang::Queueing).unwrap())).contains("queueing a collective"));
        expect("aborted", 2);
        drop(join(Hang::Finalizing).unwrap());
        expect("aborted", 3);
        drop(join(Hang::Destroying).unwrap());
        expect("destroyed", 2);
    }

    #[test]
    fn a_suspension_does_not_count_against_the_time_out() {
        let mut waited = Waited::new();
        let began = waited.last_poll;
        let totals = [1, 2, 3600, 3601].map(|it| waited.until(began + Duration::from_secs(it)));
        assert_eq!(totals.map(|it| it.as_secs()), [1, 2, 2, 3]);
    }

    #[test]
    fn workers_with_another_nccl_are_named() {
        assert!(check_alike(&[22_705, 22_705]).is_ok());
        let refusal = check_alike(&[22_705, 22_705, 0]).unwrap_err().to_string();
        assert!(refusal.contains("NCCL 2.27.5, but worker 2 has no usable NCCL"), "{refusal}");
    }

    #[test]
    fn workers_on_one_gpu_are_named() {
        assert!(check_apart(&[vec![7], vec![8], vec![9]]).is_ok());
        let refusal = check_apart(&[vec![7], vec![8], vec![9], vec![8]]).unwrap_err().to_string();
        assert!(refusal.contains("workers 1 and 3") && refusal.contains("transport `shm`"));
    }
}
