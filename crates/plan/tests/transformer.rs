//! How a transformer's block is fused and stored.

use shardwise_graph::fused::{Access, Head};
use shardwise_graph::ops::{OutputLoss, Update, UpdateInputs};
use shardwise_graph::{DType, Expr, Graph, Precision, Reduction};
use shardwise_plan::{Backend, Memory, Plan};

const TOKENS: [usize; 2] = [2, 16];
const WIDTH: usize = 32;
const CLASSES: usize = 5000;

#[derive(Default)]
struct Model {
    graph: Graph,
    parameters: Vec<Expr>,
}

impl Model {
    fn parameter(&mut self, shape: &[usize]) -> Expr {
        let parameter = self.graph.state(&format!("p{}", self.parameters.len()), shape);
        self.parameters.push(parameter.clone());
        parameter
    }

    fn linear(&mut self, x: &Expr, width: usize) -> Expr {
        x.matmul(&self.parameter(&[x.channels(), width])) + self.parameter(&[width])
    }

    fn norm(&mut self, x: &Expr) -> Expr {
        x.layer_norm(&self.parameter(&[WIDTH]), &self.parameter(&[WIDTH]), 1e-5)
    }

    fn loss(&mut self) -> Expr {
        let table = self.parameter(&[CLASSES, WIDTH]);
        let x = table.lookup(&self.graph.integer_input("ids", TOKENS));
        let y = self.norm(&x);
        let y = self.linear(&y, 3 * WIDTH).causal_attention(2);
        let x = x + self.linear(&y, WIDTH);
        let y = self.norm(&x);
        let y = self.linear(&y, 4 * WIDTH).gelu();
        let x = x + self.linear(&y, WIDTH);
        let labels = self.graph.integer_input("labels", TOKENS);
        let loss = self.norm(&x).output_loss(&table, &labels, Reduction::Mean);
        self.graph.output("loss", &loss);
        loss
    }

    fn plan(&self) -> Plan {
        let backend = Backend::new(shardwise_cpu::support);
        let program = backend.passes.prepare(&self.graph.finish().unwrap(), |_, _| false).unwrap();
        Plan::new(&program, Precision::Bf16, backend).unwrap()
    }
}

fn training(scale: impl Fn(&Graph, &[Expr]) -> Expr) -> Plan {
    let mut model = Model::default();
    let (loss, graph) = (model.loss(), model.graph.clone());
    let gradients: Vec<_> =
        graph.gradients(&loss, &model.parameters).into_iter().flatten().collect();
    let [learning_rate, momentum] = [0.1, 0.0].map(|x| graph.scalar(x));
    let (gradient_scale, step) = (scale(&graph, &gradients), graph.integer_input("step", []));
    let scalars = UpdateInputs { gradient_scale, learning_rate, momentum, step };
    let rule = Update::Sgd { momentum: false, nesterov: false, weight_decay: 0.0 };
    for (parameter, gradient) in model.parameters.iter().zip(&gradients) {
        graph.update(rule, &scalars, parameter, gradient, &[]);
    }
    model.plan()
}

/// The steps that make a tensor of `rank` axes, each with the types of those that it writes.
fn passes(plan: &Plan, rank: usize) -> Vec<String> {
    let steps = plan.steps.iter().filter(|step| step.work.shape.len() == rank);
    let described = steps.map(|step| {
        let written =
            step.work.accesses().into_iter().filter(|(slot, access)| {
                *access == Access::Write && slot.ty.shape == step.work.shape
            });
        let types: Vec<DType> = written.map(|(slot, _)| slot.ty.dtype).collect();
        format!("{} {types:?}", step.work.describe())
    });
    described.collect()
}

#[test]
fn a_block_trains_in_few_passes_with_a_wide_residual_stream() {
    let plan = training(|graph, _| graph.scalar(1.0));
    let sequences = [
        "gather [F32]",
        "layer norm [BF16]",
        "matmul + bias [BF16]",
        "attention [BF16]",
        "matmul + bias + add [F32]",
        "layer norm [BF16]",
        "matmul + bias + gelu [BF16, BF16]",
        "matmul + bias + add [F32]",
        "layer norm [BF16]",
        "mul [F32]",
        "layer norm gradient + sum [F32]",
        "matmul + gelu gradient + sum [BF16]",
        "matmul [BF16]",
        "layer norm gradient + add + sum [F32]",
        "matmul [BF16]",
        "attention gradient [BF16]",
        "sum []",
        "matmul [F32]",
        "layer norm gradient + add [F32]",
    ];
    assert_eq!(passes(&plan, 3), sequences);
    let matrices = passes(&plan, 2);
    assert_eq!(matrices[..4], ["matmul + update [F32]"; 4]);
    assert_eq!(matrices[4..], ["scatter add + add + update [F32]"]);
}

#[test]
fn clipping_stores_no_squares() {
    let plan = training(|_, gradients| {
        gradients.iter().map(Expr::sum_of_squares).reduce(|a, b| a + b).unwrap().rsqrt()
    });
    let matrices = passes(&plan, 2);
    assert_eq!(matrices[..4], ["matmul + moments [F32]"; 4]);
    assert_eq!(matrices[4], "scatter add + add + moments [F32]");
    assert_eq!(matrices[5..], ["update [F32]"; 5]);
}

#[test]
fn an_output_loss_skips_gradients_that_nothing_reads() {
    let mut model = Model::default();
    model.loss();
    let product = (2 * TOKENS[0] * TOKENS[1] * WIDTH * CLASSES) as u64;
    for (plan, results) in [(model.plan(), 1), (training(|graph, _| graph.scalar(1.0)), 3)] {
        let mut steps = plan.steps.iter();
        let step = steps
            .find(|it| matches!(&it.work.head, Head::Op(op) if op.is::<OutputLoss>()))
            .unwrap();
        assert_eq!((step.work.outputs.len(), step.flops), (results, results as u64 * product));
    }
}

#[test]
fn a_cache_is_extended_where_it_lies() {
    let model = Model::default();
    let graph = &model.graph;
    let (cache, position) = (graph.state("cache", [1, 40, 16]), graph.integer_input("at", []));
    graph.output("y", &graph.input("qkv", [1, 3, 24]).cached_attention(2, &cache, &position));
    let plan = model.plan();
    let [step] = &plan.steps[..] else { panic!("{} steps", plan.steps.len()) };
    assert_eq!(step.work.outputs[1].memory, Memory::State(0));
    assert_eq!(plan.inputs.iter().find(|input| input.name == "at").unwrap().classes, Some(38));
}
