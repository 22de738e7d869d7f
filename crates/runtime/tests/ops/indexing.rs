//! Gathers and scatters, and the checks of their indices.

use shardwise_graph::ops::{Update, UpdateInputs};
use shardwise_graph::{DType, Graph, Precision};
use shardwise_runtime::Input;

use crate::harness::{check, computed, engine, is_on_cpu, setups};

#[test]
fn gathers_and_scatters_along_any_axis() {
    const SHAPE: [usize; 3] = [3, 5, 17];
    let ids = |case: &crate::harness::Case, axis: usize| {
        let mut shape = SHAPE;
        shape[axis] = 4;
        case.labels(&shape, SHAPE[axis])
    };
    check(0..3, |case, &axis| {
        case.input(&SHAPE).index_select(axis, &case.labels(&[2, 4], SHAPE[axis]))
    });
    check(0..3, |case, &axis| case.input(&SHAPE).gather(axis, &ids(case, axis)));
    check(0..3, |case, &axis| {
        let ids = ids(case, axis);
        case.input(&SHAPE).scatter(axis, &ids, &case.input(&ids.shape()))
    });
    check([[3, 9000], [900, 30]], |case, shape| {
        case.input(shape).gather(1, &case.labels(&[shape[0], 40], shape[1]))
    });
    check([[40, 900, 3], [2, 30, 700]], |case, shape| {
        case.input(shape).index_select(1, &case.labels(&[50], shape[1]))
    });
}

#[test]
fn a_scatter_into_many_tables_needs_less_scratch_memory_than_its_result() {
    if !is_on_cpu() {
        return;
    }
    const SHAPE: [usize; 3] = [256, 512, 2];
    let graph = Graph::new();
    let x = graph.input("x", SHAPE);
    // The factor is an epilogue of the scatter, which then sorts its ids.
    let loss = (&x * 2.0).index_select(1, &graph.integer_input("ids", [512])).square().sum();
    graph.output("slope", &graph.gradients(&loss, &[x]).remove(0).unwrap());
    for engine in setups().into_iter().map(engine) {
        let plan = engine.compile(&graph, Precision::F32).unwrap();
        let scratch = plan.memory_bytes() - plan.arena_bytes();
        assert!(scratch < 4 * SHAPE.iter().product::<usize>(), "{scratch} bytes");
    }
}

#[test]
fn they_mean_what_they_do_in_pytorch() {
    let graph = Graph::new();
    let x = graph.constant([2, 3], &[1.0, 5.0, 3.0, 9.0, 9.0, 2.0]);
    let ids = graph.integer_constant([2, 2], &[2, 0, 1, 1]);
    let values = graph.constant([2, 2], &[10.0, 20.0, 30.0, 40.0]);
    assert_eq!(computed(&x.gather(1, &ids)), [3.0, 1.0, 9.0, 9.0]);
    assert_eq!(computed(&x.gather(1, &ids.cast(DType::U8))), [3.0, 1.0, 9.0, 9.0]);
    assert_eq!(computed(&x.index_select(1, &ids)), [3.0, 1.0, 5.0, 5.0, 2.0, 9.0, 9.0, 9.0]);
    assert_eq!(computed(&x.scatter_add(1, &ids, &values)), [21.0, 5.0, 13.0, 9.0, 79.0, 2.0]);
    assert_eq!(computed(&x.scatter(1, &ids, &values)), [20.0, 5.0, 10.0, 9.0, 70.0, 2.0]);
    assert_eq!(computed(&x.flip(0)), [9.0, 9.0, 2.0, 1.0, 5.0, 3.0]);
    assert_eq!(computed(&ids.flip(1)), [0.0, 2.0, 1.0, 1.0]);
    assert_eq!(computed(&x.argmax(1)), [1.0, 0.0]);
    assert_eq!(computed(&x.argmin(0)), [0.0, 0.0, 1.0]);
    assert_eq!(computed(&graph.constant([3], &[7.0, f32::NAN, 9.0]).argmax(0)), [1.0]);
    assert_eq!(computed(&x.scan(1, |a, b| a * b)), [1.0, 5.0, 15.0, 9.0, 81.0, 162.0]);
}

#[test]
fn a_computed_index_out_of_range_is_refused_and_trains_nothing() {
    let graph = Graph::new();
    let table = graph.state("table", [4, 1]);
    let loss =
        graph.in_layer("words", || table.lookup(&(graph.integer_input("ids", [2]) - 1))).sum();
    let gradient = graph.gradients(&loss, std::slice::from_ref(&table)).remove(0).unwrap();
    let [gradient_scale, learning_rate, momentum] = [1.0, 1.0, 0.0].map(|it| graph.scalar(it));
    let scalars = UpdateInputs { gradient_scale, learning_rate, momentum, step: graph.integer(1) };
    let rule = Update::Sgd { momentum: false, nesterov: false, weight_decay: 0.0 };
    graph.update(rule, &scalars, &table, &gradient, &[]);

    let mut engine = engine(setups()[0]);
    let mut plan = engine.compile(&graph, Precision::F32).unwrap();
    for (ids, index) in [([2, 5], 4), ([0, 9], -1)] {
        let refusal = engine.run(&mut plan, &[("ids", Input::I32(&ids))]).unwrap_err().to_string();
        assert_eq!(refusal, format!("lookup in layer `words`: index {index} is outside 0..4"));
    }
    engine.run(&mut plan, &[("ids", Input::I32(&[1, 4]))]).unwrap();
    assert_eq!(engine.state("table").unwrap(), [-1.0, 0.0, 0.0, -1.0]);
}

#[test]
fn a_refused_step_leaves_accumulated_gradients_and_running_statistics() {
    let graph = Graph::new();
    let seen = graph.state("seen", [1]);
    graph.assign(&seen, &(&seen + 2.0));
    let (table, total) = (graph.state("table", [4, 1]), graph.state("total", [4, 1]));
    let loss = table.lookup(&(graph.integer_input("ids", [2]) - 1)).sum();
    graph.assign(&total, &(&total + graph.gradients(&loss, &[table]).remove(0).unwrap()));

    let mut engine = engine(setups()[0]);
    let mut plan = engine.compile(&graph, Precision::F32).unwrap();
    engine.run(&mut plan, &[("ids", Input::I32(&[1, 4]))]).unwrap();
    assert!(engine.run(&mut plan, &[("ids", Input::I32(&[2, 5]))]).is_err());
    assert_eq!(engine.state("total").unwrap(), [1.0, 0.0, 0.0, 1.0]);
    assert_eq!(engine.state("seen").unwrap(), [2.0]);
}

#[test]
fn tensors_come_apart_and_padding_gets_no_gradient() {
    let graph = Graph::new();
    let x = graph.constant([2, 2], &[1.0, 2.0, 3.0, 4.0]);
    let [left, right] = x.chunk(1);
    assert_eq!(computed(&(left.squeeze(1) * right.squeeze(1))), [2.0, 12.0]);
    assert_eq!(computed(&graph.stack(&x.unbind(0), 1)), [1.0, 3.0, 2.0, 4.0]);
    let rows = x.lookup_with_padding(&graph.integer_constant([3], &[1, 0, 1]), 0);
    assert_eq!(computed(&rows), [3.0, 4.0, 1.0, 2.0, 3.0, 4.0]);
    let slope = graph.gradients(&rows.sum(), &[x]).remove(0).unwrap();
    assert_eq!(computed(&slope), [0.0, 0.0, 2.0, 2.0]);
}
