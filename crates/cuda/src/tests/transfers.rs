//! The kernels that compress a sum, against the host's communicator.

use std::sync::{Arc, Mutex};
use std::thread;

use shardwise_comm::{Bucket, Communicator, Compression, GroupId, Op, Options, TransportKind};
use shardwise_graph::ops::Uniform;
use shardwise_graph::{DType, Precision};

use crate::launch::{Addresses, Memory, Tensor};
use crate::lower::Lowering;
use crate::{Cuda, Group, Schedule, Target, Tuning};

pub const COMPRESSIONS: [Compression; 7] = [
    Compression::None,
    Compression::F16,
    Compression::Bf16,
    Compression::Threshold(0.25),
    Compression::TopK(1e-6),
    Compression::TopK(0.1),
    Compression::TopK(1.0),
];

/// Sums state 0, which has `count` values, into state 1.
pub fn schedule(target: Target, compression: Compression, count: usize) -> Schedule {
    let [kept, totals] = [0, 1].map(|index| Tensor {
        memory: Memory::State(index),
        offset: 0,
        dtype: DType::F32,
        shape: vec![count],
        pitch: count,
    });
    let mut lowering = Lowering::new(Precision::F32, target);
    lowering.compression = compression;
    lowering.compressed_sum(&kept, &totals);
    Schedule::from_lowering(lowering, 0)
}

/// By the step, values that tie, that are smooth, that f16 cannot hold unscaled, or that overflow.
fn gradient(rank: usize, step: usize, count: usize) -> Vec<f32> {
    let key = Uniform { shape: Vec::new(), stream: (10 * rank + step) as u64, first: 0 }.key(&[]);
    let value = |at: usize| match (step, Uniform::draw(key, at as u64) - 0.5) {
        (0, draw) => (8.0 * draw).round() / 8.0,
        (2, draw) => draw * 1e20,
        (3, _) if at % 4000 == rank => [f32::NAN, f32::INFINITY][rank % 2],
        (_, draw) => draw,
    };
    (0..count).map(value).collect()
}

fn assert_same(found: &[f32], expected: &[f32], what: &str) {
    let differs =
        |&at: &usize| found[at] != expected[at] && !(found[at].is_nan() && expected[at].is_nan());
    if let Some(at) = (0..expected.len()).find(differs) {
        panic!("{what}: {} for {} at {at}", found[at], expected[at]);
    }
}

fn compare(cuda: &Cuda, group: &Group, compression: Compression, count: usize) {
    let (rank, schedule) = (cuda.target().rank, schedule(cuda.target(), compression, count));
    let arena = cuda.allocate(schedule.arena_bytes()).unwrap();
    let [mut kept, mut totals] = [(); 2].map(|()| cuda.state(4 * count).unwrap());
    let states = vec![kept.address(), totals.address()];
    let addresses = Addresses::new(&schedule, arena.address(), states, Vec::new());
    // SAFETY: the states and the arena have the schedule's sizes, and outlive the graph.
    let mut graph = unsafe { cuda.driver.record(&schedule, addresses) }.unwrap();
    for step in 0..4 {
        let what = format!("{compression} of {count}, rank {rank}, step {step}");
        let values = gradient(rank, step, count);
        kept.set(&values).and_then(|()| totals.set(&vec![f32::NAN; count])).unwrap();
        // SAFETY: the states and the arena that it was recorded for outlive the graph.
        unsafe { graph.start() }.unwrap();
        let bucket = Bucket::of(values).compress(compression).accumulate(vec![0.0; count]);
        let summed = group.lock().start(bucket).wait().unwrap();
        assert_same(totals.values().unwrap(), &summed.tensors[0], &what);

        let (mut left, mut expected) =
            (kept.values().unwrap().to_vec(), summed.accumulation.unwrap());
        if let Compression::F16 | Compression::Bf16 = compression {
            // The ranks own other parts than on the host, so another keeps a total's error.
            for kept in [&mut left, &mut expected] {
                group.lock().all_reduce(kept, Op::Sum).unwrap();
            }
            let largest = expected.iter().fold(0f32, |most, it| most.max(it.abs()));
            assert!(
                left.iter().zip(expected).all(|(a, b)| (a - b).abs() <= 1e-6 * largest),
                "{what}"
            );
        } else {
            assert_same(&left, &expected, &what);
        }
    }
}

/// Runs every kind of sum on `ranks` threads, each with a device of its own.
fn compare_all(ranks: usize, transport: TransportKind, open: fn(Option<Group>) -> Cuda) {
    let (id, mut options) = (GroupId::random(), Options::default());
    options.transport = Some(transport);
    let work = |rank| {
        let world = Communicator::join(rank, ranks, &id, &options).unwrap();
        let group = Group::new(Arc::new(Mutex::new(world)));
        let cuda = open(Some(group.clone()));
        cuda.connect().unwrap();
        for compression in COMPRESSIONS {
            for count in [1, 300, 13_731] {
                compare(&cuda, &group, compression, count);
            }
        }
    };
    thread::scope(|scope| (0..ranks).for_each(|rank| drop(scope.spawn(move || work(rank)))));
}

#[test]
#[ignore = "needs a C++ compiler"]
fn compression_gives_the_hosts_sums_on_the_stand_in() {
    (1..=3).for_each(|ranks| compare_all(ranks, TransportKind::Shm, Cuda::stand_in));
}

/// With one GPU, which several ranks cannot share in one process.
#[test]
#[ignore = "needs a GPU"]
fn on_a_gpu_compression_gives_the_hosts_sums() {
    for transport in [TransportKind::Shm, TransportKind::Nccl] {
        compare_all(1, transport, |group| Cuda::open(Tuning::new(), group).unwrap());
    }
}
