//! A thread pool for many short jobs in a row.
//!
//! Each thread starts on its own stretch of a job's tasks, so that it meets the data that it wrote
//! in the job before, and then takes from the far end of the others'. A job ends when its tasks
//! are done, so a thread that the system has put aside delays nobody unless it holds one.
//!
//! Two pools in one process spin against each other as they wait for work. So this one can also do
//! without threads of its own, and have those of another as its guests for the length of a run.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, mpsc};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};

use crate::simulation::Simulation;

/// Waking a sleeping thread takes longer than most gaps between jobs.
pub(crate) const SPIN: Duration = Duration::from_micros(200);
/// How long a thread without tasks stays awake while others still have some. The next job follows
/// them at once, and waking dozens of threads for it would take longer than a small job does.
pub(crate) const STRAGGLING: Duration = Duration::from_millis(2);

/// The entry to another pool, such as OpenMP's. It calls `lead` once on this thread, has up to `helpers`
/// other threads call `help` meanwhile, and returns when all calls have. Neither function unwinds.
pub type ForkJoin = fn(helpers: usize, help: &(dyn Fn() + Sync), lead: &mut dyn FnMut());

/// What a task knows of the thread that runs it.
pub(crate) struct Worker {
    pub index: usize,
    job: u64,
    /// What this job has put in the thread's scratch memory.
    holds: [Option<usize>; 2],
}

impl Worker {
    pub fn new(index: usize) -> Self {
        Self { index, job: 0, holds: [None; 2] }
    }

    /// Whether `region` of the scratch memory holds something other than `content`. The caller
    /// then fills it, and later tasks of this job find it there.
    pub fn must_fill(&mut self, region: usize, content: usize) -> bool {
        self.holds[region].replace(content) != Some(content)
    }
}

struct Job<'a> {
    id: u64,
    task: &'a (dyn Fn(usize, &mut Worker) + Sync),
    owner: Thread,
}

/// The first and the end of a thread's remaining tasks, in the low and the high half.
#[repr(align(128))]
#[derive(Default)]
struct Queue(AtomicU64);

impl Queue {
    fn take(&self, from_front: bool) -> Option<usize> {
        let shrink = |range: u64| {
            ((range as u32 as u64) < range >> 32)
                .then(|| if from_front { range + 1 } else { range - (1 << 32) })
        };
        let range = self.0.fetch_update(AcqRel, Relaxed, shrink).ok()?;
        Some(if from_front { range as u32 as usize } else { (range >> 32) as usize - 1 })
    }
}

#[derive(Default)]
struct Shared {
    queues: Vec<Queue>,
    /// Valid while a task is taken and not finished.
    job: AtomicPtr<Job<'static>>,
    latest_job: AtomicU64,
    unfinished: AtomicUsize,
    panicked: AtomicBool,
    closing: AtomicBool,
    guests: Mutex<Vec<Thread>>,
}

pub(crate) struct Pool {
    shared: Arc<Shared>,
    helpers: Vec<JoinHandle<()>>,
    lender: Option<ForkJoin>,
    /// Stands in for the helpers.
    simulation: Option<Simulation>,
}

/// Brings a pool its guests.
pub(crate) struct Invitation(Arc<Shared>, ForkJoin);

impl Pool {
    /// A pool in which the caller is one of the `threads`. The others are its own, or else those of `lender`.
    pub fn new(threads: usize, lender: Option<ForkJoin>) -> std::io::Result<Self> {
        let mut pool = Self::without_helpers(threads, lender, None);
        if lender.is_some() {
            return Ok(pool);
        }
        // A thread allocates as it starts, which must be over before the first job.
        let (starting, started) = mpsc::channel::<()>();
        for index in 1..threads {
            let (shared, starting) = (Arc::clone(&pool.shared), starting.clone());
            let builder = thread::Builder::new().name(format!("shardwise-{index}"));
            pool.helpers.push(builder.spawn(move || {
                drop(starting);
                shared.serve(index);
            })?);
        }
        drop(starting);
        started.iter().for_each(drop);
        Ok(pool)
    }

    /// A pool in which the caller does the tasks of all `threads`.
    pub fn simulated(threads: usize) -> Self {
        Self::without_helpers(threads, None, Some(Simulation::new(threads)))
    }

