//! The composites. Each file holds one: its rules, its decomposition, the ops of its gradient, and
//! the methods of [`Expr`](crate::Expr) that record it.

mod attention;
mod batch_norm;
mod cached_attention;
mod conv;
mod cross_entropy;
mod group_norm;
mod interpolate;
mod layer_norm;
mod output_loss;
mod pool;
mod rotary;
mod softmax;
mod update;
mod window;

pub use attention::{
    Attention, AttentionDropout, AttentionGradient, AttentionOptions, AttentionSizes,
};
pub use batch_norm::{CenteredSums, Moments, Normalize};
pub use cached_attention::CachedAttention;
pub use conv::{Conv, ConvOptions, Pass};
pub use cross_entropy::{CrossEntropy, CrossEntropyOptions};
pub use group_norm::GroupNorm;
pub use interpolate::Interpolation;
pub use layer_norm::{LayerNorm, LayerNormGradient};
pub use output_loss::OutputLoss;
pub use pool::{Pool, PoolGradient, PoolKind, PoolOptions, Regions};
pub use rotary::Rotary;
pub use softmax::Softmax;
pub use update::{Update, UpdateInputs};
pub use window::{Pair, Window};
