//! Ranks that disagree, die or hang.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, getpgid, getpid, kill_process};
use shardwise_comm::{
    Bucket, Communicator, Compression, Error, GroupId, Op, Options, Result, Workers,
};

use crate::{
    PASSED, assert_same, is_rank, naive_sum, on_ranks, options, passed, start, this_test, values,
};

#[track_caller]
fn assert_says<T>(result: Result<T>, words: &str) {
    let message = result.err().expect("an error").to_string();
    assert!(message.contains(words), "{message}");
}

/// On 3 ranks, of which the last is the odd one.
pub fn disagreements(world: &mut Communicator) {
    let (rank, odd) = (world.rank(), usize::from(world.rank() == 2));
    assert_says(
        world.all_reduce(&mut vec![0f32; 4 + odd], Op::Sum),
        "is an all-reduce of 4 f32 on rank 0, but on rank 2 is an all-reduce of 5 f32",
    );
    assert_says(world.all_reduce(&mut [0f32], [Op::Sum, Op::Max][odd]), "differs in its op");
    assert_says(world.broadcast(&mut [0u8], odd), "differs in its root");
    assert_says(world.all_gather(&mut [0u8; 3], &[1 + odd, 1 - odd, 1]), "differs in its parts");
    let bucket = || Bucket::of(vec![0.0; 8]);
    let compression = [Compression::None, Compression::F16][odd];
    assert_says(world.start(bucket().compress(compression)).wait(), "compression");
    let across_lanes =
        if odd == 1 { world.barrier() } else { world.start(bucket()).wait().map(drop) };
    assert_says(across_lanes, "a bucket of 8 f32 on rank 0, but on rank 2 is a barrier");
    assert_says(
        world.start(bucket().accumulate(vec![0.0; 8 + odd])).wait(),
        ["a call with invalid arguments", "an accumulation of 9 values"][odd],
    );
    assert_says(world.broadcast(&mut [0u8], 3), "there is no rank 3 among 3");
    assert_says(world.reduce_scatter(&mut [0u32; 3], &[1, 2], Op::Sum), "do not cut 3 values");
    assert_says(world.start(bucket().op(Op::Max).compress(Compression::F16)).wait(), "only a sum");
    assert_says(world.send(&[0u8], rank), "name other ranks");
    if rank < 2 {
        let result =
            if rank == 0 { world.send(&[0u8; 3], 1) } else { world.receive(&mut [0u8; 4], 0) };
        assert_says(result, "rank 1 sends nothing and expects 4 bytes");
        assert_says(world.send(&[0u8], 1 - rank), "rank 0 sends 1 bytes and expects nothing");
    }

    let mut data = values(rank, 100);
    world.all_reduce(&mut data, Op::Sum).unwrap();
    assert_same(&data, &naive_sum(3, 100));
}

#[test]
fn ranks_that_disagree_all_get_an_error_and_can_go_on() {
    on_ranks(&[3], disagreements);
}

#[test]
fn a_rank_that_gives_up_on_a_mismatch_does_not_hide_it_from_the_others() {
    for _ in 0..5 {
        let group = &GroupId::random();
        thread::scope(|threads| {
            for rank in 0..16 {
                threads.spawn(move || {
                    let mut world = Communicator::join(rank, 16, group, &options()).unwrap();
                    let result = world.broadcast(&mut [0u8], usize::from(rank == 5));
                    world.canceller().cancel();
                    assert_says(result, "on rank 5 differs in its root");
                });
            }
        });
    }
}

#[test]
fn a_rank_that_is_cancelled_while_it_waits_takes_no_part_in_the_sum() {
    for len in [5, 300_000].repeat(5) {
        let group = &GroupId::random();
        let join = |rank| Communicator::join(rank, 2, group, &options()).unwrap();
        let (mut first, mut second) = thread::scope(|threads| {
            let other = threads.spawn(|| join(1));
            (join(0), other.join().unwrap())
        });
        let mut waiting = first.start(Bucket::of(vec![1.0; len]));
        // By then it has announced its call and sleeps, so the other's announcement wakes it.
        assert!(!waiting.ready_within(Duration::from_millis(30)));
        first.canceller().cancel();
        assert_eq!(
            second.start(Bucket::of(vec![1.0; len])).wait().err(),
            Some(Error::Gone { rank: 0 })
        );
        assert_eq!(waiting.wait().err(), Some(Error::Cancelled));
    }
}

