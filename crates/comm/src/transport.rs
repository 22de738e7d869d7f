//! What a way of moving bytes must offer, for the collectives to run over it.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

pub use crate::element::Fold;
use crate::error::{Error, Result};

/// A waiting thread that has not run for this long was suspended, as by Ctrl-Z or a scheduler.
const SUSPENSION: Duration = Duration::from_secs(2);

/// An independent stream of messages between each pair of ranks. No lane may hold up another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Lane {
    /// What each rank is about to call. A send here is 32 bytes, and must not wait for its
    /// receiver, though it may once hundreds are unread.
    Calls,
    /// Collectives that the caller blocks on.
    Urgent,
    /// Buckets, moved by the background thread.
    Bulk,
    /// Sends and receives between two ranks.
    Direct,
}

impl Lane {
    /// The number of lanes.
    pub const COUNT: usize = 4;
}

/// A rank, and bytes for it.
pub type Outgoing<'a> = (usize, &'a [u8]);
/// A rank, and a buffer for bytes from it.
pub type Incoming<'a> = (usize, &'a mut [u8]);

/// Moves bytes between ranks. On each lane, one thread at a time sends and one receives.
pub trait Transport: Send + Sync {
    /// A short name, such as `shm`.
    fn name(&self) -> &'static str;

    /// Makes all the sends and receives at once, and returns when its buffers are free again.
    ///
    /// Each list names a rank at most once, and never this rank. No message is empty, and both ends
    /// give it the same length. Messages of one lane and pair arrive in order.
    fn exchange(
        &self,
        lane: Lane,
        sends: &[Outgoing],
        receives: &mut [Incoming],
        patience: Patience,
    ) -> Result<()>;

    /// An all-reduce of the transport's own, which must give every rank the same bits. Returns the
    /// bytes that it sent, or `None` to have it made of exchanges.
    fn all_reduce(
        &self,
        _lane: Lane,
        _data: &mut [u8],
        _fold: Fold,
        _patience: Patience,
    ) -> Option<Result<usize>> {
        None
    }

    /// Tells the other ranks that this one is busy, and does not wait for them. A transport that
    /// does so heeds [`Patience::waits_for_busy_ranks`] too.
    fn beat(&self) {}

    /// Hears that this rank will move no more data, so that it can tell the others why.
    fn fail(&self, _cause: &Error) {}
}

/// How a transport should wait.
#[derive(Clone, Copy, Debug)]
pub struct Patience<'a> {
    pub(crate) waiting: &'a Waiting,
}

#[derive(Debug)]
pub(crate) struct Waiting {
    pub timeout: Duration,
    pub stopped: AtomicBool,
    /// Threads of the program that are blocked in the communicator.
    pub callers: AtomicUsize,
    pub is_patient: AtomicBool,
    /// When a wait was last checked, and when this process last went on after a suspension.
    clock: Mutex<(Instant, Instant)>,
}

impl Waiting {
    pub fn new(timeout: Duration) -> Self {
        let clock = Mutex::new((Instant::now(), Instant::now()));
        Self { timeout, stopped: false.into(), callers: 0.into(), is_patient: false.into(), clock }
    }

    /// How long a rank has been silent while this one ran. A job is suspended as a whole, so the
    /// time before a suspension does not count.
    fn silence(&self, since: Instant) -> Duration {
        let (checked, resumed) = &mut *self.clock.lock().unwrap_or_else(PoisonError::into_inner);
        let now = Instant::now();
        if now - since.max(*checked) > SUSPENSION {
            *resumed = now;
        }
        *checked = now;
        now - since.max(*resumed)
    }
}

impl Patience<'_> {
    /// Whether the program is blocked on the communicator. If not, its cores have work to do, and a
    /// wait must sleep at once.
    pub fn may_spin(&self) -> bool {
        self.waiting.callers.load(Relaxed) > 0
    }

    /// Whether a [`beat`](Transport::beat) of any rank that is waited for ends the silence.
    pub fn waits_for_busy_ranks(&self) -> bool {
        self.waiting.is_patient.load(Relaxed)
    }

    /// Fails if the communicator has stopped, or if `rank` has been silent for too long. A waiting
    /// transport calls this several times a second.
    pub fn check(&self, rank: usize, silent_since: Instant) -> Result<()> {
        if self.waiting.stopped.load(Relaxed) {
            Err(Error::Cancelled)
        } else if self.waiting.silence(silent_since) > self.waiting.timeout {
            Err(Error::TimedOut { rank, after: self.waiting.timeout })
        } else {
            Ok(())
        }
    }
}

/// The transport of a world of one.
pub(crate) struct Alone;

impl Transport for Alone {
    fn name(&self) -> &'static str {
        "none"
    }

    fn exchange(&self, _: Lane, _: &[Outgoing], _: &mut [Incoming], _: Patience) -> Result<()> {
        unreachable!("a world of one has nobody to send to")
    }
}
