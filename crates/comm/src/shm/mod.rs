//! The transport between processes of one machine: rings and staging slots in shared memory.
//!
//! The memory is an anonymous file, which the ranks pass over a socket that has no file either. So
//! it does not count against `/dev/shm`, and nothing can be left behind.

mod presence;
mod reduce;
mod rendezvous;
mod segment;
mod wait;

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use self::presence::Presence;
use self::segment::Segment;
use self::wait::Step;
use crate::error::{Error, Result};
use crate::join::{GroupId, Options};
use crate::launcher::Place;
use crate::transport::{Fold, Incoming, Lane, Outgoing, Patience, Transport};
use crate::workers::MOST_WORKERS;

pub struct Shm {
    rank: usize,
    size: usize,
    segment: Arc<Segment>,
    _presence: Presence,
}

impl Shm {
    pub fn join(
        Place { rank, size, .. }: Place,
        group: &GroupId,
        options: &Options,
    ) -> Result<Self> {
        if size > MOST_WORKERS {
            let limit = format!("at most {MOST_WORKERS} ranks can share memory, not {size}");
            return Err(Error::Invalid(limit));
        }
        let timeout = options.join_timeout.unwrap_or(options.timeout);
        let file = match rank {
            0 => rendezvous::host(group, size, timeout, Segment::create(size)?)?,
            _ => rendezvous::connect(group, rank, size, timeout)?,
        };
        let segment = Arc::new(Segment::map(&file, size)?);
        Ok(Self { rank, size, _presence: Presence::enter(&segment, rank)?, segment })
    }

    fn peers(&self) -> impl Iterator<Item = usize> {
        (0..self.size).filter(|&peer| peer != self.rank)
    }

    /// Writes some of `bytes` to the ring towards `to`, and returns how many.
    fn write(&self, lane: Lane, to: usize, bytes: &[u8]) -> usize {
        let ring = self.segment.ring(lane, self.rank, to);
        let written = ring.written.load(Relaxed);
        let free = ring.capacity - (written - ring.read.load(Acquire)) as usize;
        let (start, len) = ring.span(written, bytes.len().min(free));
        if len > 0 {
            // SAFETY: the span lies in the ring and is at most `bytes` long. It is within the `free` part,
            // which the one reader gave up by storing `read`, and does not touch until `written` grows.
            unsafe { start.copy_from_nonoverlapping(bytes.as_ptr(), len) };
            ring.written.store(written + len as u64, Release);
            self.wake(lane, to);
        }
        len
    }

    /// Fills some of `buffer` from the ring that comes from `from`, and returns how much.
    fn read(&self, lane: Lane, from: usize, buffer: &mut [u8]) -> usize {
        let ring = self.segment.ring(lane, from, self.rank);
        let read = ring.read.load(Relaxed);
        let ready = (ring.written.load(Acquire) - read) as usize;
        let (start, len) = ring.span(read, buffer.len().min(ready));
        if len > 0 {
            // SAFETY: the span lies in the ring and is at most `buffer` long. It is within the `ready` part,
            // which the one writer published by storing `written`, and does not touch until `read` grows.
            unsafe { start.copy_to_nonoverlapping(buffer.as_mut_ptr(), len) };
            ring.read.store(read + len as u64, Release);
            self.wake(lane, from);
        }
        len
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
        let mut sends = sends.to_vec();
        let mut receives: Vec<_> =
            receives.iter_mut().map(|(from, to)| (*from, &mut **to)).collect();
        self.drive(lane, patience, |awaited| {
            let mut moved = 0;
            sends.retain_mut(|(to, bytes)| {
                let len = self.write(lane, *to, bytes);
                (moved, *bytes) = (moved + len, &bytes[len..]);
                !bytes.is_empty()
            });
            receives.retain_mut(|(from, buffer)| {
                let len = self.read(lane, *from, buffer);
                (moved, *buffer) = (moved + len, &mut std::mem::take(buffer)[len..]);
                !buffer.is_empty()
            });
            awaited.extend(
                receives.iter().map(|(from, _)| from).chain(sends.iter().map(|(to, _)| to)),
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

    fn fail(&self, cause: &Error) {
        self.publish_fault(cause);
    }
}
