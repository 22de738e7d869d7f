//! What each pass makes of a small program. The runtime's tests check that results stay right.

use shardwise_graph::ops::{Op, Source};
use shardwise_graph::{DType, Expr, Graph, IndexCheck, Precision, Program};
use shardwise_passes::{
    Pipeline, check_indices, choose_precision, decompose, differentiate, distribute_moments,
    hoist_slices, join_products, merge_equal_nodes, recompute, simplify, sink_permutes,
};

/// The program with one output.
fn recorded(build: impl FnOnce(&Graph) -> Expr) -> Program {
    let graph = Graph::new();
    graph.output("y", &build(&graph));
    graph.finish().unwrap()
}

/// The names of its ops in order, without the sources.
fn ops(program: &Program) -> Vec<&'static str> {
    let computing = program.nodes.iter().filter(|node| !matches!(node.op, Op::Source(_)));
    computing.map(|node| node.op.name()).collect()
}

fn gradient(loss: &Expr, variable: &Expr) -> Expr {
    loss.graph().gradients(loss, std::slice::from_ref(variable)).remove(0).unwrap()
}

fn conv(x: &Expr, name: &str) -> Expr {
    x.conv2d(&x.graph().state(name, [1, 1, x.channels(), 4]), [1, 1], [0, 0])
}

#[test]
fn simplifying_folds_numbers_views_and_transposes() {
    let program = recorded(|graph| {
        let x = -(-graph.input("x", [2, 6])).reshape([3, 4]).reshape([6, 2]).reshape([2, 6]);
        (x * (graph.scalar(4.0).sqrt() - 1.0)).matmul(&graph.state("w", [5, 6]).transpose())
    });
    let expected = "%0: f32[2, 6] = input \"x\"\n%1: f32[5, 6] = state \"w\"\n\
                    %2: f32[2, 5] = matmul %0 %1\noutput \"y\" = %2\n";
    assert_eq!(simplify(&program).unwrap().to_string(), expected);
}

#[test]
fn the_gradients_of_neighbouring_slices_are_joined_and_not_added() {
    let program = recorded(|graph| {
        let x = graph.input("x", [2, 9]);
        let [a, b, c] = [0, 3, 6].map(|start| x.slice(1, start..start + 3));
        gradient(&(a * b * c).sum(), &x)
    });
    let differentiated = differentiate(&program).unwrap();
    assert_eq!(ops(&differentiated).iter().filter(|&&op| op == "pad").count(), 3);
    let ops = ops(&simplify(&differentiated).unwrap());
    assert_eq!(ops.last(), Some(&"concat"));
    assert!(!ops.contains(&"pad") && !ops.contains(&"add"), "{ops:?}");
}

#[test]
fn a_recurrent_weight_gets_one_product_for_many_steps() {
    let weight_gradients = |rows: usize, steps: usize| {
        let program = recorded(|graph| {
            let weight = graph.state("w", [40, 40]);
            let first = graph.input("x", [rows, 40]);
            gradient(&(0..steps).fold(first, |x, _| x.matmul(&weight).tanh()).sum(), &weight)
        });
        let ops = ops(&join_products(&differentiate(&program).unwrap()).unwrap());
        // The others are each step's own, and those back to the states.
        ops.iter().filter(|&&op| op == "matmul").count() - steps - (steps - 1)
    };
    let cases = [(3, 5), (30, 5), (16, 130)];
    assert_eq!(cases.map(|(rows, steps)| weight_gradients(rows, steps)), [1, 5, 3]);
}

#[test]
fn a_running_sum_of_products_that_each_step_reads_is_not_joined() {
    let program = recorded(|graph| {
        let (mut memory, mut y) = (graph.input("memory", [40, 40]), graph.input("y", [2, 40]));
        for step in 0..4 {
            let key = graph.input(&format!("key {step}"), [2, 40]);
            memory = memory + key.transpose().matmul(&y);
            y = y.matmul(&memory);
        }
        y
    });
    let program = simplify(&program).unwrap();
    assert_eq!(ops(&join_products(&program).unwrap()), ops(&program));
}

