//! Huang et al., "Densely connected convolutional networks" (2016).

use shardwise_graph::Expr;
use shardwise_nn::{Conv, Fan, Init, Linear, Net};

use crate::image::{Spec, max_pool, pooled_features};

pub(super) const DENSENET_121: Spec =
    Spec { head: "classifier", smallest_side: 29, ..Spec::new("densenet121", build) };

const DEPTHS: [usize; 4] = [6, 12, 24, 16];
/// The channels that each layer of a block adds.
const GROWTH: usize = 32;

fn build(net: &Net, images: &Expr, classes: usize, dropout: f32) -> Expr {
    let features = net.scope("features");
    let x = features.conv2d("conv0", images, 2 * GROWTH, conv(7).stride(2));
    let mut x = max_pool(&features, "pool0", &features.batch_norm("norm0", &x).relu(), [3, 2, 1]);
    for (block, depth) in (1..).zip(DEPTHS) {
        for layer in 1..=depth {
            let name = format!("denseblock{block}.denselayer{layer}");
            x = features.layer(name, |net| dense_layer(net, &x));
        }
        if block < DEPTHS.len() {
            x = features.layer(format!("transition{block}"), |net| transition(net, &x));
        }
    }
    let x = pooled_features(net, &features.batch_norm("norm5", &x).relu(), 1);
    net.linear("classifier", &net.dropout(&x, dropout), Linear::new(classes).bias(Init::ZEROS))
}

/// Joining one part at a time lets a whole block grow in one buffer.
fn dense_layer(net: &Net, x: &Expr) -> Expr {
    let new = net.conv2d("conv1", &net.batch_norm("norm1", x).relu(), 4 * GROWTH, conv(1));
    let new = net.conv2d("conv2", &net.batch_norm("norm2", &new).relu(), GROWTH, conv(3));
    net.graph().concat(&[x.clone(), new], 3)
}

fn transition(net: &Net, x: &Expr) -> Expr {
    let x = net.conv2d("conv", &net.batch_norm("norm", x).relu(), x.channels() / 2, conv(1));
    net.layer("pool", |_| x.avg_pool2d([2, 2], [2, 2], [0, 0]))
}

fn conv(kernel: usize) -> Conv {
    Conv::new(kernel).same_padding().no_bias().init(Init::KaimingNormal(Fan::In))
}
