//! The transport between processes of one machine: rings and staging slots in shared memory.
//!
//! The memory is an anonymous file, which the ranks pass over a local socket. What differs between
//! systems is in [`os`].

#[cfg_attr(all(target_os = "linux", not(feature = "posix")), path = "linux/mod.rs")]
#[cfg_attr(any(not(target_os = "linux"), feature = "posix"), path = "posix/mod.rs")]
mod os;
mod reduce;
mod rendezvous;
mod ring;
mod segment;
mod signs;
mod wait;

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use self::os::presence::Presence;
use self::segment::Segment;
use self::signs::Seen;
use self::wait::Step;
use crate::error::{Error, Result};
use crate::fault;
use crate::join::{GroupId, Options};
use crate::transport::{Fold, Incoming, Lane, Outgoing, Patience, Transport};

/// It numbers its ranks from 0, though they may be just one machine's part of a world.
pub struct Shm {
    rank: usize,
    size: usize,
    /// Each rank's number in the world, by which errors name it.
    world_ranks: Vec<usize>,
    segment: Arc<Segment>,
    seen: Mutex<Seen>,
    _presence: Presence,
}

impl Shm {
    /// Joins `world_ranks`, which include `world_rank`.
    pub fn join(
        world_rank: usize,
        world_ranks: &[usize],
        group: &GroupId,
        options: &Options,
    ) -> Result<Self> {
        let rank = world_ranks.iter().position(|&it| it == world_rank).expect("it is among them");
        let (size, timeout) = (world_ranks.len(), options.join_timeout.unwrap_or(options.timeout));
        let file = match rank {
            0 => rendezvous::host(group, size, timeout, Segment::create(size)?),
            _ => rendezvous::connect(group, rank, size, timeout),
        };
        let file = file.map_err(|cause| match cause {
            Error::Gone { rank } => Error::Gone { rank: world_ranks[rank] },
            Error::TimedOut { rank, after } => Error::TimedOut { rank: world_ranks[rank], after },
            other => other,
        })?;
        let segment = Arc::new(Segment::map(&file, size)?);
        Ok(Self {
            rank,
            size,
            world_ranks: world_ranks.to_vec(),
            seen: Mutex::default(),
            _presence: Presence::enter(&segment, rank)?,
            segment,
        })
    }

    fn peers(&self) -> impl Iterator<Item = usize> {
        (0..self.size).filter(|&peer| peer != self.rank)
    }
}

impl Transport for Shm {
    fn name(&self) -> &'static str {
        "shm"
    }

    fn exchange(
        &self,
        lane: Lane,
        sends: &[Outgoing],
        receives: &mut [Incoming],
        patience: Patience,
    ) -> Result<()> {
        let ring = |from, to, len| self.segment.ring(lane, from, to, len);
        let mut sends: Vec<_> = sends
            .iter()
            .map(|&(to, bytes)| (to, ring(self.rank, to, bytes.len()), bytes))
            .collect();
        let mut receives: Vec<_> = receives
            .iter_mut()
            .map(|(from, to)| (*from, ring(*from, self.rank, to.len()), &mut **to))
            .collect();
        self.drive(lane, patience, |awaited| {
            let mut moved = 0;
            sends.retain_mut(|(to, ring, bytes)| {
                let len = ring.write(bytes);
                if len > 0 {
                    self.wake(lane, *to);
                }
                (moved, *bytes) = (moved + len, &bytes[len..]);
                !bytes.is_empty()
            });
            receives.retain_mut(|(from, ring, buffer)| {
                let len = ring.read(buffer);
                if len > 0 && ring.was_full_before(len) {
                    self.wake(lane, *from);
                }
                (moved, *buffer) = (moved + len, &mut std::mem::take(buffer)[len..]);
                !buffer.is_empty()
            });
            awaited.extend(
                receives.iter().map(|(from, ..)| from).chain(sends.iter().map(|(to, ..)| to)),
            );
            match moved {
                _ if awaited.is_empty() => Step::Done,
                0 => Step::Stuck,
                _ => Step::Moved,
            }
        })
    }

    fn all_reduce(
        &self,
        lane: Lane,
        data: &mut [u8],
        fold: Fold,
        patience: Patience,
    ) -> Option<Result<usize>> {
        Some(self.reduce(lane, data, fold, patience))
    }

    fn beat(&self) {
        self.segment.rank_state(self.rank).heartbeats.fetch_add(1, Relaxed);
    }

    fn last_beat(&self) -> Option<Instant> {
        self.look_for_beats()
    }

    fn call_roll(&self) {
        self.note_waits();
    }

    fn answer_roll_calls(&self, awaited: usize) {
        self.show_wait(awaited);
    }

    fn answer_of(&self, rank: usize) -> Option<usize> {
        self.wait_since_noted(rank)
    }

    fn fail(&self, cause: &Error) {
        // Only the group's first failure is kept.
        let fault = fault::encode(cause, self.world_ranks[self.rank]);
        let _ = self.segment.fault().compare_exchange(0, fault, SeqCst, SeqCst);
        self.segment.rank_state(self.rank).failed.store(1, SeqCst);
    }
}
