//! The blocks that models are made of, which the planner fuses.

use shardwise_graph::Expr;

use crate::harness::{CHANNELS, Case, Named, check, check_graph, pairs};

pub type Block = Named<fn(&Case, &Expr) -> Expr>;

fn halve(x: &Expr) -> Expr {
    x.max_pool2d([2, 2], [2, 2], [0, 0])
}

fn biased(case: &Case, x: &Expr, channels: usize, kernel: usize) -> Expr {
    let y = case.conv(x, channels, kernel, 1);
    (&y + case.bias(&y)).relu()
}

fn normalized(case: &Case, x: &Expr, channels: usize, kernel: usize, stride: usize) -> Expr {
    case.batch_norm(&case.conv(x, channels, kernel, stride))
}

fn unit(case: &Case, x: &Expr, channels: usize, kernel: usize) -> Expr {
    normalized(case, x, channels, kernel, 1).relu()
}

fn residual(case: &Case, x: &Expr) -> Expr {
    (normalized(case, &unit(case, x, x.channels(), 3), x.channels(), 3, 1) + x).relu()
}

fn dense(case: &Case, x: &Expr, norm: fn(&Case, &Expr) -> Expr) -> Expr {
    let layer = |x: &Expr, channels, kernel| case.conv(&norm(case, x).relu(), channels, kernel, 1);
    let grown = [16, 5, 32].into_iter().fold(case.conv(x, x.channels(), 1, 1), |x, growth| {
        let new = layer(&layer(&x, 32, 1), growth, 3);
        case.graph.concat(&[x, new], 3)
    });
    layer(&grown, 17, 1).avg_pool2d([2, 2], [2, 2], [0, 0])
}

pub const BLOCKS: [Block; 12] = [
    Named("vgg", |case, x| halve(&biased(case, &biased(case, x, 32, 3), 33, 3))),
    Named("convnet", |case, x| halve(&unit(case, &unit(case, x, 32, 3), 33, 3))),
    Named("stem", |case, x| {
        normalized(case, x, 17, 7, 2).relu().max_pool2d([3, 3], [2, 2], [1, 1])
    }),
    Named("two residual blocks", |case, x| residual(case, &residual(case, x))),
    Named("bottleneck", |case, x| {
        let x = unit(case, x, 33, 1);
        let y = normalized(case, &unit(case, &x, 16, 1), 16, 3, 2).relu();
        (normalized(case, &y, 70, 1, 1) + normalized(case, &x, 70, 1, 2)).relu()
    }),
    Named("frozen residual", |case, x| {
        let layer = |x: &Expr| case.frozen_batch_norm(&case.conv(x, x.channels(), 3, 1));
        (layer(&layer(x).relu()) + x).relu()
    }),
    Named("dense", |case, x| dense(case, x, Case::batch_norm)),
    Named("frozen dense", |case, x| dense(case, x, Case::frozen_batch_norm)),
    Named("inception", |case, x| {
        let x = unit(case, x, 17, 1);
        let row = unit(case, &x, 16, 1).conv2d(&case.weight(&[1, 7, 16, 5], 112), [1, 1], [0, 3]);
        let pooled = x.avg_pool2d([3, 3], [1, 1], [1, 1]);
        let branches =
            [unit(case, &x, 33, 3), case.batch_norm(&row).relu(), unit(case, &pooled, 3, 1)];
        let x = case.graph.concat(&branches, 3);
        let reduced = [normalized(case, &x, 16, 3, 2).relu(), x.max_pool2d([3, 3], [2, 2], [1, 1])];
        case.graph.concat(&reduced, 3)
    }),
    Named("head", |case, x| {
        let features = biased(case, x, 17, 1).adaptive_avg_pool2d([2, 3]).flatten();
        case.linear(&features, 33).relu().dropout(0.25, &case.integers(&[], &[3]))
    }),
    Named("a kernel used twice", |case, x| {
        let weight = case.weight(&[3, 3, x.channels(), x.channels()], 9 * x.channels());
        let layer = |x: &Expr| x.conv2d(&weight, [1, 1], [1, 1]).tanh();
        layer(&layer(x))
    }),
    Named("a matrix used twice", |case, x| {
        let weight = case.weight(&[17, x.channels()], x.channels());
        x.mean_over(&[1, 2]).matmul(&weight.transpose()).tanh().matmul(&weight)
    }),
];

#[test]
fn blocks_with_few_channels() {
    check(BLOCKS, |case, block| block.1(case, &case.input(&[3, 7, 6, 5])));
}

#[test]
fn blocks_with_many_channels() {
    check(BLOCKS, |case, block| block.1(case, &case.input(&[2, 9, 8, 33])));
}

#[test]
fn epilogues_with_any_channels() {
    check(CHANNELS, |case, &channels| {
        halve(&biased(case, &case.input(&[3, 5, 6, 5]), channels, 3))
    });
    check(CHANNELS, |case, &channels| {
        case.conv(&unit(case, &case.input(&[3, 5, 3, 17]), channels, 1), 5, 3, 2)
    });
}

/// With no ReLU to flip, the bounds stay tight in bf16 too, however large the images.
#[test]
fn epilogues_over_several_blocks_and_tasks() {
    let sizes = [
        ([3, 41, 43, 5], 17, 1),
        ([1, 4, 5, 2100], 33, 1),
        ([2, 4, 3, 17], 650, 1),
        ([2, 19, 21, 32], 33, 3),
    ];
    check(sizes, |case, &(images, channels, kernel)| {
        let y = case.conv(&case.input(&images), channels, kernel, 1);
        case.conv(&case.batch_norm(&(&y + case.bias(&y) + case.input(&y.shape()))), 3, 1, 1)
    });
    check(sizes, |case, &(images, channels, kernel)| {
        case.conv(&case.batch_norm(&case.input(&images)).relu(), channels, kernel, 1)
    });
}

#[test]
fn padding_stays_zero_after_a_fused_activation() {
    check(pairs([1, 3], [5, 48]), |case, &(kernel, channels)| {
        let x = case.frozen_batch_norm(&case.input(&[2, 6, 6, channels])).relu();
        let weight = case.weight(&[kernel, kernel, channels, 33], kernel * kernel * channels);
        x.conv2d(&weight, [1, 1], [2, 1])
    });
}

#[test]
fn any_link_of_a_chain_can_be_read() {
    check_graph(0..5, |case, &read| {
        let x = case.input(&[2, 5, 5, 17]);
        let mut links = vec![case.conv(&x, 17, 3, 1)];
        links.push(&links[0] + case.bias(&x));
        links.push(case.batch_norm(&links[1]));
        links.push(&links[2] + &x);
        links.push(links[3].relu());
        case.graph.output("link", &links[read]);
        case.graph.output("end", &case.conv(&links[4], 5, 1, 1));
    });
}
