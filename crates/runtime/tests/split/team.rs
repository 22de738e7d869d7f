//! Workers as threads of the test.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use shardwise_comm::{Communicator, Compression, GroupId, Options};
use shardwise_graph::ops::{Op, Source};
use shardwise_graph::{DType, Precision, TensorType};
use shardwise_runtime::split::Split;
use shardwise_runtime::{Device, Element, Engine, EngineError, EngineOptions, Input, Team};

use crate::models::{Model, Random};

const STEPS: u64 = 2;

/// Whole outputs and states by name.
pub type Results = BTreeMap<String, Vec<f32>>;

pub struct Workers {
    teams: Vec<Team>,
    device: Device,
    /// The share of its usual arena that each plan is to stay within.
    pub arena_share: Option<f32>,
    /// How many plans have recomputed activations for that.
    pub recomputing: AtomicUsize,
}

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
        Self { teams, device, arena_share: None, recomputing: 0.into() }
    }

    /// Runs `work` on a new engine of each worker.
    pub fn each<T: Send>(&self, work: impl Fn(&mut Engine) -> T + Sync) -> Vec<T> {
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
            (options.team, options.threads, options.device) = (team.clone(), Some(1), self.device);
            work(&mut Engine::new(options).unwrap())
        };
        thread::scope(|scope| {
            let threads: Vec<_> =
                self.teams.iter().map(|team| scope.spawn(move || run(team))).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        })
    }

    /// Takes a few steps. Workers that hold the same element must hold the same bits.
    pub fn train(
        &mut self,
        model: &Model,
        split: &Split,
        data: u64,
        precision: Precision,
    ) -> Results {
        let mut results = BTreeMap::<_, Vec<Option<f32>>>::new();
        for (name, len, places, values) in
            self.each(|it| train(self, it, model, split, data, precision)).concat()
        {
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

fn train(
    workers: &Workers,
    engine: &mut Engine,
    model: &Model,
    split: &Split,
    data: u64,
    precision: Precision,
) -> Vec<Part> {
    let (rank, graph, mut split) = (engine.team().rank(), model.graph(), split.clone());
    // Only a prepared program says what each label must stay below.
    let program = split.prepare(&graph.finish().unwrap(), Default::default()).unwrap().program;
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
        let mut compile = |limit: Option<usize>| {
            engine.limit_arena(limit);
            match (split.shares.len(), split.strategy.micro_batches) {
                (1, 1) => engine.compile(&graph, precision).unwrap(),
                _ => {
                    engine.compile_split(&graph, precision, &mut split, Compression::None).unwrap()
                }
            }
        };
        let mut plan = compile(None);
        if let Some(share) = workers.arena_share {
            let limit = (share * plan.arena_bytes() as f32) as usize;
            plan = compile(Some(limit));
            assert!(
                !plan.recomputes() || engine.device() != Device::Cpu || plan.arena_bytes() <= limit
            );
            workers.recomputing.fetch_add(plan.recomputes().into(), Ordering::Relaxed);
        }
        let random = Random::new(data * STEPS + step);
        let (mut reals, mut integers, mut booleans) = (Vec::new(), Vec::new(), Vec::new());
        for source in sources.clone() {
            match source {
                Source::State { name, ty: TensorType { shape, dtype } } if step == 0 => {
                    let all = model.first_values(name, shape, &random);
                    if (split.shares.len(), split.strategy.micro_batches) == (1, 1) {
                        let everywhere = shardwise_runtime::split::Sharding::replicated(shape, 1);
                        split.states.insert(name.clone(), everywhere);
                    }
                    if let Some((shape, places)) = places(&split, name, shape) {
                        let values: Vec<_> = places.into_iter().map(|it| all[it]).collect();
                        set_state(engine, name, &shape, *dtype, &values);
                    }
                }
                Source::Input { name, ty, classes } if ty.dtype == DType::I32 => {
                    let draw = |_| {
                        classes.map_or_else(|| 1 + random.below(9), |it| random.below(it)) as i32
                    };
                    let all: Vec<_> = (0..ty.elements()).map(draw).collect();
                    integers.push((name, all[own(&split, name, all.len())].to_vec()));
                }
                Source::Input { name, ty, .. } if ty.dtype == DType::Bool => {
                    let all: Vec<_> = (0..ty.elements()).map(|_| random.below(3) > 0).collect();
                    booleans.push((name, all[own(&split, name, all.len())].to_vec()));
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
            .chain(booleans.iter().map(|(name, it)| (&name[..], Input::Bool(it))))
            .collect();
        let outputs = engine.run(&mut plan, &inputs).unwrap();
        for (name, value) in &program.outputs {
            let len = program.ty(*value).elements();
            let places: Vec<_> = own(&split, name, len).collect();
            let values = if places.is_empty() { &[] } else { outputs.get(name).unwrap() };
            parts.push((format!("{name} {step}"), len, places, values.to_vec()));
        }
    }
    for source in sources {
        if let Source::State { name, ty: TensorType { shape, dtype } } = source
            && model.assigns(name)
            && let Some((_, places)) = places(&split, name, shape)
        {
            let values = state(engine, name, *dtype);
            parts.push((name.clone(), shape.iter().product(), places, values));
        }
    }
    parts
}

/// Sets a state of any type to numbers that follow from `values`.
fn set_state(engine: &mut Engine, name: &str, shape: &[usize], dtype: DType, values: &[f32]) {
    fn set<E: Element>(state: Result<&mut [E], EngineError>, values: &[f32], of: fn(f32) -> E) {
        state.unwrap().iter_mut().zip(values).for_each(|(element, &value)| *element = of(value));
    }
    match dtype {
        DType::F32 => engine.set_state(name, shape, values).unwrap(),
        DType::I32 => set(engine.typed_state_mut(name, shape, dtype), values, |x| (x * 4.0) as i32),
        DType::BF16 | DType::F16 => {
            set(engine.typed_state_mut(name, shape, dtype), values, |x| (x.to_bits() >> 16) as u16);
        }
        DType::U8 | DType::Bool => {
            set(engine.typed_state_mut(name, shape, dtype), values, |x| u8::from(x > 0.0));
        }
    }
}

/// A state of any type. One in 16 bits gives its bits as those of a bf16.
fn state(engine: &Engine, name: &str, dtype: DType) -> Vec<f32> {
    fn get<E: Element>(engine: &Engine, name: &str, real: fn(E) -> f32) -> Vec<f32> {
        engine.typed_state(name).unwrap().iter().copied().map(real).collect()
    }
    match dtype {
        DType::F32 => get(engine, name, |x: f32| x),
        DType::I32 => get(engine, name, |x: i32| x as f32),
        DType::BF16 | DType::F16 => get(engine, name, |x: u16| f32::from_bits(u32::from(x) << 16)),
        DType::U8 | DType::Bool => get(engine, name, |x: u8| x.into()),
    }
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
