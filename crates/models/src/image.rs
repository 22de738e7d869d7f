//! What the families of image classifiers have in common.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use shardwise_graph::{Expr, Graph, GraphError};
use shardwise_nn::{Mode, Net, Parameter};

use crate::Architecture;

/// One size of a family. A family's file starts from [`Spec::new`], and sets what differs.
pub(crate) struct Spec {
    pub name: &'static str,
    /// From images `[n, h, w, c]` to logits, given the classes and the dropout probability.
    pub build: fn(&Net, &Expr, usize, f32) -> Expr,
    /// The last layer.
    pub head: &'static str,
    /// The height and width that it was designed for, and the least that work.
    pub default_side: usize,
    pub smallest_side: usize,
    pub dropout: f32,
    /// Present if timm's model of this name has the same layers and tensors. It gives the
    /// arguments of timm's constructor that change them, each with the one value that is supported.
    pub timm_arguments: Option<fn() -> Value>,
    pub recipe: ImageRecipe,
}

impl Spec {
    /// What the sizes of a family of timm start from. `sizes!` gives each its name and its layers.
    pub const fn of_timm(
        head: &'static str,
        arguments: fn() -> Value,
        recipe: ImageRecipe,
    ) -> Self {
        let unsized_model = |net: &Net, _: &Expr, _, _| net.graph().fail("model", "it has no size");
        Self { head, timm_arguments: Some(arguments), recipe, ..Self::new("", unsized_model) }
    }

    /// A model for ImageNet, with batch norm and without dropout.
    pub const fn new(name: &'static str, build: fn(&Net, &Expr, usize, f32) -> Expr) -> Self {
        Self {
            name,
            build,
            head: "fc",
            default_side: 224,
            smallest_side: 1,
            dropout: 0.0,
            timm_arguments: None,
            recipe: ImageRecipe::WITH_BATCH_NORM,
        }
    }
}

/// What training an architecture needs to know of it, for the settings that the user leaves open.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub struct ImageRecipe {
    /// For fresh weights.
    pub rates: LearningRates,
    /// For trained weights. With batch norm there are none, as the weights' scale decides.
    pub fine_tuning_rates: Option<LearningRates>,
    /// The side that photos are brought to, where their own size does not decide.
    pub photo_side: Option<usize>,
    /// Whether grey images become RGB, so that the weights load in the family's own library.
    pub wants_rgb: bool,
    /// Whether the head sees unpooled pixels, and so fits only one size of image.
    pub head_depends_on_size: bool,
    /// Whether it learns a position for each patch, so that all its weights fit only one size of image.
    pub has_fixed_size: bool,
    /// Those of the data set that it was designed for.
    pub classes: usize,
}

impl ImageRecipe {
    pub(crate) const WITH_BATCH_NORM: Self = Self {
        rates: LearningRates { sgd: 3e-2, adam: 1e-3 },
        fine_tuning_rates: None,
        photo_side: None,
        wants_rgb: true,
        head_depends_on_size: false,
        has_fixed_size: false,
        classes: 1000,
    };

    /// Without batch norm, larger steps kill every ReLU.
    pub(crate) const WITHOUT_BATCH_NORM: Self = Self {
        rates: LearningRates { sgd: 1e-2, adam: 1e-4 },
        fine_tuning_rates: Some(LearningRates { sgd: 1e-3, adam: 3e-5 }),
        ..Self::WITH_BATCH_NORM
    };

    /// Such models are published after long training, and forget it under larger steps.
    pub(crate) const WITH_LAYER_NORM: Self = Self {
        rates: LearningRates { sgd: 1e-2, adam: 5e-4 },
        fine_tuning_rates: Some(LearningRates { sgd: 1e-3, adam: 1e-4 }),
        ..Self::WITH_BATCH_NORM
    };
}

/// The peak learning rate for SGD, and that for Adam and AdamW.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub struct LearningRates {
    pub sgd: f64,
    pub adam: f64,
}

impl Architecture {
    /// Its name on the command line, and in timm or torchvision.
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

    #[doc(hidden)]
    pub fn recipe(self) -> &'static ImageRecipe {
        &self.spec().recipe
    }
}

impl fmt::Display for Architecture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A name that is no [`Architecture`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("there is no model `{name}`; the models are {}", names(Architecture::ALL.iter()))]
#[non_exhaustive]
pub struct UnknownArchitecture {
    /// The name that was asked for.
    pub name: String,
}

pub(crate) fn names<'a>(architectures: impl Iterator<Item = &'a Architecture>) -> String {
    architectures.map(|architecture| architecture.name()).collect::<Vec<_>>().join(", ")
}

impl FromStr for Architecture {
    type Err = UnknownArchitecture;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let found = Self::ALL.iter().find(|architecture| architecture.name() == name);
        found.copied().ok_or_else(|| UnknownArchitecture { name: name.into() })
    }
}

impl TryFrom<String> for Architecture {
    type Error = UnknownArchitecture;

    fn try_from(name: String) -> Result<Self, Self::Error> {
        name.parse()
    }
}

impl From<Architecture> for &str {
    fn from(architecture: Architecture) -> Self {
        architecture.name()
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
        let &Spec { name, smallest_side: side, build, .. } = self.architecture.spec();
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
pub(crate) fn max_pool(
    net: &Net,
    name: &str,
    x: &Expr,
    [kernel, stride, padding]: [usize; 3],
) -> Expr {
    net.layer(name, |_| x.max_pool2d([kernel; 2], [stride; 2], [padding; 2]))
}

/// Averages images down to `side` by `side` pixels, and flattens them.
pub(crate) fn pooled_features(net: &Net, x: &Expr, side: usize) -> Expr {
    net.layer("avgpool", |_| x.adaptive_avg_pool2d([side; 2]).flatten())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_smallest_sizes_are_the_smallest_that_work() {
        for architecture in Architecture::ALL {
            let &Spec { smallest_side: side, build, .. } = architecture.spec();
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
