//! Krizhevsky, "One weird trick for parallelizing convolutional neural networks" (2014).

use shardwise_graph::Expr;
use shardwise_nn::{Conv, Net};

use crate::image::{ImageRecipe, Spec, max_pool, pooled_features};

pub(super) const SPEC: Spec = Spec {
    head: "classifier.6",
    smallest_side: 63,
    dropout: 0.5,
    recipe: ImageRecipe::WITHOUT_BATCH_NORM,
    ..Spec::new("alexnet", build)
};

fn build(net: &Net, images: &Expr, classes: usize, dropout: f32) -> Expr {
    let features = net.scope("features");
    let x = features.conv2d("0", images, 64, Conv::new(11).stride(4).padding(2)).relu();
    let x = max_pool(&features, "2", &x, [3, 2, 0]);
    let x = features.conv2d("3", &x, 192, Conv::new(5).padding(2)).relu();
    let x = max_pool(&features, "5", &x, [3, 2, 0]);
    let x = features.conv2d("6", &x, 384, Conv::new(3).padding(1)).relu();
    let x = features.conv2d("8", &x, 256, Conv::new(3).padding(1)).relu();
    let x = features.conv2d("10", &x, 256, Conv::new(3).padding(1)).relu();
    let x = pooled_features(net, &max_pool(&features, "12", &x, [3, 2, 0]), 6);

    let classifier = net.scope("classifier");
    let x = classifier.layer("0", |net| net.dropout(&x, dropout));
    let x = classifier.linear("1", &x, 4096).relu();
    let x = classifier.layer("3", |net| net.dropout(&x, dropout));
    let x = classifier.linear("4", &x, 4096).relu();
    classifier.linear("6", &x, classes)
}
