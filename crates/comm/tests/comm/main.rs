//! Each test starts this program again as the ranks of a group, which run that one test.

mod collectives;
mod compression;
mod faults;
mod mpi;
mod scale;

use std::io::Read;
use std::process::{Command, Stdio};
use std::time::Duration;

use shardwise_comm::{Communicator, Launch, Options, Workers};

/// What a rank prints once it has passed, since a filter that matches no test succeeds too.
const PASSED: &str = "rank passed";

fn is_rank() -> bool {
    Launch::detect().unwrap().is_some()
}

/// The arguments that run the present test alone.
fn this_test() -> [String; 4] {
    let name = std::thread::current().name().unwrap().to_owned();
    [&name, "--exact", "--include-ignored", "--nocapture"].map(String::from)
}

fn options() -> Options {
    let mut options = Options::default();
    (options.fusion_limit, options.timeout) = (1000, Duration::from_secs(30));
    options
}

fn start(size: usize, prepare: impl Fn(&mut Command)) -> Workers {
    let arguments = this_test();
    Workers::start(size, |_, command| prepare(command.args(&arguments).stdout(Stdio::piped())))
        .unwrap()
}

fn passed(workers: &mut Workers, rank: usize) -> bool {
    let mut text = String::new();
    workers.children()[rank].stdout.take().unwrap().read_to_string(&mut text).unwrap();
    text.contains(PASSED)
}

/// Runs `test` on every rank of a group of each size.
fn on_ranks(sizes: &[usize], test: impl FnOnce(&mut Communicator)) {
    if is_rank() {
        test(&mut Communicator::from_env(&options()).unwrap());
        return println!("{PASSED}");
    }
    for &size in sizes {
        let mut workers = start(size, |_| ());
        workers.wait().unwrap();
        assert!((0..size).all(|rank| passed(&mut workers, rank)));
    }
}

/// Values of many magnitudes, so that the order of a sum shows in its bits.
fn values(rank: usize, len: usize) -> Vec<f32> {
    let mut state = (rank as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15) ^ len as u64;
    let next = |_| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        ((state >> 40) as f32 / (1 << 23) as f32 - 1.0) * (1 << (state >> 32 & 7)) as f32
    };
    (0..len).map(next).collect()
}

fn naive(size: usize, of: impl Fn(usize) -> Vec<f32>, op: fn(f32, f32) -> f32) -> Vec<f32> {
    let combine = |a: Vec<f32>, b: Vec<f32>| a.iter().zip(b).map(|(&a, b)| op(a, b)).collect();
    (0..size).map(of).reduce(combine).unwrap()
}

fn naive_sum(size: usize, len: usize) -> Vec<f32> {
    naive(size, |rank| values(rank, len), |a, b| a + b)
}

#[track_caller]
fn assert_same(got: &[f32], wanted: &[f32]) {
    assert_eq!(got.len(), wanted.len());
    if let Some(i) = (0..got.len()).find(|&i| got[i].to_bits() != wanted[i].to_bits()) {
        panic!("value {i} of {} is {}, not {}", got.len(), got[i], wanted[i]);
    }
}

/// Tensors of these lengths that together hold `all`.
fn cut(all: &[f32], lengths: &[usize]) -> Vec<Vec<f32>> {
    let mut rest = all;
    lengths.iter().map(|&len| rest.split_off(..len).unwrap().to_vec()).collect()
}