#[test]
fn a_killed_rank_is_named_by_the_others_and_by_the_parent() {
    if is_rank() {
        let mut world = Communicator::from_env(&options()).unwrap();
        let victim: usize = std::env::var("VICTIM").unwrap().parse().unwrap();
        world.barrier().unwrap();
        if world.rank() == victim {
            thread::spawn(move || {
                sleep(Duration::from_millis(20 + 7 * victim as u64));
                kill_process(getpid(), Signal::KILL)
            });
        }
        let (mut data, mut small) = (vec![0.0; 300_000], [0f32; 8]);
        let error = loop {
            let step = world.scope(|world| {
                world.start(Bucket::of(&mut data));
                world.all_reduce(&mut small, Op::Sum)
            });
            if let Err(error) = step {
                break error;
            }
        };
        assert_eq!(error, Error::Gone { rank: victim });
        assert_eq!(world.barrier(), Err(error));
        return println!("{PASSED}");
    }
    for victim in 0..4 {
        let mut workers = start(4, |command| _ = command.env("VICTIM", victim.to_string()));
        // The parent kills any that have not stopped within two seconds, and those have not passed.
        assert!(matches!(workers.wait(), Err(Error::Worker { rank, .. }) if rank == victim));
        assert!((0..4).all(|rank| passed(&mut workers, rank) == (rank != victim)));
    }
}

#[test]
fn a_hung_rank_runs_into_the_time_out() {
    let (group, mut options) = (GroupId::random(), options());
    options.timeout = Duration::from_secs(1);
    let join = |rank| Communicator::join(rank, 3, &group, &options).unwrap();
    thread::scope(|threads| {
        let waiters = [0, 2].map(|rank| threads.spawn(move || join(rank).barrier()));
        let _hung = join(1);
        for waiter in waiters {
            assert_eq!(
                waiter.join().unwrap(),
                Err(Error::TimedOut { rank: 1, after: options.timeout })
            );
        }
    });
}

/// Has the other ranks wait in a barrier for rank 3, which most of them reach only through others.
/// Rank 2 is the first to wait for it, and comes so late that others time out before it does.
pub fn wait_for_rank_3(world: &mut Communicator) {
    let after = world.options().timeout;
    if world.rank() == 2 {
        sleep(after / 4);
    }
    assert_eq!(world.barrier(), Err(Error::TimedOut { rank: 3, after }));
}

fn impatient() -> Options {
    let mut options = options();
    (options.timeout, options.join_timeout) = (Duration::from_secs(1), Some(options.timeout));
    options
}

#[test]
fn a_hung_rank_is_named_and_not_those_that_wait_in_between() {
    let group = GroupId::random();
    let join = |rank| Communicator::join(rank, 8, &group, &impatient()).unwrap();
    thread::scope(|threads| {
        let others = (0..8).filter(|&rank| rank != 3);
        let waiters: Vec<_> =
            others.map(|rank| threads.spawn(move || wait_for_rank_3(&mut join(rank)))).collect();
        let _hung = join(3);
        waiters.into_iter().for_each(|waiter| waiter.join().unwrap());
    });
}

#[test]
fn a_patient_wait_lasts_for_a_busy_rank_that_is_reached_through_others() {
    on_ranks(&[4], |_| {
        let mut world = Communicator::from_env(&impatient()).unwrap();
        world.start_heartbeat().unwrap();
        let began = Instant::now();
        while world.rank() == 1 && began.elapsed() < 2 * world.options().timeout {}
        assert_eq!(world.patiently(|world| world.barrier()), Ok(()));
    });
}

