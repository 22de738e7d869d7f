//! RMS norm, group norm, layer norm without its parameters, and softmax along any axis.

use shardwise_graph::Graph;

use crate::harness::{check, check_graph, pairs};

#[test]
fn rms_norms() {
    let shapes: [&[usize]; 5] = [&[33], &[5, 2], &[2, 7, 17], &[3, 50, 64], &[3, 1003]];
    check(shapes, |case, shape| {
        let x = case.input(shape) + 0.5;
        x.rms_norm(Some(&case.state(&[x.channels()], -0.5, 1.5)), 1e-5)
    });
    check([17, 64], |case, &width| {
        let x = case.projection(&case.input(&[2, 9, 5]), width);
        &x + case.projection(&x.rms_norm(None, 0.1), width)
    });
}

#[test]
fn layer_norms_without_a_weight_or_a_bias() {
    check([[false, false], [true, false], [false, true]], |case, has| {
        let x = case.input(&[2, 7, 19]);
        let [weight, bias] = has.map(|has| has.then(|| case.state(&[19], -0.5, 1.5)));
        x.layer_norm_with(weight.as_ref(), bias.as_ref(), 1e-5)
    });
}

#[test]
fn group_norms() {
    let shapes: [&[usize]; 3] = [&[3, 24], &[1, 9, 24], &[2, 5, 7, 24]];
    check(pairs(shapes, [1, 4]), |case, &(shape, groups)| {
        let x = case.input(shape) + 3.0;
        x.group_norm(groups, Some(&case.state(&[24], -0.5, 1.5)), Some(&case.bias(&x)), 1e-5)
    });
    check([2, 6], |case, &groups| {
        let x = case.conv(&case.input(&[2, 6, 6, 3]), 6, 3, 1);
        case.conv(&x.group_norm(groups, None, None, 1e-5).silu(), 4, 1, 1)
    });
    for groups in [0, 5] {
        let graph = Graph::new();
        graph.input("x", [2, 3, 24]).group_norm(groups, None, None, 1e-5);
        assert!(graph.check().unwrap_err().to_string().contains(&format!("{groups} equal groups")));
    }
}

#[test]
fn softmax_along_any_axis() {
    check(pairs(0..3, [false, true]), |case, &(axis, log)| {
        let x = case.input(&[3, 5, 17]) * 3.0;
        if log { x.log_softmax_along(axis) } else { x.softmax_along(axis) }
    });
}

#[test]
fn squares_past_the_range_of_f16_do_not_overflow_a_norm() {
    check_graph([1, 2], |case, &samples| {
        let x = case.conv(&(case.input(&[samples, 4, 4, 3]) * 400.0), 4, 1, 1);
        let scale = x.square().mean_over(&[1]).rsqrt().unsqueeze(1);
        case.graph.output("own", &case.conv(&(&x * scale), 4, 1, 1));
        case.graph.output("group", &case.conv(&x.group_norm(2, None, None, 1e-5), 4, 1, 1));
    });
}

#[test]
fn the_gradient_of_a_group_norm_has_a_gradient() {
    check([1, 2], |case, &groups| {
        let x = case.input(&[2, 3, 4]);
        let loss = (x.group_norm(groups, None, None, 1e-5).tanh() * case.input(&[2, 3, 4])).sum();
        case.graph.gradients(&loss, &[x]).remove(0).unwrap()
    });
}
