//! Every call against its naive twin, bit for bit.

use std::time::Duration;

use bytemuck::{cast_slice, cast_slice_mut};
use shardwise_comm::{Bucket, Communicator, Error, Exchanger, GroupId, Op};

use crate::{assert_same, cut, naive, naive_sum, on_ranks, options, values};

/// Around a cache line and a round, and longer than all the slots and rings.
const LENGTHS: [usize; 9] = [0, 1, 2, 17, 1024, 32_767, 32_769, 200_003, 1_100_001];

pub fn reductions(world: &mut Communicator) {
    let (rank, size) = (world.rank(), world.size());
    for len in LENGTHS {
        let mut data = values(rank, len);
        world.all_reduce(&mut data, Op::Sum).unwrap();
        assert_same(&data, &naive_sum(size, len));
    }
    let mut data = values(rank, 5000);
    world.all_reduce(&mut data, Op::Max).unwrap();
    assert_same(&data, &naive(size, |rank| values(rank, 5000), f32::max));

    let mut flags: Vec<_> = (0..size).map(|i| if i == rank { f64::NAN } else { 1.0 }).collect();
    world.all_reduce(&mut flags, Op::Max).unwrap();
    assert!(flags.iter().all(|flag| flag.is_nan()));
    let mut counts = [1 << 40, rank as u64];
    world.all_reduce(&mut counts, Op::Sum).unwrap();
    assert_eq!(counts, [size << 40, size * (size - 1) / 2].map(|count| count as u64));

    for unit in [1, 300_001] {
        let parts: Vec<_> = (0..size).map(|rank| (rank + 2) % 3 * unit).collect();
        let len = parts.iter().sum();
        let mut data = values(rank, len);
        let own = world.reduce_scatter(&mut data, &parts, Op::Sum).unwrap();
        let sum = naive_sum(size, len);
        assert_same(own, &cut(&sum, &parts)[rank]);
        world.all_gather(&mut data, &parts).unwrap();
        assert_same(&data, &sum);
    }
}

pub fn copies(world: &mut Communicator) {
    let (rank, size) = (world.rank(), world.size());
    for (root, len) in [(0, 0), (0, 5), (size - 1, 100), (size / 2, 1_100_001)] {
        let mut data = values(rank, len);
        world.broadcast(&mut data, root).unwrap();
        assert_same(&data, &values(root, len));
    }
    let part = |rank| values(rank, rank * 70_001);
    assert!(world.all_gather_uneven(&part(rank)).unwrap().into_iter().eq((0..size).map(part)));
    if size == 1 {
        return;
    }
    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    let mut got = vec![0.0; 400_000];
    world.exchange(&[(next, &values(rank, 400_000))], &mut [(previous, &mut got)]).unwrap();
    assert_same(&got, &values(previous, 400_000));

    let mut word = *b"....";
    if rank == 0 {
        world.send(b"ping", size - 1).unwrap();
    } else if rank == size - 1 {
        world.receive(&mut word, 0).unwrap();
        assert_eq!(&word, b"ping");
    }
    world.barrier().unwrap();
}

pub fn buckets(world: &mut Communicator) {
    let (rank, size) = (world.rank(), world.size());
    // Fused, exactly at the limit, past it, and empty.
    let lengths = [3, 0, 997, 1, 50_000, 600, 600, 7];
    let len = lengths.iter().sum();
    let mut collected = Bucket::default();
    cut(&values(rank, len), &lengths).into_iter().for_each(|tensor| collected.push(tensor));
    let fused = world.start(collected);
    std::mem::forget(world.start(Bucket::of(values(rank, 9))));
    let largest = world.start(Bucket::of(values(rank, 100)).op(Op::Max));
    let empty = world.start(Bucket::<Vec<f32>>::default());
    let wanted = naive(size, |rank| values(rank, 100), f32::max);
    assert_same(&largest.wait().unwrap().tensors[0], &wanted);
    assert_same(&fused.wait().unwrap().tensors.concat(), &naive_sum(size, len));
    assert!(empty.wait().unwrap().tensors.is_empty());

    // Both lanes at once.
    let mut tensors: Vec<_> = (0..300).map(|i| values(rank, i * 7)).collect();
    let interleaved = world.scope(|world| {
        for (i, tensor) in tensors.iter_mut().enumerate() {
            world.start(Bucket::of(tensor));
            if i % 10 == 0 {
                let mut small = values(rank, i);
                world.all_reduce(&mut small, Op::Sum)?;
                assert_same(&small, &naive_sum(size, i));
            }
        }
        Ok::<_, Error>(())
    });
    interleaved.unwrap();
    tensors.iter().for_each(|tensor| assert_same(tensor, &naive_sum(size, tensor.len())));
}

