//! The ops. Each file holds a family: its shape rules, its gradients, its axes, and the methods
//! of [`Expr`](crate::Expr) that record it.

mod attention;
mod conv;
mod elementwise;
mod layer_norm;
mod lookup;
mod matmul;
mod movement;
mod norm;
mod output_loss;
mod pool;
mod random;
mod reduce;
mod source;
mod transfer;
mod update;

pub use attention::{Attention, AttentionGradient, CachedAttention};
pub use conv::{Conv, Pass, Window};
pub use elementwise::{Binary, Unary};
pub use layer_norm::{LayerNorm, LayerNormGradient};
pub use lookup::{Lookup, LookupGradient};
pub use matmul::MatMul;
pub use movement::{Broadcast, Concat, Permute, Reshape, Slice};
pub use norm::{CenteredSums, Moments, Normalize};
pub use output_loss::OutputLoss;
pub use pool::{Pool, PoolGradient, PoolKind, Regions};
pub use random::Uniform;
pub use reduce::{Reduce, ReduceKind};
pub use source::Source;
pub use transfer::{Piece, Route, Share, Transfer};
pub use update::{Update, UpdateInputs};

use crate::autodiff::{Backward, Gradients};
use crate::axes::{Axes, Part};
use crate::{DType, TensorType};

/// The types of an op's results, or what is wrong with its operands.
pub(crate) type Inferred = Result<Vec<TensorType>, String>;

/// What the graph needs to know of an op.
pub(crate) trait Rules {
    fn name(&self) -> &'static str;

    fn infer(&self, inputs: &[&TensorType]) -> Inferred;

    fn gradient(&self, _: &Backward) -> Gradients {
        Err("it has no gradient: gradients and updates cannot be differentiated again".into())
    }

    fn flops(&self, _inputs: &[&TensorType], _output: &TensorType) -> u64 {
        0
    }

    /// How it divides, given its first result. Without axes, every worker computes all of it.
    fn axes(&self, _inputs: &[&TensorType], _result: &TensorType) -> Option<Axes> {
        None
    }

    /// The op that computes `part`, unless that is this one.
    fn for_part(&self, _part: Part) -> Option<Op> {
        None
    }
}

macro_rules! ops {
    ($($name:ident),*) => {
        /// Any op.
        #[derive(Clone, Debug, PartialEq)]
        pub enum Op {
            $(#[doc = concat!("See [`", stringify!($name), "`].")] $name($name),)*
        }

        impl Op {
            pub(crate) fn rules(&self) -> &dyn Rules {
                match self {
                    $(Self::$name(op) => op,)*
                }
            }
        }

        $(impl From<$name> for Op {
            fn from(op: $name) -> Self {
                Self::$name(op)
            }
        })*
    };
}

ops!(
    Source,
    Unary,
    Binary,
    Reduce,
    Reshape,
    Broadcast,
    Permute,
    Slice,
    Concat,
    MatMul,
    Conv,
    Pool,
    PoolGradient,
    Moments,
    Normalize,
    CenteredSums,
    Lookup,
    LookupGradient,
    LayerNorm,
    LayerNormGradient,
    Attention,
    AttentionGradient,
    CachedAttention,
    OutputLoss,
    Uniform,
    Update,
    Share,
    Transfer
);

impl Op {
    /// The op's name in errors and profiles.
    pub fn name(&self) -> &'static str {
        self.rules().name()
    }

    /// The op that computes one tile of this one.
    pub fn for_part(&self, part: Part) -> Self {
        self.rules().for_part(part).unwrap_or_else(|| self.clone())
    }
}

fn require_real(inputs: &[&TensorType]) -> Result<(), String> {
    match inputs.iter().find(|ty| ty.dtype != DType::F32) {
        Some(ty) => Err(format!("needs real numbers, not {ty}")),
        None => Ok(()),
    }
}

fn image_axes(ty: &TensorType) -> Result<[usize; 4], String> {
    <[usize; 4]>::try_from(&ty.shape[..])
        .map_err(|_| format!("needs images [n, h, w, c], not the shape {:?}", ty.shape))
}
