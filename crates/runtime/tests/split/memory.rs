//! Pipelines, micro-batches, sharded states and recomputation, against a plain step on one worker.

use std::ops::Range;
use std::sync::atomic::Ordering;

use shardwise_graph::Precision;
use shardwise_runtime::Device;
use shardwise_runtime::split::{Placements, Shard, Split, Strategy};

use crate::models::{Model, Random};
use crate::team::{Workers, difference};

/// A model, a way to run it on one to five workers, and the share of its memory that each may take.
fn case(seed: u64) -> (Model, Split, f32) {
    let random = Random::new(seed);
    let (workers, model) = (1 + random.below(5), Model::random(&random));
    let mut strategy = Strategy::from(match random.below(3) {
        0 => model.pipeline(&random, workers),
        1 if workers > 1 => model.strategy(&random, workers),
        _ => Placements::new(),
    });
    strategy.micro_batches = 1 + random.below(4);
    strategy.shard = random.pick(&[Shard::Nothing, Shard::Optimizer, Shard::Weights]);
    let shares = random.shares(model.samples, workers);
    println!("seed {seed}: {:?} {shares:?} {strategy:?}", model.steps);
    let split = Split { shares, by_sample: model.by_sample.clone(), strategy, ..Split::default() };
    (model, split, random.values(1, 0.6, 0.95)[0])
}

/// Returns how many of the plans recomputed activations.
fn check(seeds: Range<u64>, device: Device) -> usize {
    let mut teams: Vec<_> = (1..=5).map(|size| Workers::new(size, device)).collect();
    let mut one = Workers::new(1, Device::Cpu);
    for seed in seeds {
        let (model, split, share) = case(seed);
        let (team, alone) = (
            &mut teams[split.shares.len() - 1],
            Split { shares: vec![model.samples], ..Split::default() },
        );
        team.arena_share = Some(share);
        let mut compare = |data| {
            let expected = one.train(&model, &alone, data, Precision::F32);
            difference(&team.train(&model, &split, data, Precision::F32), &expected)
        };
        // Rounding may flip a ReLU or a pool's winner, but not on two sets of data.
        if let Some(difference) = compare(0).and_then(|_| compare(1)) {
            panic!("seed {seed}: {difference}");
        }
    }
    teams.iter().map(|team| team.recomputing.load(Ordering::Relaxed)).sum()
}

#[test]
fn any_strategy_under_any_budget_trains_as_one_worker_does() {
    let recomputing = check(0..200, Device::Cpu);
    assert!(recomputing > 40, "only {recomputing} plans recomputed");
}

#[test]
fn recomputing_changes_no_bit() {
    let mut one = Workers::new(1, Device::Cpu);
    for seed in 200..300 {
        let (model, _, share) = case(seed);
        let alone = Split { shares: vec![model.samples], ..Split::default() };
        let precision = [Precision::F32, Precision::Bf16][seed as usize % 2];
        let [roomy, tight] = [None, Some(share)].map(|share| {
            one.arena_share = share;
            let results = one.train(&model, &alone, 0, precision).into_values().flatten();
            results.map(f32::to_bits).collect::<Vec<_>>()
        });
        assert!(roomy == tight, "seed {seed}");
    }
    let recomputing = one.recomputing.into_inner();
    assert!(recomputing > 20, "only {recomputing} plans recomputed");
}

#[test]
#[ignore = "takes a minute"]
fn thousands_of_budgets_train_as_one_worker_does() {
    check(1000..3000, Device::Cpu);
}

#[test]
#[ignore = "needs a C++ compiler"]
fn pipelines_and_shards_on_the_stand_in_for_a_gpu_train_as_one_cpu_does() {
    check(0..6, Device::CudaStandIn);
}
