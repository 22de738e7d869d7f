//! Every model, on inputs that are small enough for the portable kernels.

use shardwise_graph::{Expr, Reduction};
use shardwise_models::{Architecture, Classifier, Gpt2};

use super::case::{Build, Maker};

pub(super) fn cases() -> Vec<(&'static str, Build)> {
    let classifier = |&architecture: &Architecture| {
        let build: Build = Box::new(move |maker| images(maker, architecture));
        (architecture.name(), build)
    };
    // Its blocks and its vocabulary have their real sizes.
    let mut gpt2 = Gpt2::SMALL;
    gpt2.layers = 2;
    let language = [("gpt2, 2 layers", gpt2), ("gpt2-tiny", Gpt2::TINY)].map(|(name, model)| {
        let build: Build = Box::new(move |maker| text(maker, &model));
        (name, build)
    });
    Architecture::ALL.iter().map(classifier).chain(language).collect()
}

fn images(Maker { net, .. }: &Maker, architecture: Architecture) -> Expr {
    let side = architecture.smallest_image_size()[0] + 32;
    let images = net.graph().input("images", [4, side, side, 3]);
    Classifier::new(architecture, 10).forward(net, &images)
}

fn text(Maker { net, .. }: &Maker, model: &Gpt2) -> Expr {
    let tokens = |name| net.graph().integer_input(name, [2, 40]);
    model.loss(net, &model.forward(net, &tokens("tokens")), &tokens("next"), Reduction::Sum)
}
