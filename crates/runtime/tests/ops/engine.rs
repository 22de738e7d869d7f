//! What the engine promises across runs and plans, and what it refuses.

use shardwise_graph::{Graph, Precision};
use shardwise_runtime::{Engine, Input};

use crate::harness::{engine, setups};

fn default_engine() -> Engine {
    engine(setups()[0])
}

/// Adds the sum of `length` inputs to the state `total`.
fn accumulator(length: usize) -> Graph {
    let graph = Graph::new();
    let total = graph.state("total", []);
    graph.assign(&total, &(&total + graph.input("x", [length]).sum()));
    graph
}

#[test]
fn plans_share_states_while_the_arena_grows() {
    let mut engine = default_engine();
    let lengths = [3, 100_000];
    let mut plans =
        lengths.map(|length| engine.compile(&accumulator(length), Precision::F32).unwrap());
    for index in [0, 1, 0, 1, 0] {
        engine.run(&mut plans[index], &[("x", Input::F32(&vec![1.0; lengths[index]]))]).unwrap();
    }
    assert_eq!(engine.state("total").unwrap(), [200_009.0]);
}

#[test]
fn a_plan_uses_the_states_of_the_engine_that_runs_it() {
    let mut engines = [default_engine(), default_engine()];
    let mut plan = engines[0].compile(&accumulator(1), Precision::F32).unwrap();
    for (index, value) in [(0, 1.0), (1, 10.0), (0, 100.0)] {
        engines[index].run(&mut plan, &[("x", Input::F32(&[value]))]).unwrap();
    }
    assert_eq!(engines.each_ref().map(|engine| engine.state("total").unwrap()[0]), [101.0, 10.0]);
}

#[test]
fn a_weight_that_is_set_between_runs_is_used() {
    for (setup, precision) in crate::harness::pairs(setups(), [Precision::F32, Precision::Bf16]) {
        let graph = Graph::new();
        let y = graph.input("x", [1, 8, 8, 32]).conv2d(
            &graph.state("w", [3, 3, 32, 32]),
            [1, 1],
            [0, 0],
        );
        graph.output("y", &y);
        let mut engine = engine(setup);
        let mut plan = engine.compile(&graph, precision).unwrap();
        for weight in [1.0, 2.0] {
            engine.set_state("w", &[3, 3, 32, 32], &[weight; 9 * 32 * 32]).unwrap();
            let outputs = engine.run(&mut plan, &[("x", Input::F32(&[1.0; 8 * 8 * 32]))]).unwrap();
            assert!(
                outputs.get("y").unwrap().iter().all(|y| (y - 288.0 * weight).abs() < 0.1),
                "{setup:?}"
            );
        }
    }
}

#[test]
fn dropout_keeps_its_share_and_follows_its_counter() {
    const COUNT: usize = 100_000;
    let graph = Graph::new();
    let (ones, counter) =
        (graph.scalar(1.0).broadcast_to([COUNT]), graph.integer_input("counter", []));
    graph.output("first", &ones.dropout(0.2, &counter));
    graph.output("second", &ones.dropout(0.2, &counter));
    let mut engine = default_engine();
    let mut plan = engine.compile(&graph, Precision::F32).unwrap();
    let mut masks = |counter: i32| {
        let outputs = engine.run(&mut plan, &[("counter", Input::I32(&[counter]))]).unwrap();
        ["first", "second"].map(|name| outputs.get(name).unwrap().to_vec())
    };
    let ([first, second], [next, _]) = (masks(1), masks(2));
    assert_eq!(masks(1)[0], first);
    assert!(first.iter().all(|&value| value == 0.0 || (value - 1.25).abs() < 1e-6));

    // Independent masks both drop 4% of the elements. Each bound is five standard deviations.
    let both_drop = |a: &[f32], b: &[f32]| {
        a.iter().zip(b).filter(|(a, b)| **a == 0.0 && **b == 0.0).count() as f64 / COUNT as f64
    };
    assert!((both_drop(&first, &first) - 0.2).abs() < 0.0064);
    for other in [&second[..], &next, &first[1..]] {
        assert!((both_drop(&first, other) - 0.04).abs() < 0.0031);
    }
}

