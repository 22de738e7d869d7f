//! A failure as one word that ranks pass on, so that all blame its cause and not those it stopped.

use std::time::Duration;

use crate::error::Error;

/// The low bits hold the rank + 1, and the rest the time-out in milliseconds, or 0 if it is gone.
const RANK_BITS: u32 = 24;

/// What the others should hear when `own_rank` stops for `cause`. It is never 0.
pub fn encode(cause: &Error, own_rank: usize) -> u64 {
    let (rank, milliseconds) = match *cause {
        Error::Gone { rank } => (rank, 0),
        Error::TimedOut { rank, after } => (rank, after.as_millis().max(1) as u64),
        _ => (own_rank, 0),
    };
    milliseconds << RANK_BITS | (rank as u64 + 1)
}

/// `None` for 0, which stands for no failure.
pub fn decode(fault: u64) -> Option<Error> {
    let rank = (fault as usize & ((1 << RANK_BITS) - 1)).checked_sub(1)?;
    Some(match fault >> RANK_BITS {
        0 => Error::Gone { rank },
        milliseconds => Error::TimedOut { rank, after: Duration::from_millis(milliseconds) },
    })
}
