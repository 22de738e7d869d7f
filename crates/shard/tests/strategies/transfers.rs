//! Models that are written from primitives divide their work, and send no more than they must.

use shardwise_graph::Precision;
use shardwise_graph::ops::{Op, Transfer};
use shardwise_passes::Pipeline;
use shardwise_plan::{Backend, Plan};
use shardwise_shard::split::{Placement, Shard, Split, Splitting};

use crate::models::{MOBILE_NORMS, Step, by_sample, mobile, siamese, tied, transformer};

/// What one worker does.
#[derive(Debug, Default, PartialEq)]
struct Work {
    /// Its share of the step's operations.
    flops: f64,
    /// The elements in its all-reduces.
    summed: usize,
    /// The other transfers in which it gets anything from another worker.
    routes: usize,
}

fn work(step: &Step, split: &Split) -> Vec<Work> {
    let prepared = split.prepare(&step.program, Pipeline::default()).unwrap();
    let whole = &prepared.program;
    let flops: u64 = whole.nodes.iter().map(|node| whole.flops(node)).sum();
    let splitting = Splitting::new(&prepared, split).unwrap();
    let of = |rank| {
        let (program, mut work) = (splitting.program_of(rank).unwrap(), Work::default());
        for node in &program.nodes {
            work.flops += program.flops(node) as f64 / flops as f64;
            match &node.op {
                Op::Transfer(Transfer::Route(route)) => {
                    work.routes += usize::from(route.receives.iter().any(|it| it.worker != rank));
                }
                Op::Transfer(_) => {
                    work.summed +=
                        node.inputs.iter().map(|&it| program.ty(it).elements()).sum::<usize>();
                }
                _ => {}
            }
        }
        work
    };
    (0..split.shares.len()).map(of).collect()
}

fn assert_shares(work: &[Work], shares: &[usize]) {
    let all: usize = shares.iter().sum();
    let is_own =
        |(work, &share): (&Work, &usize)| (work.flops - share as f64 / all as f64).abs() < 1e-9;
    assert!(work.iter().zip(shares).all(is_own), "{work:?} for {shares:?}");
}

/// The sizes are all equal, so that none tells which axis has the samples.
#[test]
fn a_transformer_sends_only_its_gradients() {
    for (shares, is_time_major) in
        [[2, 2, 2], [1, 3, 2]].into_iter().flat_map(|it| [(it, false), (it, true)])
    {
        let step = transformer([6; 4], is_time_major);
        let work = work(&step, &by_sample(&shares));
        assert_shares(&work, &shares);
        assert!(work.iter().all(|it| (it.routes, it.summed) == (0, step.parameters)), "{work:?}");
    }
}

#[test]
fn a_mobile_net_sends_only_its_gradients_and_moments() {
    let step = mobile([6; 3]);
    let work = work(&step, &by_sample(&[2, 2, 2]));
    assert_shares(&work, &[2, 2, 2]);
    // A norm sums two numbers for each channel in the backward pass, and has one weight.
    let summed = step.parameters + 24 + 24 + 6;
    assert!(work.iter().all(|it| (it.routes, it.summed) == (MOBILE_NORMS, summed)), "{work:?}");
}

#[test]
fn work_on_samples_that_were_mixed_is_still_divided() {
    assert_shares(&work(&siamese(6), &by_sample(&[2, 2, 2])), &[2, 2, 2]);
}

#[test]
fn in_a_strategy_n_is_the_samples_wherever_they_are() {
    let (step, mut split) = (transformer([6; 4], true), by_sample(&[1, 3, 2]));
    let unnamed = work(&step, &split);
    let placement = Placement { parts: [3, 1, 1, 1, 1], workers: vec![0, 1, 2] };
    let layers = split.prepare(&step.program, Pipeline::default()).unwrap().layers();
    assert!(layers.len() >= 9, "{layers:?}");
    split.strategy.placements = layers.into_iter().map(|it| (it.name, placement.clone())).collect();
    assert_eq!(work(&step, &split), unnamed);
}

/// Three heads do not divide evenly, so a cut in the middle of the channels would need a transfer.
#[test]
fn attention_from_primitives_is_cut_between_heads() {
    let (step, mut split) = (transformer([4, 5, 3, 8], false), by_sample(&[2, 2]));
    let cut = |parts| Placement { parts, workers: vec![0, 1] };
    let by_channel = ["queries", "keys", "values"].map(|name| (name.into(), cut([1, 2, 1, 1, 1])));
    split.strategy.placements =
        by_channel.into_iter().chain([("out".into(), cut([1, 1, 1, 1, 2]))]).collect();
    let prepared = split.prepare(&step.program, Pipeline::default()).unwrap();
    let splitting = Splitting::new(&prepared, &split).unwrap();
    for (rank, heads) in [1, 2].into_iter().enumerate() {
        let shape = |name: &str| {
            let (_, sharding) = splitting.states().iter().find(|it| it.0 == name).unwrap();
            sharding.local_shape(rank).unwrap()
        };
        assert_eq!(["queries", "keys", "values"].map(shape), [[8 * heads, 24]; 3]);
        assert_eq!(shape("out"), [24, 8 * heads]);
    }
}

#[test]
fn no_worker_holds_many_sharded_weights_at_once_even_without_samples() {
    let (step, mut split) = (tied([2, 4, 10, 128], 32, false), by_sample(&[1, 1, 0]));
    split.strategy.shard = Shard::Weights;
    let prepared = split.prepare(&step.program, Pipeline::default()).unwrap();
    let splitting = Splitting::new(&prepared, &split).unwrap();
    for rank in 0..3 {
        let backend = Backend::new(shardwise_cpu::support);
        let plan =
            Plan::new(&splitting.program_of(rank).unwrap(), Precision::F32, backend).unwrap();
        assert!(plan.arena_bytes < 4 * step.parameters / 3, "{rank}: {}", plan.arena_bytes);
    }
}
