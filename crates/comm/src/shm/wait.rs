//! Waiting for other ranks: a short spin where the core has nothing else to do, and then sleep.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::fence;
use std::time::{Duration, Instant};

use rustix::thread::{futex, sched_getcpu};

use super::{Shm, presence};
use crate::error::{Error, Result};
use crate::transport::{Lane, Patience};

/// Longer than waking a thread takes. Otherwise two ranks would each fall asleep while the other
/// wakes up.
const SPIN: Duration = Duration::from_micros(200);
/// After that it keeps looking for this long, but offers its core to any thread that wants it. A
/// core that goes idle is slow to come back, above all in a virtual machine.
const LINGER: Duration = Duration::from_millis(20);
/// How often a sleeper looks for dead ranks.
const POLL: futex::Timespec = futex::Timespec { tv_sec: 0, tv_nsec: 50_000_000 };

/// What one attempt achieved.
#[derive(PartialEq)]
pub enum Step {
    Done,
    Moved,
    Stuck,
}

impl Shm {
    /// Repeats `step` until it is done. When stuck, it lists the ranks that it waits for.
    pub(super) fn drive(
        &self,
        lane: Lane,
        patience: Patience,
        mut step: impl FnMut(&mut Vec<usize>) -> Step,
    ) -> Result<()> {
        let doorbell = &self.segment.rank_state(self.rank).doorbells[lane as usize];
        let mut attempt = |awaited: &mut Vec<usize>| {
            awaited.clear();
            step(awaited)
        };
        let mut awaited = Vec::new();
        let mut outcome = Step::Moved;
        while outcome != Step::Done {
            outcome = attempt(&mut awaited);
            if outcome != Step::Stuck {
                continue;
            }
            let (mut since, mut heartbeats) = (Instant::now(), 0);
            while outcome == Step::Stuck && self.has_core_to_itself() && patience.may_spin() {
                match since.elapsed() {
                    waited if waited < SPIN => std::hint::spin_loop(),
                    waited if waited < LINGER => std::thread::yield_now(),
                    _ => break,
                }
                outcome = attempt(&mut awaited);
            }
            while outcome == Step::Stuck {
                // Look for the dead first: what a rank sent before it left still counts.
                let mut gone = awaited.clone();
                gone.retain(|&peer| presence::has_left(self.segment.rank_state(peer)));
                let fault = self.fault();

                doorbell.sleepers.fetch_add(1, SeqCst);
                fence(SeqCst);
                let rung = doorbell.rung.load(SeqCst);
                outcome = attempt(&mut awaited);
                let mut may_wait = Ok(());
                if outcome == Step::Stuck {
                    gone.retain(|peer| awaited.contains(peer));
                    if patience.waits_for_busy_ranks() {
                        let of =
                            |&peer: &usize| self.segment.rank_state(peer).heartbeats.load(Relaxed);
                        let count = awaited.iter().map(of).sum::<u64>();
                        if std::mem::replace(&mut heartbeats, count) != count {
                            since = Instant::now();
                        }
                    }
                    may_wait = match fault.or(gone.first().map(|&rank| Error::Gone { rank })) {
                        Some(cause) => Err(cause),
                        None => patience.check(awaited[0], since),
                    };
                    if may_wait.is_ok() {
                        // However it ends, the next attempt tells what happened.
                        let _ =
                            futex::wait(&doorbell.rung, futex::Flags::empty(), rung, Some(&POLL));
                    }
                }
                doorbell.sleepers.fetch_sub(1, SeqCst);
                may_wait?;
                if outcome == Step::Stuck {
                    outcome = attempt(&mut awaited);
                }
            }
        }
        Ok(())
    }

    /// Follows a change that `rank` may be waiting for. It is a system call only if that sleeps.
    pub(super) fn wake(&self, lane: Lane, rank: usize) {
        let doorbell = &self.segment.rank_state(rank).doorbells[lane as usize];
        fence(SeqCst);
        if doorbell.sleepers.load(Relaxed) > 0 {
            doorbell.rung.fetch_add(1, SeqCst);
            let _ = futex::wake(&doorbell.rung, futex::Flags::empty(), i32::MAX as u32);
        }
    }

    /// Whether no other rank was last seen on this core, where spinning would keep it out.
    fn has_core_to_itself(&self) -> bool {
        let core = 1 + sched_getcpu() as u32;
        let shown = &self.segment.rank_state(self.rank).core;
        if shown.load(Relaxed) != core {
            shown.store(core, Relaxed);
        }
        self.peers().all(|peer| self.segment.rank_state(peer).core.load(Relaxed) != core)
    }

    /// Records the group's first failure, so that all blame its cause and not those it stopped.
    /// From the top: 48 bits of time-out in milliseconds (0 for a rank that is gone), and rank + 1.
    pub(super) fn publish_fault(&self, cause: &Error) {
        let (rank, milliseconds) = match *cause {
            Error::Gone { rank } => (rank, 0),
            Error::TimedOut { rank, after } => (rank, after.as_millis().max(1) as u64),
            _ => (self.rank, 0),
        };
        let fault = milliseconds << 16 | (rank as u64 + 1);
        let _ = self.segment.fault().compare_exchange(0, fault, SeqCst, SeqCst);
    }

    fn fault(&self) -> Option<Error> {
        let fault = self.segment.fault().load(SeqCst);
        let rank = (fault as usize & 0xffff).checked_sub(1)?;
        Some(match fault >> 16 {
            0 => Error::Gone { rank },
            milliseconds => Error::TimedOut { rank, after: Duration::from_millis(milliseconds) },
        })
    }
}
