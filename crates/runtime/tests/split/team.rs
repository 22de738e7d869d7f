//! Workers as threads of the test.

use std::collections::BTreeMap;
use std::thread;

use shardwise_comm::{Communicator, Compression, GroupId, Options};
use shardwise_graph::ops::{Op, Source};
use shardwise_graph::{DType, Precision, TensorType};
use shardwise_runtime::split::Split;
use shardwise_runtime::{Device, Engine, EngineOptions, Input, Team};

use crate::models::{Model, Random};

const STEPS: u64 = 2;

/// Whole outputs and states by name.
pub type Results = BTreeMap<String, Vec<f32>>;

pub struct Workers(Vec<Team>, Device);

impl Workers {
    pub fn new(size: usize, device: Device) -> Self {
        let (group, mut options) = (&GroupId::random(), Options::default());
        options.timeout = std::time::Duration::from_secs(60);
        let options = &options;
        let join =
            |rank| Team::new(Communicator::join(rank, size, group, options).unwrap()).unwrap();
        let teams = thread::scope(|scope| {
            let threads: Vec<_> = (0..size).map(|rank| scope.spawn(move || join(rank))).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        });
        Self(teams, device)
    }

    /// Runs `work` on a new engine of each worker.
    pub fn each<T: Send>(&mut self, work: impl Fn(&mut Engine) -> T + Sync) -> Vec<T> {
        /// Lets the others stop too.
        struct OnPanic<'a>(&'a Team);
        impl Drop for OnPanic<'_> {
            fn drop(&mut self) {
                self.0
                    .world()
                    .filter(|_| thread::panicking())
                    .inspect(|it| it.canceller().cancel());
            }
        }
        let run = &|team: &Team| {
            let (_guard, mut options) = (OnPanic(team), EngineOptions::default());
            (options.team, options.threads, options.device) = (team.clone(), Some(1), self.1);
            work(&mut Engine::new(options).unwrap())
        };
        thread::scope(|scope| {
            let threads: Vec<_> =
                self.0.iter().map(|team| scope.spawn(move || run(team))).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        })
    }

    /// Takes a few steps. Workers that hold the same element must hold the same bits.
    pub fn train(&mut self, model: &Model, split: &Split, data: u64) -> Results {
        let mut results = BTreeMap::<_, Vec<Option<f32>>>::new();
        for (name, len, places, values) in self.each(|it| train(it, model, split, data)).concat() {
            let whole = results.entry(name.clone()).or_insert_with(|| vec![None; len]);
            assert_eq!(places.len(), values.len(), "{name}");
            for (place, value) in places.into_iter().zip(values) {
                let earlier = *whole[place].get_or_insert(value);
                assert_eq!(earlier.to_bits(), value.to_bits(), "copies of {name} differ");
            }
        }
        let whole = |values: Vec<_>| values.into_iter().collect::<Option<_>>().expect("no gaps");
        results.into_iter().map(|(name, values)| (name, whole(values))).collect()
    }
}

/// A tensor's name and size, and the places and values of a worker's part of it.
type Part = (String, usize, Vec<usize>, Vec<f32>);

fn train(engine: &mut Engine, model: &Model, split: &Split, data: u64) -> Vec<Part> {
    let (rank, graph, mut split) = (engine.team().rank(), model.graph(), split.clone());
    let program = graph.finish().unwrap();
    let first: usize = split.shares[..rank].iter().sum();
    let own = |split: &Split, name: &String, len: usize| match split.by_sample.contains(name) {
        true => len / model.samples * first..len / model.samples * (first + split.shares[rank]),
        false => 0..len,
    };
    let places = |split: &Split, name: &String, shape: &[usize]| {
        let layout = split.states.get(name)?;
        Some((
            layout.local_shape(rank)?,
            layout.runs(rank, shape).into_iter().flatten().collect::<Vec<_>>(),
        ))
    };
    let sources = program.nodes.iter().filter_map(|node| match &node.op {
        Op::Source(source) => Some(source),
        _ => None,
    });
    let mut parts = Vec::new();
    for step in 0..STEPS {
        // The second plan finds its states where the first has put them.
        let mut plan = match split.shares.len() {
            1 => engine.compile(&graph, Precision::F32),
            _ => engine.compile_split(&graph, Precision::F32, &mut split, Compression::None),
        };
        let (random, mut reals, mut integers) =
            (Random::new(data * STEPS + step), Vec::new(), Vec::new());
        for source in sources.clone() {
            match source {
                Source::State { name, ty: TensorType { shape, .. } } if step == 0 => {
                    let all = model.first_values(name, shape, &random);
                    if split.shares.len() == 1 {
                        let everywhere = shardwise_runtime::split::Sharding::replicated(shape, 1);
                        split.states.insert(name.clone(), everywhere);
                    }
                    if let Some((shape, places)) = places(&split, name, shape) {
                        let values: Vec<_> = places.into_iter().map(|it| all[it]).collect();
                        engine.set_state(name, &shape, &values).unwrap();
                    }
                }
                Source::Input { name, ty, classes } if ty.dtype == DType::I32 => {
                    let draw = |_| classes.map_or(1, |it| random.below(it)) as i32;
                    let all: Vec<_> = (0..ty.elements()).map(draw).collect();
                    integers.push((name, all[own(&split, name, all.len())].to_vec()));
                }
                Source::Input { name, ty, .. } => {
                    let all = random.values(ty.elements(), -1.7, 1.7);
                    reals.push((name, all[own(&split, name, all.len())].to_vec()));
                }
                _ => {}
            }
        }
        let inputs: Vec<_> = (reals.iter().map(|(name, it)| (&name[..], Input::F32(it))))
            .chain(integers.iter().map(|(name, it)| (&name[..], Input::I32(it))))
            .collect();
        let outputs = engine.run(plan.as_mut().unwrap(), &inputs).unwrap();
        for (name, value) in &program.outputs {
            let len = program.ty(*value).elements();
            let places: Vec<_> = own(&split, name, len).collect();
            let values = if places.is_empty() { &[] } else { outputs.get(name).unwrap() };
            parts.push((format!("{name} {step}"), len, places, values.to_vec()));
        }
    }
    for source in sources {
        if let Source::State { name, ty: TensorType { shape, .. } } = source
            && model.assigns(name)
            && let Some((_, places)) = places(&split, name, shape)
        {
            let values = engine.state(name).unwrap().to_vec();
            parts.push((name.clone(), shape.iter().product(), places, values));
        }
    }
    parts
}

/// The first tensor that is further from `expected` than rounding explains.
pub fn difference(found: &Results, expected: &Results) -> Option<String> {
    assert!(found.keys().eq(expected.keys()), "{:?} are not {:?}", found.keys(), expected.keys());
    found.iter().zip(expected.values()).find_map(|((name, found), expected)| {
        let allowed = 2e-6 + 3e-4 * expected.iter().fold(0.0f32, |most, x| most.max(x.abs()));
        let is_near = |at: usize| (found[at] - expected[at]).abs() <= allowed;
        let at = (0..found.len()).find(|&at| !is_near(at))?;
        Some(format!("{name}[{at}] is {}, not {}", found[at], expected[at]))
    })
}
