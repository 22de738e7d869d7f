//! Ops that move elements. The planner turns many into views, which each consumer must honour.

use shardwise_graph::Expr;

use crate::harness::{Case, Named, check, check_graph, pairs};

type Step = Named<fn(&Case, &Expr) -> Expr>;

fn join(case: &Case, parts: &[&Expr]) -> Expr {
    case.graph.concat(&parts.iter().map(|&part| part.clone()).collect::<Vec<_>>(), 3)
}

/// Ways to make images out of others.
const PRODUCERS: [Step; 13] = [
    Named("channels of an input", |_, x| x.slice(3, 2..19)),
    Named("channels of a convolution", |case, x| case.conv(x, 40, 1, 1).slice(3, 3..36)),
    Named("a slice of a slice", |_, x| x.tanh().slice(3, 1..20).slice(0, 1..3).slice(3, 4..9)),
    Named("a window", |_, x| x.slice(1, 1..5).slice(2, 0..3)),
    Named("inputs joined", |case, x| join(case, &[x, &case.input(&[3, 5, 4, 3])])),
    Named("convolutions joined", |case, x| {
        join(case, &[&case.conv(x, 17, 3, 1), &case.conv(x, 16, 1, 1).tanh()])
    }),
    Named("a repeated part", |case, x| {
        let part = case.conv(x, 5, 1, 1);
        join(case, &[&part, x, &part])
    }),
    Named("nested joins", |case, x| {
        let inner = join(case, &[&x.tanh(), &case.conv(x, 3, 1, 1)]);
        join(case, &[&case.conv(&inner, 1, 1, 1), &inner, &x.avg_pool2d([3, 3], [1, 1], [1, 1])])
    }),
    Named("a slice across a join", |case, x| {
        join(case, &[&x.tanh(), &case.conv(x, 16, 1, 1)]).slice(3, 15..32)
    }),
    Named("samples joined", |case, x| case.graph.concat(&[x.tanh(), case.conv(x, 21, 1, 1)], 0)),
    Named("a reshape of channels", |_, x| x.tanh().slice(3, 2..19).reshape([5, 3, 4, 17])),
    Named("a stack of steps", |case, x| {
        let first = x.reshape([15, 4, 21]).slice(0, 0..5);
        let second = case.linear(&first, 21).tanh();
        case.graph.stack(&[second.clone(), first.clone(), &second * &first, second], 0)
    }),
    Named("stacks joined", |case, x| {
        let first = x.reshape([15, 4, 21]).slice(0, 5..8);
        let [a, b] = [7, 10].map(|channels| case.linear(&first, channels));
        let both = case.graph.concat(&[a.tanh(), b.tanh()], 2);
        let [wide, narrow] = [both, a].map(|it| case.graph.stack(&[it.square(), it], 0));
        join(case, &[&wide, &narrow])
    }),
];

const CONSUMERS: [Step; 11] = [
    Named("output", |_, x| x.clone()),
    Named("formula", |_, x| x.square() - x),
    Named("pointwise convolution", |case, x| case.conv(x, 17, 1, 1)),
    Named("convolution", |case, x| case.conv(x, 33, 3, 1)),
    Named("max pool", |_, x| x.max_pool2d([2, 2], [2, 1], [0, 0])),
    Named("average pool", |_, x| x.adaptive_avg_pool2d([2, 1])),
    Named("reshape", |_, x| x.reshape([x.elements()]).tanh()),
    Named("flatten", |case, x| case.linear(&x.flatten(), 3)),
    Named("matmul", |case, x| case.linear(x, 5)),
    Named("batch norm", |case, x| case.batch_norm(x)),
    Named("sum", |_, x| x.sum_over(&[2, 3])),
];

#[test]
fn any_consumer_of_slices_and_joins() {
    check(pairs(PRODUCERS, CONSUMERS), |case, (producer, consumer)| {
        consumer.1(case, &producer.1(case, &case.input(&[3, 5, 4, 21])))
    });
}

#[test]
fn slices_and_joins_of_any_axis() {
    let ranges = [0..1, 0..5, 1..4, 4..5];
    check(pairs(0..3, ranges), |case, (axis, range)| {
        case.input(&[5, 5, 5]).slice(*axis, range.clone())
    });
    check(
        pairs(1..=4, 0..4).into_iter().filter(|(rank, axis)| axis < rank),
        |case, &(rank, axis)| {
            let part = |size: usize| {
                let mut shape = vec![3; rank];
                shape[axis] = size;
                case.input(&shape)
            };
            case.graph.concat(&[part(1), part(17).tanh(), part(2)], axis)
        },
    );
}

#[test]
fn a_stack_of_the_sums_of_rows() {
    // With one row, the formula of each sum takes in the reshape that gives it a first axis.
    check([1, 3], |case, &rows| {
        let parts = [(); 2].map(|()| case.input(&[rows, 8]).square().sum_over(&[1]));
        case.graph.stack(&parts, 0)
    });
}

#[test]
fn slices_with_steps_and_padding() {
    let cuts = [(0, 1..5, 2), (1, 0..7, 3), (2, 2..19, 4), (2, 5..6, 100)];
    check(cuts, |case, (axis, range, step)| {
        case.input(&[5, 7, 20]).slice_by(*axis, range.clone(), *step)
    });
    check([(0, [1, 0]), (1, [2, 3]), (2, [0, 17])], |case, &(axis, margins)| {
        case.input(&[2, 3, 20]).pad(axis, margins, 0.5)
    });
}

