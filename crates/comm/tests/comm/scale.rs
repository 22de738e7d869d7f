//! Many ranks and several machines, as threads over a transport that counts what they send.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Condvar, Mutex};
use std::time::{Duration, Instant};

use shardwise_comm::transport::{Incoming, Lane, Outgoing, Patience, Transport};
use shardwise_comm::{Bucket, Communicator, Compression, Error, Op, Place, Result};

use crate::{assert_same, cut, naive, options, values};

type Queue = VecDeque<Vec<u8>>;

#[derive(Default)]
struct Mailbox {
    /// By lane and sender.
    messages: Mutex<HashMap<(usize, usize), Queue>>,
    filled: Condvar,
}

/// The receiver and the length of each message that a rank has sent.
type Log = Mutex<Vec<(usize, usize)>>;

struct Counting {
    rank: usize,
    mailboxes: Arc<Vec<Mailbox>>,
    log: Arc<Log>,
}

impl Transport for Counting {
    fn name(&self) -> &'static str {
        "counting"
    }

    fn exchange(
        &self,
        lane: Lane,
        sends: &[Outgoing],
        receives: &mut [Incoming],
        patience: Patience,
    ) -> Result<()> {
        for &(to, bytes) in sends {
            self.log.lock().unwrap().push((to, bytes.len()));
            let Mailbox { messages, filled } = &self.mailboxes[to];
            let key = (lane as usize, self.rank);
            messages.lock().unwrap().entry(key).or_default().push_back(bytes.to_vec());
            filled.notify_all();
        }
        let (Mailbox { messages, filled }, since) = (&self.mailboxes[self.rank], Instant::now());
        let mut messages = messages.lock().unwrap();
        for (from, buffer) in receives {
            let message = loop {
                match messages.entry((lane as usize, *from)).or_default().pop_front() {
                    Some(message) => break message,
                    None => patience.check(*from, since)?,
                }
                messages = filled.wait_timeout(messages, Duration::from_millis(200)).unwrap().0;
            };
            buffer.copy_from_slice(&message);
        }
        Ok(())
    }
}

/// Runs `test` on each of `size` ranks, and returns what each gives.
fn on_threads<T: Send>(size: usize, test: impl Fn(Communicator, &Log) -> T + Sync) -> Vec<T> {
    let mailboxes = Arc::new((0..size).map(|_| Mailbox::default()).collect::<Vec<_>>());
    let run = &|rank| {
        let log = Arc::default();
        let transport = Counting { rank, mailboxes: Arc::clone(&mailboxes), log: Arc::clone(&log) };
        let place = Place { rank, local_rank: 0, size };
        test(Communicator::over(Box::new(transport), place, &options()).unwrap(), &log)
    };
    std::thread::scope(|threads| {
        let ranks: Vec<_> = (0..size).map(|rank| threads.spawn(move || run(rank))).collect();
        ranks.into_iter().map(|rank| rank.join().unwrap()).collect()
    })
}

fn take(log: &Log) -> Vec<(usize, usize)> {
    std::mem::take(&mut log.lock().unwrap())
}

/// Whole numbers, whose sum is exact in any order.
fn whole(rank: usize, len: usize) -> Vec<f32> {
    values(rank, len).into_iter().map(|x| x.round() + 0.0).collect()
}

fn whole_sum(size: usize, len: usize) -> Vec<f32> {
    naive(size, |rank| whole(rank, len), |a, b| a + b)
}

#[test]
fn no_rank_sends_over_20_messages_for_a_small_collective() {
    for size in [4, 7, 9, 100, 255, 256] {
        let sums = [8, 1024].map(|len| whole_sum(size, len));
        let rounded_sums = on_threads(size, |mut world, log| {
            let (rank, rounds) = (world.rank(), size.next_power_of_two().ilog2() as usize);
            // One pass agrees on the call, and carries up to 32 bytes.
            let assert_passes = |passes: usize, call: &str| {
                let sent = take(log).len();
                assert!(
                    sent <= (passes * rounds).min(20),
                    "{call}: {sent} messages of {size} ranks"
                );
            };
            world.barrier().unwrap();
            assert_passes(1, "barrier");
            for (sum, passes) in sums.iter().zip([1, 2]) {
                let mut data = whole(rank, sum.len());
                world.all_reduce(&mut data, Op::Sum).unwrap();
                assert_same(&data, sum);
                assert_passes(passes, "all-reduce");

                let mut data = values(rank, sum.len());
                world.broadcast(&mut data, size / 3).unwrap();
                assert_same(&data, &values(size / 3, sum.len()));
                assert_passes(passes, "broadcast");
            }
            for (unit, passes) in [(2, 1), (9, 2)] {
                let part = |rank| values(rank, (rank + 1) % 4 * unit);
                let wanted: Vec<_> = (0..size).map(part).collect();
                assert_eq!(world.all_gather_uneven(&part(rank)).unwrap(), wanted);
                assert_passes(passes, "uneven all-gather");

                let lengths: Vec<_> = wanted.iter().map(Vec::len).collect();
                let mut all = vec![0.0; lengths.iter().sum()];
                all[lengths[..rank].iter().sum()..][..lengths[rank]].copy_from_slice(&part(rank));
                world.all_gather(&mut all, &lengths).unwrap();
                assert_same(&all, &wanted.concat());
                assert_passes(passes, "all-gather");
            }
            let (mut data, mut parts) = (whole(rank, 1024), vec![1024 / size; size]);
            parts[1] += 1024 % size;
            let own = world.reduce_scatter(&mut data, &parts, Op::Sum).unwrap();
            assert_same(own, &cut(&sums[1], &parts)[rank]);
            assert_passes(3, "reduce-scatter");

            let mut bucket = world.start(Bucket::of(values(rank, 500))).wait().unwrap();
            assert_passes(2, "bucket");
            bucket.tensors.remove(0)
        });
        rounded_sums.iter().for_each(|sum| assert_same(sum, &rounded_sums[0]));
        let wanted = naive(size, |rank| values(rank, 500), |a, b| a + b);
        assert!(
            rounded_sums[0].iter().zip(wanted).all(|(got, wanted)| (got - wanted).abs() < 0.01)
        );
    }
}