#[test]
fn only_the_rows_that_a_slice_keeps_are_computed() {
    let rows_of_products = |also_all: bool| {
        let program = recorded(|graph| {
            let (weight, vector) = (graph.state("w", [4, 4]), graph.state("v", [4]));
            let x = graph.input("x", [2, 7, 4]).matmul(&weight).softmax_along(1);
            let y = (x.matmul(&weight).relu() + &x).layer_norm(&vector, &vector, 1e-5);
            if also_all {
                graph.output("all", &y);
            }
            y.slice(1, 2..3)
        });
        let program = hoist_slices(&program).unwrap();
        let products = program.nodes.iter().filter(|node| node.op.name() == "matmul");
        products.map(|node| program.ty(node.outputs[0]).rows()).collect::<Vec<_>>()
    };
    assert_eq!([rows_of_products(false), rows_of_products(true)], [[14, 2], [14, 14]]);
}

#[test]
fn permutes_between_convolutions_cancel() {
    let program = recorded(|graph| {
        let layer = |x: Expr, name| conv(&x.permute([0, 2, 3, 1]), name).permute([0, 3, 1, 2]);
        let x = layer(graph.input("x", [2, 3, 5, 6]), "first");
        let x = (x + graph.state("bias", [4, 1, 1])).relu();
        layer(graph.concat(&[x.clone(), x], 1), "second").mean_over(&[2, 3])
    });
    let program = simplify(&sink_permutes(&program).unwrap()).unwrap();
    let expected = ["permute", "conv", "reshape", "add", "relu", "concat", "conv", "sum", "div"];
    assert_eq!(ops(&program), expected);
}

#[test]
fn equal_nodes_merge_but_random_draws_do_not() {
    let program = recorded(|graph| {
        let (x, counter) = (graph.input("x", [3]), graph.integer(0));
        (&x * 2.0).exp() * graph.uniform([3], &counter)
            + (&x * 2.0).exp() * graph.uniform([3], &counter)
    });
    let expected = ["mul", "exp", "uniform", "mul", "uniform", "mul", "add"];
    assert_eq!(ops(&merge_equal_nodes(&program).unwrap()), expected);
}

#[test]
fn each_part_of_a_concat_is_summed_once() {
    let program = recorded(|graph| {
        let (a, b) = (graph.input("a", [8, 2]), graph.input("b", [8, 3]));
        graph.concat(&[a.moments().0, graph.concat(&[a, b], 1).moments().0], 0)
    });
    assert_eq!(
        ops(&distribute_moments(&program).unwrap()),
        ["moments", "moments", "concat", "concat"]
    );
}

#[test]
fn decomposing_leaves_only_primitives() {
    let program = recorded(|graph| {
        let x = graph.input("x", [2, 4, 4, 3]);
        let y = conv(&x, "w").max_pool2d([2, 2], [2, 2], [0, 0]).reshape([2, 2, 8]);
        let y = graph.concat(&[y.clone(), y.clone(), y], 2).causal_attention(2);
        gradient(&y.moments().1.sum(), &x)
    });
    let composites =
        |it: &Program| it.nodes.iter().filter(|it| it.op.composite().is_some()).count();
    let differentiated = differentiate(&program).unwrap();
    assert!(composites(&differentiated) >= 7);
    assert_eq!(composites(&decompose(differentiated, |_, _| true).unwrap()), 0);
}

#[test]
fn an_input_is_checked_before_the_run_and_a_computed_index_in_it() {
    let program = recorded(|graph| {
        let (table, ids) = (graph.state("table", [7, 2]), graph.integer_input("ids", [6]));
        table.lookup(&ids.reshape([2, 3])).sum()
            + table.lookup(&(ids + 1)).sum()
            + table.flip(0).sum()
    });
    let checked = check_indices(&program, true).unwrap();
    let limit = checked.nodes.iter().find_map(|node| match node.op {
        Op::Source(Source::Input { classes, .. }) => classes,
        _ => None,
    });
    assert_eq!((limit, checked.index_checks.len()), (Some(7), 1));
    assert!(checked.outputs.iter().any(|(name, _)| name == IndexCheck::OUTPUT));
}