/// Around the lengths at which a message takes another ring, and past the largest.
pub fn planned_exchanges(world: &mut Communicator) {
    let (rank, size) = (world.rank(), world.size());
    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    let job = move |exchanger: Exchanger| {
        for len in [1, 2048, 4097, 3, 16_385, 65_537, 600_001, 4096, 250_000] {
            let (sent, mut got) = (values(rank, len), vec![0.0; len]);
            exchanger
                .exchange([(next, cast_slice(&sent))], [(previous, cast_slice_mut(&mut got))])?;
            assert_same(&got, &values(previous, len));
        }
        Ok(())
    };
    let pending = world.start_exchanges::<Vec<f32>>(job);
    world.run_exchanges(job).unwrap();
    pending.wait().unwrap();
}

#[test]
fn planned_exchanges_arrive_whole_on_two_lanes_at_once() {
    on_ranks(&[2, 3], planned_exchanges);
}

#[test]
fn reductions_match_naive_ones() {
    on_ranks(&[1, 2, 3, 5], reductions);
}

#[test]
fn copies_arrive_whole() {
    on_ranks(&[1, 2, 3, 5], copies);
}

#[test]
fn buckets_match_naive_sums() {
    on_ranks(&[1, 2, 3, 5], buckets);
}

#[test]
fn many_more_workers_than_cores_stay_out_of_dev_shm() {
    on_ranks(&[17], |world| {
        let mut data = values(world.rank(), 100_000);
        world.all_reduce(&mut data, Op::Sum).unwrap();
        assert_same(&data, &naive_sum(17, 100_000));
        let mut counts = [world.rank() as u32; 100];
        world.all_reduce(&mut counts, Op::Sum).unwrap();
        assert_eq!(counts, [17 * 16 / 2; 100]);
        if cfg!(all(target_os = "linux", not(feature = "posix"))) {
            let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
            assert!(maps.contains("/memfd:shardwise") && !maps.contains("/dev/shm"));
        }
    });
}

/// A tensor that holds up the background thread until it is let go.
struct Held(Vec<f32>, std::sync::mpsc::Receiver<()>);

impl AsMut<[f32]> for Held {
    fn as_mut(&mut self) -> &mut [f32] {
        if std::thread::current().name() == Some("buckets") {
            self.1.recv().unwrap_err();
        }
        &mut self.0
    }
}

pub fn overtaking(world: &mut Communicator) {
    let (hold, gate) = std::sync::mpsc::channel();
    // The other ranks are then stuck in the middle of the bucket.
    let hold = (world.rank() == 0).then_some(hold);
    let mut pending = world.start(Bucket::of(Held(values(world.rank(), 500_000), gate)));
    assert!(!pending.ready_within(Duration::from_millis(20)));
    let mut ranks = [1u32];
    world.all_reduce(&mut ranks, Op::Sum).unwrap();
    assert_eq!(ranks[0] as usize, world.size());
    drop(hold);
    assert_same(&pending.wait().unwrap().tensors[0].0, &naive_sum(world.size(), 500_000));
}

#[test]
fn an_urgent_call_passes_a_stuck_bucket() {
    on_ranks(&[3], overtaking);
}

#[test]
fn a_barrier_holds_until_the_last_rank_and_its_waiters_sleep() {
    on_ranks(&[2], |world| {
        let processor_time = || {
            let time = rustix::time::clock_gettime(rustix::time::ClockId::ThreadCPUTime);
            Duration::try_from(time).unwrap()
        };
        let (late, start) = (Duration::from_millis(400), processor_time());
        world.barrier().unwrap();
        if world.rank() == 1 {
            std::thread::sleep(late);
        }
        world.barrier().unwrap();
        if world.rank() == 0 {
            assert!(world.counters().waited >= late / 4);
            assert!(processor_time() - start < late / 8);
        }
    });
}

#[test]
fn threads_join_by_rank_size_and_id_again_and_again() {
    let group = GroupId::random();
    std::thread::scope(|threads| {
        for rank in 0..3 {
            let group = GroupId::from(group.to_string());
            threads.spawn(move || {
                for _ in 0..5 {
                    let mut world = Communicator::join(rank, 3, &group, &options()).unwrap();
                    assert_eq!((world.rank(), world.local_rank(), world.size()), (rank, rank, 3));
                    let mut data = values(rank, 100);
                    world.all_reduce(&mut data, Op::Sum).unwrap();
                    assert_same(&data, &naive_sum(3, 100));
                }
            });
        }
    });
}
