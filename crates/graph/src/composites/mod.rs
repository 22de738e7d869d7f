//! The composites. Each file holds one: its rules, its decomposition, the ops of its gradient, and
//! the methods of [`Expr`](crate::Expr) that record it.

mod attention;
mod batch_norm;
mod conv;
mod interpolate;
mod layer_norm;
mod output_loss;
mod pool;
mod update;
mod window;

pub use attention::{Attention, AttentionGradient, CachedAttention};
pub use batch_norm::{CenteredSums, Moments, Normalize};
pub use conv::{Conv, ConvOptions, Pass};
pub use interpolate::Interpolation;
pub use layer_norm::{LayerNorm, LayerNormGradient};
pub use output_loss::OutputLoss;
pub use pool::{Pool, PoolGradient, PoolKind, PoolOptions, Regions};
pub use update::{Update, UpdateInputs};
pub use window::{Pair, Window};
