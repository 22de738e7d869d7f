use shardwise_graph::{Expr, Graph, Precision};
use shardwise_nn::{BatchNorm, Conv, Generator, Init, Linear, Mode, Net, Norm, Optimizer};
use shardwise_runtime::{Engine, Input};

use crate::{assert_close, assert_mentions, engine_with};

/// Runs `model` once in training on one channel of `values`.
fn run(values: &[f32], model: impl Fn(&Net, &Expr) -> Expr) -> (Vec<f32>, Engine) {
    let graph = Graph::new();
    let x = graph.input("x", [values.len(), 1]);
    let (y, parameters) = Net::build(&graph, Mode::Training, |net| model(net, &x));
    graph.output("y", &y);
    let mut engine = engine_with(&parameters, &mut Generator::new(0));
    let mut plan = engine.compile(&graph, Precision::F32).unwrap();
    let outputs = engine.run(&mut plan, &[("x", Input::F32(values))]).unwrap();
    (outputs.get("y").unwrap().to_vec(), engine)
}

fn statistics(engine: &Engine) -> [f32; 3] {
    ["bn.running_mean", "bn.running_var", "bn.num_batches_tracked"]
        .map(|name| engine.state(name).unwrap()[0])
}

#[test]
fn one_name_is_one_parameter() {
    let graph = Graph::new();
    let (_, parameters) = Net::build(&graph, Mode::Training, |net| {
        let block = net.scope("outer").scope("0");
        let x = block.linear("fc", &graph.input("x", [2, 3]), 3);
        net.linear("last", &block.linear("fc", &x, 3), Linear::new(1).no_bias())
    });
    let names: Vec<_> = parameters.iter().map(|parameter| &parameter.name[..]).collect();
    assert_eq!(names, ["outer.0.fc.weight", "outer.0.fc.bias", "last.weight"]);
    assert!(parameters[0].is_in("outer") && !parameters[0].is_in("out"));
}

#[test]
fn norms_have_the_parameters_of_pytorchs() {
    let graph = Graph::new();
    let (_, parameters) = Net::build(&graph, Mode::Training, |net| {
        let x = net.group_norm("group", &graph.input("x", [2, 5, 6]), 3);
        let x = net.layer_norm_with("layer", &net.rms_norm("rms", &x), Norm::default().no_bias());
        net.layer_norm_with(
            "bare",
            &net.layer_norm_with("full", &x, 1e-3),
            Norm::default().no_affine(),
        )
    });
    graph.check().unwrap();
    let names: Vec<_> = parameters.iter().map(|parameter| &parameter.name[..]).collect();
    assert_eq!(
        names,
        ["group.weight", "group.bias", "rms.weight", "layer.weight", "full.weight", "full.bias"]
    );
}

#[test]
fn a_batch_norm_used_twice_tracks_both_batches_in_order() {
    let (_, engine) =
        run(&[1.0, 3.0], |net, x| net.batch_norm("bn", x) + net.batch_norm("bn", &(x * 10.0)));
    // The means are 2 and 20, and the unbiased variances 2 and 200.
    let expected = [0.2 * 0.9 + 2.0, 1.1 * 0.9 + 20.0, 2.0];
    assert_close("statistics", &statistics(&engine), &expected, 1e-5);
}

#[test]
fn batch_norm_refuses_to_train_on_one_value_per_channel() {
    let check = |mode, shape: &[usize]| {
        let graph = Graph::new();
        Net::build(&graph, mode, |net| net.batch_norm("bn", &graph.input("x", shape)));
        graph.check()
    };
    for shape in [&[1, 3][..], &[1, 1, 1, 3]] {
        let error = check(Mode::Training, shape).unwrap_err();
        assert_mentions(error, &["`bn`", "one value in each channel", "a larger batch"]);
        assert_eq!(check(Mode::Inference, shape), Ok(()));
    }
    assert_eq!(check(Mode::Training, &[1, 1, 2, 3]), Ok(()));
}

#[test]
fn inference_changes_no_state_and_draws_nothing() {
    let graph = Graph::new();
    let x = graph.input("x", [2, 3]);
    Net::build(&graph, Mode::Inference, |net| net.dropout(&net.batch_norm("bn", &x), 0.5));
    let program = graph.finish().unwrap();
    assert!(program.assignments.is_empty());
    assert!(program.nodes.iter().all(|node| !["uniform", "moments"].contains(&node.op.name())));
}

#[test]
fn dropout_follows_the_seed_and_the_step() {
    let graph = Graph::new();
    let ones = graph.constant([100], &[1.0; 100]);
    graph.output("y", &Net::build(&graph, Mode::Training, |net| net.dropout(&ones, 0.5)).0);
    let mut engine = engine_with(&[], &mut Generator::new(0));
    let mut plan = engine.compile(&graph, Precision::F32).unwrap();
    let mut mask = |step, seed| {
        let scalars = Optimizer::sgd(0.1).step_inputs(step, 10, seed);
        let [_, (name, counter)] = scalars.step_and_counter();
        engine.run(&mut plan, &[(name, Input::I32(counter))]).unwrap().get("y").unwrap().to_vec()
    };
    let first = mask(1, 2);
    assert_eq!(first, mask(1, 2));
    for (step, seed) in [(2, 2), (1, 3), (2, 1), (1, 2 + (1 << 32))] {
        assert_ne!(first, mask(step, seed));
    }
}

#[test]
fn mistakes_name_the_layer_and_the_cause() {
    type Model = fn(&Net, &Expr) -> Expr;
    let cases: [(Model, &[&str]); 7] = [
        (|net, x| net.scope("a").conv2d("b", x, 4, Conv::new(9)), &["`a.b`", "[9, 9]"]),
        (|net, x| net.conv2d("c", x, 0, Conv::new(1)), &["`c`", "no elements"]),
        (|net, x| net.conv2d("c", &x.flatten(), 4, Conv::new(1)), &["`c`", "needs images"]),
        (|net, x| net.linear("fc", &net.linear("fc", x, 7), 7), &["`fc.weight`", "[7, 7]"]),
        (|net, x| net.dropout(x, 1.0), &["dropout", "[0, 1)"]),
        (
            |net, x| net.batch_norm_with("bn", x, BatchNorm::default().epsilon(0.0)),
            &["`bn`", "epsilon"],
        ),
        (
            |net, _| net.parameter("p", [1], Init::ONES) + net.buffer("p", [1], Init::ONES),
            &["`p`", "two kinds"],
        ),
    ];
    for (model, parts) in cases {
        let graph = Graph::new();
        Net::build(&graph, Mode::Training, |net| model(net, &graph.input("x", [2, 5, 5, 3])));
        assert_mentions(graph.finish().unwrap_err(), parts);
    }
}
