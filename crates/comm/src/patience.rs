//! How long a wait may last, and which rank is to blame when it runs out.
//!
//! The rank that is waited for may only be waiting for another. So shortly before its time-out a
//! rank holds a *roll call*, in which every waiting rank says whom it waits for. It follows the
//! answers to a rank that gave none.

use std::fmt;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use crate::error::{Error, Result};
use crate::transport::{Lane, Transport};

/// A waiting thread that has not run for this long was suspended, as by Ctrl-Z or a scheduler.
const SUSPENSION: Duration = Duration::from_secs(2);
/// Shorter waits are usual, and neither answer roll calls nor look for heartbeats.
const STALL: Duration = Duration::from_millis(20);
/// How long the ranks have to answer a roll call.
const ROLL_CALL: Duration = Duration::from_millis(400);
/// After this long, the answers say too little about who waits now.
const STALE: Duration = Duration::from_secs(2);

/// How a transport should wait.
#[derive(Clone, Copy)]
pub struct Patience<'a> {
    pub(crate) waiting: &'a Waiting,
    /// The transport that reaches every rank, which need not be the one that waits.
    pub(crate) world: &'a dyn Transport,
    pub(crate) lane: Lane,
}

#[derive(Debug)]
pub(crate) struct Waiting {
    timeout: Duration,
    rank: usize,
    size: usize,
    pub stopped: AtomicBool,
    /// Threads of the program that are blocked in the communicator.
    pub callers: AtomicUsize,
    pub is_patient: AtomicBool,
    /// When a wait was last checked, and when this process last went on after a suspension.
    clock: Mutex<(Instant, Instant)>,
    last_roll_call: Mutex<Option<Instant>>,
}

impl Waiting {
    pub fn new(timeout: Duration, rank: usize, size: usize) -> Self {
        Self {
            timeout,
            rank,
            size,
            stopped: false.into(),
            callers: 0.into(),
            is_patient: false.into(),
            clock: Mutex::new((Instant::now(), Instant::now())),
            last_roll_call: Mutex::new(None),
        }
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
    /// transport calls this several times a second, and holds none of its own locks meanwhile.
    pub fn check(&self, rank: usize, mut silent_since: Instant) -> Result<()> {
        let Waiting { timeout, stopped, .. } = self.waiting;
        if stopped.load(Relaxed) {
            return Err(Error::Cancelled);
        }
        if silent_since.elapsed() > STALL {
            self.world.answer_roll_calls(rank);
            // A collective needs every rank, also those that this one hears from through others.
            if self.waits_for_busy_ranks() && self.lane != Lane::Direct {
                silent_since = silent_since.max(self.world.last_beat().unwrap_or(silent_since));
            }
        }
        let silence = self.waiting.silence(silent_since);
        let is_due = silence > timeout.saturating_sub(ROLL_CALL).max(*timeout / 2);
        if is_due && self.has_called_roll(silence) && silence > *timeout {
            return Err(Error::TimedOut { rank: self.culprit(rank), after: *timeout });
        }
        Ok(())
    }

    /// Holds a roll call, unless this silence has had one, and tells whether the answers are in.
    fn has_called_roll(&self, silence: Duration) -> bool {
        if self.waiting.size <= 2 {
            return true;
        }
        let mut last = self.waiting.last_roll_call.lock().unwrap_or_else(PoisonError::into_inner);
        match last.map(|called| called.elapsed()) {
            Some(age) if age < silence.min(STALE) => age > ROLL_CALL,
            _ => {
                *last = Some(Instant::now());
                self.world.call_roll();
                false
            }
        }
    }

    /// The end of the chain of waits from `rank`. In a deadlock, the last rank before it closes.
    fn culprit(&self, mut rank: usize) -> usize {
        let mut chain = vec![self.waiting.rank, rank];
        while let Some(next) = self.world.answer_of(rank).filter(|next| !chain.contains(next)) {
            chain.push(next);
            rank = next;
        }
        rank
    }
}

impl fmt::Debug for Patience<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Patience").field("waiting", self.waiting).finish_non_exhaustive()
    }
}
