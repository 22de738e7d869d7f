//! Collectives between processes, over shared memory on one machine and MPI across several.
//!
//! ```
//! # use shardwise_comm::*;
//! // Under a launcher this joins the other ranks. Without one it is a world of one.
//! let mut world = Communicator::from_env(&Options::default())?;
//!
//! let (mut weights, mut bias) = (vec![1.0; 1000], vec![2.0; 10]);
//! let mut statistics = [0.5f64, 0.25];
//! world.scope(|world| {
//!     world.start(Bucket::from_iter([&mut weights[..], &mut bias[..]]));
//!     // This does not queue behind the bucket.
//!     world.all_reduce(&mut statistics, Op::Sum)
//! })?;
//! assert_eq!(bias[0], 2.0 * world.size() as f32);
//! # Ok::<(), Error>(())
//! ```
//!
//! Every rank makes the same collective calls in the same order. Every rank then gets the same
//! bits, and gets them again in a run with as many ranks, placed on machines in the same way.

mod background;
mod bucket;
mod calls;
mod collectives;
mod communicator;
mod copy;
mod element;
mod error;
mod fault;
mod group;
mod heartbeat;
mod join;
mod launcher;
mod link;
mod machines;
mod mpi;
mod narrow;
mod patience;
mod shm;
mod small;
mod sparse;
mod system;
pub mod transport;
mod workers;

pub use background::{Pending, Scope};
pub use bucket::{Bucket, Compression};
pub use communicator::{Canceller, Communicator, Counters, Exchanger};
#[doc(hidden)]
pub use copy::copy;
pub use element::{Element, Op};
pub use error::{Error, Result};
pub use join::{GroupId, Options, TransportKind};
pub use launcher::{Launch, Launcher, Place};
#[doc(hidden)]
pub use system::{boot_id, machine};
pub use workers::Workers;
