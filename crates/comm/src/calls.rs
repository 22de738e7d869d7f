//! Checks that all ranks make the same calls, before any data moves.
//!
//! The ranks all-gather an announcement of each collective, in the program's order and all on one
//! lane. So a barrier on one rank meets a bucket on another here, though their data would never
//! meet. Every rank sees every announcement, and so all come to the same result.
//!
//! An announcement has the same length whatever the call, with room for a little data. A collective
//! whose data fits needs no further message.

use std::collections::{HashMap, VecDeque};
use std::fmt;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use bytemuck::{bytes_of_mut, cast_slice, cast_slice_mut};

use crate::element::{self, Element, Op};
use crate::error::{Error, Result};
use crate::group::Group;
use crate::link::Link;
use crate::small;
use crate::transport::Lane;

/// The most bytes of data that go with a call. The two together fill a cache line.
pub const CARRIED: usize = 32;

/// A call, and then the data that it carries.
type Announcement = [[u64; 4]; 2];

#[derive(Clone, Copy)]
pub enum Kind {
    Refused,
    Barrier,
    Broadcast,
    AllGather,
    AllGatherUneven,
    AllReduce,
    ReduceScatter,
    Bucket,
}

/// The kind, the length, the unit (0 for bytes), and a fingerprint of the other arguments.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Call([u64; 4]);

impl Call {
    pub fn new(kind: Kind, bytes: usize) -> Self {
        Self([kind as u64, bytes as u64, 0, 0])
    }

    pub fn reducing<T: Element>(kind: Kind, len: usize, op: Op) -> Self {
        Self([kind as u64, len as u64, 1 + T::INDEX as u64, 0]).with([op as usize])
    }

    pub fn with(mut self, arguments: impl IntoIterator<Item = usize>) -> Self {
        let bytes = arguments.into_iter().flat_map(|argument| (argument as u64).to_le_bytes());
        self.0[3] = fingerprint(self.0[3].to_le_bytes().into_iter().chain(bytes));
        self
    }

    /// What it is called, and the arguments that its fingerprint stands for.
    fn words(&self) -> (&'static str, Option<&'static str>) {
        const WORDS: [(&str, Option<&str>); 8] = [
            ("a call with invalid arguments", None),
            ("a barrier", None),
            ("a broadcast", Some("root")),
            ("an all-gather", Some("parts")),
            ("an all-gather of uneven parts", Some("element type")),
            ("an all-reduce", Some("op")),
            ("a reduce-scatter", Some("op or parts")),
            ("a bucket", Some("op, compression, tensor lengths or fusion limit")),
        ];
        WORDS.get(self.0[0] as usize).copied().unwrap_or(("an unknown call", None))
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let [_, len, unit, _] = self.0;
        f.write_str(self.words().0)?;
        match element::NAMES.get((unit as usize).wrapping_sub(1)) {
            Some(name) => write!(f, " of {len} {name}"),
            None if len > 0 => write!(f, " of {len} bytes"),
            None => Ok(()),
        }
    }
}

/// FNV-1a, which unlike the standard hasher is the same in every build.
pub fn fingerprint(bytes: impl IntoIterator<Item = u8>) -> u64 {
    let mix = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    bytes.into_iter().fold(0xcbf2_9ce4_8422_2325, mix)
}

/// Every rank's announcement of one call, in the order of ranks.
#[derive(Default)]
pub struct Announcements(Vec<Announcement>);

impl Announcements {
    /// The data that each rank's call carried, and zeros up to [`CARRIED`] bytes.
    pub fn carried(&self) -> impl Iterator<Item = &[u8]> {
        self.0.iter().map(|[_, data]| cast_slice(data))
    }

    fn gather(&mut self, link: &Link, own: Announcement) -> Result<()> {
        self.0.clear();
        self.0.resize(link.size, own);
        let end = |count| count * size_of::<Announcement>();
        small::all_gather(Group::world(link, Lane::Calls), cast_slice_mut(&mut self.0), end)?;
        self.0.rotate_right(link.rank);
        Ok(())
    }

    fn mismatch(&self, number: u64) -> Option<Error> {
        let first = Call(self.0[0][0]);
        let calls = self.0.iter().map(|[call, _]| Call(*call));
        let (rank, other) = calls.enumerate().find(|(_, call)| *call != first)?;
        let theirs = match first.words().1 {
            Some(arguments) if first.0[..3] == other.0[..3] => {
                format!("differs in its {arguments}")
            }
            _ => format!("is {other}"),
        };
        let number = number + 1;
        Some(Error::Mismatch(format!(
            "call {number} is {first} on rank 0, but on rank {rank} {theirs}"
        )))
    }
}

/// Compares the ranks' calls, in their order.
#[derive(Default)]
pub struct CallChecker {
    state: Mutex<State>,
    advanced: Condvar,
}

#[derive(Default)]
struct State {
    /// How many calls have been checked.
    checked: u64,
    /// This rank's calls after those.
    open: VecDeque<Announcement>,
    mismatches: HashMap<u64, Error>,
    is_gathering: bool,
    /// Whether a thread waits for the one that gathers. Waking nobody is a system call too.
    has_waiter: bool,
}

impl CallChecker {
    /// Notes this rank's next call, and returns its number. The other ranks wait until this one
    /// [checks](Self::check) it, or a later call.
    pub fn enqueue(&self, call: Call, carried: &[u8]) -> u64 {
        let mut data = [0; 4];
        bytes_of_mut(&mut data)[..carried.len()].copy_from_slice(carried);
        let mut state = self.lock();
        state.open.push_back([call.0, data]);
        state.checked + state.open.len() as u64 - 1
    }

    /// Waits until every rank has announced call `number`, and fails if they differ.
    ///
    /// The caller's thread and the background thread both come here, and either gathers the earlier
    /// calls for both. No thread goes past its own, so the latest call's end up in its `all`.
    pub fn check(&self, link: &Link, number: u64, all: &mut Announcements) -> Result<()> {
        link.health()?;
        let mut state = self.lock();
        while state.checked <= number {
            if state.is_gathering {
                state.has_waiter = true;
                state = self.advanced.wait(state).unwrap_or_else(PoisonError::into_inner);
                continue;
            }
            state.is_gathering = true;
            let own = state.open[0];
            drop(state);
            let gathered = all.gather(link, own);
            state = self.lock();
            state.is_gathering = false;
            if std::mem::take(&mut state.has_waiter) {
                self.advanced.notify_all();
            }
            gathered?;
            state.open.pop_front();
            let checked = state.checked;
            if let Some(mismatch) = all.mismatch(checked) {
                state.mismatches.insert(checked, mismatch);
            }
            state.checked += 1;
        }
        state.mismatches.remove(&number).map_or(Ok(()), Err)
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
