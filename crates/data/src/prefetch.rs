//! Threads that fill a ring of buffers ahead of one consumer.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread::{self, JoinHandle};

use crate::{Error, Result};

/// Produces numbered items, in any order, into buffers that it is lent.
pub(crate) trait Filler: Send + 'static {
    type Buffer: Default + Send + 'static;

    /// Makes item `number`. It may give up once `stop` is set, as nobody will read the buffer.
    fn fill(&mut self, number: u64, buffer: &mut Self::Buffer, stop: &AtomicBool);
}

/// One thread, which is asked for an item at a time and sleeps in between.
struct Lane<B> {
    requests: SyncSender<(u64, B)>,
    filled: Receiver<B>,
    thread: JoinHandle<()>,
}

/// Gives items in order. Threads take turns, and each is given the buffer that the consumer has
/// just finished with, so there are never more buffers than threads, plus one.
pub(crate) struct Prefetcher<F: Filler> {
    remaining: Range<u64>,
    current: F::Buffer,
    /// Does the work when there are no threads.
    inline: F,
    /// The lane that holds the next item comes first.
    lanes: std::collections::VecDeque<Lane<F::Buffer>>,
    stop: Arc<AtomicBool>,
}

impl<F: Filler> Prefetcher<F> {
    pub fn new(numbers: Range<u64>, threads: usize, filler: impl Fn() -> F) -> Result<Self> {
        let mut prefetcher = Self {
            remaining: numbers.clone(),
            current: F::Buffer::default(),
            inline: filler(),
            lanes: Default::default(),
            stop: Arc::default(),
        };
        for first in numbers.take(threads) {
            let (requests, inbox) = sync_channel(1);
            let (outbox, filled) = sync_channel(1);
            let (mut filler, stop) = (filler(), Arc::clone(&prefetcher.stop));
            let work = move || {
                for (number, mut buffer) in [(first, F::Buffer::default())].into_iter().chain(inbox)
                {
                    filler.fill(number, &mut buffer, &stop);
                    if outbox.send(buffer).is_err() {
                        break;
                    }
                }
            };
            let thread = thread::Builder::new().name("loader".into()).spawn(work);
            let thread = thread.map_err(Error::Thread)?;
            prefetcher.lanes.push_back(Lane { requests, filled, thread });
        }
        Ok(prefetcher)
    }

    /// Waits for the next item.
    pub fn advance(&mut self) -> Option<&mut F::Buffer> {
        let number = self.remaining.next()?;
        if let Some(lane) = self.lanes.front() {
            let filled = lane.filled.recv().expect("a loader thread panicked");
            let spent = std::mem::replace(&mut self.current, filled);
            let ahead = number.saturating_add(self.lanes.len() as u64);
            if ahead < self.remaining.end {
                lane.requests.send((ahead, spent)).expect("a loader thread panicked");
            }
            self.lanes.rotate_left(1);
        } else {
            self.inline.fill(number, &mut self.current, &self.stop);
        }
        Some(&mut self.current)
    }

    /// The item that [`advance`](Self::advance) gave last.
    pub fn current(&self) -> &F::Buffer {
        &self.current
    }
}

impl<F: Filler> Drop for Prefetcher<F> {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Relaxed);
        for Lane { requests, filled, thread } in self.lanes.drain(..) {
            drop((requests, filled));
            // A panic has already been printed, and its item is no longer wanted.
            let _ = thread.join();
        }
    }
}
