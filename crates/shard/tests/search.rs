//! The search, on a machine whose speeds are made up, against trying everything.

use shardwise_graph::ops::{Update, UpdateInputs};
use shardwise_graph::{Expr, Graph, GraphError, Precision, Program, Reduction};
use shardwise_plan::{Backend, Plan};
use shardwise_shard::cost::{Cluster, Link, Probe, Simulator};
use shardwise_shard::search::Search;
use shardwise_shard::split::{Split, Strategy, even_part};

/// The samples, and the channels of two convolutions and of a hidden linear layer.
type Sizes = [usize; 4];

fn step([samples, first, second, hidden]: Sizes) -> Result<Program, GraphError> {
    let (graph, mut weights) = (Graph::new(), Vec::new());
    let mut layer = |name: &str, shape: &[usize], apply: &dyn Fn(&Expr) -> Expr| {
        weights.push(graph.state(name, shape));
        graph.in_layer(name, || apply(&weights[weights.len() - 1]))
    };
    let x = graph.input("x", [samples, 16, 16, 3]);
    let x = layer("a", &[3, 3, 3, first], &|it| x.conv2d(it, [1; 2], [1; 2]).relu());
    let x = layer("b", &[3, 3, first, second], &|it| x.conv2d(it, [2; 2], [1; 2]).relu()).flatten();
    let x = layer("c", &[x.channels(), hidden], &|it| x.matmul(it).relu());
    let logits = layer("d", &[hidden, 10], &|it| x.matmul(it));
    let loss = logits.cross_entropy(&graph.integer_input("labels", [samples]), Reduction::Mean);
    let [gradient_scale, learning_rate, momentum] = [1.0, 0.1, 0.0].map(|it| graph.scalar(it));
    let scalars = UpdateInputs {
        gradient_scale,
        learning_rate,
        momentum,
        step: graph.integer_input("step", []),
    };
    let rule = Update::Sgd { momentum: false, nesterov: false, weight_decay: 0.0 };
    for (weight, gradient) in weights.iter().zip(graph.gradients(&loss, &weights)) {
        graph.update(rule, &scalars, weight, &gradient.unwrap(), &[]);
    }
    graph.finish()
}

/// Workers of 100 GFLOP/s and 20 GB/s.
fn simulator(workers: usize, gigabits: f64, memory_bytes: u64) -> Simulator {
    let probe = Probe::new(1);
    let backend = Backend::new(shardwise_cpu::support);
    let program = backend.passes.prepare(&probe.graph().finish().unwrap(), |_, _| false).unwrap();
    let steps = Plan::new(&program, Precision::F32, backend).unwrap().steps;
    let kernels = probe.kernels(Precision::F32, backend, |layer, backward| {
        let own = steps
            .iter()
            .filter(|it| &*it.origin.layer == layer && it.origin.mirror.is_some() == backward);
        let bytes = |it: &shardwise_plan::Step<_>| {
            it.work
                .accesses()
                .iter()
                .map(|(slot, _): &(shardwise_plan::Slot, _)| slot.ty.bytes())
                .sum::<usize>()
        };
        own.map(|it| it.flops as f64 / 1e11 + bytes(it) as f64 / 2e10).sum()
    });
    let link = Link { bytes_per_second: gigabits * 1e9 / 8.0, latency: 2e-5, busy_share: 0.1 };
    let cluster = Cluster { workers, per_node: 1, within: link, between: link, memory_bytes };
    Simulator {
        kernels,
        cluster,
        precision: Precision::F32,
        backend,
        compressed_share: 1.0,
        parts: 1,
    }
}

fn with_search<T>(sizes: Sizes, simulator: &Simulator, work: impl FnOnce(&mut Search) -> T) -> T {
    let workers = simulator.cluster.workers;
    let split = Split {
        shares: (0..workers).map(|it| even_part(sizes[0], it, workers).len()).collect(),
        by_sample: vec!["x".into(), "labels".into()],
        ..Split::default()
    };
    work(&mut Search::new(simulator, split, &step(sizes).unwrap()).unwrap())
}

#[test]
fn the_search_comes_within_two_percent_of_trying_everything() {
    let models = [[8, 16, 32, 512], [64, 32, 16, 64], [2, 128, 256, 128], [3, 64, 8, 2048]];
    for (sizes, (workers, gigabits)) in
        models.into_iter().flat_map(|it| [(2, 1.0), (2, 100.0), (3, 10.0)].map(|team| (it, team)))
    {
        with_search(sizes, &simulator(workers, gigabits, u64::MAX), |search| {
            let all = search.choices().into_iter().fold(
                vec![Strategy::new()],
                |all, (layer, placements)| {
                    let with = |strategy: &Strategy, placement: &_| {
                        strategy
                            .clone()
                            .into_iter()
                            .chain([(layer.clone(), Clone::clone(placement))])
                            .collect()
                    };
                    all.iter()
                        .flat_map(|strategy| placements.iter().map(|it| with(strategy, it)))
                        .collect()
                },
            );
            assert!(all.len() >= 256);
            let least = all
                .into_iter()
                .map(|it| search.price(it).unwrap().simulation.seconds)
                .fold(f64::MAX, f64::min);
            let found = search.run().unwrap().best.simulation.seconds;
            println!("{sizes:?} on {workers} at {gigabits} Gbit/s: {:.4}", found / least);
            assert!(
                found <= 1.02 * least,
                "{sizes:?} on {workers} at {gigabits} Gbit/s: {found} against {least}"
            );
        });
    }
}

#[test]
fn data_parallelism_stays_unless_it_is_clearly_slower_or_too_large() {
    let run = |sizes, gigabits, memory| {
        with_search(sizes, &simulator(4, gigabits, memory), |it| it.run().unwrap())
    };
    let many_samples = [512, 64, 64, 512];
    let roomy = run(many_samples, 400.0, u64::MAX);
    assert!(roomy.choice().strategy.is_empty());
    assert!(run([8, 16, 32, 2048], 1.0, u64::MAX).choice().strategy.contains_key("c"));

    let memory = roomy.data_parallel.simulation.memory_bytes * 9 / 10;
    let cramped = run(many_samples, 400.0, memory);
    assert!(cramped.is_clear_gain && cramped.choice().simulation.memory_bytes <= memory);
}
