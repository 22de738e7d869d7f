//! What can go wrong.

use std::time::Duration;

/// The result of a call to the communicator.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. A communicator goes on working after `Invalid` and `Mismatch`. After any
/// other error, all its later calls return that error again.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument or a setting makes no sense.
    #[error("{0}")]
    Invalid(String),
    /// The ranks made different calls. No data moved between those that disagree.
    #[error("the ranks disagree: {0}")]
    Mismatch(String),
    /// A rank that was needed died, dropped its communicator or cancelled it.
    #[error("rank {rank} has died or left the group")]
    Gone {
        /// The first rank that was missed.
        rank: usize,
    },
    /// A rank made no progress for the whole of the time-out.
    #[error("rank {rank} has not answered for {after:.1?}: it hangs, or needs a longer time-out")]
    TimedOut {
        /// The rank that was waited for.
        rank: usize,
        /// The time-out.
        after: Duration,
    },
    /// This rank stopped its own communicator.
    #[error("the communicator was cancelled")]
    Cancelled,
    /// A process of [`Workers`](crate::Workers) ended badly.
    #[error("worker {rank} failed ({status})")]
    #[non_exhaustive]
    Worker {
        /// Its rank.
        rank: usize,
        /// How it ended.
        status: std::process::ExitStatus,
    },
    /// The system or a library is missing, or refused.
    #[error("{0}")]
    System(String),
}

/// For `map_err`: says what could not be done, and why.
pub(crate) fn cannot<E: std::fmt::Display>(what: &str) -> impl Fn(E) -> Error {
    move |cause| Error::System(format!("cannot {what}: {cause}"))
}
