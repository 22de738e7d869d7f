//! Reductions, and what is made of them: batch norm, softmax and the losses.

use shardwise_graph::Reduction;

use crate::harness::{CHANNELS, check, check_graph, pairs};

const AXES: [&[usize]; 8] = [&[], &[0], &[1], &[2], &[0, 1], &[1, 2], &[0, 2], &[0, 1, 2]];

#[test]
fn sums_and_maxima_over_any_axes() {
    let table = pairs([[3, 5, 17], [1, 70, 1], [33, 1, 3]], AXES);
    check(table.clone(), |case, (shape, axes)| case.input(shape).sum_over(axes));
    check(table, |case, (shape, axes)| case.input(shape).max_over(axes));
}

#[test]
fn running_totals() {
    // A GPU cuts the longest lines into pieces.
    let shapes: [&[usize]; 5] = [&[300], &[3, 5, 70], &[2, 3, 1, 4], &[8300], &[2100, 3]];
    let axes = shapes.into_iter().flat_map(|shape| (0..shape.len()).map(move |axis| (shape, axis)));
    check(axes, |case, &(shape, axis)| case.input(shape).cumsum(axis));
}

#[test]
fn long_reductions() {
    let table = pairs([[2, 50_001], [50_001, 2], [130, 650]], [&[0][..], &[1], &[0, 1]]);
    check(table.clone(), |case, (shape, axes)| case.positive(shape).mean_over(axes));
    check_graph(table, |case, (shape, axes)| {
        case.graph.output("largest", &(-case.positive(shape)).max_over(axes))
    });
}

#[test]
fn a_sum_of_a_million_squares_keeps_its_precision() {
    check_graph([1 << 20], |case, &length| {
        case.graph.output("sum", &case.positive(&[length]).square().sum())
    });
}

#[test]
fn sums_of_images() {
    let axes: [&[usize]; 4] = [&[0, 1, 2], &[1, 2], &[3], &[0, 3]];
    check(pairs([3, 70], axes), |case, &(channels, axes)| {
        case.input(&[3, 4, 5, channels]).tanh().mean_over(axes)
    });
}

#[test]
fn maxima_keep_nan_and_share_ties() {
    check_graph(pairs([0, 7, 32, 65], [0, 1]), |case, &(at, axis)| {
        let mut values = [1.0; 66];
        values[at] = f32::NAN;
        case.graph.output("nan", &case.given(&[2, 33], &values).max_over(&[axis]));
        values[at] = 0.0;
        let x = case.given(&[2, 33], &values);
        let gradients = case.graph.gradients(&x.max_over(&[axis]).sum(), &[x]);
        case.graph.output("ties", gradients[0].as_ref().unwrap());
    });
}

#[test]
fn batch_norm() {
    check(CHANNELS, |case, &channels| case.batch_norm(&case.input(&[3, 4, 5, channels])));
    check(CHANNELS, |case, &channels| case.frozen_batch_norm(&case.input(&[1, 3, 3, channels])));
    let shapes: [&[usize]; 4] = [&[9, 33], &[3, 7, 5], &[3, 45, 41, 17], &[2, 2, 2, 650]];
    check(shapes, |case, shape| case.batch_norm(&case.input(shape)));
}

#[test]
fn each_moment_has_a_gradient_of_its_own() {
    check([5, 33], |case, &channels| case.input(&[4, 3, channels]).moments().0);
    check([5, 33], |case, &channels| case.input(&[4, 3, channels]).moments().1);
}

#[test]
fn a_large_mean_does_not_swamp_the_variance() {
    check_graph([40, 6000], |case, &rows| {
        case.graph.output("variance", &(case.input(&[rows, 17]) + 300.0).moments().1);
    });
}

#[test]
fn a_constant_channel_has_no_variance() {
    check_graph([1, 37], |case, &rows| {
        let (_, variance) = case.given(&[rows, 3], &[0.1, -7.3, 0.0].repeat(rows)).moments();
        case.graph.output("deviation", &(variance + 1e-5).sqrt());
    });
}

#[test]
fn softmax() {
    let shapes: [&[usize]; 5] = [&[1], &[17], &[5, 10], &[2, 3, 33], &[3, 1000]];
    check(shapes, |case, shape| case.input(shape).softmax());
    check(shapes, |case, shape| (case.input(shape) * 100.0).log_softmax());
}

#[test]
fn losses() {
    let table =
        pairs([[1, 2], [7, 10], [33, 130]], [Reduction::Mean, Reduction::Sum, Reduction::None]);
    check(table.clone(), |case, &([rows, classes], reduction)| {
        case.input(&[rows, classes]).cross_entropy(&case.labels(&[rows], classes), reduction)
    });
    check(table, |case, (shape, reduction)| {
        case.input(shape).cross_entropy(&case.input(shape).softmax(), *reduction)
    });
    check([5], |case, &classes| {
        case.input(&[2, 3, classes]).cross_entropy(&case.labels(&[2, 3], classes), Reduction::Mean)
    });
    check([1, 33], |case, &width| {
        case.input(&[5, 1, width]).squared_distance(&case.input(&[7, width]))
    });
    check([1, 300], |case, &classes| {
        case.labels(&[9], classes).one_hot(classes) * case.input(&[classes])
    });
}

#[test]
fn a_masked_logit_leaves_the_loss_and_its_gradient_finite() {
    check_graph([Reduction::Mean], |case, &reduction| {
        let logits =
            case.given(&[2, 3], &[1.0, f32::NEG_INFINITY, 2.0, f32::NEG_INFINITY, 0.0, -1.0]);
        let loss = logits.cross_entropy(&case.integers(&[2], &[2, 1]), reduction);
        case.graph.output("gradient", case.graph.gradients(&loss, &[logits])[0].as_ref().unwrap());
        case.graph.output("loss", &loss);
    });
}
