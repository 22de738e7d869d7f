//! The fusions that speed and memory rest on. The runtime's tests check that results stay right.

use shardwise_graph::ops::{Update, UpdateInputs};
use shardwise_graph::{Expr, Graph, Precision};
use shardwise_plan::{Backend, Plan};

const IMAGES: [usize; 4] = [4, 16, 16, 32];

fn conv(x: &Expr, name: &str, channels: usize) -> Expr {
    x.conv2d(&x.graph().state(name, [3, 3, x.channels(), channels]), [1, 1], [1, 1])
}

fn batch_norm(x: &Expr) -> Expr {
    let (mean, variance) = x.moments();
    x.normalize(&mean, &(variance + 1e-5).rsqrt(), &(&mean * 0.0))
}

fn plan(graph: &Graph) -> Plan {
    let backend = Backend::new(shardwise_cpu::support);
    let program = backend.passes.prepare(&graph.finish().unwrap(), |_, _| false).unwrap();
    Plan::new(&program, Precision::F32, backend).unwrap()
}

/// The steps that pass over a tensor of four axes.
fn passes(plan: &Plan) -> Vec<String> {
    let large = plan.steps.iter().filter(|step| step.work.shape.len() == 4);
    large.map(|step| step.work.describe()).collect()
}

#[test]
fn training_two_normalised_layers_takes_few_passes() {
    let graph = Graph::new();
    let hidden = batch_norm(&conv(&graph.input("x", IMAGES), "first", 32)).relu();
    let loss = conv(&hidden, "second", 32).square().sum();
    let [gradient_scale, learning_rate, momentum] = [1.0, 0.1, 0.0].map(|x| graph.scalar(x));
    let step = graph.integer_input("step", []);
    let scalars = UpdateInputs { gradient_scale, learning_rate, momentum, step };
    let rule = Update::Sgd { momentum: false, nesterov: false, weight_decay: 0.0 };
    let weights = ["first", "second"].map(|name| graph.state(name, [3, 3, 32, 32]));
    for (weight, gradient) in weights.iter().zip(graph.gradients(&loss, &weights)) {
        graph.update(rule, &scalars, weight, &gradient.unwrap(), &[]);
    }
    let passes = passes(&plan(&graph));
    assert_eq!(passes[..2], ["conv + moments", "normalize + relu + conv"]);
    let backward = [
        "conv input gradient + gate + centered sums",
        "normalize + relu + conv weight gradient + update",
        "normalize + add",
        "conv weight gradient + update",
    ];
    assert_eq!(passes[passes.len() - 4..], backward);
}

#[test]
fn a_dense_block_copies_no_image_and_sums_each_channel_once() {
    let graph = Graph::new();
    let mut x = conv(&graph.input("x", IMAGES), "stem", 32);
    for name in ["a", "b", "c"] {
        let new = conv(&batch_norm(&x).relu(), name, 16);
        x = graph.concat(&[x, new], 3);
    }
    graph.output("y", &x);
    let grows = "normalize + relu + conv + moments";
    assert_eq!(passes(&plan(&graph)), ["conv + moments", grows, grows, "normalize + relu + conv"]);
}

#[test]
fn the_steps_of_a_recurrent_layer_are_neither_copied_in_nor_out() {
    let graph = Graph::new();
    let (inputs, first) = (graph.input("x", [5, 8, 32]), graph.input("first", [8, 16]));
    let directions = [0..16, 16..32].map(|channels| {
        let weight = graph.state(&format!("w{}", channels.start), [16, 16]);
        let (own, mut state) = (inputs.slice(2, channels), first.clone());
        let step = |time: usize| {
            state = (state.matmul(&weight) + own.slice(0, time..time + 1).reshape([8, 16])).relu();
            state.clone()
        };
        graph.stack(&(0..5).map(step).collect::<Vec<_>>(), 0)
    });
    graph.output("y", &graph.concat(&directions, 2));
    let steps: Vec<_> = plan(&graph).steps.iter().map(|step| step.work.describe()).collect();
    assert_eq!(steps, ["matmul + add + relu"; 10]);
}

#[test]
fn inference_of_any_depth_needs_two_images_of_memory() {
    let graph = Graph::new();
    let mut x = graph.input("x", IMAGES);
    for layer in 0..20 {
        x = (conv(&x, &format!("w{layer}"), 32) + graph.state(&format!("b{layer}"), [32])).relu();
    }
    graph.output("y", &x);
    let plan = plan(&graph);
    assert_eq!(passes(&plan), ["conv + bias + relu"; 20]);
    assert_eq!(plan.arena_bytes, 2 * 4 * IMAGES.iter().product::<usize>());
}

#[test]
fn a_long_sum_does_not_hold_all_its_terms() {
    let graph = Graph::new();
    let x = graph.input("x", [4, 15, 16, 32]);
    let padded = |value: usize| x.pad(1, [1, 0], value as f32);
    graph.output("total", &(1..28).fold(padded(0), |total, value| total + padded(value)));
    let held = plan(&graph).arena_bytes / (4 * IMAGES.iter().product::<usize>());
    assert!(held <= 10, "{held} terms are held");
}

#[test]
fn a_layer_of_one_output_needs_no_view_of_its_weight() {
    let graph = Graph::new();
    let weight = graph.state("weight", [1, 32]);
    let loss = graph.input("x", [64, 32]).matmul(&weight.transpose()).square().sum();
    let gradient = graph.gradients(&loss, std::slice::from_ref(&weight)).remove(0).unwrap();
    graph.assign(&weight, &(&weight - gradient * 0.1));
    let last = plan(&graph).steps.pop().unwrap().work;
    assert!(
        last.describe().starts_with("matmul +") && last.shape == [1, 32],
        "{}",
        last.describe()
    );
}
