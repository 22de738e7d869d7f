use shardwise_graph::{Expr, Interpolation, PoolOptions};

use crate::harness::{CHANNELS, Case, Named, check, check_graph, pairs};

type Sliding = fn(&Expr, [usize; 2], [usize; 2], [usize; 2]) -> Expr;
type Adaptive = fn(&Expr, [usize; 2]) -> Expr;

const SLIDING: [Named<Sliding>; 2] =
    [Named("max", Expr::max_pool2d), Named("average", Expr::avg_pool2d)];
const ADAPTIVE: [Named<Adaptive>; 2] =
    [Named("max", Expr::adaptive_max_pool2d), Named("average", Expr::adaptive_avg_pool2d)];

#[test]
fn any_channels() {
    check(pairs(SLIDING, CHANNELS), |case, &(pool, channels)| {
        pool.1(&case.input(&[3, 5, 6, channels]), [3, 3], [2, 2], [1, 1])
    });
}

#[test]
fn any_window() {
    // The kernel, the stride and the padding. The last has too many pixels to count in a byte.
    let windows = [
        [[2, 2], [2, 2], [0, 0]],
        [[3, 3], [2, 2], [0, 0]],
        [[3, 3], [1, 1], [1, 1]],
        [[2, 2], [1, 1], [1, 1]],
        [[1, 1], [2, 2], [0, 0]],
        [[2, 2], [3, 4], [0, 0]],
        [[1, 7], [1, 2], [0, 3]],
        [[5, 2], [3, 1], [2, 1]],
        [[16, 16], [2, 3], [0, 0]],
        [[17, 17], [4, 4], [8, 2]],
    ];
    check(pairs(SLIDING, windows), |case, &(pool, [kernel, stride, padding])| {
        pool.1(&case.input(&[1, 19, 21, 5]), kernel, stride, padding)
    });
}

#[test]
fn tiny_and_large_images() {
    let images = [[1, 1, 1, 17], [5, 2, 1, 3], [3, 45, 41, 17]];
    check(pairs(SLIDING, images), |case, (pool, images)| {
        pool.1(&case.input(images), [3, 3], [2, 2], [1, 1])
    });
}

#[test]
fn adaptive() {
    let sizes = [
        ([3, 7, 7, 70], [1, 1]),
        ([2, 13, 10, 17], [6, 6]),
        ([2, 1, 2, 33], [7, 7]),
        ([1, 5, 9, 3], [7, 2]),
        ([2, 4, 4, 5], [4, 4]),
        ([2, 20, 19, 5], [1, 2]),
    ];
    check(pairs(ADAPTIVE, sizes), |case, (pool, (images, size))| {
        pool.1(&case.input(images), *size)
    });
}

#[test]
fn ceil_mode_and_uncounted_padding() {
    let windows = [
        PoolOptions::new(2).ceil_mode(),
        PoolOptions::new([3, 4]).stride([2, 3]).padding(1).ceil_mode(),
        PoolOptions::new(3).stride(1).padding(1).exclude_padding(),
        PoolOptions::new(8).stride(4).ceil_mode().exclude_padding(),
    ];
    check(windows, |case, &options| {
        let x = case.input(&[2, 6, 7, 17]);
        x.max_pool2d_with(options) + x.avg_pool2d_with(options)
    });
}

#[test]
fn interpolation() {
    let ways = [
        Interpolation::by_scale(2.0),
        Interpolation::to_size([2, 11]).nearest_exact(),
        Interpolation::by_scale(2.0).linear(),
        Interpolation::by_scales([0.4, 1.7]).linear(),
        Interpolation::to_size([9, 1]).linear().align_corners(),
    ];
    check(pairs(ways, [3, 40]), |case, &(way, channels)| {
        case.batch_norm(&case.input(&[2, 5, 4, channels])).relu().interpolate2d(way)
    });
}

#[test]
fn padding_never_wins_a_max_pool() {
    check([3, 33], |case, &channels| {
        (-case.positive(&[2, 4, 4, channels])).max_pool2d([3, 3], [2, 2], [1, 1])
    });
}

/// Images whose elements repeat `pattern`.
fn patterned(case: &Case, channels: usize, pattern: &[f32]) -> Expr {
    let values: Vec<_> = pattern.iter().copied().cycle().take(2 * 6 * 6 * channels).collect();
    case.given(&[2, 6, 6, channels], &values)
}

#[test]
fn the_first_of_equal_pixels_gets_the_gradient() {
    check_graph(pairs([1, 17], [2, 3]), |case, &(channels, kernel)| {
        let x = patterned(case, channels, &[1.0, 1.0, 0.5, 1.0, -2.0]);
        let y = x.max_pool2d([kernel; 2], [2, 2], [kernel / 3; 2]);
        let loss = (&y * case.input(&y.shape())).sum();
        case.graph.output("gradient", case.graph.gradients(&loss, &[x])[0].as_ref().unwrap());
    });
}

#[test]
fn nan_and_infinities_pass_through_relu_and_max_pools() {
    let mut pattern = [-1.0; 23];
    (pattern[2], pattern[7], pattern[12], pattern[15]) =
        (f32::NAN, 2.0, f32::INFINITY, f32::NEG_INFINITY);
    check_graph([1, 17, 64], |case, &channels| {
        let x = || patterned(case, channels, &pattern);
        case.graph.output("relu", &x().relu());
        case.graph.output("pool", &x().max_pool2d([2, 2], [2, 2], [0, 0]));
        case.graph.output(
            "both",
            &case.frozen_batch_norm(&x()).relu().max_pool2d([3, 3], [2, 2], [1, 1]),
        );
        case.graph.output("adaptive", &x().adaptive_max_pool2d([4, 4]));
        let lowest = patterned(case, channels, &[f32::NEG_INFINITY]);
        case.graph.output("lowest", &lowest.max_pool2d([3, 3], [2, 2], [1, 1]));
    });
}

#[test]
fn nan_passes_through_a_convolutions_relu() {
    check_graph([1, 17, 64], |case, &channels| {
        let mut values = [0.5; 2 * 4 * 4 * 3];
        values[40] = f32::NAN;
        let y = case.conv(&case.given(&[2, 4, 4, 3], &values), channels, 1, 1);
        case.graph.output("value", &(&y + case.bias(&y)).relu().max_pool2d([2, 2], [2, 2], [0, 0]));
    });
}
