//! Tells a rank that is busy from one that hangs.
//!
//! A thread sends the other ranks a heartbeat for as long as its process computes, reads or writes.
//! One that is stopped, deadlocked or stuck in a system call does none of that.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

use crate::error::{Result, cannot};
use crate::link::Link;

const BEATS_PER_TIMEOUT: u32 = 4;
/// Threads that only poll stay under a hundredth of a core, and under this many bytes a second.
const IDLE_BYTES: f64 = 1024.0;

/// Beats until it is dropped.
pub struct Heartbeat {
    running: Option<(Sender<()>, JoinHandle<()>)>,
}

impl Heartbeat {
    pub fn start(link: Arc<Link>, timeout: Duration) -> Result<Self> {
        let interval = (timeout / BEATS_PER_TIMEOUT).max(Duration::from_millis(50));
        let (stay, dropped) = mpsc::channel();
        let beat = move || {
            let mut before = Usage::now();
            while dropped.recv_timeout(interval) == Err(RecvTimeoutError::Timeout) {
                let now = Usage::now();
                if now.shows_work_since(before, interval) {
                    link.beat();
                }
                before = now;
            }
        };
        let thread = thread::Builder::new().name("heartbeat".into()).spawn(beat);
        Ok(Self { running: Some((stay, thread.map_err(cannot("start a thread"))?)) })
    }
}

impl Drop for Heartbeat {
    fn drop(&mut self) {
        if let Some((stay, thread)) = self.running.take() {
            drop(stay);
            let _ = thread.join();
        }
    }
}

/// What all threads of this process have used so far.
#[derive(Clone, Copy)]
struct Usage {
    cpu: Duration,
    /// Read and written. Only Linux counts them.
    bytes: u64,
}

impl Usage {
    fn now() -> Self {
        let counters = std::fs::read_to_string("/proc/self/io").unwrap_or_default();
        let bytes = counters.lines().filter_map(|line| match line.split_once(": ")? {
            // Only the last counts what is read through a memory map.
            ("rchar" | "wchar" | "read_bytes", count) => count.parse::<u64>().ok(),
            _ => None,
        });
        let cpu = Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap_or_default();
        Self { cpu, bytes: bytes.sum() }
    }

    fn shows_work_since(self, before: Self, interval: Duration) -> bool {
        // The extra second's worth covers this thread's own reading of the counters.
        let idle_bytes = IDLE_BYTES * (1.0 + interval.as_secs_f64());
        self.cpu.saturating_sub(before.cpu) > interval / 100
            || self.bytes.saturating_sub(before.bytes) as f64 > idle_bytes
    }
}
