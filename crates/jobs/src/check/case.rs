//! One training step with its data, ready to run on any engine.

use std::cell::RefCell;

use shardwise_graph::ops::{Function, Op, Pool, PoolKind, ReduceKind, Source};
use shardwise_graph::{DType, Expr, Graph, Precision, Program};
use shardwise_nn::{Generator, Init, Mode, Net, Optimizer, Parameter};
use shardwise_runtime::passes::check_indices;
use shardwise_runtime::{Engine, EngineOptions, Input};

use crate::Result;

/// Records a case's forward pass, and returns its result.
pub(super) type Build = Box<dyn Fn(&Maker) -> Expr>;

/// The outputs, and how far each state has moved, by name.
pub(super) type Changes = Vec<(String, Vec<f32>)>;

/// What a case is written with.
pub(super) struct Maker<'a> {
    pub net: &'a Net<'a>,
    /// SGD with momentum, unless the case says otherwise.
    pub optimizer: &'a RefCell<Optimizer>,
}

impl Maker<'_> {
    /// Random numbers of variance 1, whose gradient is checked.
    pub fn tensor(&self, name: &str, shape: &[usize]) -> Expr {
        self.net.parameter(name, shape, Init::Normal { mean: 0.0, std: 1.0 })
    }
}

pub(super) struct Case {
    graph: Graph,
    program: Program,
    optimizer: Optimizer,
    states: Vec<(Parameter, Vec<f32>)>,
    /// The optimiser's states, which show the gradients before a parameter's size has rounded them.
    moments: Vec<Parameter>,
    reals: Vec<(String, Vec<f32>)>,
    integers: Vec<(String, Vec<i32>)>,
}

impl Case {
    pub fn new(build: &Build) -> Result<Self> {
        let (graph, optimizer) = (Graph::new(), RefCell::new(Optimizer::sgd(1.0)));
        let (result, parameters) =
            Net::build(&graph, Mode::Training, |net| build(&Maker { net, optimizer: &optimizer }));
        graph.output("result", &result);
        let optimizer = optimizer.into_inner();
        let moments = optimizer
            .minimize(&(&result * graph.input("weighting", result.shape())).sum(), &parameters);

        // The program then says which integers each input may hold.
        let (program, mut random) = (check_indices(&graph.finish()?, true)?, Generator::new(0));
        let (mut reals, mut integers) = (Vec::new(), Vec::new());
        let scalars = optimizer.step_inputs(2, 10, 0);
        reals.extend(scalars.reals().map(|(name, values)| (name.to_owned(), values.to_vec())));
        integers
            .extend(scalars.integers().map(|(name, values)| (name.to_owned(), values.to_vec())));
        for node in &program.nodes {
            let Op::Source(Source::Input { name, ty, classes }) = &node.op else { continue };
            match (ty.dtype, classes) {
                (DType::I32, None) => {}
                (DType::I32, &Some(classes)) => {
                    let draws = random.uniform(ty.elements(), 0.0, classes as f32).into_iter();
                    integers.push((
                        name.clone(),
                        draws.map(|it| (it as usize % classes) as i32).collect(),
                    ));
                }
                _ if reals.iter().any(|(known, _)| known == name) => {}
                _ => reals.push((name.clone(), random.uniform(ty.elements(), -1.0, 2.0))),
            }
        }
        let states = parameters
            .iter()
            .map(|it| (it.clone(), calm_values(it, &parameters, &mut random)))
            .collect();
        Ok(Self { graph, program, optimizer, states, moments, reals, integers })
    }

    /// Whether the smallest change of a value can change a gradient by much.
    pub fn has_kinks(&self) -> bool {
        self.program.nodes.iter().any(|node| match &node.op {
            Op::Function(Function::Relu | Function::Abs) => true,
            Op::Reduce(reduce) => reduce.kind == ReduceKind::Max && node.origin.layer.is_empty(),
            op => op.get::<Pool>().is_some_and(|pool| pool.kind == PoolKind::Max),
        })
    }

    /// Takes the step on a new engine, with each parameter and input moved by up to `rounding`.
    pub fn run(
        &self,
        options: &EngineOptions,
        precision: Precision,
        rounding: f32,
    ) -> Result<Changes> {
        // Numbers that repeat after a prime serve as well, and a large model's are drawn sooner.
        let factors = Generator::new(1).uniform(10_007, 1.0 - rounding, 1.0 + rounding);
        let moved = |values: &[f32]| -> Vec<f32> {
            values
                .iter()
                .zip(factors.iter().cycle())
                .map(|(value, factor)| value * factor)
                .collect()
        };
        let mut engine = Engine::new(options.clone())?;
        let mut plan = engine.compile(&self.graph, precision)?;
        let mut changes = Changes::new();
        for (parameter, values) in &self.states {
            let values = moved(values);
            engine.set_state(&parameter.name, &parameter.shape, &values)?;
            changes.push((parameter.name.clone(), values));
        }
        for moment in &self.moments {
            // From zero, Adam's step would be the gradient's sign.
            let start =
                if self.optimizer.kind == shardwise_nn::OptimizerKind::Sgd { 0.0 } else { 1.0 };
            engine.state_mut(&moment.name, &moment.shape)?.fill(start);
            changes.push((moment.name.clone(), vec![start; moment.elements()]));
        }

        let reals: Vec<_> = self.reals.iter().map(|(name, values)| (name, moved(values))).collect();
        let inputs: Vec<_> = (reals.iter().map(|(name, values)| (&name[..], Input::F32(values))))
            .chain(self.integers.iter().map(|(name, values)| (&name[..], Input::I32(values))))
            .collect();
        let result = engine.run(&mut plan, &inputs)?.get("result")?.to_vec();
        for (name, values) in &mut changes {
            values
                .iter_mut()
                .zip(engine.state(name)?)
                .for_each(|(value, next)| *value = next - *value);
        }
        changes.insert(0, ("result".into(), result));
        Ok(changes)
    }
}

/// A fresh deep model amplifies rounding until nothing can be judged. It does not if its batch
/// norms leave most ReLUs open, and its residual branches small.
fn calm_values(parameter: &Parameter, all: &[Parameter], random: &mut Generator) -> Vec<f32> {
    let (layer, role) = parameter.name.rsplit_once('.').unwrap_or_default();
    let is_batch_norm = all.iter().any(|other| other.name == format!("{layer}.running_var"));
    match role {
        "weight" if is_batch_norm && layer.ends_with("bn3") => {
            random.uniform(parameter.elements(), 0.05, 0.15)
        }
        "weight" if is_batch_norm => random.uniform(parameter.elements(), 0.3, 0.5),
        "bias" if is_batch_norm && !layer.ends_with("bn3") => {
            random.uniform(parameter.elements(), 0.8, 1.2)
        }
        _ => parameter.initial_values(random),
    }
}
