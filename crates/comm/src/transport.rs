//! What a way of moving bytes must offer, for the collectives to run over it.

use std::time::Instant;

pub use crate::element::Fold;
use crate::error::{Error, Result};
pub use crate::patience::Patience;

/// An independent stream of messages between each pair of ranks. No lane may hold up another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Lane {
    /// What each rank is about to call, with the data of the smallest collectives.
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
    /// bytes that it sent, or `None` to have it made of exchanges. Small data may go without it.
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

    /// When a [`beat`](Self::beat) of any other rank was last seen. Without it, a collective waits
    /// patiently only for the ranks that it exchanges with.
    fn last_beat(&self) -> Option<Instant> {
        None
    }

    /// Asks all ranks whom they wait for, forgets their earlier answers, and does not wait. Without
    /// roll calls, a time-out may name a rank that is itself waiting for the one that hangs.
    fn call_roll(&self) {}

    /// Tells those that have called the roll that this rank waits for `awaited`. It is called
    /// several times a second during a long wait.
    fn answer_roll_calls(&self, _awaited: usize) {}

    /// The rank that `rank` waits for, if it has answered the last roll call.
    fn answer_of(&self, _rank: usize) -> Option<usize> {
        None
    }

    /// Hears that this rank will move no more data, so that it can tell the others why.
    fn fail(&self, _cause: &Error) {}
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
