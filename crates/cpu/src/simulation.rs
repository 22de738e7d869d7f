//! How long the jobs of a pool would take on more threads than there are cores.
//!
//! One thread does all tasks of a job and times each. Those times are then replayed under the pool's
//! own rules. So the replay shows too few tasks, uneven ones, serial stretches and the cost of barriers. It
//! does not show threads that compete for memory, or a clock that slows down under load.
//!
//! An interruption of the one real thread would hold up all the simulated ones. So a job that has run before
//! keeps its total time, but each task's share of that goes by the shorter of its last two times.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};
use std::time::{Duration, Instant};

use crate::threads::{SPIN, STRAGGLING, Worker, stretch};

// These four are assumed, from the usual costs of a cache miss and of a futex.

/// From a job's announcement to its first task, and from its last task to the return.
const BARRIER: Duration = Duration::from_micros(2);
/// What each thread adds to that: its queue is filled, and every other thread looks into it.
const BARRIER_PER_THREAD: Duration = Duration::from_nanos(100);
/// What it takes the caller to wake one thread that sleeps.
const WAKE_CALL: Duration = Duration::from_micros(3);
/// What it then takes that thread to run.
const WAKE_UP: Duration = Duration::from_micros(30);

pub(crate) struct Simulation {
    /// When each thread falls asleep if it gets no task, on the simulated clock.
    sleeps_at: Vec<Instant>,
    /// The present kernel's address, and how many jobs it has run.
    place: (usize, usize),
    /// The tasks' times when the job at each place last ran.
    earlier: HashMap<(usize, usize), Vec<Duration>>,
    /// What all jobs have really taken, and what they would have.
    real: Duration,
    simulated: Duration,
}

impl Simulation {
    pub fn new(threads: usize) -> Self {
        let (place, earlier, real, simulated) = Default::default();
        Self { sleeps_at: vec![Instant::now() + SPIN; threads], place, earlier, real, simulated }
    }

    /// The jobs that follow are those of the kernel at `address`.
    pub fn enter_kernel(&mut self, address: usize) {
        self.place = (address, 0);
    }

    /// The simulated clock. Between jobs it runs as the real one does.
    pub fn now(&self) -> Instant {
        Instant::now() + self.simulated - self.real
    }

    pub fn run(&mut self, tasks: usize, task: &dyn Fn(usize, &mut Worker)) {
        let (start, began, threads) = (self.now(), Instant::now(), self.sleeps_at.len());
        let mut times = Vec::with_capacity(tasks);
        for thread in 0..threads {
            // Each packs its operands anew, but into the same memory, since each would find its own in its cache.
            let mut worker = Worker::new(0);
            for index in stretch(tasks, thread, threads) {
                let began = Instant::now();
                task(index, &mut worker);
                times.push(began.elapsed());
            }
        }
        if let Some(earlier) = self.earlier.insert(self.place, times.clone())
            && earlier.len() == tasks
        {
            spread_interruptions(&mut times, &earlier);
        }
        self.place.1 += 1;
        self.simulated += replay(&times, start, &mut self.sleeps_at) - start;
        self.real += began.elapsed();
    }
}

fn spread_interruptions(times: &mut [Duration], earlier: &[Duration]) {
    let total: Duration = times.iter().sum();
    times.iter_mut().zip(earlier).for_each(|(time, &earlier)| *time = earlier.min(*time));
    let undisturbed = times.iter().sum::<Duration>().max(Duration::from_nanos(1));
    times.iter_mut().for_each(|time| *time = time.mul_f64(total.div_duration_f64(undisturbed)));
}

