//! Turns data sets into batches for shardwise.
//!
//! What a batch holds depends only on the data, the seed and the batch's [`Position`]: not on the
//! number of threads, nor on where loading began. [`images`], [`text`] and [`tables`] have
//! examples. Each reads files, or arrays [in memory](InMemory).

mod array;
mod error;
mod guard;
pub mod images;
#[doc(hidden)]
pub mod inputs;
mod order;
mod prefetch;
mod random;
mod role;
mod source;
pub mod spelling;
mod storage;
pub mod tables;
pub mod text;
#[doc(hidden)]
pub mod unseen;
mod walk;

pub use array::{Array, Element, Number};
#[doc(hidden)]
pub use error::excerpt;
pub use error::{Error, Result, Skipped};
pub use order::{LoaderOptions, Position, Share, Split};
pub use source::{AsSource, InMemory, Source};