    fn without_helpers(
        threads: usize,
        lender: Option<ForkJoin>,
        simulation: Option<Simulation>,
    ) -> Self {
        let queues = (0..threads).map(|_| Queue::default()).collect();
        let shared = Arc::new(Shared { queues, ..Shared::default() });
        Self { shared, helpers: Vec::new(), lender, simulation }
    }

    pub fn now(&self) -> Instant {
        self.simulation.as_ref().map_or_else(Instant::now, Simulation::now)
    }

    pub fn is_simulated(&self) -> bool {
        self.simulation.is_some()
    }

    /// Tells a simulation whose jobs follow.
    pub fn enter_kernel(&mut self, address: usize) {
        if let Some(simulation) = &mut self.simulation {
            simulation.enter_kernel(address);
        }
    }

    pub fn threads(&self) -> usize {
        self.shared.queues.len()
    }

    /// What it takes to get helpers, if it has none of its own and needs some.
    pub fn invitation(&self) -> Option<Invitation> {
        Some(Invitation(Arc::clone(&self.shared), self.lender.filter(|_| self.threads() > 1)?))
    }

    /// Calls `task` once with each number below `tasks`, and returns when all calls have.
    pub fn run(&mut self, tasks: usize, task: &(dyn Fn(usize, &mut Worker) + Sync)) {
        let mut worker = Worker::new(0);
        if tasks <= 1 || self.threads() == 1 {
            return (0..tasks).for_each(|index| task(index, &mut worker));
        }
        if let Some(simulation) = &mut self.simulation {
            return simulation.run(tasks, task);
        }
        assert!(u32::try_from(tasks).is_ok(), "a job has too many tasks");
        let shared = &*self.shared;
        let job = Job { id: shared.latest_job.load(Relaxed) + 1, task, owner: thread::current() };
        shared.job.store(std::ptr::from_ref(&job).cast_mut().cast(), Relaxed);
        shared.unfinished.store(tasks, Relaxed);
        for (thread, queue) in shared.queues.iter().enumerate() {
            let Range { start, end } = stretch(tasks, thread, shared.queues.len());
            queue.0.store(start as u64 | (end as u64) << 32, Release);
        }
        shared.latest_job.store(job.id, Release);
        self.helpers.iter().for_each(|helper| helper.thread().unpark());
        if self.lender.is_some() {
            shared.guests().iter().for_each(Thread::unpark);
        }
        shared.work(&mut worker);
        let has_ended = || shared.unfinished.load(Acquire) == 0;
        if !spin_until(STRAGGLING, has_ended) {
            sleep_until(has_ended);
        }
        assert!(!shared.panicked.swap(false, Relaxed), "a kernel panicked");
    }
}

impl Invitation {
    /// Does `work`, while the lender's threads serve the pool.
    pub fn host<R>(self, work: impl FnOnce() -> R) -> R {
        let Self(shared, fork_join) = self;
        let help = || {
            let index = {
                let mut guests = shared.guests();
                guests.push(thread::current());
                guests.len()
            };
            // A task's scratch memory goes by the index.
            if index < shared.queues.len() {
                shared.serve(index);
            }
        };
        let (mut work, mut result) = (Some(work), None);
        fork_join(shared.queues.len() - 1, &help, &mut || {
            result = work.take().map(|work| catch_unwind(AssertUnwindSafe(work)));
            shared.closing.store(true, Release);
            shared.guests().iter().for_each(Thread::unpark);
        });
        shared.guests().clear();
        shared.closing.store(false, Release);
        result.expect("the lender has called `lead`").unwrap_or_else(|cause| resume_unwind(cause))
    }
}

