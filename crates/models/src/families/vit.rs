//! Dosovitskiy et al., "An image is worth 16x16 words" (2021): a transformer encoder on an image's patches,
//! with one more token from which the class is read. DeiT is the same model, trained in another way.

use serde_json::{Value, json};
use shardwise_graph::Expr;
use shardwise_nn::{Conv, Init, Net};

use crate::ImageRecipe;
use crate::image::Spec;
use crate::initial::{WEIGHT, linear};

const RECIPE: ImageRecipe = ImageRecipe { has_fixed_size: true, ..ImageRecipe::WITH_LAYER_NORM };

sizes! {
    Spec { smallest_side: 16, ..Spec::of_timm("head", arguments, RECIPE) }, vit;
    TINY: "vit_tiny_patch16_224", 224, Design { patch: 16, width: 192, layers: 12 };
    SMALL: "vit_small_patch16_224", 224, Design { patch: 16, width: 384, layers: 12 };
    BASE: "vit_base_patch16_224", 224, Design { patch: 16, width: 768, layers: 12 };
    LARGE: "vit_large_patch16_224", 224, Design { patch: 16, width: 1024, layers: 24 };
    TINY_384: "vit_tiny_patch16_384", 384, Design { patch: 16, width: 192, layers: 12 };
    SMALL_384: "vit_small_patch16_384", 384, Design { patch: 16, width: 384, layers: 12 };
    BASE_384: "vit_base_patch16_384", 384, Design { patch: 16, width: 768, layers: 12 };
    LARGE_384: "vit_large_patch16_384", 384, Design { patch: 16, width: 1024, layers: 24 };
    DEIT_TINY: "deit_tiny_patch16_224", 224, Design { patch: 16, width: 192, layers: 12 };
    DEIT_SMALL: "deit_small_patch16_224", 224, Design { patch: 16, width: 384, layers: 12 };
    DEIT_BASE: "deit_base_patch16_224", 224, Design { patch: 16, width: 768, layers: 12 };
}

sizes! {
    Spec { smallest_side: 32, ..TINY }, vit;
    SMALL_PATCH_32: "vit_small_patch32_224", 224, Design { patch: 32, width: 384, layers: 12 };
    BASE_PATCH_32: "vit_base_patch32_224", 224, Design { patch: 32, width: 768, layers: 12 };
}

const EPSILON: f32 = 1e-6;
const HEAD_WIDTH: usize = 64;

fn arguments() -> Value {
    json!({
        "global_pool": "token", "class_token": true, "mlp_ratio": 4.0, "qkv_bias": true, "qk_norm": false,
        "init_values": null, "no_embed_class": false, "reg_tokens": 0, "pre_norm": false, "fc_norm": null,
        "dynamic_img_size": false,
    })
}

struct Design {
    patch: usize,
    width: usize,
    layers: usize,
}

fn vit(net: &Net, images: &Expr, design: &Design, classes: usize, dropout: f32) -> Expr {
    let mut x = embed(net, images, design);
    for index in 0..design.layers {
        x = net.layer(format!("blocks.{index}"), |net| block(net, &x, index + 1 == design.layers));
    }
    let features = net.layer_norm_with("norm", &x, EPSILON).flatten();
    net.linear("head", &net.dropout(&features, dropout), linear(classes))
}

/// The token of the class and then one for each patch, as `[n, t, width]`.
fn embed(net: &Net, images: &Expr, &Design { patch, width, .. }: &Design) -> Expr {
    let patches = net.conv2d("patch_embed.proj", images, width, Conv::new(patch).stride(patch));
    let samples = images.shape()[0];
    let count = patches.elements() / (samples * width);
    let first = net.parameter("cls_token", [1, 1, width], Init::Normal { mean: 0.0, std: 1e-6 });
    let positions = net.parameter("pos_embed", [1, 1 + count, width], WEIGHT);
    net.layer("pos_embed", |net| {
        let tokens =
            [first.broadcast_to([samples, 1, width]), patches.reshape([samples, count, width])];
        net.graph().concat(&tokens, 1) + positions
    })
}

/// The head reads only the first token, so the last block computes no other.
fn block(net: &Net, x: &Expr, is_last: bool) -> Expr {
    let (width, kept) =
        (x.channels(), |x: &Expr| if is_last { x.slice(1, 0..1) } else { x.clone() });
    let qkv = net.linear("attn.qkv", &net.layer_norm_with("norm1", x, EPSILON), linear(3 * width));
    let mixed = net.layer("attn", |_| {
        let [queries, keys, values] = qkv.chunk(2);
        kept(&queries).attention(&keys, &values, width / HEAD_WIDTH)
    });
    let x = kept(x) + net.linear("attn.proj", &mixed, linear(width));

    let inner =
        net.linear("mlp.fc1", &net.layer_norm_with("norm2", &x, EPSILON), linear(4 * width));
    x + net.linear("mlp.fc2", &inner.gelu_erf(), linear(width))
}
