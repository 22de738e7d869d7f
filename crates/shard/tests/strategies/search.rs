//! The search, on a machine whose speeds are made up, against trying everything.

use shardwise_graph::Precision;
use shardwise_plan::{Backend, Plan};
use shardwise_shard::cost::{Cluster, Link, Probe, Simulator};
use shardwise_shard::search::Search;
use shardwise_shard::split::{Placements, Shard, even_part};

use crate::models::{Step, by_sample, convolutional, mobile, tied, transformer};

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

fn search_of<'a>(step: &'a Step, samples: usize, simulator: &'a Simulator) -> Search<'a> {
    let workers = simulator.cluster.workers;
    let shares: Vec<_> = (0..workers).map(|it| even_part(samples, it, workers).len()).collect();
    Search::new(simulator, by_sample(&shares), &step.program).unwrap()
}

fn with_search<T>(
    sizes: [usize; 4],
    simulator: &Simulator,
    work: impl FnOnce(&mut Search) -> T,
) -> T {
    work(&mut search_of(&convolutional(sizes), sizes[0], simulator))
}

#[test]
fn the_search_comes_within_two_percent_of_trying_everything() {
    let models = [[8, 16, 32, 512], [64, 32, 16, 64], [2, 128, 256, 128], [3, 64, 8, 2048]];
    for (sizes, (workers, gigabits)) in
        models.into_iter().flat_map(|it| [(2, 1.0), (2, 100.0), (3, 10.0)].map(|team| (it, team)))
    {
        with_search(sizes, &simulator(workers, gigabits, u64::MAX), |search| {
            let all = search.choices().into_iter().fold(
                vec![Placements::new()],
                |all, (layer, placements)| {
                    let with = |strategy: &Placements, placement: &_| {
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
                .map(|it| search.price(it.into()).unwrap().simulation.seconds)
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
    assert!(roomy.choice().strategy.is_data_parallel());
    assert!(run([8, 16, 32, 2048], 1.0, u64::MAX).choice().strategy.placements.contains_key("c"));

    let memory = roomy.data_parallel.simulation.memory_bytes * 9 / 10;
    let cramped = run(many_samples, 400.0, memory);
    assert!(cramped.choice().simulation.memory_bytes <= memory);

    // No worker has room for the weights.
    let few_samples = [8, 16, 32, 2048];
    let memory = run(few_samples, 400.0, u64::MAX).data_parallel.simulation.state_bytes * 3 / 4;
    let cramped = run(few_samples, 400.0, memory);
    assert!(cramped.is_clear_gain && cramped.choice().simulation.memory_bytes <= memory);
}

/// With large weights, few samples and a slow link, it pays to send activations instead of gradients.
#[test]
fn the_search_splits_the_weights_of_models_from_primitives() {
    let simulator = simulator(2, 1.0, u64::MAX);
    let sizes = [2, 8, 8, 64];
    for step in [transformer(sizes, false), transformer(sizes, true), mobile([2, 4, 256])] {
        let found = search_of(&step, 2, &simulator).run().unwrap();
        let [best, plain] = [found.choice(), &found.data_parallel].map(|it| it.simulation.seconds);
        assert!(best < plain / 3.0, "{best} against {plain}: {:?}", found.choice().strategy);
    }
}

#[test]
fn a_slow_link_gets_a_pipeline_unless_batch_norm_forbids_it() {
    let (sizes, simulator) = ([8, 64, 8000, 512], simulator(2, 0.5, u64::MAX));
    let found = search_of(&tied(sizes, 8, false), 8, &simulator).run().unwrap();
    let (strategy, step) = (&found.choice().strategy, &found.choice().simulation);
    assert!(strategy.stages() == 2 && strategy.micro_batches > 1, "{strategy:?}");
    assert_eq!(strategy.placements["words"], strategy.placements["head"]);

    let layers = || step.layers.values();
    let (computing, sent) =
        layers().fold((0.0, 0), |(a, b), it| (a + it.compute_seconds, b + it.bytes_sent));
    assert!(computing > 1.5 * step.seconds, "{computing} in {}", step.seconds);
    // The residual stream crosses four times. The table would be 15 times one of those.
    let stream = (4 * 8 * 64 * 512) as u64;
    assert!(sent < 5 * stream, "{sent}");

    let found = search_of(&tied(sizes, 8, true), 8, &simulator).run().unwrap();
    assert_eq!(found.best.strategy.micro_batches, 1);
}

#[test]
fn each_way_of_saving_memory_is_taken_when_it_is_needed() {
    let fit = |sizes: [usize; 4], workers, share: f64| {
        let step = tied(sizes, 8, false);
        let usual =
            search_of(&step, sizes[0], &simulator(workers, 100.0, u64::MAX)).plain().unwrap();
        let memory = (share * usual.simulation.memory_bytes as f64) as u64;
        let simulator = simulator(workers, 100.0, memory);
        let mut search = search_of(&step, sizes[0], &simulator);
        let found = search.plain().and_then(|it| search.fit(it)).unwrap();
        assert!(found.simulation.memory_bytes <= memory, "{sizes:?}: {:?}", found.strategy);
        (
            found.strategy.micro_batches > 1,
            found.strategy.shard,
            found.simulation.repeated_seconds > 0.0,
        )
    };
    assert_eq!(fit([1, 4096, 100, 64], 1, 1.0), (false, Shard::Nothing, false));
    assert_eq!(fit([1, 4096, 100, 64], 1, 0.5), (false, Shard::Nothing, true));
    assert!(fit([64, 256, 100, 64], 1, 0.05).0);
    assert_eq!(fit([8, 4, 100, 512], 8, 0.5).1, Shard::Weights);
}
