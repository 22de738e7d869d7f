//! Szegedy et al., "Rethinking the Inception architecture for computer vision" (2015).
//!
//! Layers start from PyTorch's defaults, as torchvision's do with `init_weights=False`.

use shardwise_graph::Expr;
use shardwise_nn::{BatchNorm, Conv, Net, Pair};

use crate::image::{ImageRecipe, Spec, max_pool, pooled_features};

pub(super) const SPEC: Spec = Spec {
    default_side: 299,
    smallest_side: 75,
    dropout: 0.5,
    recipe: ImageRecipe { photo_side: Some(299), ..ImageRecipe::WITH_BATCH_NORM },
    ..Spec::new("inception_v3", build)
};

fn build(net: &Net, images: &Expr, classes: usize, dropout: f32) -> Expr {
    let x = unit(net, "Conv2d_1a_3x3", images, 32, halving());
    let x = unit(net, "Conv2d_2a_3x3", &x, 32, Conv::new(3));
    let x = unit(net, "Conv2d_2b_3x3", &x, 64, same(3));
    let x = max_pool(net, "maxpool1", &x, [3, 2, 0]);
    let x = unit(net, "Conv2d_3b_1x1", &x, 80, same(1));
    let x = unit(net, "Conv2d_4a_3x3", &x, 192, Conv::new(3));
    let mut x = max_pool(net, "maxpool2", &x, [3, 2, 0]);
    for (name, pool_channels) in [("Mixed_5b", 32), ("Mixed_5c", 64), ("Mixed_5d", 64)] {
        x = net.layer(name, |net| mixed_35(net, &x, pool_channels));
    }
    x = net.layer("Mixed_6a", |net| reduce_to_17(net, &x));
    for (letter, width) in [('b', 128), ('c', 160), ('d', 160), ('e', 192)] {
        x = net.layer(format!("Mixed_6{letter}"), |net| mixed_17(net, &x, width));
    }
    x = net.layer("Mixed_7a", |net| reduce_to_8(net, &x));
    for name in ["Mixed_7b", "Mixed_7c"] {
        x = net.layer(name, |net| mixed_8(net, &x));
    }
    let x = pooled_features(net, &x, 1);
    net.linear("fc", &net.layer("dropout", |net| net.dropout(&x, dropout)), classes)
}

// The blocks are named by the side of their images when the input is 299×299.

fn mixed_35(net: &Net, x: &Expr, pool_channels: usize) -> Expr {
    let branches = [
        unit(net, "branch1x1", x, 64, same(1)),
        chain(net, "branch5x5", x, &[(48, same(1)), (64, same(5))]),
        chain(net, "branch3x3dbl", x, &[(64, same(1)), (96, same(3)), (96, same(3))]),
        pool_branch(net, x, pool_channels),
    ];
    net.graph().concat(&branches, 3)
}

fn reduce_to_17(net: &Net, x: &Expr) -> Expr {
    let branches = [
        unit(net, "branch3x3", x, 384, halving()),
        chain(net, "branch3x3dbl", x, &[(64, same(1)), (96, same(3)), (96, halving())]),
        x.max_pool2d([3, 3], [2, 2], [0, 0]),
    ];
    net.graph().concat(&branches, 3)
}

fn mixed_17(net: &Net, x: &Expr, width: usize) -> Expr {
    let (row, column) = (same([1, 7]), same([7, 1]));
    let double = [(width, same(1)), (width, column), (width, row), (width, column), (192, row)];
    let branches = [
        unit(net, "branch1x1", x, 192, same(1)),
        chain(net, "branch7x7", x, &[(width, same(1)), (width, row), (192, column)]),
        chain(net, "branch7x7dbl", x, &double),
        pool_branch(net, x, 192),
    ];
    net.graph().concat(&branches, 3)
}

fn reduce_to_8(net: &Net, x: &Expr) -> Expr {
    let long = [same(1), same([1, 7]), same([7, 1]), halving()].map(|conv| (192, conv));
    let branches = [
        chain(net, "branch3x3", x, &[(192, same(1)), (320, halving())]),
        chain(net, "branch7x7x3", x, &long),
        x.max_pool2d([3, 3], [2, 2], [0, 0]),
    ];
    net.graph().concat(&branches, 3)
}

fn mixed_8(net: &Net, x: &Expr) -> Expr {
    let fork = |name: &str, stem: Expr| {
        [("a", [1, 3]), ("b", [3, 1])]
            .map(|(side, kernel)| unit(net, &format!("{name}{side}"), &stem, 384, same(kernel)))
    };
    let double = [(448, same(1)), (384, same(3))];
    let mut branches = vec![unit(net, "branch1x1", x, 320, same(1))];
    branches.extend(fork("branch3x3_2", chain(net, "branch3x3", x, &[(384, same(1))])));
    branches.extend(fork("branch3x3dbl_3", chain(net, "branch3x3dbl", x, &double)));
    branches.push(pool_branch(net, x, 192));
    net.graph().concat(&branches, 3)
}

fn pool_branch(net: &Net, x: &Expr, channels: usize) -> Expr {
    unit(net, "branch_pool", &x.avg_pool2d([3, 3], [1, 1], [1, 1]), channels, same(1))
}

/// Units in a row, named `name_1`, `name_2` and so on.
fn chain(net: &Net, name: &str, x: &Expr, units: &[(usize, Conv)]) -> Expr {
    (1..).zip(units).fold(x.clone(), |x, (i, &(channels, conv))| {
        unit(net, &format!("{name}_{i}"), &x, channels, conv)
    })
}

/// A convolution, batch norm and ReLU.
fn unit(net: &Net, name: &str, x: &Expr, channels: usize, conv: Conv) -> Expr {
    net.layer(name, |net| {
        let x = net.conv2d("conv", x, channels, conv.no_bias());
        net.batch_norm_with("bn", &x, BatchNorm::default().epsilon(0.001)).relu()
    })
}

fn same(kernel: impl Into<Pair>) -> Conv {
    Conv::new(kernel).same_padding()
}

fn halving() -> Conv {
    Conv::new(3).stride(2)
}
