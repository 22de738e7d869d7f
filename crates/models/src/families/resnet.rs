//! He et al., "Deep residual learning for image recognition" (2015). As in torchvision and timm,
//! a bottleneck strides in its 3×3 convolution.

use serde_json::{Value, json};
use shardwise_graph::Expr;
use shardwise_nn::{Conv, Fan, Init, Net};

use crate::image::{Spec, max_pool, pooled_features};

pub(super) const RESNET_18: Spec = Spec {
    timm_arguments: Some(timm_arguments),
    ..Spec::new("resnet18", |net, x, classes, dropout| {
        resnet(net, x, basic, [2, 2, 2, 2], classes, dropout)
    })
};

pub(super) const RESNET_50: Spec = Spec {
    name: "resnet50",
    build: |net, x, classes, dropout| resnet(net, x, bottleneck, [3, 4, 6, 3], classes, dropout),
    ..RESNET_18
};

pub(super) const RESNET_101: Spec = Spec {
    name: "resnet101",
    build: |net, x, classes, dropout| resnet(net, x, bottleneck, [3, 4, 23, 3], classes, dropout),
    ..RESNET_18
};

fn timm_arguments() -> Value {
    json!({
        "output_stride": 32, "cardinality": 1, "base_width": 64, "stem_width": 64,
        "stem_type": "", "replace_stem_pool": false, "block_reduce_first": 1,
        "down_kernel_size": 1, "avg_down": false, "channels": [64, 128, 256, 512],
        "act_layer": "relu", "aa_layer": null, "block_args": null, "features_only": false,
    })
}

/// What a block adds to its shortcut, given its width and its stride.
type Branch = fn(&Net, &Expr, usize, usize) -> Expr;

fn resnet(
    net: &Net,
    images: &Expr,
    branch: Branch,
    depths: [usize; 4],
    classes: usize,
    dropout: f32,
) -> Expr {
    let x = conv_norm(net, ["conv1", "bn1"], images, 64, 7, 2).relu();
    let mut x = max_pool(net, "maxpool", &x, [3, 2, 1]);
    for (stage, depth) in depths.into_iter().enumerate() {
        for index in 0..depth {
            let stride = if stage > 0 && index == 0 { 2 } else { 1 };
            x = net.layer(format!("layer{}.{index}", stage + 1), |block| {
                let y = branch(block, &x, 64 << stage, stride);
                (&y + shortcut(block, &x, y.channels(), stride)).relu()
            });
        }
    }
    net.linear("fc", &net.dropout(&pooled_features(net, &x, 1), dropout), classes)
}

fn basic(net: &Net, x: &Expr, width: usize, stride: usize) -> Expr {
    let x = conv_norm(net, ["conv1", "bn1"], x, width, 3, stride).relu();
    conv_norm(net, ["conv2", "bn2"], &x, width, 3, 1)
}

fn bottleneck(net: &Net, x: &Expr, width: usize, stride: usize) -> Expr {
    let x = conv_norm(net, ["conv1", "bn1"], x, width, 1, 1).relu();
    let x = conv_norm(net, ["conv2", "bn2"], &x, width, 3, stride).relu();
    conv_norm(net, ["conv3", "bn3"], &x, 4 * width, 1, 1)
}

fn shortcut(net: &Net, x: &Expr, channels: usize, stride: usize) -> Expr {
    if stride == 1 && x.channels() == channels {
        return x.clone();
    }
    conv_norm(net, ["downsample.0", "downsample.1"], x, channels, 1, stride)
}

fn conv_norm(
    net: &Net,
    [conv_name, norm_name]: [&str; 2],
    x: &Expr,
    channels: usize,
    kernel: usize,
    stride: usize,
) -> Expr {
    let conv = Conv::new(kernel).stride(stride).same_padding().no_bias();
    let x = net.conv2d(conv_name, x, channels, conv.init(Init::KaimingNormal(Fan::Out)));
    net.batch_norm(norm_name, &x)
}
