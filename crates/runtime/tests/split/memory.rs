//! Pipelines, micro-batches, sharded states and recomputation, against a plain step on one worker.

use std::ops::Range;
use std::sync::atomic::Ordering;

use shardwise_comm::Compression;
use shardwise_graph::{Graph, Precision};
use shardwise_runtime::split::{Placements, Shard, Split, Strategy};
use shardwise_runtime::{Device, Engine, Input};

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
    strategy.micro_batches = 1 + random.below(6);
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

/// The routes of one worker's rows look alike to another, and a repeat must not take one for the other.
#[test]
fn a_repeat_reads_the_rows_of_its_own_micro_batch() {
    const SHAPE: [usize; 3] = [16, 64, 8];
    const SAMPLE: usize = SHAPE[1] * SHAPE[2];
    let values = Random::new(0).values(SHAPE[0] * SAMPLE, -1.0, 1.0);
    let run = |engine: &mut Engine, share: Option<f32>| {
        let graph = Graph::new();
        let weight = graph.state("weight", [8, 8]);
        let first = (graph.input("x", SHAPE) * 2.0).tanh();
        let last = (0..12).fold(first, |x, _| (x.matmul(&weight) + 0.1).tanh());
        let gradient =
            graph.gradients(&last.square().sum(), std::slice::from_ref(&weight)).remove(0);
        graph.output("gradient", &gradient.unwrap());
        engine.set_state("weight", &[8, 8], &Random::new(1).values(64, -0.5, 0.5)).unwrap();
        let mut split =
            Split { shares: vec![8, 8], by_sample: vec!["x".into()], ..Split::default() };
        split.strategy.micro_batches = 8;
        let mut compile = |limit| {
            engine.limit_arena(limit);
            engine.compile_split(&graph, Precision::F32, &mut split, Compression::None).unwrap()
        };
        let usual = compile(None).arena_bytes() as f32;
        let mut plan = compile(share.map(|it| (it * usual) as usize));
        let own = &values[engine.team().rank() * 8 * SAMPLE..][..8 * SAMPLE];
        let gradient = engine
            .run(&mut plan, &[("x", Input::F32(own))])
            .unwrap()
            .get("gradient")
            .unwrap()
            .to_vec();
        (gradient, plan.recomputes())
    };
    let (team, mut recomputing) = (Workers::new(2, Device::Cpu), 0);
    let expected = team.each(|it| run(it, None).0);
    for percent in (70..100).step_by(2) {
        let (found, recomputes): (Vec<_>, Vec<_>) =
            team.each(|it| run(it, Some(percent as f32 / 100.0))).into_iter().unzip();
        assert!(found == expected, "at {percent}%");
        recomputing += usize::from(recomputes.contains(&true));
    }
    assert!(recomputing > 0);
}

#[test]
#[ignore = "takes a minute"]
fn thousands_of_budgets_train_as_one_worker_does() {
    check(1000..3000, Device::Cpu);
}

#[test]
#[ignore = "needs a C++ compiler"]
fn pipelines_and_shards_on_the_stand_in_for_a_gpu_train_as_one_cpu_does() {
    check(0..5, Device::CudaStandIn);
}
