//! A linear model and a multi-layer perceptron, for the rows of a table.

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
}

impl Tabular {
    /// Every such model.
    pub const ALL: &[Self] = &[Self::Linear, Self::Mlp];
    /// The name of the last layer.
    #[doc(hidden)]
    pub const HEAD: &str = "fc";

    /// Its name on the command line.
    pub fn name(self) -> &'static str {
        match self {
            Self::Linear => "linear",
            Self::Mlp => "mlp",
        }
    }

    /// The `[n, outputs]` values or logits of `rows`, which are `[n, inputs]`. Dropout comes after
    /// each hidden layer, or before the only layer.
    pub fn forward(self, net: &Net, rows: &Expr, outputs: usize, dropout: f32) -> Expr {
        match self {
            // Its loss is convex, and an input that is always zero keeps a weight of zero.
            Self::Linear => {
                let layer = Linear::new(outputs).init(Init::ZEROS).bias(Init::ZEROS);
                net.linear(Self::HEAD, &net.dropout(rows, dropout), layer)
            }
            Self::Mlp => {
                let hidden = ["fc1", "fc2"].iter().fold(rows.clone(), |x, name| {
                    net.dropout(&net.linear(name, &x, HIDDEN_WIDTH).relu(), dropout)
                });
                net.linear(Self::HEAD, &hidden, outputs)
            }
        }
    }
}
