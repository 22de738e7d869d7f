//! He et al., "Deep residual learning for image recognition" (2015). As in torchvision and timm,
//! a bottleneck strides in its 3×3 convolution. The sizes that end in D are of He et al., "Bag of tricks for
//! image classification" (2019), and ResNeXt is of Xie et al., "Aggregated residual transformations" (2017).

use serde_json::json;
use shardwise_graph::{Expr, PoolOptions};
use shardwise_nn::{Conv, Fan, Init, Net};

use crate::ImageRecipe;
use crate::image::{Spec, max_pool, pooled_features};

const COMMON: Spec = Spec::of_timm("fc", arguments, ImageRecipe::WITH_BATCH_NORM);

sizes! {
    COMMON, resnet;
    RESNET_18: "resnet18", 224, Design::basic([2, 2, 2, 2]);
    RESNET_26: "resnet26", 224, Design::bottleneck([2, 2, 2, 2]);
    RESNET_34: "resnet34", 224, Design::basic([3, 4, 6, 3]);
    RESNET_50: "resnet50", 224, Design::bottleneck([3, 4, 6, 3]);
    RESNET_101: "resnet101", 224, Design::bottleneck([3, 4, 23, 3]);
    RESNET_152: "resnet152", 224, Design::bottleneck([3, 8, 36, 3]);
}

sizes! {
    Spec { timm_arguments: Some(arguments_of_all), ..COMMON }, resnet;
    RESNET_18_D: "resnet18d", 224, Design::basic([2, 2, 2, 2]).d();
    RESNET_26_D: "resnet26d", 224, Design::bottleneck([2, 2, 2, 2]).d();
    RESNET_34_D: "resnet34d", 224, Design::basic([3, 4, 6, 3]).d();
    RESNET_50_D: "resnet50d", 224, Design::bottleneck([3, 4, 6, 3]).d();
    RESNET_101_D: "resnet101d", 256, Design::bottleneck([3, 4, 23, 3]).d();
    RESNET_152_D: "resnet152d", 256, Design::bottleneck([3, 8, 36, 3]).d();
    WIDE_50: "wide_resnet50_2", 224, Design::bottleneck([3, 4, 6, 3]).inner(1, 128);
    WIDE_101: "wide_resnet101_2", 224, Design::bottleneck([3, 4, 23, 3]).inner(1, 128);
    NEXT_50: "resnext50_32x4d", 224, Design::bottleneck([3, 4, 6, 3]).inner(32, 4);
    NEXT_101: "resnext101_32x8d", 224, Design::bottleneck([3, 4, 23, 3]).inner(32, 8);
}

fn arguments_of_all() -> serde_json::Value {
    json!({
        "output_stride": 32, "replace_stem_pool": false, "block_reduce_first": 1,
        "down_kernel_size": 1, "channels": [64, 128, 256, 512],
        "act_layer": "relu", "aa_layer": null, "block_args": null, "features_only": false,
    })
}

/// With those that only the plain sizes have.
fn arguments() -> serde_json::Value {
    let mut all = arguments_of_all();
    (all["cardinality"], all["base_width"], all["stem_width"]) = (1.into(), 64.into(), 64.into());
    (all["stem_type"], all["avg_down"]) = ("".into(), false.into());
    all
}

struct Design {
    depths: [usize; 4],
    /// The groups of a bottleneck's 3×3 convolution, and the channels of each in the first stage.
    bottleneck: Option<[usize; 2]>,
    /// Whether the stem is three small convolutions, and a shortcut averages in place of striding.
    is_d: bool,
}

impl Design {
    fn basic(depths: [usize; 4]) -> Self {
        Self { depths, bottleneck: None, is_d: false }
    }

    fn bottleneck(depths: [usize; 4]) -> Self {
        Self::basic(depths).inner(1, 64)
    }

    fn inner(self, groups: usize, channels: usize) -> Self {
        Self { bottleneck: Some([groups, channels]), ..self }
    }

    fn d(self) -> Self {
        Self { is_d: true, ..self }
    }

    fn stem(&self, net: &Net, images: &Expr) -> Expr {
        if !self.is_d {
            return conv_norm(net, ["conv1", "bn1"], images, 64, Conv::new(7).stride(2));
        }
        let x = conv_norm(net, ["conv1.0", "conv1.1"], images, 32, Conv::new(3).stride(2)).relu();
        let x = conv_norm(net, ["conv1.3", "conv1.4"], &x, 32, Conv::new(3)).relu();
        conv_norm(net, ["conv1.6", "bn1"], &x, 64, Conv::new(3))
    }

    /// What a block of this `stage` adds to its shortcut.
    fn branch(&self, net: &Net, x: &Expr, stage: usize, stride: usize) -> Expr {
        let strided = Conv::new(3).stride(stride);
        let Some([groups, channels]) = self.bottleneck else {
            let x = conv_norm(net, ["conv1", "bn1"], x, 64 << stage, strided).relu();
            return conv_norm(net, ["conv2", "bn2"], &x, 64 << stage, Conv::new(3));
        };
        let width = (groups * channels) << stage;
        let x = conv_norm(net, ["conv1", "bn1"], x, width, Conv::new(1)).relu();
        let x = conv_norm(net, ["conv2", "bn2"], &x, width, strided.groups(groups)).relu();
        conv_norm(net, ["conv3", "bn3"], &x, 256 << stage, Conv::new(1))
    }

    fn shortcut(&self, net: &Net, x: &Expr, channels: usize, stride: usize) -> Expr {
        if stride == 1 && x.channels() == channels {
            return x.clone();
        } else if !self.is_d {
            let conv = Conv::new(1).stride(stride);
            return conv_norm(net, ["downsample.0", "downsample.1"], x, channels, conv);
        }
        let pool = PoolOptions::new(2).ceil_mode().exclude_padding();
        let x = match stride {
            1 => x.clone(),
            _ => net.layer("downsample.0", |_| x.avg_pool2d_with(pool)),
        };
        conv_norm(net, ["downsample.1", "downsample.2"], &x, channels, Conv::new(1))
    }
}

fn resnet(net: &Net, images: &Expr, design: &Design, classes: usize, dropout: f32) -> Expr {
    let mut x = max_pool(net, "maxpool", &design.stem(net, images).relu(), [3, 2, 1]);
    for (stage, depth) in design.depths.into_iter().enumerate() {
        for index in 0..depth {
            let stride = if stage > 0 && index == 0 { 2 } else { 1 };
            x = net.layer(format!("layer{}.{index}", stage + 1), |block| {
                let y = design.branch(block, &x, stage, stride);
                (&y + design.shortcut(block, &x, y.channels(), stride)).relu()
            });
        }
    }
    net.linear("fc", &net.dropout(&pooled_features(net, &x, 1), dropout), classes)
}

fn conv_norm(net: &Net, [name, norm]: [&str; 2], x: &Expr, channels: usize, conv: Conv) -> Expr {
    let conv = conv.same_padding().no_bias().init(Init::KaimingNormal(Fan::Out));
    net.batch_norm(norm, &net.conv2d(name, x, channels, conv))
}