/// When a job ends that begins at `start`, and whose tasks take these `times`.
fn replay(times: &[Duration], start: Instant, sleeps_at: &mut [Instant]) -> Instant {
    let threads = sleeps_at.len();
    let stretches: Vec<_> = (0..threads).map(|it| stretch(times.len(), it, threads)).collect();
    let mut queues = stretches.clone();
    // Each thread with the time from which it is free, and the queue of its last task.
    let (mut free, mut caller) = (BinaryHeap::new(), start);
    for (thread, &asleep) in sleeps_at.iter().enumerate().skip(1) {
        let mut ready = start;
        if start > asleep {
            caller += WAKE_CALL;
            ready = caller + WAKE_UP;
        }
        free.push(Reverse((ready, thread, thread)));
    }
    free.push(Reverse((caller, 0, 0)));
    let mut end = caller;
    while let Some(Reverse((now, thread, last_queue))) = free.pop() {
        let mut order = (0..threads).map(|distance| (thread + distance) % threads);
        let Some(queue) = order.find(|&queue| !queues[queue].is_empty()) else {
            sleeps_at[thread] = now + STRAGGLING;
            continue;
        };
        let index = if queue == thread { queues[queue].next() } else { queues[queue].next_back() };
        let mut time = times[index.expect("the queue is not empty")];
        if queue != last_queue {
            // It must first pack what the queue's owner packed in its first task.
            time = time.max(times[stretches[queue].start]);
        }
        end = end.max(now + time);
        free.push(Reverse((now + time, thread, queue)));
    }
    // The caller too falls asleep if it waits for long.
    let wake_up = if end > sleeps_at[0] { WAKE_UP } else { Duration::ZERO };
    sleeps_at.iter_mut().filter(|it| **it > end).for_each(|it| *it = end + SPIN);
    end + wake_up + BARRIER + BARRIER_PER_THREAD * threads as u32
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;
    use std::sync::Mutex;

    use super::*;
    use crate::threads::Pool;

    /// The microseconds of a job without its barrier, after the threads have been `idle`.
    fn replayed(times: &[u64], threads: usize, idle: Duration) -> u128 {
        let times: Vec<_> = times.iter().copied().map(Duration::from_micros).collect();
        let busy = Instant::now();
        let end = replay(&times, busy + idle, &mut vec![busy + SPIN; threads]);
        (end - (busy + idle) - BARRIER - BARRIER_PER_THREAD * threads as u32).as_micros()
    }

    #[test]
    fn a_job_takes_as_long_as_its_busiest_thread() {
        let awake = |times: &[u64], threads| replayed(times, threads, Duration::ZERO);
        assert_eq!(awake(&[10; 8], 4), 20);
        assert_eq!(awake(&[10; 9], 4), 30);
        assert_eq!(awake(&[10; 3], 64), 10);
        // The second thread is done after 2, and takes the first one's last task.
        assert_eq!(awake(&[5, 20, 20, 1, 1], 2), 25);
        // That takes it as long as the first of that stretch, which includes the packing.
        assert_eq!(awake(&[20, 5, 5, 6, 6], 2), 32);
    }

    #[test]
    fn sleeping_threads_start_late() {
        let late = (3 * WAKE_CALL + WAKE_UP).as_micros();
        assert_eq!(replayed(&[100; 4], 4, 2 * SPIN), 100 + late);
    }

    #[test]
    fn threads_stay_awake_for_a_straggler_but_not_for_long() {
        for (straggler, are_awake) in [(STRAGGLING / 2, true), (2 * STRAGGLING, false)] {
            let (start, short) = (Instant::now(), Duration::from_micros(10));
            let mut sleeps_at = [start + SPIN; 3];
            let end = replay(&[straggler, short, short], start, &mut sleeps_at);
            assert_eq!(sleeps_at.map(|it| it > end), [true, are_awake, are_awake]);
        }
    }

    #[test]
    fn an_interruption_is_spread_over_the_tasks() {
        let seconds = |times: [u64; 3]| times.map(Duration::from_secs);
        let mut times = seconds([1, 8, 3]);
        spread_interruptions(&mut times, &seconds([5, 2, 3]));
        assert_eq!(times, seconds([2, 4, 6]));
    }

    #[test]
    fn the_clock_counts_tasks_side_by_side() {
        let mut pool = Pool::simulated(8);
        let (start, began) = (pool.now(), Instant::now());
        let times = Mutex::new(Vec::new());
        pool.run(8, &|_, _| {
            let began = Instant::now();
            std::thread::sleep(Duration::from_millis(5));
            times.lock().unwrap().push(began.elapsed());
        });
        let (simulated, real) = (pool.now() - start, began.elapsed());
        // However busy this machine is, the clock has the longest task and lacks most of the other seven.
        assert!(simulated >= times.into_inner().unwrap().into_iter().max().unwrap());
        assert!(simulated + Duration::from_millis(20) < real, "{simulated:?} of {real:?}");
    }

    #[test]
    fn every_task_runs_once_and_each_thread_packs_for_itself() {
        let done = RefCell::new(Vec::new());
        let task =
            |index, worker: &mut Worker| done.borrow_mut().push((index, worker.must_fill(0, 7)));
        Simulation::new(3).run(5, &task);
        assert_eq!(done.take(), [(0, true), (1, false), (2, true), (3, false), (4, true)]);
    }
}
