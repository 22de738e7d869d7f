//! Graphs that are split over workers, against the same graphs on one.

mod memory;
mod models;
mod primitives;
mod team;

use std::ops::Range;

use shardwise_comm::Compression;
use shardwise_graph::ops::{Share, Update, UpdateInputs};
use shardwise_graph::{Graph, Precision};
use shardwise_runtime::split::Split;
use shardwise_runtime::{Device, EngineError, Input};

use crate::models::{Model, Random};
use crate::team::{Workers, difference};

/// A model, and a way to split it over two to five workers.
fn case(seed: u64, with_strategy: bool) -> (Model, Split) {
    let random = Random::new(seed);
    let workers = 2 + random.below(4);
    let model = Model::random(&random);
    let split = Split {
        shares: random.shares(model.samples, workers),
        by_sample: model.by_sample.clone(),
        strategy: if with_strategy {
            model.strategy(&random, workers).into()
        } else {
            Default::default()
        },
        ..Split::default()
    };
    println!("seed {seed}: {:?} {:?} {:?}", model.steps, split.shares, split.strategy);
    (model, split)
}

/// The one worker is always on the CPU.
fn check(seeds: Range<u64>, with_strategy: bool, device: Device) {
    let team = |size| Workers::new(size, if size == 1 { Device::Cpu } else { device });
    let mut teams: Vec<_> = (1..=5).map(team).collect();
    for seed in seeds {
        let (model, split) = case(seed, with_strategy);
        let alone = Split { shares: vec![model.samples], ..Split::default() };
        let mut compare = |data| {
            let expected = teams[0].train(&model, &alone, data, Precision::F32);
            let found = teams[split.shares.len() - 1].train(&model, &split, data, Precision::F32);
            difference(&found, &expected)
        };
        // Rounding may flip a ReLU or a pool's winner, but not on two sets of data.
        if let Some(difference) = compare(0).and_then(|_| compare(1)) {
            panic!("seed {seed}: {difference}");
        }
    }
}

#[test]
fn data_parallelism_trains_as_one_worker_does() {
    check(0..100, false, Device::Cpu);
}

#[test]
fn any_strategy_trains_as_one_worker_does() {
    check(100..300, true, Device::Cpu);
}

/// Each worker chooses what to store in 16 bits for its own program. Training checks the copies.
#[test]
fn copies_stay_equal_in_mixed_precision() {
    let mut teams: Vec<_> = (2..=5).map(|size| Workers::new(size, Device::Cpu)).collect();
    for seed in 300..350 {
        let (model, split) = case(seed, true);
        let results = teams[split.shares.len() - 2].train(&model, &split, 0, Precision::Bf16);
        assert!(results["loss 1"][0].is_finite(), "seed {seed}");
    }
}

#[test]
fn all_workers_refuse_an_index_that_one_has_computed() {
    let ends = Workers::new(3, Device::Cpu).each(|engine| {
        let graph = Graph::new();
        let table = graph.state("table", [4, 2]);
        let loss = table.lookup(&(graph.integer_input("ids", [3]) + graph.integer(1))).sum();
        let gradient = graph.gradients(&loss, std::slice::from_ref(&table)).remove(0).unwrap();
        let [gradient_scale, learning_rate, momentum] = [1.0, 1.0, 0.0].map(|it| graph.scalar(it));
        let scalars =
            UpdateInputs { gradient_scale, learning_rate, momentum, step: graph.integer(1) };
        let rule = Update::Sgd { momentum: false, nesterov: false, weight_decay: 0.0 };
        graph.update(rule, &scalars, &table, &gradient, &[]);

        let mut split =
            Split { shares: vec![2, 0, 1], by_sample: vec!["ids".into()], ..Split::default() };
        let mut plan =
            engine.compile_split(&graph, Precision::F32, &mut split, Compression::None).unwrap();
        let own = [0..2, 0..0, 2..3][engine.team().rank()].clone();
        let mut run = |ids: [i32; 3]| {
            engine.run(&mut plan, &[("ids", Input::I32(&ids[own.clone()]))]).map(drop)
        };
        assert!(matches!(run([0, 1, 8]), Err(EngineError::Index { index: 9, limit: 4, .. })));
        assert!(matches!(run([-3, 1, 2]), Err(EngineError::Index { index: -2, .. })));
        run([0, 2, 2]).unwrap();
        engine.state("table").unwrap().to_vec()
    });
    // Only the last run has changed the table.
    assert_eq!(ends, [[0.0, 0.0, -1.0, -1.0, 0.0, 0.0, -2.0, -2.0]; 3]);
}

#[test]
#[ignore = "takes a minute"]
fn thousands_of_strategies_train_as_one_worker_does() {
    check(1000..3000, true, Device::Cpu);
}

#[test]
#[ignore = "needs a C++ compiler"]
fn workers_on_the_stand_in_for_a_gpu_train_as_one_on_the_cpu_does() {
    check(0..4, false, Device::CudaStandIn);
    check(100..116, true, Device::CudaStandIn);
    check_feedback(Device::CudaStandIn);
}

/// The stand-in refuses workers that do not capture and launch their graphs together.
#[test]
#[ignore = "needs a C++ compiler"]
fn workers_capture_together_when_only_one_arena_grows() {
    let totals = Workers::new(3, Device::CudaStandIn).each(|engine| {
        let graph = Graph::new();
        graph.output("total", &graph.input("x", [1]).share(Share { sums: true, feedback: None }));
        let mut split = Split { shares: vec![0; 3], ..Split::default() };
        let mut joint =
            engine.compile_split(&graph, Precision::F32, &mut split, Compression::None).unwrap();
        [0, 1, 2, 3, 4].map(|turn| {
            if turn == 1 + engine.team().rank() {
                let (graph, values) = (Graph::new(), vec![1.0; 1 << 16]);
                graph.output("twice", &(graph.input("x", [values.len()]) * 2.0));
                let mut own = engine.compile(&graph, Precision::F32).unwrap();
                assert!(own.arena_bytes() > joint.arena_bytes());
                engine.run(&mut own, &[("x", Input::F32(&values))]).unwrap();
            }
            let outputs = engine.run(&mut joint, &[("x", Input::F32(&[turn as f32]))]).unwrap();
            outputs.get("total").unwrap()[0]
        })
    });
    assert_eq!(totals, [[0.0, 3.0, 6.0, 9.0, 12.0]; 3]);
}

#[test]
fn a_compressed_sum_sends_what_it_left_out_later() {
    check_feedback(Device::Cpu);
}

fn check_feedback(device: Device) {
    let totals = Workers::new(3, device).each(|engine| {
        let graph = Graph::new();
        let share = Share { sums: true, feedback: Some("left".into()) };
        graph.output("total", &graph.input("x", [4]).share(share));
        let mut split = Split { shares: vec![0; 3], ..Split::default() };
        let top = Compression::TopK(0.25);
        let mut plan = engine.compile_split(&graph, Precision::F32, &mut split, top).unwrap();
        let own = [4.0, 3.0, 2.0, 1.0].map(|x| x * (1 + engine.team().rank()) as f32);
        [own, [0.0; 4], [0.0; 4]].map(|x| {
            let outputs = engine.run(&mut plan, &[("x", Input::F32(&x))]).unwrap();
            outputs.get("total").unwrap().to_vec()
        })
    });
    let expected = [[24.0, 0.0, 0.0, 0.0], [0.0, 18.0, 0.0, 0.0], [0.0, 0.0, 12.0, 0.0]];
    assert!(totals.iter().all(|totals| *totals == expected), "{totals:?}");
}
