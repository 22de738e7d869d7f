//! A ring buffer in shared memory, with one writer and one reader.

use std::slice;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, fence};

use crate::copy::copy;

/// The most bytes that are copied before the other end is shown them, so that both copy at once.
const SPAN: usize = 64 << 10;

/// The counters never wrap.
pub struct Ring<'a> {
    pub written: &'a AtomicU64,
    pub read: &'a AtomicU64,
    /// A power of two.
    pub capacity: usize,
    pub bytes: *mut u8,
}

impl Ring<'_> {
    /// Up to `len` adjacent bytes at `position`.
    fn span(&self, position: u64, len: usize) -> (*mut u8, usize) {
        let offset = position as usize & (self.capacity - 1);
        let most = (self.capacity - offset).min(self.capacity / 4).min(SPAN);
        (self.bytes.wrapping_add(offset), len.min(most))
    }

    /// Writes as much of `bytes` as there is room for, and returns how much.
    pub fn write(&self, bytes: &[u8]) -> usize {
        let written = self.written.load(Relaxed);
        let free = self.capacity - (written - self.read.load(Acquire)) as usize;
        let (end, mut done) = (bytes.len().min(free), 0);
        while done < end {
            let (start, len) = self.span(written + done as u64, end - done);
            // SAFETY: the span lies in the ring, within the `free` part, which the one reader gave up
            // by storing `read` and does not touch until `written` grows.
            copy(&bytes[done..][..len], unsafe { slice::from_raw_parts_mut(start, len) });
            done += len;
            self.written.store(written + done as u64, Release);
        }
        done
    }

    /// Fills as much of `buffer` as has been written, and returns how much.
    pub fn read(&self, buffer: &mut [u8]) -> usize {
        let read = self.read.load(Relaxed);
        let ready = (self.written.load(Acquire) - read) as usize;
        let (end, mut done) = (buffer.len().min(ready), 0);
        while done < end {
            let (start, len) = self.span(read + done as u64, end - done);
            // SAFETY: the span lies in the ring, within the `ready` part, which the one writer
            // published by storing `written` and does not touch until `read` grows.
            copy(unsafe { slice::from_raw_parts(start, len) }, &mut buffer[done..][..len]);
            done += len;
            self.read.store(read + done as u64, Release);
        }
        done
    }

    /// Whether the writer may have run out of room before the last `len` bytes were read.
    pub fn was_full_before(&self, len: usize) -> bool {
        // A writer fences before it sleeps. So either it sees the new room, or this sees its bytes.
        fence(SeqCst);
        (self.written.load(Relaxed) - self.read.load(Relaxed)) as usize + len >= self.capacity
    }
}