#[test]
fn the_backward_pass_of_silu_needs_only_its_operand() {
    let program = recorded(|graph| {
        let (x, weight) = (graph.input("x", [8, 4]), graph.state("w", [4, 4]));
        gradient(&x.matmul(&weight).silu().matmul(&weight).square().sum(), &x)
    });
    let kept = |program: &Program| {
        let read = program.nodes.iter().filter(|node| node.is_backward()).flat_map(|it| &it.inputs);
        let forward = read.map(|&value| program.producer(value)).filter(|it| !it.is_backward());
        forward.filter(|node| node.op.name() == "sigmoid").count()
    };
    let differentiated = differentiate(&program).unwrap();
    assert!(kept(&differentiated) > 0);
    assert_eq!(kept(&recompute(&differentiated).unwrap()), 0);
}

#[test]
fn a_recurrent_state_is_stored_and_not_computed_again_through_earlier_steps() {
    let program = recorded(|graph| {
        let weight = graph.state("w", [4, 12]);
        let step = |(hidden, cell): (Expr, Expr), _| {
            let gates = hidden.matmul(&weight);
            let [keep, admit, new] = [0, 4, 8].map(|at| gates.slice(1, at..at + 4).sigmoid());
            let cell = keep * cell + admit * new;
            (&cell * &cell, cell)
        };
        let (last, _) = (0..6).fold((graph.input("h", [8, 4]), graph.input("c", [8, 4])), step);
        gradient(&last.sum(), &weight)
    });
    let differentiated = differentiate(&program).unwrap();
    assert!(recompute(&differentiated).unwrap().nodes.len() <= differentiated.nodes.len());
}

#[test]
fn one_operand_is_kept_in_place_of_two_of_its_multiples() {
    let program = recorded(|graph| {
        let weight = graph.state("w", [4, 6]);
        gradient(&graph.input("x", [8, 4]).matmul(&weight).gelu_erf().sum(), &weight)
    });
    let program = recompute(&differentiate(&program).unwrap()).unwrap();
    let read = program.nodes.iter().filter(|node| node.is_backward()).flat_map(|it| &it.inputs);
    let large = read.filter(|&&value| program.ty(value).shape == [8, 6]);
    let kept = large.map(|&value| program.producer(value)).filter(|node| !node.is_backward());
    let mut kept: Vec<_> = kept.map(|node| node.op.name()).collect();
    kept.dedup();
    assert_eq!(kept, ["matmul"]);
}

#[test]
fn only_what_lies_between_products_is_narrow() {
    let program = recorded(|graph| {
        let linear =
            |x: &Expr, name| x.matmul(&graph.state(name, [4, 4])) + graph.state("bias", [4]);
        let x = graph.input("x", [8, 4]);
        let normed = &x * (x.square().mean_over(&[1]).unsqueeze(1) + 1e-5).rsqrt();
        let stream = x + linear(&linear(&normed, "up").silu(), "down");
        linear(&stream.tanh().maximum(&stream), "head").softmax()
    });
    let program = choose_precision(
        Pipeline::default().prepare(&program, |_, _| false).unwrap(),
        Precision::Bf16,
    );
    let narrow =
        program.nodes.iter().filter(|node| program.ty(node.outputs[0]).dtype == DType::BF16);
    let narrow: Vec<_> = narrow.map(|node| node.op.name()).collect();
    // The norm's result, the whole branch, and the head's operand: not the stream, and not the logits.
    assert_eq!(narrow, ["mul", "matmul", "add", "sigmoid", "mul", "matmul", "add", "maximum"]);
}
