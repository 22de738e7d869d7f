//! Simonyan and Zisserman, "Very deep convolutional networks for large-scale image recognition"
//! (2014).

use shardwise_graph::Expr;
use shardwise_nn::{Conv, Fan, Init, Linear, Net};

use crate::image::{ImageRecipe, Spec, max_pool, pooled_features};

pub(super) const VGG_16: Spec = Spec {
    head: "classifier.6",
    smallest_side: 32,
    dropout: 0.5,
    recipe: ImageRecipe::WITHOUT_BATCH_NORM,
    ..Spec::new("vgg16", build)
};

/// The convolutions and the channels of each stage.
const STAGES: [(usize, usize); 5] = [(2, 64), (2, 128), (3, 256), (3, 512), (3, 512)];

fn build(net: &Net, images: &Expr, classes: usize, dropout: f32) -> Expr {
    let conv = Conv::new(3).padding(1).init(Init::KaimingNormal(Fan::Out)).bias(Init::ZEROS);
    let features = net.scope("features");
    // A layer is named by its position among all modules, ReLUs included.
    let (mut x, mut position) = (images.clone(), 0);
    for (convolutions, channels) in STAGES {
        for _ in 0..convolutions {
            x = features.conv2d(position.to_string(), &x, channels, conv).relu();
            position += 2;
        }
        x = max_pool(&features, &position.to_string(), &x, [2, 2, 0]);
        position += 1;
    }

    let linear = |outputs| {
        Linear::new(outputs).init(Init::Normal { mean: 0.0, std: 0.01 }).bias(Init::ZEROS)
    };
    let classifier = net.scope("classifier");
    let x = classifier.linear("0", &pooled_features(net, &x, 7), linear(4096)).relu();
    let x = classifier.layer("2", |net| net.dropout(&x, dropout));
    let x = classifier.linear("3", &x, linear(4096)).relu();
    let x = classifier.layer("5", |net| net.dropout(&x, dropout));
    classifier.linear("6", &x, linear(classes))
}
