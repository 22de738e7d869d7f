//! MobileNetV3-Small (Howard et al., 2019), which learns to tell which colour an image leans to.

use shardwise::nn::{Conv, Generator};
use shardwise::{CrossEntropyOptions, Expr, Net};

use crate::{Batch, Model, Values, integers};

pub const MODEL: Model = Model { forward, loss, batch };

const SIDE: usize = 64;
const CLASSES: usize = 3;

type Activation = fn(&Expr) -> Expr;

/// A block's kernel, stride and activation, and its channels: inside, at its squeeze if it has one, and out.
struct Block(usize, usize, Activation, usize, Option<usize>, usize);

const STAGES: [&[Block]; 5] = [
    &[Block(3, 2, Expr::relu, 16, Some(8), 16)],
    &[Block(3, 2, Expr::relu, 72, None, 24), Block(3, 1, Expr::relu, 88, None, 24)],
    &[
        Block(5, 2, Expr::hardswish, 96, Some(24), 40),
        Block(5, 1, Expr::hardswish, 240, Some(64), 40),
        Block(5, 1, Expr::hardswish, 240, Some(64), 40),
    ],
    &[
        Block(5, 1, Expr::hardswish, 120, Some(32), 48),
        Block(5, 1, Expr::hardswish, 144, Some(40), 48),
    ],
    &[
        Block(5, 2, Expr::hardswish, 288, Some(72), 96),
        Block(5, 1, Expr::hardswish, 576, Some(144), 96),
        Block(5, 1, Expr::hardswish, 576, Some(144), 96),
    ],
];

/// A convolution and its batch norm, with their two names.
fn normalized(net: &Net, [name, norm]: [&str; 2], x: &Expr, channels: usize, conv: Conv) -> Expr {
    net.batch_norm(norm, &net.conv2d(name, x, channels, conv.same_padding().no_bias()))
}

/// Scales each channel of each image by a gate that is computed from the channels' averages.
fn squeeze_and_excite(net: &Net, x: &Expr, channels: usize) -> Expr {
    let squeezed =
        net.conv2d("conv_reduce", &x.adaptive_avg_pool2d([1, 1]), channels, Conv::new(1));
    x * net.conv2d("conv_expand", &squeezed.relu(), x.channels(), Conv::new(1)).hardsigmoid()
}

/// Widens the channels, filters each by itself, and narrows them again.
fn block(
    net: &Net,
    x: &Expr,
    &Block(kernel, stride, activation, inner, squeeze, out): &Block,
) -> Expr {
    let widens = inner != x.channels();
    let (wide, names) = match widens {
        true => {
            let wide = activation(&normalized(net, ["conv_pw", "bn1"], x, inner, Conv::new(1)));
            (wide, [["conv_dw", "bn2"], ["conv_pwl", "bn3"]])
        }
        false => (x.clone(), [["conv_dw", "bn1"], ["conv_pw", "bn2"]]),
    };
    let depthwise = Conv::new(kernel).stride(stride).groups(inner);
    let mut y = activation(&normalized(net, names[0], &wide, inner, depthwise));
    if let Some(channels) = squeeze {
        y = net.layer("se", |net| squeeze_and_excite(net, &y, channels));
    }
    let y = normalized(net, names[1], &y, out, Conv::new(1));
    if y.shape() == x.shape() { y + x } else { y }
}

fn forward(net: &Net, batch: usize) -> Expr {
    let images = net.graph().input("images", [batch, SIDE, SIDE, 3]);
    let mut x =
        normalized(net, ["conv_stem", "bn1"], &images, 16, Conv::new(3).stride(2)).hardswish();
    for (stage, blocks) in STAGES.iter().enumerate() {
        for (index, settings) in blocks.iter().enumerate() {
            x = net.layer(format!("blocks.{stage}.{index}"), |net| block(net, &x, settings));
        }
    }
    let x =
        normalized(&net.scope("blocks.5.0"), ["conv", "bn1"], &x, 576, Conv::new(1)).hardswish();
    let x = net.conv2d("conv_head", &x.adaptive_avg_pool2d([1, 1]), 1024, Conv::new(1)).hardswish();
    net.linear("classifier", &x.flatten(), CLASSES)
}

fn loss(net: &Net, logits: Expr) -> Expr {
    let labels = net.graph().integer_input("labels", [logits.shape()[0]]);
    logits.cross_entropy_with(&labels, CrossEntropyOptions::default().smoothing(0.1))
}

/// Noise that is a little brighter in the channel of its class.
fn batch(random: &mut Generator, samples: usize) -> Batch {
    let labels = integers(random, samples, CLASSES);
    let mut images = random.uniform(samples * SIDE * SIDE * 3, -1.0, 1.0);
    for (image, &label) in images.chunks_mut(SIDE * SIDE * 3).zip(&labels) {
        image.iter_mut().skip(label as usize).step_by(3).for_each(|value| *value += 0.3);
    }
    [("images", Values::Reals(images)), ("labels", Values::Integers(labels))].into()
}
