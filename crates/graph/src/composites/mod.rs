//! The composites. Each file holds one: its rules, its decomposition, the ops of its gradient, and
//! the methods of [`Expr`](crate::Expr) that record it.

mod attention;
mod batch_norm;
mod conv;
mod layer_norm;
mod output_loss;
mod pool;
mod update;

pub use attention::{Attention, AttentionGradient, CachedAttention};
pub use batch_norm::{CenteredSums, Moments, Normalize};
pub use conv::{Conv, Pass, Window};
pub use layer_norm::{LayerNorm, LayerNormGradient};
pub use output_loss::OutputLoss;
pub use pool::{Pool, PoolGradient, PoolKind, Regions};
pub use update::{Update, UpdateInputs};
