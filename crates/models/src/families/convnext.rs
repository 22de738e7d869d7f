//! Liu et al., "A ConvNet for the 2020s" (2022): a transformer's block, with a depthwise convolution in the
//! place of attention.

use serde_json::{Value, json};
use shardwise_graph::Expr;
use shardwise_nn::{Conv, Init, Net};

use crate::ImageRecipe;
use crate::image::{Spec, pooled_features};
use crate::initial::{WEIGHT, linear};

sizes! {
    Spec { smallest_side: 32, ..Spec::of_timm("head.fc", arguments, ImageRecipe::WITH_LAYER_NORM) }, convnext;
    ATTO: "convnext_atto", 224, Design(40, [2, 2, 6, 2], Mlp::Convolutions);
    FEMTO: "convnext_femto", 224, Design(48, [2, 2, 6, 2], Mlp::Convolutions);
    PICO: "convnext_pico", 224, Design(64, [2, 2, 6, 2], Mlp::Convolutions);
    NANO: "convnext_nano", 224, Design(80, [2, 2, 8, 2], Mlp::Convolutions);
    TINY: "convnext_tiny", 224, Design(96, [3, 3, 9, 3], Mlp::Linear);
    SMALL: "convnext_small", 224, Design(96, [3, 3, 27, 3], Mlp::Linear);
    BASE: "convnext_base", 224, Design(128, [3, 3, 27, 3], Mlp::Linear);
    LARGE: "convnext_large", 224, Design(192, [3, 3, 27, 3], Mlp::Linear);
    XLARGE: "convnext_xlarge", 224, Design(256, [3, 3, 27, 3], Mlp::Linear);
}

const EPSILON: f32 = 1e-6;

fn arguments() -> Value {
    json!({
        "output_stride": 32, "kernel_sizes": 7, "stem_type": "patch", "patch_size": 4, "act_layer": "gelu",
        "head_norm_first": false, "head_hidden_size": null, "use_grn": false, "features_only": false,
    })
}

/// The channels of the first stage, which double with each, and the blocks of each.
struct Design(usize, [usize; 4], Mlp);

/// The two compute the same, and differ in the shapes that files give their weights.
#[derive(Clone, Copy)]
enum Mlp {
    Convolutions,
    Linear,
}

fn convnext(
    net: &Net,
    images: &Expr,
    &Design(width, depths, mlp): &Design,
    classes: usize,
    dropout: f32,
) -> Expr {
    let x = net.conv2d("stem.0", images, width, conv(4).stride(4));
    let mut x = net.layer_norm_with("stem.1", &x, EPSILON);
    for (stage, depth) in depths.into_iter().enumerate() {
        let net = net.scope(format!("stages.{stage}"));
        if stage > 0 {
            let normed = net.layer_norm_with("downsample.0", &x, EPSILON);
            x = net.conv2d("downsample.1", &normed, width << stage, conv(2).stride(2));
        }
        for index in 0..depth {
            x = net.layer(format!("blocks.{index}"), |net| block(net, &x, mlp));
        }
    }
    let features = net.layer_norm_with("head.norm", &pooled_features(net, &x, 1), EPSILON);
    net.linear("head.fc", &net.dropout(&features, dropout), linear(classes))
}

fn block(net: &Net, x: &Expr, mlp: Mlp) -> Expr {
    let channels = x.channels();
    // It starts so small that each block is nearly the identity.
    let scale = net.parameter("gamma", [channels], Init::Constant(1e-6));
    let filtered = net.conv2d("conv_dw", x, channels, conv(7).groups(channels).same_padding());
    let layer = |name, x: &Expr, outputs| match mlp {
        Mlp::Convolutions => net.conv2d(name, x, outputs, conv(1)),
        Mlp::Linear => net.linear(name, x, linear(outputs)),
    };
    let inner = layer("mlp.fc1", &net.layer_norm_with("norm", &filtered, EPSILON), 4 * channels);
    x + layer("mlp.fc2", &inner.gelu_erf(), channels) * scale
}

fn conv(kernel: usize) -> Conv {
    Conv::new(kernel).init(WEIGHT).bias(Init::ZEROS)
}
