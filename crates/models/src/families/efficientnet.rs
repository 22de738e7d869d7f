//! Tan and Le, "EfficientNet: rethinking model scaling for convolutional neural networks" (2019).

use shardwise_graph::Expr;
use shardwise_nn::Net;

use crate::image::{Spec, pooled_features};
use crate::inverted_residual::Origin::{self, PyTorch, TensorFlow};
use crate::inverted_residual::{Block, Gate, RECIPE, classifier, rounded, timm_arguments};

sizes! {
    Spec::of_timm("classifier", timm_arguments, RECIPE), efficientnet;
    B0: "efficientnet_b0", 224, (1.0, 1.0, PyTorch);
    B1: "efficientnet_b1", 240, (1.0, 1.1, PyTorch);
    B2: "efficientnet_b2", 256, (1.1, 1.2, PyTorch);
    B3: "efficientnet_b3", 288, (1.2, 1.4, PyTorch);
    B4: "efficientnet_b4", 320, (1.4, 1.8, PyTorch);
    B5: "efficientnet_b5", 448, (1.6, 2.2, PyTorch);
    TF_B0: "tf_efficientnet_b0", 224, (1.0, 1.0, TensorFlow);
    TF_B1: "tf_efficientnet_b1", 240, (1.0, 1.1, TensorFlow);
    TF_B2: "tf_efficientnet_b2", 260, (1.1, 1.2, TensorFlow);
    TF_B3: "tf_efficientnet_b3", 300, (1.2, 1.4, TensorFlow);
    TF_B4: "tf_efficientnet_b4", 380, (1.4, 1.8, TensorFlow);
    TF_B5: "tf_efficientnet_b5", 456, (1.6, 2.2, TensorFlow);
    TF_B6: "tf_efficientnet_b6", 528, (1.8, 2.6, TensorFlow);
    TF_B7: "tf_efficientnet_b7", 600, (2.0, 3.1, TensorFlow);
}

/// For each stage of B0: its blocks, its channels, its kernel, and the stride of its first block.
const STAGES: [[usize; 4]; 7] = [
    [1, 16, 3, 1],
    [2, 24, 3, 2],
    [2, 40, 5, 2],
    [3, 80, 3, 2],
    [3, 112, 5, 1],
    [4, 192, 5, 2],
    [1, 320, 3, 1],
];
/// Of all stages but the first.
const WIDENING: usize = 6;

/// `width` multiplies the channels of B0, and `depth` the blocks of each stage.
fn efficientnet(
    net: &Net,
    images: &Expr,
    &(width, depth, origin): &(f64, f64, Origin),
    classes: usize,
    dropout: f32,
) -> Expr {
    let scaled = |channels: usize| rounded(channels as f64 * width);
    let mut x = origin.conv_norm(net, ["conv_stem", "bn1"], images, scaled(32), [3, 2, 1]).silu();
    for (number, [blocks, outputs, kernel, stride]) in STAGES.into_iter().enumerate() {
        for index in 0..(blocks as f64 * depth).ceil() as usize {
            let gate = Gate {
                channels: x.channels().div_ceil(4),
                activations: [Expr::silu, Expr::sigmoid],
            };
            let block = Block {
                kernel,
                stride: if index == 0 { stride } else { 1 },
                widened: (number > 0).then_some(WIDENING * x.channels()),
                gate: Some(gate),
                outputs: scaled(outputs),
                activation: Expr::silu,
            };
            x = net.layer(format!("blocks.{number}.{index}"), |net| origin.block(net, &x, &block));
        }
    }
    let x = origin.conv_norm(net, ["conv_head", "bn2"], &x, scaled(1280), [1; 3]).silu();
    classifier(net, &pooled_features(net, &x, 1), classes, dropout)
}
