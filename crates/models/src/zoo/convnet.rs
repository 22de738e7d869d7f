use shardwise_graph::Expr;
use shardwise_nn::{Conv, Net};

use super::{Spec, max_pool};

pub(super) const SPEC: Spec =
    Spec { name: "convnet", head: "fc", default_side: 28, smallest_side: 4, dropout: 0.0, build };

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
