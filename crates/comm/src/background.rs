//! The thread that reduces buckets, and the two ways of waiting for it.
//!
//! No destructor is trusted to end a borrow, since a handle can be leaked. A [`Pending`] bucket is
//! owned by the thread until it is handed back, and borrowed tensors are for a [`Scope`], which the
//! program never owns.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crate::bucket::{Bucket, Reducer};
use crate::communicator::Communicator;
use crate::error::{Error, Result, cannot};
use crate::link::Link;

type Job = Box<dyn FnOnce(&mut Reducer) + Send>;

/// Runs jobs in order. When dropped, it finishes them first.
pub(crate) struct Background {
    running: Option<(Sender<Job>, JoinHandle<()>)>,
}

impl Background {
    pub fn new() -> Result<Self> {
        let (jobs, queue) = mpsc::channel::<Job>();
        let work = move || {
            let mut reducer = Reducer::default();
            queue.into_iter().for_each(|job| job(&mut reducer));
        };
        let thread = thread::Builder::new().name("buckets".into()).spawn(work);
        Ok(Self { running: Some((jobs, thread.map_err(cannot("start a thread"))?)) })
    }

    pub fn run<B: Send + 'static>(
        &self,
        link: &Arc<Link>,
        job: impl FnOnce(&Link, &mut Reducer) -> Result<Bucket<B>> + Send + 'static,
    ) -> Pending<B> {
        let (reply, result) = mpsc::sync_channel(1);
        let shared = Arc::clone(link);
        let job = move |reducer: &mut Reducer| {
            let done = catch_unwind(AssertUnwindSafe(|| job(&shared, reducer)));
            // Nobody may be listening.
            let _ = reply.send(done.unwrap_or_else(|_| Err(shared.fail(panicked()))));
        };
        if let Some((jobs, _)) = &self.running {
            // If the thread is gone, so is `reply`, and the wait reports it.
            let _ = jobs.send(Box::new(job));
        }
        Pending { link: Arc::clone(link), result, arrived: None }
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        if let Some((jobs, thread)) = self.running.take() {
            drop(jobs);
            let _ = thread.join();
        }
    }
}

fn panicked() -> Error {
    Error::System("the thread that reduces buckets panicked".into())
}

/// A bucket on its way. If this is dropped, the bucket is still reduced, and then dropped too.
#[must_use = "the result comes from `wait`"]
pub struct Pending<B> {
    link: Arc<Link>,
    result: Receiver<Result<Bucket<B>>>,
    arrived: Option<Result<Bucket<B>>>,
}

impl<B> Pending<B> {
    /// Waits for the reduced bucket. After an error the tensors are dropped, and any memory that
    /// they stood for holds unspecified values.
    pub fn wait(self) -> Result<Bucket<B>> {
        let Self { link, result, arrived } = self;
        arrived.unwrap_or_else(|| link.blocking(|| result.recv().map_err(|_| panicked())?))
    }

    /// Waits at most `patience`, and tells whether [`wait`](Self::wait) would now return at once.
    pub fn ready_within(&mut self, patience: Duration) -> bool {
        if self.arrived.is_none() {
            self.arrived = match self.link.blocking(|| self.result.recv_timeout(patience)) {
                Ok(result) => Some(result),
                Err(RecvTimeoutError::Timeout) => None,
                Err(RecvTimeoutError::Disconnected) => Some(Err(panicked())),
            };
        }
        self.arrived.is_some()
    }
}

/// A communicator that can also start buckets of borrowed tensors: see [`Communicator::scope`].
pub struct Scope<'a> {
    communicator: &'a mut Communicator,
    started: Vec<Pending<BorrowedTensor>>,
    /// Invariant, so that `'a` cannot shrink to fit a tensor that dies inside the scope.
    borrows: PhantomData<fn(&'a ()) -> &'a ()>,
}

/// A `&mut [f32]` without its lifetime, so that the background thread can hold it.
struct BorrowedTensor(*mut [f32]);

// SAFETY: it is made only from a `&mut [f32]`, which is `Send`, and nothing else uses that borrow.
unsafe impl Send for BorrowedTensor {}

impl AsMut<[f32]> for BorrowedTensor {
    fn as_mut(&mut self) -> &mut [f32] {
        // SAFETY: it came from an exclusive borrow that outlives its scope, and the scope does not
        // end, even by a panic, until the job that holds it has.
        unsafe { &mut *self.0 }
    }
}

impl<'a> Scope<'a> {
    pub(crate) fn new(communicator: &'a mut Communicator) -> Self {
        Self { communicator, started: Vec::new(), borrows: PhantomData }
    }

    /// Starts to all-reduce a bucket. Its tensors hold the result when the scope ends.
    pub fn start(&mut self, bucket: Bucket<&'a mut [f32]>) {
        self.started.push(self.communicator.start(bucket.map(|tensor| BorrowedTensor(tensor))));
    }

    /// Waits for all the buckets that were started in this scope, and returns the first error.
    pub fn wait(&mut self) -> Result<()> {
        let results: Vec<_> = self.started.drain(..).map(Pending::wait).collect();
        results.into_iter().try_for_each(|result| result.map(drop))
    }
}

impl Drop for Scope<'_> {
    fn drop(&mut self) {
        if let Some(pending) = self.started.first() {
            // Only a panic leaves buckets here. The other ranks may never send theirs.
            pending.link.fail(Error::Cancelled);
        }
        let _ = self.wait();
    }
}

impl Deref for Scope<'_> {
    type Target = Communicator;

    fn deref(&self) -> &Communicator {
        self.communicator
    }
}

impl DerefMut for Scope<'_> {
    fn deref_mut(&mut self) -> &mut Communicator {
        self.communicator
    }
}
