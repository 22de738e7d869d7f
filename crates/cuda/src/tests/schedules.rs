use std::collections::BTreeSet;

use shardwise_comm::Compression;
use shardwise_graph::{ConvOptions, Graph, Precision};
use shardwise_plan::Plan;

use super::graphs::{H100, Lowered, all};
use crate::launch::{Launch, Memory, Region};
use crate::{Schedule, Target};

#[test]
fn every_step_is_launched_within_its_memory_and_the_limits_of_a_gpu() {
    for Lowered { name, plan, schedule } in all(H100) {
        let launched: BTreeSet<_> = schedule.steps.iter().copied().collect();
        assert_eq!(launched, (0..plan.steps.len()).collect(), "{name}");
        for place in &schedule.temporaries {
            assert!(
                place.offset >= plan.arena_bytes && place.end() <= schedule.arena_bytes(),
                "{name}"
            );
        }
        for launch in &schedule.launches {
            for (region, writes) in launch.accesses() {
                let (size, may_be_written) = match region.memory {
                    Memory::Arena => (plan.arena_bytes, true),
                    Memory::Temporary(index) => (schedule.temporaries[index].bytes, true),
                    Memory::State(index) => {
                        (plan.states[index].1.bytes(), matches!(launch, Launch::Kernel(_)))
                    }
                    Memory::Constant(index) => (size_of_val(&plan.constants[index][..]), false),
                };
                assert!(region.end() <= size && (may_be_written || !writes), "{name}: {launch:?}");
            }
            if let Launch::Kernel(kernel) = launch {
                let mut sizes = kernel.grid.into_iter().zip([i32::MAX as usize, 65_535, 65_535]);
                assert!(sizes.all(|(size, most)| (1..=most).contains(&size)), "{name}: {kernel:?}");
                assert!(
                    kernel.threads <= 1024 && kernel.instance.words.len() <= 512,
                    "{name}: {kernel:?}"
                );
            }
        }
    }
}

/// Each pair of launches, where the schedule keeps lists and drops what is implied.
#[test]
fn launches_that_share_memory_are_ordered_and_others_overlap() {
    let small = |it: &Lowered| {
        ["resnet18", "gpt2-tiny", "alexnet"].iter().any(|name| it.name.starts_with(name))
    };
    for Lowered { name, schedule, .. } in all(H100).filter(small) {
        let (accesses, ancestors) = (placed_accesses(&schedule), ancestors(&schedule));
        for (later, own) in accesses.iter().enumerate() {
            for (earlier, theirs) in accesses[..later].iter().enumerate() {
                let clashes =
                    |a: &(Region, bool)| theirs.iter().any(|b| (a.1 || b.1) && a.0.overlaps(&b.0));
                assert!(
                    ancestors[later][earlier] || !own.iter().any(clashes),
                    "{name}: {earlier}, {later}"
                );
            }
        }
        let beside_the_last = (1..accesses.len()).filter(|&launch| !ancestors[launch][launch - 1]);
        assert!(
            name.contains("Inference") || beside_the_last.count() > accesses.len() / 20,
            "{name}"
        );
    }
}

#[test]
fn nothing_runs_beside_a_product_where_that_can_spoil_it() {
    let b200 = Target::alone(100, 148);
    let is_wanted = |it: &Lowered| it.name.starts_with("resnet18 Training");
    let Lowered { schedule, .. } = all(b200).find(is_wanted).unwrap();
    let (ancestors, launches) = (ancestors(&schedule), 0..schedule.launches.len());
    let is_product = |&index: &usize| matches!(schedule.launches[index], Launch::Product(_));
    assert!(launches.clone().filter(is_product).count() > 1);
    for product in launches.clone().filter(is_product) {
        let is_ordered = |other: usize| ancestors[product][other] || ancestors[other][product];
        assert!(launches.clone().all(|other| other == product || is_ordered(other)), "{product}");
    }
}

#[test]
fn a_convolution_with_uneven_padding_is_one_call_for_each_pass() {
    let graph = Graph::new();
    let (x, weight) = (graph.state("x", [2, 50, 64]), graph.state("weight", [4, 1, 64]));
    let y = x.conv1d(&weight, ConvOptions::default().groups(64).uneven_padding(3, 0));
    for (index, gradient) in graph.gradients(&y.square().sum(), &[x, weight]).iter().enumerate() {
        graph.output(&index.to_string(), gradient.as_ref().unwrap());
    }
    let backend = Schedule::backend();
    let program = backend.passes.prepare(&graph.finish().unwrap(), |_, _| false).unwrap();
    let plan = Plan::new(&program, Precision::Bf16, backend).unwrap();
    let schedule = Schedule::new(&plan, Precision::Bf16, Compression::None, H100);
    let calls = schedule.launches.iter().filter(|it| !matches!(it, Launch::Kernel(_)));
    assert_eq!(calls.map(Launch::name).collect::<Vec<_>>(), ["cuDNN"; 3]);
}

fn placed_accesses(schedule: &Schedule) -> Vec<Vec<(Region, bool)>> {
    let placed = |(region, writes)| (schedule.placed(region), writes);
    schedule
        .launches
        .iter()
        .map(|launch| launch.accesses().into_iter().map(placed).collect())
        .collect()
}

/// For each launch, whether each other is sure to be done before it starts.
fn ancestors(schedule: &Schedule) -> Vec<Vec<bool>> {
    let mut all: Vec<Vec<bool>> = Vec::new();
    for waits in &schedule.waits {
        let is_ancestor = |other| waits.iter().any(|&wait| wait == other || all[wait][other]);
        all.push((0..schedule.waits.len()).map(is_ancestor).collect());
    }
    all
}
