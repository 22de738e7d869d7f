//! Graphs that assign states.

use shardwise_graph::ops::{Update, UpdateInputs};
use shardwise_graph::{ConvOptions, Expr, Reduction};

use crate::chains::BLOCKS;
use crate::harness::{Case, check_graph, pairs};

pub const RULES: [Update; 5] = [
    Update::Sgd { momentum: true, nesterov: false, weight_decay: 0.1 },
    Update::Sgd { momentum: false, nesterov: false, weight_decay: 0.0 },
    Update::Sgd { momentum: true, nesterov: true, weight_decay: 0.0 },
    Update::Adam { beta2: 0.999, epsilon: 1e-8, weight_decay: 0.1, decoupled: false },
    Update::Adam { beta2: 0.95, epsilon: 1e-2, weight_decay: 0.1, decoupled: true },
];

/// Updates every state of `case` to lower `loss`. Clipping makes each update wait for all
/// gradients; without it they fuse into the backward pass.
pub fn descend(case: &Case, loss: &Expr, rule: Update, clip: bool) {
    descend_scaled(case, loss, rule, |gradients| {
        let squares = gradients.iter().flatten().map(Expr::sum_of_squares);
        match clip {
            true => {
                0.5 / (squares.fold(case.graph.scalar(0.01), |total, part| total + part).sqrt())
            }
            false => case.graph.scalar(1.0),
        }
    });
}

fn descend_scaled(case: &Case, loss: &Expr, rule: Update, scale: impl Fn(&[Option<Expr>]) -> Expr) {
    let (graph, parameters) = (&case.graph, case.states());
    let gradients = graph.gradients(loss, &parameters);
    let scalars = UpdateInputs {
        gradient_scale: scale(&gradients),
        learning_rate: case.given(&[], &[0.3]),
        momentum: case.given(&[], &[0.8]),
        step: case.integers(&[], &[3]),
    };
    for (parameter, gradient) in parameters.iter().zip(gradients) {
        let Some(gradient) = gradient else { continue };
        let ranges = &[(-0.1, 0.1), (0.01, 0.1)][..rule.moments()];
        let moments: Vec<_> =
            ranges.iter().map(|&(low, high)| case.state(&parameter.shape(), low, high)).collect();
        graph.update(rule, &scalars, parameter, &gradient, &moments);
    }
    graph.output("loss", loss);
}

fn classify(case: &Case, features: &Expr) -> Expr {
    let logits = case.linear(&features.flatten(), 5);
    logits.cross_entropy(&case.labels(&logits.shape()[..1], 5), Reduction::Mean)
}

#[test]
fn each_rule_on_a_given_gradient() {
    let shapes: [&[usize]; 4] = [&[], &[17], &[3, 3, 5, 33], &[130, 300]];
    check_graph(pairs(RULES, shapes), |case, &(rule, shape)| {
        descend(case, &(case.state(shape, -1.0, 1.0) * case.input(shape)).sum(), rule, false);
    });
}

#[test]
fn each_rule_in_a_whole_step() {
    check_graph(pairs(RULES, [false, true]), |case, &(rule, clip)| {
        let x = case.conv(&case.input(&[3, 6, 5, 3]), 17, 3, 1).tanh();
        let x = case.batch_norm(&case.conv(&x, 33, 1, 1)).tanh();
        descend(case, &classify(case, &case.linear(&x.flatten(), 17).tanh()), rule, clip);
    });
}

#[test]
fn a_scale_that_is_zero_or_not_finite_skips_the_step() {
    let scales = [0.0, f32::INFINITY, f32::NEG_INFINITY, f32::NAN];
    check_graph(pairs(RULES, scales), |case, &(rule, scale)| {
        let weight = case.weight(&[17, 70], 17);
        let x = case.conv(&case.input(&[3, 4, 4, 3]), 17, 3, 1).mean_over(&[1, 2]);
        let loss = classify(case, &x.matmul(&weight));
        descend_scaled(case, &loss, rule, |_| case.given(&[], &[scale]));
        // This keeps one next state from lying over the old one.
        case.graph.output("later", &weight.tanh());
    });
}

#[test]
fn each_block_in_a_whole_step() {
    // The variances of a frozen batch norm are states too, and are trained with the rest.
    check_graph(BLOCKS, |case, block| {
        descend(
            case,
            &classify(case, &block.1(case, &case.input(&[3, 6, 6, 32]))),
            RULES[0],
            false,
        );
    });
}

