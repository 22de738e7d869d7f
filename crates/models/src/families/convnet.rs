//! Four convolutions with batch norm and one linear layer, for small images such as MNIST's.

use shardwise_graph::Expr;
use shardwise_nn::{Conv, Net};

use crate::image::{ImageRecipe, LearningRates, Spec, max_pool};

pub(super) const SPEC: Spec = Spec {
    default_side: 28,
    smallest_side: 4,
    recipe: ImageRecipe {
        rates: LearningRates { sgd: 3e-2, adam: 3e-3 },
        fine_tuning_rates: None,
        // It pools only twice, so its cost and its head grow quickly with the image.
        photo_side: Some(64),
        head_depends_on_size: true,
        has_fixed_size: false,
        wants_rgb: false,
        classes: 10,
    },
    ..Spec::new("convnet", build)
};

fn build(net: &Net, images: &Expr, classes: usize, dropout: f32) -> Expr {
    let mut x = images.clone();
    for (i, channels) in (1..).zip([32, 32, 64, 64]) {
        x = net.conv2d(format!("conv{i}"), &x, channels, Conv::new(3).padding(1).no_bias());
        x = net.batch_norm(format!("bn{i}"), &x).relu();
        if i % 2 == 0 {
            x = max_pool(net, &format!("pool{}", i / 2), &x, [2, 2, 0]);
        }
    }
    let x = net.layer("flatten", |net| net.dropout(&x.flatten(), dropout));
    net.linear("fc", &x, classes)
}