#[test]
fn many_ranks_all_hear_of_the_one_that_disagrees() {
    on_threads(21, |mut world, _| {
        let (rank, is_odd) = (world.rank(), world.rank() == 13);
        let earlier = world.start(Bucket::of(whole(rank, 50)));
        let result = match is_odd {
            true => world.start(Bucket::of(vec![0.0; 3])).wait().map(drop),
            false => world.all_reduce(&mut [0f32; 3], Op::Sum),
        };
        let words =
            "call 2 is an all-reduce of 3 f32 on rank 0, but on rank 13 is a bucket of 3 f32";
        assert_eq!(result, Err(Error::Mismatch(words.into())));
        assert_same(&earlier.wait().unwrap().tensors[0], &whole_sum(21, 50));

        // The odd rank makes no further call, and must still pass the others' announcements on.
        let error = world.broadcast(&mut [0u8], if is_odd { 21 } else { 0 }).unwrap_err();
        let words =
            if is_odd { "no rank 21" } else { "on rank 13 is a call with invalid arguments" };
        assert!(error.to_string().contains(words), "{error}");
    });
}

const LARGE: usize = 30_001;

/// Four large sums of `LARGE` values, of which one is in 16 bits, where some ranks share machines.
pub fn sums_across_machines(world: &mut Communicator) {
    let (rank, size) = (world.rank(), world.size());
    let sum = whole_sum(size, LARGE);
    let plain = world.start(Bucket::of(whole(rank, LARGE)));
    let narrow = Bucket::of(whole(rank, LARGE)).compress(Compression::Bf16);
    let narrow = world.start(narrow.accumulate(vec![0.0; LARGE]));
    let mut data = whole(rank, LARGE);
    world.all_reduce(&mut data, Op::Sum).unwrap();
    assert_same(&data, &sum);
    assert_same(&plain.wait().unwrap().tensors[0], &sum);

    // What was sent and what was kept make up the sum.
    let narrow = narrow.wait().unwrap();
    let mut kept = narrow.accumulation.unwrap();
    world.all_reduce(&mut kept, Op::Sum).unwrap();
    let total: Vec<_> =
        narrow.tensors[0].iter().zip(kept).map(|(sent, kept)| sent + kept).collect();
    assert_eq!(total, sum);
}

#[test]
fn only_a_ranks_part_of_a_large_sum_leaves_its_machine() {
    // A letter for each rank's machine, and the fewest ranks that a machine has.
    for (layout, parts) in [("aaaabbbb", 4), ("abcabcabc", 3), ("abbacbcbc", 2), ("baaa", 1)] {
        let machine = |rank: usize| &layout[rank..=rank];
        let machines = layout.chars().collect::<std::collections::HashSet<_>>().len();
        for shares_memory in [false, true] {
            on_threads(layout.len(), |world, log| {
                let own = machine(world.rank());
                let mut world = world.on_machine(own, shares_memory).unwrap();
                take(log);
                sums_across_machines(&mut world);
                let (mut within, mut across) = (0, 0);
                for (to, len) in take(log) {
                    *(if machine(to) == own { &mut within } else { &mut across }) += len;
                }
                let (bytes, announcements) = ((4 + 4 + 4 + 2) * LARGE, 2500);
                let least = bytes / parts * 2 * (machines - 1) / machines;
                assert!(across < least + announcements, "{layout}: {across} bytes, not {least}");
                assert!(!shares_memory || within < announcements, "{layout}: {within} bytes");
            });
        }
    }
}

/// With `true`, it panics when the background thread takes it up, which is after the ranks have agreed on the call.
struct Faulty(Vec<f32>, bool);

impl AsMut<[f32]> for Faulty {
    fn as_mut(&mut self) -> &mut [f32] {
        assert!(!self.1 || std::thread::current().name() != Some("buckets"));
        &mut self.0
    }
}

#[test]
fn a_rank_that_fails_within_a_machine_is_named_by_its_rank_in_the_world() {
    on_threads(4, |world, _| {
        let rank = world.rank();
        let mut world = world.on_machine(["a", "b", "b", "b"][rank], true).unwrap();
        // The mock tells of no failure, so rank 0 stops too, or it would wait for the time-out.
        let fails = rank == 0 || rank == 3;
        let error = world.start(Bucket::of(Faulty(vec![0.0; LARGE], fails))).wait().err().unwrap();
        assert!(fails || error == Error::Gone { rank: 3 }, "{error}");
    });
}