/// Rank 1 is late, as it computes for longer than the time-out or else sleeps.
fn lateness(mut options: Options) {
    options.timeout = Duration::from_secs(1);
    options.join_timeout = Some(Duration::from_secs(30));
    let cases = [(true, true), (true, false), (false, true)];
    let mut worlds = cases.map(|_| Communicator::from_env(&options).unwrap());
    for (world, (is_busy, is_patient)) in worlds.iter_mut().zip(cases) {
        let (began, delay) = (Instant::now(), Duration::from_millis(2500));
        world.start_heartbeat().unwrap();
        if world.rank() == 0 {
            let met = if is_patient { world.patiently(|it| it.barrier()) } else { world.barrier() };
            let timed_out = Error::TimedOut { rank: 1, after: options.timeout };
            assert_eq!(met.err(), (!(is_busy && is_patient)).then_some(timed_out));
            sleep(delay.saturating_sub(began.elapsed()));
        } else {
            while is_busy && began.elapsed() < delay {}
            sleep(delay.saturating_sub(began.elapsed()));
            let _ = world.barrier();
        }
    }
}

#[test]
fn only_a_patient_wait_for_a_busy_rank_outlasts_the_time_out() {
    on_ranks(&[2], |_| lateness(options()));
}

#[test]
fn a_cancelled_wait_ends_and_the_others_are_told() {
    on_ranks(&[2], |world| {
        if world.rank() == 0 {
            let canceller = world.canceller();
            let pending = world.start(Bucket::of(vec![0.0]));
            thread::spawn(move || canceller.cancel());
            assert_eq!(pending.wait().err(), Some(Error::Cancelled));
        } else {
            assert_eq!(world.receive(&mut [0u8], 0), Err(Error::Gone { rank: 0 }));
        }
    });
}

#[test]
fn a_group_that_cannot_form_says_why() {
    let mut options = options();
    options.timeout = Duration::from_secs(1);
    for (ranks, words) in [
        (&[(0, 2), (1, 3)][..], "rank 0 expects 2 ranks, but rank 1 expects 3"),
        (&[(0, 3), (1, 3), (1, 3)], "two of them claim to be rank 1"),
        (&[(0, 3), (1, 3)], "rank 2 has not answered"),
        (&[(1, 2)], "rank 0 has not answered"),
        (&[(2, 2)], "there is no rank 2 among 2"),
        (&[(0, 1000)], "at most 256 ranks"),
    ] {
        let (group, options) = (&GroupId::random(), &options);
        thread::scope(|threads| {
            for &(rank, size) in ranks {
                threads.spawn(move || {
                    assert_says(Communicator::join(rank, size, group, options), words)
                });
            }
        });
    }
    assert_says(Workers::start(0, |_, _| ()), "1 to 256 workers");
}

#[test]
fn workers_outlive_the_thread_that_started_them_but_not_their_killed_parent() {
    if is_rank() {
        let mut world = Communicator::from_env(&options()).unwrap();
        sleep(Duration::from_millis(100));
        world.barrier().unwrap();
        println!("\nworker {}", std::process::id());
        return sleep(Duration::from_secs(60));
    }
    let arguments = this_test();
    if std::env::var_os("PARENT").is_some() {
        let start = move || Workers::start(2, |_, command| _ = command.args(&arguments));
        return thread::spawn(start).join().unwrap().unwrap().wait().unwrap();
    }
    let mut command = Command::new(std::env::current_exe().unwrap());
    let mut parent =
        command.args(arguments).env("PARENT", "").stdout(Stdio::piped()).spawn().unwrap();
    let lines = BufReader::new(parent.stdout.as_mut().unwrap()).lines().map(Result::unwrap);
    let ids: Vec<u32> =
        lines.filter_map(|line| line.strip_prefix("worker ")?.parse().ok()).take(2).collect();
    assert_eq!(ids.len(), 2);
    parent.kill().unwrap();
    parent.wait().unwrap();
    // On Linux, a process that nobody has collected yet still has its id, but no command line.
    let runs = |&id: &u32| match cfg!(target_os = "linux") {
        true => std::fs::read(format!("/proc/{id}/cmdline")).is_ok_and(|line| !line.is_empty()),
        false => getpgid(Pid::from_raw(id as i32)).is_ok(),
    };
    let killed = Instant::now();
    while ids.iter().any(runs) {
        assert!(killed.elapsed() < Duration::from_secs(20), "a worker is left behind");
        sleep(Duration::from_millis(10));
    }
}
