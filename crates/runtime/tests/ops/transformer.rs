//! A transformer's layers besides attention, and all of them together.

use shardwise_graph::Expr;
use shardwise_graph::ops::OutputLoss;

use crate::harness::{CHANNELS, Case, check, check_graph, pairs};
use crate::losses::fused_loss;
use crate::training::{RULES, descend};

fn layer_norm(case: &Case, x: &Expr) -> Expr {
    x.layer_norm(&case.state(&[x.channels()], -0.5, 1.5), &case.bias(x), 1e-5)
}

/// The loss of one block, between an embedding and an output layer that share their weight.
fn model(case: &Case, [samples, length, heads, width, classes]: [usize; 5]) -> Expr {
    let (tokens, channels) = ([samples, length], heads * width);
    let table = case.weight(&[classes, channels], channels);
    let positions = case.state(&[length + 3, channels], -1.0, 1.0).slice(0, 0..length);
    let x = table.lookup(&case.labels(&tokens, classes)) + positions;
    let qkv = case.projection(&layer_norm(case, &x), 3 * channels);
    let x = x + case.projection(&qkv.causal_attention(heads), channels);
    let hidden = case.projection(&layer_norm(case, &x), 4 * channels).gelu();
    let x = x + case.projection(&hidden, channels);
    let (features, labels) = (layer_norm(case, &x), case.labels(&tokens, classes));
    fused_loss(OutputLoss::default(), &[&features, &table], &[&labels]) / labels.elements() as f32
}

#[test]
fn lookups() {
    let ids: [&[usize]; 4] = [&[], &[1], &[3, 7], &[2, 300]];
    let tables = [[1, 1], [5, 17], [3, 64], [1003, 130]];
    check(pairs(ids, tables), |case, (ids, table)| {
        case.input(table).lookup(&case.labels(ids, table[0]))
    });
    check([3, 768], |case, &width| {
        case.input(&[9, width]).lookup(&case.integers(&[2, 70], &[8; 140]))
    });
    check([5, 16], |case, &width| {
        let found =
            case.input(&[9, width + 3]).slice(1, 2..2 + width).lookup(&case.labels(&[11], 9));
        case.graph.concat(&[case.input(&[11, 3]), found], 1)
    });
}

#[test]
fn layer_norms() {
    check(CHANNELS, |case, &width| layer_norm(case, &case.input(&[2, 7, width])));
    let shapes: [&[usize]; 8] = [
        &[33],
        &[1, 1, 768],
        &[5, 2],
        &[3, 50, 768],
        &[1, 9, 1600],
        &[3, 5003],
        &[2, 1501, 24],
        &[2, 3, 3, 17],
    ];
    check(shapes, |case, shape| layer_norm(case, &case.input(shape)));
    check([17, 768], |case, &width| layer_norm(case, &(case.input(&[5, width]) + 300.0)));
    check([5, 16], |case, &width| {
        let y = layer_norm(case, &case.input(&[11, width + 3]).slice(1, 2..2 + width));
        case.graph.concat(&[case.input(&[11, 3]), y], 1)
    });
}

#[test]
fn layer_norms_between_other_layers() {
    check([[2, 7, 17], [3, 50, 64], [1, 13, 130]], |case, shape| {
        let x = case.input(shape) + case.projection(&case.input(shape), shape[2]);
        &x + case.projection(&layer_norm(case, &x), shape[2])
    });
    check([17, 64], |case, &width| {
        layer_norm(case, &case.projection(&case.input(&[2, 9, 5]), width))
    });
    // Nothing needs the gradient for an input.
    check_graph([17, 64], |case, &width| {
        descend(
            case,
            &layer_norm(case, &case.input(&[2, 9, width])).tanh().mean(),
            RULES[0],
            false,
        );
    });
}

#[test]
fn gelu_between_projections() {
    let sizes = CHANNELS.map(|width| [2, 7, width]).into_iter().chain([[1, 1, 70], [2, 130, 256]]);
    check(sizes, |case, &[samples, length, width]| {
        case.projection(&(case.projection(&case.input(&[samples, length, 24]), width)).gelu(), 24)
    });
    check([5, 48], |case, &width| {
        case.conv(&case.conv(&case.input(&[2, 5, 5, 3]), width, 3, 1).gelu(), 4, 1, 1)
    });
}

#[test]
fn gelu_far_from_zero() {
    check([6.0, 40.0], |case, &spread| (case.input(&[301]) * spread).gelu());
}

#[test]
fn sums_of_squares() {
    let shapes: [&[usize]; 5] = [&[], &[17], &[1, 5], &[130, 33], &[3, 3, 5, 70]];
    check(pairs(shapes, [0.0, 50.0]), |case, &(shape, mean)| {
        (case.input(shape) + mean).sum_of_squares()
    });
}

#[test]
fn a_whole_model() {
    let sizes = [[1, 1, 1, 8, 5], [3, 11, 3, 5, 37], [2, 64, 2, 32, 256], [1, 131, 1, 64, 1003]];
    check(sizes, |case, &size| model(case, size));
}

#[test]
fn a_whole_step() {
    let sizes = [[3, 11, 3, 5, 37], [2, 70, 2, 24, 101]];
    check_graph(
        pairs(sizes, pairs([RULES[0], RULES[4]], [false, true])),
        |case, &(size, (rule, clip))| {
            descend(case, &model(case, size), rule, clip);
        },
    );
}
