//! Running a case on the engine.

use shardwise_graph::ops::{Op, Source};
use shardwise_graph::{DType, Expr, Graph, IndexCheck, Precision, Program, ValueId};
use shardwise_runtime::passes::Pipeline;
use shardwise_runtime::{Device, Engine, EngineError, EngineOptions, Input, Isa, Plan, Team};

use super::case::{Data, Random};

/// Names a device for all tests to run on, in place of the CPU's instruction sets.
const DEVICE_VARIABLE: &str = "SHARDWISE_TEST_DEVICE";

/// Names the only instruction sets to test, with commas between them.
const ISAS_VARIABLE: &str = "SHARDWISE_TEST_ISAS";

/// If this is set, only about a third of the cases run in f16, whose kernels are the templates of bf16's.
const LESS_F16_VARIABLE: &str = "SHARDWISE_TEST_LESS_F16";

/// The precisions for a case with so many elements of data.
pub fn precisions(elements: usize) -> &'static [Precision] {
    let all = &[Precision::F32, Precision::Bf16, Precision::F16];
    let skips =
        std::env::var_os(LESS_F16_VARIABLE).is_some() && Random::new(elements as u64).below(3) > 0;
    if skips { &all[..2] } else { all }
}

#[derive(Clone, Copy, Debug)]
pub enum Setup {
    Cpu(Isa, usize),
    Other(Device),
}

impl Setup {
    /// Matrix registers multiply only bf16.
    pub fn repeats_another(self, precision: Precision) -> bool {
        matches!(self, Self::Cpu(Isa::Amx | Isa::PortableAmx, _)) && precision != Precision::Bf16
    }
}

/// Every instruction set that runs here, on one thread and on three, or else the device that
/// `SHARDWISE_TEST_DEVICE` names.
pub fn setups() -> Vec<Setup> {
    if let Ok(device) = std::env::var(DEVICE_VARIABLE) {
        return vec![Setup::Other(device.parse().unwrap())];
    }
    let all: Vec<Isa> = match std::env::var(ISAS_VARIABLE) {
        Ok(names) => names.split(',').map(|name| name.parse().unwrap()).collect(),
        Err(_) => [Isa::available(), Isa::stand_ins()].concat(),
    };
    all.into_iter().flat_map(|isa| [Setup::Cpu(isa, 1), Setup::Cpu(isa, 3)]).collect()
}

/// The values of `value`, which needs no input, on every setup. They must agree.
#[track_caller]
pub fn computed(value: &Expr) -> Vec<f32> {
    let name = format!("value {:?}", value.id());
    value.graph().output(&name, value);
    let mut all = setups().into_iter().map(|setup| {
        let mut engine = engine(setup);
        let mut plan = engine.compile(value.graph(), Precision::F32).unwrap();
        engine.run(&mut plan, &[]).unwrap().get(&name).unwrap().to_vec()
    });
    let first = all.next().unwrap();
    for other in all {
        let is_close =
            |(a, b): (&f32, &f32)| a.to_bits() == b.to_bits() || (a - b).abs() <= 1e-6 * a.abs();
        assert!(first.iter().zip(&other).all(is_close), "{first:?} and {other:?}");
    }
    first
}

pub fn is_on_cpu() -> bool {
    matches!(setups()[0], Setup::Cpu(..))
}

pub fn engine(setup: Setup) -> Engine {
    engine_with(setup, Pipeline::default())
}

pub fn engine_with(setup: Setup, passes: Pipeline) -> Engine {
    engine_in(Team::default(), setup, passes)
}

pub fn engine_in(team: Team, setup: Setup, passes: Pipeline) -> Engine {
    let mut options = EngineOptions::default();
    (options.team, options.passes) = (team, passes);
    match setup {
        Setup::Cpu(isa, threads) => (options.isa, options.threads) = (Some(isa), Some(threads)),
        Setup::Other(device) => (options.device, options.threads) = (device, Some(1)),
    }
    Engine::new(options).unwrap()
}

