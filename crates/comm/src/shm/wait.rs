//! Waiting for other ranks: a short spin where the core has nothing else to do, and then sleep.

use std::sync::LazyLock;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::fence;
use std::thread::available_parallelism;
use std::time::{Duration, Instant};

use super::Shm;
use super::os::{self, presence};
use crate::error::{Error, Result};
use crate::fault;
use crate::transport::{Lane, Patience};

/// Longer than waking a thread takes. Otherwise two ranks would each fall asleep while the other
/// wakes up.
const SPIN: Duration = Duration::from_micros(200);
/// After that it keeps looking for this long, but offers its core to any thread that wants it. A
/// core that goes idle is slow to come back, above all in a virtual machine.
const LINGER: Duration = Duration::from_millis(20);
/// How long a wait for healthy ranks outlasts the group's failure. A rank may fail just after a
/// collective that the others are still passing on, and whose result says why.
const STRAGGLING: Duration = Duration::from_millis(500);
/// How often a sleeper looks for dead ranks.
pub const POLL: Duration = Duration::from_millis(50);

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
            let began = Instant::now();
            let (mut since, mut heartbeats) = (began, 0);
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
                gone.retain(|&peer| {
                    let state = self.segment.rank_state(peer);
                    state.failed.load(SeqCst) != 0 || presence::has_left(&state.presence)
                });
                let fault = fault::decode(self.segment.fault().load(SeqCst));

                doorbell.sleepers.fetch_add(1, SeqCst);
                fence(SeqCst);
                let rung = doorbell.rung.load(SeqCst);
                outcome = attempt(&mut awaited);
                let mut may_wait = Ok(());
                if outcome == Step::Stuck {
                    gone.retain(|peer| awaited.contains(peer));
                    if patience.waits_for_busy_ranks() {
                        let count = self.heartbeats(awaited.iter().copied());
                        if std::mem::replace(&mut heartbeats, count) != count {
                            since = Instant::now();
                        }
                    }
                    let gone =
                        gone.first().map(|&peer| Error::Gone { rank: self.world_ranks[peer] });
                    may_wait = match (gone, fault) {
                        (Some(gone), fault) => Err(fault.unwrap_or(gone)),
                        (None, Some(fault)) if began.elapsed() > STRAGGLING => Err(fault),
                        (None, fault) => patience
                            .check(self.world_ranks[awaited[0]], since)
                            .map_err(|own| fault.unwrap_or(own)),
                    };
                    if may_wait.is_ok() {
                        os::sleep(&doorbell.rung, rung, began.elapsed());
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
            os::wake(&doorbell.rung);
        }
    }

    /// Whether no other rank was last seen on this core, where spinning would keep it out.
    fn has_core_to_itself(&self) -> bool {
        static CORES: LazyLock<usize> =
            LazyLock::new(|| available_parallelism().map_or(1, usize::from));
        let Some(core) = os::current_core().map(|core| core + 1) else {
            return self.size <= *CORES;
        };
        let shown = &self.segment.rank_state(self.rank).core;
        if shown.load(Relaxed) != core {
            shown.store(core, Relaxed);
        }
        self.peers().all(|peer| self.segment.rank_state(peer).core.load(Relaxed) != core)
    }
}
