use shardwise_graph::Expr;

use crate::harness::{CHANNELS, Case, check, pairs};

/// Whether the left and the right operand are stored transposed.
const FORMS: [[bool; 2]; 3] = [[false, false], [true, false], [false, true]];

fn operand(case: &Case, batch: &[usize], [rows, columns]: [usize; 2], transposed: bool) -> Expr {
    match transposed {
        true => case.input(&[batch, &[columns, rows]].concat()).transpose(),
        false => case.input(&[batch, &[rows, columns]].concat()),
    }
}

/// Each size is the rows, the depth and the columns.
#[track_caller]
fn check_products(sizes: impl IntoIterator<Item = [usize; 3]>) {
    check(pairs(sizes, FORMS), |case, &([rows, depth, columns], [left, right])| {
        operand(case, &[], [rows, depth], left).matmul(&operand(case, &[], [depth, columns], right))
    });
}

#[test]
fn any_small_size() {
    check_products(
        (0..CHANNELS.len()).map(|i| [0, 3, 7].map(|shift| CHANNELS[(i + shift) % CHANNELS.len()])),
    );
    check_products([[1, 1, 1], [1, 70, 1], [7, 1, 9], [2, 2, 2], [13, 31, 63]]);
}

#[test]
fn several_blocks_and_tasks() {
    check_products([[9, 2100, 35], [5100, 17, 19], [14, 33, 650], [130, 270, 140]]);
    // Too deep for the weights of even the narrowest product to stay in the cache.
    check_products([[67, 8301, 17]]);
}

#[test]
fn a_few_rows() {
    check_products([[1, 768, 300], [2, 301, 771], [3, 2050, 67], [4, 67, 4200], [1, 5, 9001]]);
    check([[1, 1, 130], [2, 2, 770]], |case, shape| {
        let x = case.input(shape);
        &x + case.projection(&case.projection(&x, 200).gelu(), shape[2])
    });
}

#[test]
fn few_rows_by_weights_that_stay_in_the_cache() {
    check_products([[7, 130, 272], [7, 260, 272], [9, 70, 531]]);
    // Weights that are read where they lie may be a view, and one of several.
    check([1, 2], |case, &batch| {
        let weights = case.input(&[batch, 160, 230]).slice(2, 3..227);
        case.input(&[batch, 5, 160]).matmul(&weights)
    });
}

#[test]
fn batches() {
    let batches: [[&[usize]; 2]; 6] = [
        [&[3], &[3]],
        [&[2, 3], &[2, 3]],
        [&[5], &[]],
        [&[2, 3], &[]],
        [&[], &[3]],
        [&[2, 1], &[3]],
    ];
    let forms = FORMS.into_iter().chain([[true, true]]);
    check(pairs(batches, forms), |case, &([a, b], [left, right])| {
        operand(case, a, [7, 17], left).matmul(&operand(case, b, [17, 51], right))
    });
}

#[test]
fn batches_of_small_matrices() {
    let sizes = [[2, 1, 1, 1], [3, 7, 17, 19], [2, 48, 48, 48], [2, 47, 3, 33], [400, 9, 32, 9]];
    check(pairs(sizes, FORMS), |case, &([batch, rows, depth, columns], [left, right])| {
        let a = operand(case, &[batch], [rows, depth], left);
        let product = a.matmul(&operand(case, &[batch], [depth, columns], right));
        (product + case.input(&[columns])).tanh()
    });
}

#[test]
fn an_operand_times_itself() {
    check(FORMS, |case, &[left, right]| {
        let x = case.input(&[17, 17]);
        let side = |transposed| if transposed { x.transpose() } else { x.clone() };
        side(left).matmul(&side(right))
    });
}

#[test]
fn linear_layers() {
    let sizes = [[1, 5, 1], [1, 300, 70], [8, 2100, 130], [33, 48, 10], [128, 17, 650]];
    check(sizes, |case, &[batch, from, to]| case.linear(&case.input(&[batch, from]), to));
    check(CHANNELS, |case, &width| {
        case.linear(&case.linear(&case.input(&[5, 33]), width).relu(), 3)
    });
}
