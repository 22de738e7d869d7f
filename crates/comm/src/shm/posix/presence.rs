//! Tells a dead rank from a slow one, by the id of its process. macOS has no robust mutexes.

use std::sync::Arc;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::{Acquire, Release};

use rustix::process::getpid;

use crate::error::Result;
use crate::shm::segment::Segment;
use crate::workers::has_ended;

const NOT_YET: i32 = 0;
const LEFT: i32 = -1;

/// What a rank shows in the shared memory: its process's id while it is present.
#[repr(C)]
pub struct Mark(AtomicI32);

/// The rank is present until this is dropped.
pub struct Presence {
    segment: Arc<Segment>,
    rank: usize,
}

impl Presence {
    pub fn enter(segment: &Arc<Segment>, rank: usize) -> Result<Self> {
        segment.rank_state(rank).presence.0.store(getpid().as_raw_nonzero().get(), Release);
        Ok(Self { segment: Arc::clone(segment), rank })
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        let own = getpid().as_raw_nonzero().get();
        // A forked child's copy does not speak for the rank.
        let mark = &self.segment.rank_state(self.rank).presence.0;
        let _ = mark.compare_exchange(own, LEFT, Release, Acquire);
    }
}

pub fn has_left(mark: &Mark) -> bool {
    match mark.0.load(Acquire) {
        NOT_YET => false,
        LEFT => true,
        id => has_ended(id),
    }
}