#[test]
#[ignore = "needs a C++ compiler"]
fn all_tests_pass_on_the_stand_in_for_a_gpu() {
    let mut tests = std::process::Command::new(std::env::current_exe().unwrap());
    tests.env(DEVICE_VARIABLE, "cuda-stand-in").env("XDG_CACHE_HOME", env!("CARGO_TARGET_TMPDIR"));
    assert!(tests.arg("--quiet").status().unwrap().success());
}

/// The outputs and then the states of `program`, each with the value that it should end as.
pub fn results(program: &Program) -> Vec<(String, ValueId)> {
    let states = states(program).map(|(name, _, id)| {
        let next = program.assignments.iter().find(|(state, _)| *state == id);
        (name.clone(), next.map_or(id, |(_, next)| *next))
    });
    let outputs = program.outputs.iter().filter(|(name, _)| name != IndexCheck::OUTPUT);
    outputs.cloned().chain(states).collect()
}

/// Runs `graph` twice from the same states, and returns the [`results`] of both runs. The first
/// has an arena of zeros, and the second one of NaN.
pub fn run_twice(
    engine: &mut Engine,
    graph: &Graph,
    data: &Data,
    precision: Precision,
) -> Result<[Vec<Vec<f32>>; 2], EngineError> {
    let program = graph.finish()?;
    let mut plan = engine.compile(graph, precision)?;
    let first = run(engine, &mut plan, &program, data)?;
    spoil_arena(engine, plan.arena_bytes())?;
    Ok([first, run(engine, &mut plan, &program, data)?])
}

fn run(
    engine: &mut Engine,
    plan: &mut Plan,
    program: &Program,
    data: &Data,
) -> Result<Vec<Vec<f32>>, EngineError> {
    for (name, shape, _) in states(program) {
        engine.set_state(name, shape, &reals(&data[name]))?;
    }
    let mut results = outputs(engine, plan, program, data)?;
    results.extend(states(program).map(|(name, ..)| engine.state(name).unwrap().to_vec()));
    Ok(results)
}

fn reals(values: &[f64]) -> Vec<f32> {
    values.iter().map(|&value| value as f32).collect()
}

/// Runs `plan` on the inputs in `data`, and returns its outputs.
pub fn outputs(
    engine: &mut Engine,
    plan: &mut Plan,
    program: &Program,
    data: &Data,
) -> Result<Vec<Vec<f32>>, EngineError> {
    let (mut real_inputs, mut integer_inputs) = (Vec::new(), Vec::new());
    for node in &program.nodes {
        match &node.op {
            Op::Source(Source::Input { name, ty, .. }) if ty.dtype == DType::I32 => {
                integer_inputs
                    .push((name, data[name].iter().map(|&n| n as i32).collect::<Vec<_>>()));
            }
            Op::Source(Source::Input { name, .. }) => real_inputs.push((name, reals(&data[name]))),
            _ => {}
        }
    }
    let inputs: Vec<_> = (real_inputs.iter().map(|(name, values)| (&name[..], Input::F32(values))))
        .chain(integer_inputs.iter().map(|(name, values)| (&name[..], Input::I32(values))))
        .collect();

    let outputs = engine.run(plan, &inputs)?;
    program.outputs.iter().map(|(name, _)| Ok(outputs.get(name)?.to_vec())).collect()
}

pub fn states(program: &Program) -> impl Iterator<Item = (&String, &Vec<usize>, ValueId)> {
    program.nodes.iter().filter_map(|node| match &node.op {
        Op::Source(Source::State { name, ty }) => Some((name, &ty.shape, node.outputs[0])),
        _ => None,
    })
}

/// All plans share the arena, so another's input can fill it with what is NaN in f32 and bf16.
fn spoil_arena(engine: &mut Engine, bytes: usize) -> Result<(), EngineError> {
    let junk = vec![f32::from_bits(u32::MAX); bytes.div_ceil(4).max(1)];
    let graph = Graph::new();
    graph.output("junk", &graph.input("junk", [junk.len()]));
    let mut plan = engine.compile(&graph, Precision::F32)?;
    engine.run(&mut plan, &[("junk", Input::F32(&junk))]).map(drop)
}
