//! The models, with the names, shapes and initial distributions of torchvision's and transformers'.

mod alexnet;
mod convnet;
mod densenet;
mod gpt2;
mod inception;
mod resnet;
mod tabular;
mod vgg;

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use shardwise_graph::{Expr, Graph, GraphError};
use shardwise_nn::{Mode, Net, Parameter};

pub use self::gpt2::Gpt2;
pub use self::tabular::Tabular;

/// An image classifier of the zoo. It parses from, and prints as, its name: `resnet18`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Architecture {
    /// Four convolutions with batch norm and one linear layer, for small images.
    ConvNet,
    /// AlexNet.
    AlexNet,
    /// VGG-16, without batch norm.
    Vgg16,
    /// Inception-v3, without the auxiliary head.
    #[serde(rename = "inception_v3")]
    InceptionV3,
    /// DenseNet-121.
    DenseNet121,
    /// ResNet-18.
    ResNet18,
    /// ResNet-50.
    ResNet50,
    /// ResNet-101.
    ResNet101,
}

/// What the zoo knows of one architecture.
struct Spec {
    name: &'static str,
    head: &'static str,
    default_side: usize,
    smallest_side: usize,
    dropout: f32,
    /// From images to logits, given the classes and the dropout probability.
    build: fn(&Net, &Expr, usize, f32) -> Expr,
}

impl Architecture {
    /// Every architecture.
    pub const ALL: &[Self] = &[
        Self::ConvNet,
        Self::AlexNet,
        Self::Vgg16,
        Self::InceptionV3,
        Self::DenseNet121,
        Self::ResNet18,
        Self::ResNet50,
        Self::ResNet101,
    ];

    /// Its name on the command line and in torchvision.
    pub fn name(self) -> &'static str {
        self.spec().name
    }

    /// The name of its last layer, the only one that depends on the number of classes.
    pub fn head(self) -> &'static str {
        self.spec().head
    }

    /// The height and width that it was designed for.
    pub fn default_image_size(self) -> [usize; 2] {
        [self.spec().default_side; 2]
    }

    /// The least height and width that it takes.
    pub fn smallest_image_size(self) -> [usize; 2] {
        [self.spec().smallest_side; 2]
    }

    /// The dropout probability that it was designed with.
    pub fn default_dropout(self) -> f32 {
        self.spec().dropout
    }

    fn spec(self) -> Spec {
        match self {
            Self::ConvNet => convnet::SPEC,
            Self::AlexNet => alexnet::SPEC,
            Self::Vgg16 => vgg::VGG_16,
            Self::InceptionV3 => inception::SPEC,
            Self::DenseNet121 => densenet::DENSENET_121,
            Self::ResNet18 => resnet::RESNET_18,
            Self::ResNet50 => resnet::RESNET_50,
            Self::ResNet101 => resnet::RESNET_101,
        }
    }
}

impl fmt::Display for Architecture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A name that is no [`Architecture`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("there is no model `{name}`; the models are {}", names(Architecture::ALL))]
#[non_exhaustive]
pub struct UnknownArchitecture {
    /// The name that was asked for.
    pub name: String,
}

pub(crate) fn names(architectures: &[Architecture]) -> String {
    architectures.iter().map(|architecture| architecture.name()).collect::<Vec<_>>().join(", ")
}

impl FromStr for Architecture {
    type Err = UnknownArchitecture;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let found = Self::ALL.iter().find(|architecture| architecture.name() == name);
        found.copied().ok_or_else(|| UnknownArchitecture { name: name.into() })
    }
}

/// An architecture with its settings. The channels and size of its images come from its input.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Classifier {
    /// The layers.
    pub architecture: Architecture,
    /// The number of logits.
    pub classes: usize,
    /// The dropout probability. An architecture designed without dropout applies it before its
    /// head.
    pub dropout: f32,
}

impl Classifier {
    /// A classifier with the architecture's own dropout.
    pub fn new(architecture: Architecture, classes: usize) -> Self {
        Self { architecture, classes, dropout: architecture.default_dropout() }
    }

    /// The logits `[n, classes]` of `images`, which are `[n, h, w, c]`.
    pub fn forward(&self, net: &Net, images: &Expr) -> Expr {
        let Spec { name, smallest_side: side, build, .. } = self.architecture.spec();
        let cause = match images.shape()[..] {
            [_, h, w, _] if h.min(w) >= side => {
                return build(net, images, self.classes, self.dropout);
            }
            [_, h, w, _] => format!(
                "images of {h}x{w} are too small; the smallest size that works is {side}x{side}"
            ),
            ref other => format!("needs images [n, h, w, c], not the shape {other:?}"),
        };
        net.graph().fail(name, cause)
    }

    /// The parameters and buffers for images with `channels` channels and this height and width.
    pub fn parameters(
        &self,
        channels: usize,
        [height, width]: [usize; 2],
    ) -> Result<Vec<Parameter>, GraphError> {
        let graph = Graph::new();
        let images = graph.input("images", [1, height, width, channels]);
        let (_, parameters) = Net::build(&graph, Mode::Inference, |net| self.forward(net, &images));
        graph.finish().map(|_| parameters)
    }
}

/// A square max pool, filed under the layer `name`.
fn max_pool(net: &Net, name: &str, x: &Expr, [kernel, stride, padding]: [usize; 3]) -> Expr {
    net.layer(name, |_| x.max_pool2d([kernel; 2], [stride; 2], [padding; 2]))
}

/// Averages images down to `side` by `side` pixels, and flattens them.
fn pooled_features(net: &Net, x: &Expr, side: usize) -> Expr {
    net.layer("avgpool", |_| x.adaptive_avg_pool2d([side; 2]).flatten())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_smallest_sizes_are_the_smallest_that_work() {
        for architecture in Architecture::ALL {
            let Spec { smallest_side: side, build, .. } = architecture.spec();
            let works = |h: usize, w: usize| {
                let graph = Graph::new();
                let x = graph.input("x", [2, h, w, 3]);
                Net::build(&graph, Mode::Training, |net| build(net, &x, 2, 0.0));
                graph.finish().is_ok()
            };
            assert!(works(side, side), "{architecture}");
            assert!(!works(side - 1, side) && !works(side, side - 1), "{architecture}");
        }
    }
}
