//! Graphs that are split over workers, against the same graphs on one.

mod models;
mod team;

use std::ops::Range;

use shardwise_comm::Compression;
use shardwise_graph::ops::Share;
use shardwise_graph::{Graph, Precision};
use shardwise_runtime::split::Split;
use shardwise_runtime::{Device, Input};

use crate::models::{Model, Random};
use crate::team::{Workers, difference};

/// The one worker is always on the CPU.
fn check(seeds: Range<u64>, with_strategy: bool, device: Device) {
    let team = |size| Workers::new(size, if size == 1 { Device::Cpu } else { device });
    let mut teams: Vec<_> = (1..=5).map(team).collect();
    for seed in seeds {
        let random = Random::new(seed);
        let workers = 2 + random.below(4);
        let model = Model::random(&random);
        let split = Split {
            shares: random.shares(model.samples, workers),
            by_sample: model.by_sample.clone(),
            strategy: if with_strategy {
                model.strategy(&random, workers)
            } else {
                Default::default()
            },
            ..Split::default()
        };
        println!("seed {seed}: {:?} {:?} {:?}", model.steps, split.shares, split.strategy);
        let alone = Split { shares: vec![model.samples], ..Split::default() };
        let mut compare = |data| {
            let expected = teams[0].train(&model, &alone, data);
            difference(&teams[workers - 1].train(&model, &split, data), &expected)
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