#[test]
fn wrong_inputs_are_named_and_change_no_state() {
    let graph = accumulator(2);
    graph.output("hot", &graph.integer_input("labels", [2]).one_hot(3));
    let mut engine = default_engine();
    let mut plan = engine.compile(&graph, Precision::F32).unwrap();
    let (x, labels) = (("x", Input::F32(&[1.0, 2.0])), ("labels", Input::I32(&[0, 2])));
    engine.run(&mut plan, &[labels, x]).unwrap();

    type Inputs<'a> = &'a [(&'a str, Input<'a>)];
    let cases: [(Inputs, &[&str]); 9] = [
        (&[x], &["`labels`", "not given"]),
        (&[x, labels, ("z", Input::F32(&[]))], &["`z`", "no such input"]),
        (&[x, labels, x], &["`x`", "twice"]),
        (&[("x", Input::F32(&[1.0; 3])), labels], &["`x`", "2 values", "3 were"]),
        (&[("x", Input::F32(&[])), labels], &["`x`", "0 were"]),
        (&[("x", Input::I32(&[1, 2])), labels], &["`x`", "i32"]),
        (&[x, ("labels", Input::F32(&[0.0, 1.0]))], &["`labels`", "f32"]),
        (&[x, ("labels", Input::I32(&[0, 3]))], &["`labels`", "label 3", "0..3"]),
        (&[x, ("labels", Input::I32(&[-1, 0]))], &["`labels`", "label -1"]),
    ];
    for (inputs, parts) in cases {
        let message = engine.run(&mut plan, inputs).unwrap_err().to_string();
        assert!(
            parts.iter().all(|part| message.contains(part)),
            "{message:?} lacks one of {parts:?}"
        );
        assert_eq!(engine.state("total").unwrap(), [3.0]);
    }
    let message = engine.run(&mut plan, &[x, labels]).unwrap().get("cold").unwrap_err().to_string();
    assert!(message.contains("`cold`") && message.contains("hot"), "{message}");
}

#[test]
fn a_state_keeps_its_shape() {
    let mut engine = default_engine();
    let refusal = engine.set_state("total", &[2, 3], &[0.0; 5]).unwrap_err().to_string();
    assert!(refusal.contains("`total`") && refusal.contains("[2, 3]"), "{refusal}");
    engine.set_state("total", &[2], &[1.0, 2.0]).unwrap();
    let mut plan = engine.compile(&accumulator(1), Precision::F32).unwrap();
    let refusal = engine.run(&mut plan, &[("x", Input::F32(&[1.0]))]).unwrap_err().to_string();
    assert!(refusal.contains("`total`") && refusal.contains("[2]"), "{refusal}");
    assert_eq!(engine.state("total").unwrap(), [1.0, 2.0]);
}

#[test]
fn a_mistake_in_the_graph_is_reported_when_compiling() {
    let graph = Graph::new();
    let y = graph.in_layer("fc", || graph.input("x", [2, 3]).matmul(&graph.state("w", [4, 5])));
    graph.output("y", &y.relu());
    let message = default_engine().compile(&graph, Precision::F32).unwrap_err().to_string();
    assert!(["`fc`", "[2, 3]", "[4, 5]"].iter().all(|part| message.contains(part)), "{message}");
}

#[test]
fn a_relu_gradient_finds_a_tensor_that_only_statistics_also_read() {
    let graph = Graph::new();
    let weight = graph.constant([1, 1, 1, 1], &[2.0]);
    let x = graph.input("x", [1, 2, 2, 1]).conv2d(&weight, [1, 1], [0, 0]);
    graph.output("mean", &x.moments().0);
    let [mean, scale, shift] = [1.0, 3.0, 0.0].map(|value| graph.constant([1], &[value]));
    let loss = x.normalize(&mean, &scale, &shift).relu().sum();
    graph.output("slope", graph.gradients(&loss, &[weight])[0].as_ref().unwrap());
    let mut engine = default_engine();
    let mut plan = engine.compile(&graph, Precision::F32).unwrap();
    let outputs = engine.run(&mut plan, &[("x", Input::F32(&[-1.0, 0.25, 1.0, 4.0]))]).unwrap();
    assert_eq!(outputs.get("slope").unwrap(), [3.0 * (1.0 + 4.0)]);
}

#[test]
fn a_value_that_passes_would_remove_keeps_its_gradient() {
    let graph = Graph::new();
    let x = graph.input("x", [2, 2]);
    // Without the requests, the transpose would fold into the product, and the two sums would merge.
    let (transposed, first, second) = (x.transpose(), &x + 1.0, &x + 1.0);
    let loss = x.matmul(&transposed).sum() + (&first * 2.0 + second * 3.0).sum();
    for (name, slope) in
        ["transposed", "first"].iter().zip(graph.gradients(&loss, &[transposed, first]))
    {
        graph.output(name, &slope.unwrap());
    }
    let mut engine = default_engine();
    let mut plan = engine.compile(&graph, Precision::F32).unwrap();
    let outputs = engine.run(&mut plan, &[("x", Input::F32(&[1.0, 2.0, 3.0, 4.0]))]).unwrap();
    assert_eq!(outputs.get("transposed").unwrap(), [4.0, 4.0, 6.0, 6.0]);
    assert_eq!(outputs.get("first").unwrap(), [2.0; 4]);
}

#[test]
fn extreme_geometry_is_refused_or_takes_little_memory() {
    let compile = |width: usize, stride: usize| {
        let graph = Graph::new();
        let weight = graph.state("w", [3, 3, 1, 1]);
        graph.output("y", &graph.input("x", [1, 3, width, 1]).conv2d(&weight, [stride; 2], [0, 0]));
        default_engine().compile(&graph, Precision::F32)
    };
    assert!(compile(3, 1 << 20).unwrap().memory_bytes() < 64 << 20);
    for (width, stride) in [(3, 1 << 32), (1 << 31, 1)] {
        assert!(compile(width, stride).unwrap_err().to_string().contains("past the limit"));
    }
}
