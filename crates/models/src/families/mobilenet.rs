//! Howard et al., "Searching for MobileNetV3" (2019).

use shardwise_graph::Expr;
use shardwise_nn::Net;

use crate::image::Spec;
use crate::inverted_residual::Origin::{self, PyTorch, TensorFlow};
use crate::inverted_residual::{
    Activation, Block, Gate, RECIPE, classifier, pointwise, rounded, timm_arguments,
};

sizes! {
    Spec::of_timm("classifier", timm_arguments, RECIPE), mobilenet;
    SMALL_050: "mobilenetv3_small_050", 224, (SMALL, 0.5, PyTorch);
    SMALL_075: "mobilenetv3_small_075", 224, (SMALL, 0.75, PyTorch);
    SMALL_100: "mobilenetv3_small_100", 224, (SMALL, 1.0, PyTorch);
    LARGE_075: "mobilenetv3_large_075", 224, (LARGE, 0.75, PyTorch);
    LARGE_100: "mobilenetv3_large_100", 224, (LARGE, 1.0, PyTorch);
    TF_SMALL_100: "tf_mobilenetv3_small_100", 224, (SMALL, 1.0, TensorFlow);
    TF_LARGE_100: "tf_mobilenetv3_large_100", 224, (LARGE, 1.0, TensorFlow);
}

struct Stage {
    outputs: usize,
    kernel: usize,
    /// That of its first block.
    stride: usize,
    /// By how much each of its blocks widens its input.
    widenings: &'static [f64],
    is_gated: bool,
    activation: Activation,
}

struct Layers {
    stages: &'static [Stage],
    /// The channels before the pool and after it.
    head: [usize; 2],
}

const fn stage(
    [outputs, kernel, stride]: [usize; 3],
    widenings: &'static [f64],
    is_gated: bool,
    activation: Activation,
) -> Stage {
    Stage { outputs, kernel, stride, widenings, is_gated, activation }
}

const SMALL: Layers = Layers {
    stages: &[
        stage([16, 3, 2], &[1.0], true, Expr::relu),
        stage([24, 3, 2], &[4.5, 3.67], false, Expr::relu),
        stage([40, 5, 2], &[4.0, 6.0, 6.0], true, Expr::hardswish),
        stage([48, 5, 1], &[3.0, 3.0], true, Expr::hardswish),
        stage([96, 5, 2], &[6.0, 6.0, 6.0], true, Expr::hardswish),
    ],
    head: [576, 1024],
};

const LARGE: Layers = Layers {
    stages: &[
        stage([16, 3, 1], &[1.0], false, Expr::relu),
        stage([24, 3, 2], &[4.0, 3.0], false, Expr::relu),
        stage([40, 5, 2], &[3.0, 3.0, 3.0], true, Expr::relu),
        stage([80, 3, 2], &[6.0, 2.5, 2.3, 2.3], false, Expr::hardswish),
        stage([112, 3, 1], &[6.0, 6.0], true, Expr::hardswish),
        stage([160, 5, 2], &[6.0, 6.0, 6.0], true, Expr::hardswish),
    ],
    head: [960, 1280],
};

/// `width` multiplies the channels of all stages.
fn mobilenet(
    net: &Net,
    images: &Expr,
    &(Layers { stages, head }, width, origin): &(Layers, f64, Origin),
    classes: usize,
    dropout: f32,
) -> Expr {
    let scaled = |channels: usize| rounded(channels as f64 * width);
    let mut x = origin.conv_norm(net, ["conv_stem", "bn1"], images, 16, [3, 2, 1]).hardswish();
    for (number, stage) in stages.iter().enumerate() {
        for (index, widening) in stage.widenings.iter().enumerate() {
            let inner = rounded(x.channels() as f64 * widening);
            let channels = rounded(inner as f64 / 4.0);
            let block = Block {
                kernel: stage.kernel,
                stride: if index == 0 { stage.stride } else { 1 },
                widened: (number > 0).then_some(inner),
                gate: (stage.is_gated)
                    .then_some(Gate { channels, activations: [Expr::relu, Expr::hardsigmoid] }),
                outputs: scaled(stage.outputs),
                activation: stage.activation,
            };
            x = net.layer(format!("blocks.{number}.{index}"), |net| origin.block(net, &x, &block));
        }
    }
    let x = net.layer(format!("blocks.{}.0", stages.len()), |net| {
        origin.conv_norm(net, ["conv", "bn1"], &x, scaled(head[0]), [1; 3]).hardswish()
    });
    let pooled = net.layer("global_pool", |_| x.adaptive_avg_pool2d([1, 1]));
    classifier(
        net,
        &pointwise(net, "conv_head", &pooled, head[1]).hardswish().flatten(),
        classes,
        dropout,
    )
}
