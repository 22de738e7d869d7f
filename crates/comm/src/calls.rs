//! Checks that all ranks make the same calls, before any data moves.
//!
//! A rank announces each collective as the program makes it, all on one lane. So a barrier on one
//! rank meets a bucket on another here, though their data would never meet. Every rank sees every
//! announcement, and so all come to the same result.

use std::collections::{HashMap, VecDeque};
use std::fmt;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use bytemuck::{bytes_of, bytes_of_mut};

use crate::element::{self, Element, Op};
use crate::error::{Error, Result};
use crate::link::Link;
use crate::transport::Lane;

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

/// Compares the calls that the ranks have announced, in their order.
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
    open: VecDeque<Call>,
    mismatches: HashMap<u64, Error>,
    has_reader: bool,
}

impl CallChecker {
    /// Tells the others of this rank's next call, and returns its number.
    pub fn announce(&self, link: &Link, call: Call) -> Result<u64> {
        link.exchange(Lane::Calls, link.peers().map(|peer| (peer, bytes_of(&call.0))), [])?;
        let mut state = self.lock();
        state.open.push_back(call);
        Ok(state.checked + state.open.len() as u64 - 1)
    }

    /// Waits until every rank has announced call `number`, and fails if they differ.
    ///
    /// The caller's thread and the background thread both come here, and either reads for both.
    pub fn check(&self, link: &Link, number: u64) -> Result<()> {
        let mut state = self.lock();
        while state.checked <= number {
            if state.has_reader {
                state = self.advanced.wait(state).unwrap_or_else(PoisonError::into_inner);
                continue;
            }
            state.has_reader = true;
            let mut calls = vec![state.open[0]; link.size];
            drop(state);
            let buffers = calls.iter_mut().map(|call| bytes_of_mut(&mut call.0));
            let read = link.exchange(Lane::Calls, [], buffers.enumerate());
            state = self.lock();
            state.has_reader = false;
            self.advanced.notify_all();
            read?;
            let checked = state.checked;
            let refused = state.open.pop_front() == Some(Call::new(Kind::Refused, 0));
            if let Some(mismatch) = mismatch(&calls, checked).filter(|_| !refused) {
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

fn mismatch(calls: &[Call], number: u64) -> Option<Error> {
    let first = calls[0];
    let (rank, other) = calls.iter().enumerate().find(|(_, call)| **call != first)?;
    let theirs = match first.words().1 {
        Some(arguments) if first.0[..3] == other.0[..3] => format!("differs in its {arguments}"),
        _ => format!("is {other}"),
    };
    let number = number + 1;
    Some(Error::Mismatch(format!(
        "call {number} is {first} on rank 0, but on rank {rank} {theirs}"
    )))
}
