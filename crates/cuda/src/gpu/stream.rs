//! Streams and events.

use cudarc::driver::sys::{CUevent, CUevent_flags, CUresult, CUstream, CUstream_flags};

use super::libraries::driver::*;
use super::status::{Owned, call, get};
use crate::Result;

pub(super) struct Stream(Owned<CUstream, CUresult>);

pub(super) struct Event(Owned<CUevent, CUresult>);

impl Stream {
    pub fn new() -> Result<Self> {
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the stream is new, so this is its only owner.
        unsafe { Ok(Self(Owned::new(get!(cuStreamCreate(flags))?, cuStreamDestroy_v2))) }
    }

    pub fn raw(&self) -> CUstream {
        self.0.raw
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: `self` owns the stream, so it is alive.
        unsafe { call!(cuStreamSynchronize(self.raw())) }
    }

    pub fn is_busy(&self) -> Result<bool> {
        // SAFETY: `self` owns the stream, so it is alive.
        match unsafe { cuStreamQuery(self.raw()) } {
            CUresult::CUDA_SUCCESS => Ok(false),
            CUresult::CUDA_ERROR_NOT_READY => Ok(true),
            _ => self.wait().map(|()| false),
        }
    }

    /// Has `event` stand for the work so far.
    pub fn mark(&self, event: &Event) -> Result<()> {
        // SAFETY: the event and the stream are alive while their owners are borrowed.
        unsafe { call!(cuEventRecord(event.0.raw, self.raw())) }
    }

    /// Holds back later work until what `event` now stands for is done.
    pub fn follow(&self, event: &Event) -> Result<()> {
        // SAFETY: the event and the stream are alive while their owners are borrowed.
        unsafe { call!(cuStreamWaitEvent(self.raw(), event.0.raw, 0)) }
    }

    /// Calls `queue` with each number below `count`, and returns the seconds of each call's work.
    /// `wait` waits for the stream.
    pub fn time(
        &self,
        count: usize,
        mut queue: impl FnMut(usize) -> Result<()>,
        wait: impl FnOnce() -> Result<()>,
    ) -> Result<Vec<f64>> {
        let events = (0..=count).map(|_| Event::new(CUevent_flags::CU_EVENT_DEFAULT));
        let events = events.collect::<Result<Vec<_>>>()?;
        self.mark(&events[0])?;
        for (index, end) in events[1..].iter().enumerate() {
            queue(index)?;
            self.mark(end)?;
        }
        wait()?;
        // SAFETY: both events are alive and done.
        let between =
            |pair: &[Event]| unsafe { get!(cuEventElapsedTime_v2(pair[0].0.raw, pair[1].0.raw)) };
        events.windows(2).map(|pair| Ok(f64::from(between(pair)?) / 1e3)).collect()
    }
}

impl Event {
    pub fn new(flags: CUevent_flags) -> Result<Self> {
        // SAFETY: the event is new, so this is its only owner.
        unsafe { Ok(Self(Owned::new(get!(cuEventCreate(flags as u32))?, cuEventDestroy_v2))) }
    }
}