impl Shared {
    fn guests(&self) -> MutexGuard<'_, Vec<Thread>> {
        self.guests.lock().expect("no holder panics")
    }

    fn serve(&self, index: usize) {
        let mut worker = Worker::new(index);
        let mut seen = 0;
        while !self.closing.load(Acquire) {
            let has_news = || self.latest_job.load(Acquire) != seen || self.closing.load(Acquire);
            let has_ended = || self.unfinished.load(Relaxed) == 0 || has_news();
            if !(spin_until(STRAGGLING, has_ended) && spin_until(SPIN, has_news)) {
                sleep_until(has_news);
            }
            seen = self.latest_job.load(Acquire);
            self.work(&mut worker);
        }
    }

    fn work(&self, worker: &mut Worker) {
        let (mut finished, mut owner) = (0, None);
        for distance in 0..self.queues.len() {
            let queue = &self.queues[(worker.index + distance) % self.queues.len()];
            while let Some(index) = queue.take(distance == 0) {
                // SAFETY: `run` published the job before the task, and keeps it alive until the
                // task is reported below.
                let job = unsafe { &*self.job.load(Relaxed) };
                if std::mem::replace(&mut worker.job, job.id) != job.id {
                    worker.holds = [None; 2];
                }
                owner.get_or_insert_with(|| job.owner.clone());
                if catch_unwind(AssertUnwindSafe(|| (job.task)(index, worker))).is_err() {
                    self.panicked.store(true, Relaxed);
                }
                finished += 1;
            }
        }
        if let Some(owner) = owner
            && self.unfinished.fetch_sub(finished, AcqRel) == finished
        {
            owner.unpark();
        }
    }
}

/// The tasks that `thread` starts on.
pub(crate) fn stretch(tasks: usize, thread: usize, threads: usize) -> Range<usize> {
    (tasks * thread).div_ceil(threads)..(tasks * (thread + 1)).div_ceil(threads)
}

/// Spins for at most `limit`, offering the core to any thread that wants it. Tells whether it is `done`.
fn spin_until(limit: Duration, done: impl Fn() -> bool) -> bool {
    let mut since = None;
    loop {
        for _ in 0..128 {
            if done() {
                return true;
            }
            std::hint::spin_loop();
        }
        if since.get_or_insert_with(Instant::now).elapsed() > limit {
            return false;
        }
        thread::yield_now();
    }
}

/// Whoever makes it `done` must unpark this thread.
fn sleep_until(done: impl Fn() -> bool) {
    while !done() {
        thread::park();
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.closing.store(true, Release);
        for helper in self.helpers.drain(..) {
            helper.thread().unpark();
            // A helper catches every panic, so there is nothing to pass on.
            let _ = helper.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_exactly_once() {
        let mut pool = Pool::new(5, None).unwrap();
        for tasks in (0..40).cycle().take(2000) {
            let counts: Vec<_> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
            pool.run(tasks, &|task, _| _ = counts[task].fetch_add(1, Relaxed));
            assert!(counts.iter().all(|count| count.load(Relaxed) == 1));
        }
    }

    #[test]
    fn guests_take_tasks_and_leave_even_after_a_panic() {
        let lender: ForkJoin = |helpers, help, lead| {
            thread::scope(|scope| {
                (0..helpers).for_each(|_| _ = scope.spawn(help));
                lead();
            });
        };
        let mut pool = Pool::new(3, Some(lender)).unwrap();
        let invitation = pool.invitation().unwrap();
        assert!(catch_unwind(AssertUnwindSafe(|| invitation.host(|| panic!("in a run")))).is_err());
        for _ in 0..20 {
            // No task ends before three threads hold one.
            let (barrier, indices) = (std::sync::Barrier::new(3), AtomicUsize::new(0));
            pool.invitation().unwrap().host(|| {
                pool.run(3, &|_, worker| {
                    indices.fetch_or(1 << worker.index, Relaxed);
                    barrier.wait();
                });
            });
            assert_eq!(indices.into_inner(), 0b111);
        }
    }

    #[test]
    fn scratch_contents_are_forgotten_between_jobs() {
        let mut pool = Pool::new(3, None).unwrap();
        for _ in 0..200 {
            let [tasks, fills] = [(); 2].map(|()| [(); 3].map(|()| AtomicUsize::new(0)));
            pool.run(30, &|_, worker| {
                tasks[worker.index].store(1, Relaxed);
                fills[worker.index].fetch_add(usize::from(worker.must_fill(0, 7)), Relaxed);
            });
            assert_eq!(tasks.map(AtomicUsize::into_inner), fills.map(AtomicUsize::into_inner));
        }
    }

    #[test]
    fn a_panic_reaches_the_caller_and_spares_the_pool() {
        let mut pool = Pool::new(2, None).unwrap();
        assert!(
            catch_unwind(AssertUnwindSafe(|| pool.run(8, &|task, _| assert_ne!(task, 6)))).is_err()
        );
        let count = AtomicUsize::new(0);
        pool.run(8, &|_, _| _ = count.fetch_add(1, Relaxed));
        assert_eq!(count.into_inner(), 8);
    }
}
