//! Turns data sets into batches for shardwise.
//!
//! What a batch holds depends only on the data, the seed and the batch's [`Position`]: not on the
//! number of threads, nor on where loading began. See [`images`] for an example.

mod error;
pub mod images;
mod order;
mod prefetch;
mod random;
mod storage;

pub use error::{Error, Result, Skipped};
pub use order::{LoaderOptions, Position, Share, Split};
