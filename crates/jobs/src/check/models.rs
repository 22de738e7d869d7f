//! A model of every family, on inputs that are small enough for the portable kernels.

use shardwise_graph::{CrossEntropyOptions, Expr, Reduction};
use shardwise_models::{Architecture, Classifier, LanguageModel, NamedSize};
use shardwise_nn::Past;

use super::case::{Build, Maker};

pub(super) fn cases() -> Vec<(String, Build)> {
    let classifier = |&architecture: &Architecture| {
        let build: Build = Box::new(move |maker| images(maker, architecture));
        (architecture.to_string(), build)
    };
    let language = LanguageModel::named().into_iter().map(|NamedSize { name, model, .. }| {
        // The blocks and the vocabulary keep their real sizes.
        let (name, model) = match model.sizes().layers {
            ..=4 => (name.into(), model),
            _ => (format!("{name}, 2 layers"), model.with_layers(2)),
        };
        let build: Build = Box::new(move |maker| text(maker, &model));
        (name, build)
    });
    Architecture::SMALLEST.iter().map(classifier).chain(language).collect()
}

fn images(Maker { net, .. }: &Maker, architecture: Architecture) -> Expr {
    let side = architecture.smallest_image_size()[0] + 32;
    let images = net.graph().input("images", [4, side, side, 3]);
    Classifier::new(architecture, 10).forward(net, &images)
}

fn text(Maker { net, .. }: &Maker, model: &LanguageModel) -> Expr {
    let tokens = |name| net.graph().integer_input(name, [2, 40]);
    let features = model.features(net, &tokens("tokens"), Past::Row);
    model.loss(
        net,
        &features,
        &tokens("next"),
        CrossEntropyOptions::default().reduction(Reduction::Sum).ignore(None),
    )
}