#[test]
fn a_tensor_that_is_cut_into_parts_gets_their_gradients_side_by_side() {
    check([0, 1], |case, &axis| {
        let x = case.linear(&case.input(&[12, 5]), 12);
        let [a, b, c] = [0, 4, 8].map(|start| x.slice(axis, start..start + 4));
        a.sigmoid() * b.tanh() + c
    });
}

#[test]
fn channels_first_images_between_convolutions() {
    check([3, 17], |case, &channels| {
        case.try_without_each_pass();
        let conv =
            |x: &Expr| case.conv(&x.permute([0, 2, 3, 1]), channels, 3, 1).permute([0, 3, 1, 2]);
        let x = conv(&case.input(&[2, 3, 5, 4]));
        let x = (&x + case.state(&[channels, 1, 1], -1.0, 1.0)).silu();
        let gate = x.mean_over(&[2, 3]).sigmoid().reshape([2, channels, 1, 1]);
        conv(&case.graph.concat(&[&x * gate, x.pad(2, [1, 0], 0.0).slice(2, 0..5)], 1))
    });
}

#[test]
fn permutations() {
    let cases: [(&[usize], &[usize]); 8] = [
        (&[1, 1], &[1, 0]),
        (&[33, 70], &[1, 0]),
        (&[300, 130], &[1, 0]),
        (&[3, 5, 17], &[0, 1, 2]),
        (&[3, 5, 17], &[1, 0, 2]),
        (&[2, 3, 5, 17], &[0, 3, 1, 2]),
        (&[2, 17, 3, 5], &[0, 2, 3, 1]),
        (&[2, 3, 1, 2, 3, 2], &[5, 2, 0, 4, 1, 3]),
    ];
    check(cases, |case, &(shape, order)| case.input(shape).permute(order));
}

#[test]
fn broadcasts_and_reshapes() {
    let shapes: [&[usize]; 5] = [&[], &[17], &[5, 1], &[3, 1, 17], &[3, 1, 1]];
    check(shapes, |case, shape| case.input(shape).broadcast_to([3, 5, 17]));
    let shapes: [&[usize]; 4] = [&[60], &[5, 12], &[2, 5, 2, 3], &[1, 60, 1]];
    check(shapes, |case, shape| {
        (case.input(&[3, 4, 5]) + case.input(&[5])).reshape(*shape) * case.input(shape)
    });
}

#[test]
fn parts_that_are_also_used_elsewhere() {
    check([3, 16], |case, &channels| {
        let x = case.input(&[2, 4, 4, 5]);
        let [a, b, c] = [(); 3].map(|()| case.conv(&x, channels, 1, 1));
        join(case, &[&a, &b]) * join(case, &[&b, &c]) + join(case, &[&(&a + &c).tanh(), &a])
    });
    check_graph([3, 16], |case, &channels| {
        let part = case.conv(&case.input(&[2, 4, 4, 5]), channels, 3, 1);
        let state = case.state(&[2, 4, 4, channels], -1.0, 1.0);
        let joined =
            join(case, &[&state, &part, &case.graph.scalar(2.0).broadcast_to([2, 4, 4, 1])]);
        case.graph.output("part", &part);
        case.graph.output("joined", &joined);
        case.graph.output("middle", &joined.slice(3, 1..channels + 2));
        case.graph.assign(&state, &part);
    });
}

#[test]
fn permutes_that_move_a_long_last_axis() {
    let shapes = [[2, 37, 50], [16, 32, 3], [1, 48, 16]];
    check(pairs(shapes, [[0, 2, 1], [2, 1, 0], [1, 2, 0], [2, 0, 1]]), |case, (shape, order)| {
        case.input(shape).permute(*order).tanh()
    });
}

#[test]
fn permutes_of_several_blocks_whose_rows_span_axes() {
    let orders = [[2, 3, 1, 0], [3, 2, 0, 1], [0, 2, 3, 1]];
    check(pairs([[70, 9, 3, 3], [3, 67, 5, 14]], orders), |case, (shape, order)| {
        case.input(shape).permute(*order)
    });
}

#[test]
fn a_slice_of_few_rows_after_layers_that_go_row_by_row() {
    check([0..1, 4..7], |case, rows| {
        let x = case.linear(&case.input(&[3, 9, 20]), 20).softmax_along(1);
        (case.linear(&x, 20).tanh() * case.input(&[9, 1]) + x).slice(1, rows.clone())
    });
}

#[test]
fn slices_of_what_is_broadcast() {
    check([0, 1, 2], |case, &form| {
        let whole = match form {
            0 => case.input(&[4]).broadcast_to([8, 4]),
            1 => case.input(&[8, 1]).broadcast_to([8, 4]).tanh(),
            _ => case.input(&[1, 3, 5]).matmul(&case.input(&[8, 5, 4])),
        };
        whole.slice(0, 1..3).sum()
    });
}

#[test]
fn a_weight_that_each_step_of_a_sequence_uses() {
    check([1, 3], |case, &rows| {
        let weight = case.weight(&[24, 24], 24);
        let step = |state: Expr, _| (state.matmul(&weight) + case.input(&[rows, 24])).tanh();
        (0..4).fold(case.input(&[rows, 24]), step).sum() + weight.square().sum()
    });
}
