//! Models for the rows of a table: a linear one, a multi-layer perceptron, and an ensemble of such.

use serde::{Deserialize, Serialize};
use shardwise_graph::Expr;
use shardwise_nn::{Init, Linear, Net};

const HIDDEN_WIDTH: usize = 128;

/// A model for rows of numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Tabular {
    /// One linear layer, which starts at zero.
    Linear,
    /// Two hidden layers of 128 ReLUs before that layer, which all start as PyTorch's do.
    Mlp,
    /// Perceptrons that share their hidden layers, from Gorishniy and others, "TabM: Advancing Tabular Deep
    /// Learning with Parameter-Efficient Ensembling". Each scales the inputs in its own way, and has its own head.
    TabM(Ensemble),
}

/// The sizes of [`Tabular::TabM`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Ensemble {
    /// The perceptrons.
    pub members: usize,
    /// The ReLUs of a hidden layer.
    pub width: usize,
    /// The hidden layers.
    pub depth: usize,
    /// The scales of the inputs are stored divided by this, so Adam moves them so many times faster. With enough
    /// rows, that lets a member turn down the inputs that tell it nothing before it has memorised them.
    pub pace: u16,
}

impl Ensemble {
    /// The sizes for a small table.
    pub const SMALL: Self = Self { members: 16, width: 128, depth: 2, pace: 2 };

    fn forward(self, net: &Net, rows: &Expr, outputs: usize, dropout: f32) -> Expr {
        let (Self { members, width, depth, pace }, inputs) = (self, rows.shape()[1]);
        // Random signs set the members apart from the first step on. With one axis, the scales have no weight decay.
        let mut x = net.layer("adapter", |net| {
            let start = Init::Normal { mean: 0.0, std: f32::from(pace).recip() };
            let scales = net.parameter("weight", [members * inputs], start) * f32::from(pace);
            rows.unsqueeze(1) * scales.reshape([members, inputs])
        });
        for layer in 1..=depth {
            x = net.dropout(&net.linear(format!("fc{layer}"), &x, width).relu(), dropout);
        }
        net.layer(Tabular::HEAD, |net| {
            let bound = (width as f32).sqrt().recip();
            let weight = net.parameter(
                "weight",
                [members, width, outputs],
                Init::Uniform { low: -bound, high: bound },
            );
            let bias = net.parameter("bias", [members * outputs], Init::ZEROS);
            x.swap_axes(0, 1).matmul(&weight).swap_axes(0, 1) + bias.reshape([members, outputs])
        })
    }
}

impl Tabular {
    /// Every such model.
    pub const ALL: &[Self] = &[Self::Linear, Self::Mlp, Self::TabM(Ensemble::SMALL)];
    /// The name of the last layer.
    #[doc(hidden)]
    pub const HEAD: &str = "fc";

    /// Its name on the command line.
    pub fn name(self) -> &'static str {
        match self {
            Self::Linear => "linear",
            Self::Mlp => "mlp",
            Self::TabM(_) => "tabm",
        }
    }

    /// The `[n, outputs]` values or logits of `rows`, which are `[n, inputs]`. An ensemble gives
    /// `[n, members, outputs]`. Dropout comes after each hidden layer, or before the only layer.
    pub fn forward(self, net: &Net, rows: &Expr, outputs: usize, dropout: f32) -> Expr {
        match self {
            // Its loss is convex, and an input that is always zero keeps a weight of zero.
            Self::Linear => {
                let layer = Linear::new(outputs).init(Init::ZEROS).bias(Init::ZEROS);
                net.linear(Self::HEAD, &net.dropout(rows, dropout), layer)
            }
            Self::TabM(ensemble) => ensemble.forward(net, rows, outputs, dropout),
            Self::Mlp => {
                let hidden = ["fc1", "fc2"].iter().fold(rows.clone(), |x, name| {
                    net.dropout(&net.linear(name, &x, HIDDEN_WIDTH).relu(), dropout)
                });
                net.linear(Self::HEAD, &hidden, outputs)
            }
        }
    }
}
