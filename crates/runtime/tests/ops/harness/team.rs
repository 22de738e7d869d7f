//! Running a case on several workers, which are threads of the test.

use std::collections::BTreeSet;
use std::error::Error;
use std::thread;

use shardwise_comm::{Communicator, Compression, GroupId, Options};
use shardwise_graph::ops::{Op, Source};
use shardwise_graph::{Precision, Program};
use shardwise_runtime::Team;
use shardwise_runtime::passes::Pipeline;
use shardwise_runtime::split::{Placement, Placements, Sharding, Split};

use super::case::{Case, Random};
use super::device::{self, Setup};

/// The samples are the first axis of the first input, and of most others in which that is as long. Most
/// layers are cut along one or two axes, whether they have them or not, on any of the workers.
pub fn random_split(program: &Program, random: &Random) -> Split {
    let inputs = program.nodes.iter().filter_map(|node| match &node.op {
        Op::Source(Source::Input { name, ty, .. }) => Some((name, *ty.shape.first()?)),
        _ => None,
    });
    let (first, samples) = inputs.clone().next().expect("the case has an input");
    let by_sample =
        inputs.filter(|&(name, rows)| rows == samples && (name == first || random.below(4) > 0));
    let by_sample = by_sample.map(|(name, _)| name.clone()).collect();

    let workers = 2 + random.below(3);
    let mut shares = vec![0; workers];
    (0..samples).for_each(|_| shares[random.below(workers)] += 1);
    let place = |layer: &str| {
        let mut parts = [1; 5];
        for _ in 0..random.below(3) {
            let room = workers / parts.iter().product::<usize>();
            parts[random.below(5)] *= room.min(2 + random.below(room));
        }
        let mut free: Vec<_> = (0..workers).collect();
        let taken = (0..parts.iter().product()).map(|_| free.remove(random.below(free.len())));
        (layer.to_string(), Placement { parts, workers: taken.collect() })
    };
    let layers: BTreeSet<_> = program.nodes.iter().map(|node| &*node.origin.layer).collect();
    let named = layers.into_iter().filter(|layer| !layer.is_empty() && random.below(4) > 0);
    Split {
        shares,
        by_sample,
        strategy: named.map(place).collect::<Placements>().into(),
        ..Split::default()
    }
}

/// The whole [`results`](device::results) as each worker has them. A graph cannot cross threads, so each
/// worker `build`s its own.
pub fn run(
    setup: Setup,
    split: &Split,
    build: impl Fn() -> Case + Sync,
) -> Result<Vec<Vec<Vec<f32>>>, String> {
    let (group, size) = (&GroupId::random(), split.shares.len());
    let work = &|rank| {
        let world = Communicator::join(rank, size, group, &Options::default()).unwrap();
        run_own(Team::new(world).unwrap(), setup, split.clone(), &build())
            .map_err(|error| format!("worker {rank}: {error}"))
    };
    thread::scope(|scope| {
        let threads: Vec<_> = (0..size).map(|rank| scope.spawn(move || work(rank))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn run_own(
    team: Team,
    setup: Setup,
    mut split: Split,
    case: &Case,
) -> Result<Vec<Vec<f32>>, Box<dyn Error>> {
    let (rank, program, mut data) = (team.rank(), case.graph.finish()?, case.data.borrow().clone());
    let mut engine = device::engine_in(team.clone(), setup, Pipeline::default());
    let mut plan =
        engine.compile_split(&case.graph, Precision::F32, &mut split, Compression::None)?;

    let [before, samples] =
        [rank, team.size()].map(|end| split.shares[..end].iter().sum::<usize>());
    for name in &split.by_sample {
        let row = data[name].len() / samples;
        let own = data[name][before * row..][..split.shares[rank] * row].to_vec();
        data.insert(name.clone(), own);
    }
    // A state that nothing reads has no place of its own.
    let sharding = |name: &String, shape: &[usize]| {
        split.states.get(name).cloned().unwrap_or_else(|| Sharding::replicated(shape, team.size()))
    };
    for (name, shape, _) in device::states(&program) {
        let sharding = sharding(name, shape);
        if let Some(own) = sharding.local_shape(rank) {
            let places = sharding.runs(rank, shape).into_iter().flatten();
            let values: Vec<_> = places.map(|at| data[name][at] as f32).collect();
            engine.set_state(name, &own, &values)?;
        }
    }

    let mut results = device::outputs(&mut engine, &mut plan, &program, &data)?;
    for (name, shape, _) in device::states(&program) {
        let own = if engine.has_state(name) { engine.state(name)? } else { &[] };
        let (parts, sharding) = (team.gather(own)?, sharding(name, shape));
        let mut whole = vec![f32::NAN; shape.iter().product()];
        // Its own part comes last, so that copies which differ show.
        for worker in (0..team.size()).chain([rank]) {
            let places = sharding.runs(worker, shape).into_iter().flatten();
            places.zip(&parts[worker]).for_each(|(at, &value)| whole[at] = value);
        }
        results.push(whole);
    }
    Ok(results)
}
