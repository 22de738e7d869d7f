//! The blocks that MobileNetV3 and EfficientNet share, with timm's names.
//!
//! A block widens the channels, filters each by itself, and narrows them again: Sandler et al., "MobileNetV2"
//! (2018). In between it may scale them by a gate: Hu et al., "Squeeze-and-excitation networks" (2018).

use serde_json::{Value, json};
use shardwise_graph::Expr;
use shardwise_nn::{BatchNorm, Conv, Init, Linear, Net};

use crate::{ImageRecipe, LearningRates};

pub(crate) type Activation = fn(&Expr) -> Expr;

/// The weights of these families differ too much in scale, from layer to layer, for that to set the rate.
pub(crate) const RECIPE: ImageRecipe = ImageRecipe {
    fine_tuning_rates: Some(LearningRates { sgd: 1e-2, adam: 1e-3 }),
    ..ImageRecipe::WITH_BATCH_NORM
};

pub(crate) fn timm_arguments() -> Value {
    json!({ "output_stride": 32, "features_only": false, "aa_layer": null })
}

/// Which library a model's weights were first trained in.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Origin {
    PyTorch,
    /// It pads only as far as it must, and more at the end than at the start. Its batch norm has a larger epsilon.
    TensorFlow,
}

pub(crate) struct Block {
    pub kernel: usize,
    pub stride: usize,
    /// The channels inside, unless they stay those of the input.
    pub widened: Option<usize>,
    pub gate: Option<Gate>,
    pub outputs: usize,
    pub activation: Activation,
}

/// Two small layers on the channels' averages, each with its activation.
pub(crate) struct Gate {
    pub channels: usize,
    pub activations: [Activation; 2],
}

impl Origin {
    /// A convolution and its batch norm, by their two names. `sizes` are the kernel, the stride and the groups.
    pub fn conv_norm(
        self,
        net: &Net,
        [name, norm]: [&str; 2],
        x: &Expr,
        channels: usize,
        sizes @ [kernel, stride, _]: [usize; 3],
    ) -> Expr {
        let conv = conv(channels, sizes).no_bias();
        if self == Self::PyTorch {
            return net.batch_norm(norm, &net.conv2d(name, x, channels, conv.same_padding()));
        }
        let padding = [1, 2].map(|axis| {
            let side = x.shape().get(axis).copied().unwrap_or(1);
            ((side.div_ceil(stride) - 1) * stride + kernel).saturating_sub(side)
        });
        let conv = conv.uneven_padding(padding.map(|it| it / 2), padding.map(|it| it.div_ceil(2)));
        let y = net.conv2d(name, x, channels, conv);
        net.batch_norm_with(norm, &y, BatchNorm::default().epsilon(1e-3))
    }

    pub fn block(self, net: &Net, x: &Expr, block: &Block) -> Expr {
        let &Block { kernel, stride, outputs, activation, .. } = block;
        let (wide, [depthwise, narrowing]) = match block.widened {
            Some(channels) => {
                let wide = self.conv_norm(net, ["conv_pw", "bn1"], x, channels, [1; 3]);
                (activation(&wide), [["conv_dw", "bn2"], ["conv_pwl", "bn3"]])
            }
            None => (x.clone(), [["conv_dw", "bn1"], ["conv_pw", "bn2"]]),
        };
        let channels = wide.channels();
        let y = activation(&self.conv_norm(
            net,
            depthwise,
            &wide,
            channels,
            [kernel, stride, channels],
        ));
        let y = block.gate.iter().fold(y, |y, gate| net.layer("se", |net| gate.apply(net, &y)));
        let y = self.conv_norm(net, narrowing, &y, outputs, [1; 3]);
        if stride == 1 && outputs == x.channels() { y + x } else { y }
    }
}

impl Gate {
    fn apply(&self, net: &Net, x: &Expr) -> Expr {
        let [inner, last] = self.activations;
        let squeezed = pointwise(net, "conv_reduce", &x.adaptive_avg_pool2d([1, 1]), self.channels);
        x * last(&pointwise(net, "conv_expand", &inner(&squeezed), x.channels()))
    }
}

/// A 1×1 convolution with a bias.
pub(crate) fn pointwise(net: &Net, name: &str, x: &Expr, channels: usize) -> Expr {
    net.conv2d(name, x, channels, conv(channels, [1; 3]).bias(Init::ZEROS))
}

/// It keeps the variance of the backward pass, where an input feeds only the outputs of its group.
fn conv(channels: usize, [kernel, stride, groups]: [usize; 3]) -> Conv {
    let std = (2.0 / (kernel * kernel * channels / groups) as f32).sqrt();
    Conv::new(kernel).stride(stride).groups(groups).init(Init::Normal { mean: 0.0, std })
}

pub(crate) fn classifier(net: &Net, features: &Expr, classes: usize, dropout: f32) -> Expr {
    let high = (classes as f32).sqrt().recip();
    let linear = Linear::new(classes).init(Init::Uniform { low: -high, high }).bias(Init::ZEROS);
    net.linear("classifier", &net.dropout(features, dropout), linear)
}

/// The nearest multiple of 8, or the next one if that would lose over a tenth.
pub(crate) fn rounded(channels: f64) -> usize {
    let nearest = ((channels + 4.0) as usize / 8 * 8).max(8);
    if (nearest as f64) < 0.9 * channels { nearest + 8 } else { nearest }
}
