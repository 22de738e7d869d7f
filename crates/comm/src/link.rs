//! A transport, with what every use of it needs: counters, and a memory of its first failure.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use crate::error::{Error, Result};
use crate::machines::Machines;
use crate::patience::{Patience, Waiting};
use crate::transport::{Fold, Incoming, Lane, Outgoing, Transport};

pub struct Link {
    pub rank: usize,
    pub size: usize,
    pub transport: Box<dyn Transport>,
    /// Set where some ranks share a machine, but not all.
    pub machines: OnceLock<Machines>,
    pub bytes_sent: AtomicU64,
    pub nanoseconds_waited: AtomicU64,
    waiting: Waiting,
    failure: OnceLock<Error>,
}

impl Link {
    pub fn new(transport: Box<dyn Transport>, rank: usize, size: usize, timeout: Duration) -> Self {
        Self {
            rank,
            size,
            transport,
            machines: OnceLock::new(),
            bytes_sent: 0.into(),
            nanoseconds_waited: 0.into(),
            waiting: Waiting::new(timeout, rank, size),
            failure: OnceLock::new(),
        }
    }

    /// An exchange over `transport`, which is the world's or this machine's.
    pub fn exchange(
        &self,
        transport: &dyn Transport,
        lane: Lane,
        sends: &[Outgoing],
        receives: &mut [Incoming],
    ) -> Result<()> {
        self.health()?;
        if sends.is_empty() && receives.is_empty() {
            return Ok(());
        }
        let done = transport.exchange(lane, sends, receives, self.patience(lane));
        self.record(done.map(|()| sends.iter().map(|(_, bytes)| bytes.len()).sum()))
    }

    /// The transport's own all-reduce, if it has one.
    pub fn all_reduce(&self, lane: Lane, data: &mut [u8], fold: Fold) -> Option<Result<()>> {
        if let Err(failure) = self.health() {
            return Some(Err(failure));
        }
        let sent = self.transport.all_reduce(lane, data, fold, self.patience(lane))?;
        Some(self.record(sent))
    }

    /// Runs `wait`, which keeps the program from its work.
    pub fn blocking<T>(&self, wait: impl FnOnce() -> T) -> T {
        let start = Instant::now();
        self.waiting.callers.fetch_add(1, Relaxed);
        let result = wait();
        self.waiting.callers.fetch_sub(1, Relaxed);
        self.nanoseconds_waited.fetch_add(start.elapsed().as_nanos() as u64, Relaxed);
        result
    }

    /// Sets whether waits go on while the other ranks are busy, and returns the setting before.
    pub fn set_patient(&self, is_patient: bool) -> bool {
        self.waiting.is_patient.swap(is_patient, Relaxed)
    }

    /// Tells the others that this rank is busy, unless all that it does is to wait for them.
    pub fn beat(&self) {
        if self.waiting.callers.load(Relaxed) == 0 && self.health().is_ok() {
            self.transport.beat();
        }
    }

    pub fn health(&self) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// Stops every lane, since messages may be half sent, and returns the first cause.
    pub fn fail(&self, cause: Error) -> Error {
        let first = self.failure.get_or_init(|| {
            self.transport.fail(&cause);
            if let Some(local) = self.machines.get().and_then(|machines| machines.local.as_ref()) {
                local.fail(&cause);
            }
            cause
        });
        self.waiting.stopped.store(true, Relaxed);
        first.clone()
    }

    fn patience(&self, lane: Lane) -> Patience<'_> {
        Patience { waiting: &self.waiting, world: &*self.transport, lane }
    }

    fn record(&self, sent: Result<usize>) -> Result<()> {
        let sent = sent.map_err(|cause| self.fail(cause))?;
        self.bytes_sent.fetch_add(sent as u64, Relaxed);
        Ok(())
    }
}