#[test]
fn updates_of_depthwise_and_grouped_weights() {
    check_graph(pairs([20, 5], [RULES[0], RULES[4]]), |case, &(groups, rule)| {
        let weight = case.weight(&[3, 3, 20 / groups, 20], 9 * 20 / groups);
        let options = ConvOptions::default().padding(1).groups(groups);
        let y = case.conv(&case.input(&[3, 14, 15, 3]), 20, 1, 1).conv2d_with(&weight, options);
        descend(case, &(&y * case.input(&y.shape())).mean(), rule, false);
    });
}

#[test]
fn updates_over_several_blocks_and_tasks() {
    let sizes = [([3, 41, 43, 5], 17, 1), ([1, 2, 3, 700], 650, 1), ([2, 12, 12, 48], 70, 3)];
    check_graph(pairs(sizes, [RULES[0], RULES[4]]), |case, &((images, channels, kernel), rule)| {
        let y = case.conv(&case.input(&images), channels, kernel, 1);
        descend(case, &(&y * case.input(&y.shape())).mean(), rule, false);
    });
    check_graph([[4, 2100, 130], [2100, 17, 33], [101, 530, 500]], |case, &[batch, from, to]| {
        descend(
            case,
            &classify(case, &case.linear(&case.input(&[batch, from]), to)),
            RULES[0],
            false,
        );
    });
}

#[test]
fn an_updated_weight_is_still_read_as_it_was() {
    check_graph([5, 70], |case, &width| {
        let (x, weight) = (case.input(&[7, width]), case.weight(&[width, width], width));
        descend(case, &x.matmul(&weight).square().mean(), RULES[0], false);
        case.graph.output("weight", &weight);
        case.graph.output("later", &x.tanh().matmul(&weight));
    });
}

#[test]
fn states_that_trade_places() {
    check_graph(pairs([2, 3], [1, 33, 9001]), |case, &(count, length)| {
        let states: Vec<_> = (0..count).map(|_| case.state(&[length], -1.0, 1.0)).collect();
        (0..count).for_each(|i| case.graph.assign(&states[i], &states[(i + 1) % count]));
    });
    check_graph([1, 33, 9001], |case, &length| {
        let [a, b] = [(); 2].map(|()| case.state(&[length], -1.0, 1.0));
        case.graph.assign(&a, &(&a + &b));
        case.graph.assign(&b, &(&a - &b));
    });
}

#[test]
fn states_made_from_other_places_in_themselves() {
    check_graph([3, 130], |case, &side| {
        let [turned, shifted, squared, scaled] = [(); 4].map(|()| case.weight(&[side, side], side));
        let rotated = [shifted.slice(1, 1..side), shifted.slice(1, 0..1)];
        case.graph.assign(&turned, &turned.transpose());
        case.graph.assign(&shifted, &case.graph.concat(&rotated, 1));
        case.graph.assign(&squared, &squared.matmul(&squared));
        case.graph.assign(&scaled, &(&scaled * scaled.slice(0, 0..1)));
    });
    check_graph([5, 48], |case, &channels| {
        let images = case.state(&[2, 9, 9, channels], -1.0, 1.0);
        case.graph.assign(&images, &(case.conv(&images, channels, 3, 1) + &images));
    });
}

#[test]
fn sources_as_outputs_and_as_next_states() {
    let shapes: [&[usize]; 3] = [&[], &[33], &[2, 3, 3, 5]];
    check_graph(shapes, |case, shape| {
        let (graph, input) = (&case.graph, case.input(shape));
        let [kept, replaced, first, second, reset] = [(); 5].map(|()| case.state(shape, -1.0, 1.0));
        let constant = graph.constant(*shape, &vec![0.25; input.elements()]);
        let computed = &input * &replaced;
        for (state, next) in [
            (&kept, &kept),
            (&replaced, &input),
            (&first, &computed),
            (&second, &computed),
            (&reset, &constant),
        ] {
            graph.assign(state, next);
        }
        let outputs = [
            &input,
            &input,
            &kept,
            &replaced,
            &constant,
            &computed,
            &reset.reshape([input.elements()]),
        ];
        for (index, output) in outputs.into_iter().enumerate() {
            graph.output(&index.to_string(), output);
        }
    });
}
