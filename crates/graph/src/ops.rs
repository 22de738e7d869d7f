//! The two levels of ops, and what each op must state about itself.
//!
//! The *primitives* are a small closed set that can say any computation, and every device runs all
//! of them. A [`Composite`], such as attention, is defined by its decomposition into simpler ops. A
//! device may have a kernel for it, but that is only ever an optimisation.

use std::any::Any;
use std::fmt::Debug;
use std::sync::Arc;

pub use crate::autodiff::{Backward, Gradient, Gradients};
use crate::axes::{Axes, Part};
pub use crate::composites::*;
pub use crate::primitives::*;
pub use crate::role::{Contraction, Linearity, Role};
use crate::{DType, Expr, TensorType};

/// The types of an op's results, or what is wrong with its operands.
pub type Inferred = Result<Vec<TensorType>, String>;

/// What the passes and the planner know of an op. A new op is planned by what it states here.
pub trait Rules {
    /// Its name in errors and profiles.
    fn name(&self) -> &'static str;

    /// Checks the operands' types, and gives those of the results.
    fn infer(&self, inputs: &[&TensorType]) -> Inferred;

    /// The gradient of the loss for each operand, from those for the results.
    fn gradient(&self, node: &Backward) -> Gradients;

    /// How it takes part in mixed precision.
    fn rounding(&self) -> Rounding;

    /// What kind of work it is, given its first result.
    fn role(&self, inputs: &[&TensorType], result: &TensorType) -> Role;

    /// The multiplications and additions of its contractions, by the direct algorithm.
    fn flops(&self, inputs: &[&TensorType], result: &TensorType) -> u64;

    /// How it divides, given its first result. Without axes, every worker computes all of it.
    fn axes(&self, inputs: &[&TensorType], result: &TensorType) -> Option<Axes>;

    /// The op that computes `part`, unless that is this one. This op may be a part itself.
    fn for_part(&self, _part: Part) -> Option<Op> {
        None
    }

    /// Whether a gradient can reach this operand, if that is real.
    fn passes_gradient(&self, _input: usize) -> bool {
        true
    }

    /// Whether a result of its type may be written over this operand.
    fn may_overwrite(&self, _input: usize) -> bool {
        false
    }
}

/// How an op takes part in mixed precision. Only its first result is ever stored in 16 bits, and only
/// as many of its first operands as the number says. The others stay f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rounding {
    /// A contraction: it rounds these operands to 16 bits anyway, so its result has no more digits.
    Product(usize),
    /// The same, but with results that must stay f32, such as a loss.
    WideProduct(usize),
    /// The result is no more exact than the least exact of these operands, as in a multiplication.
    Narrowest(usize),
    /// The result keeps the digits of the most exact of these operands, as a residual sum must.
    Widest(usize),
    /// The result is the operand's own memory, seen in another way.
    View,
    /// The result is f32, whatever these operands are.
    Wide(usize),
}

impl Rounding {
    /// Stands for all operands, however many there are.
    pub const ALL: usize = usize::MAX;

    /// Whether the op bears a rounding error of 16 bits in the operand with this index.
    pub fn tolerates(self, input: usize) -> bool {
        use Rounding::*;
        match self {
            Product(count) | WideProduct(count) | Narrowest(count) | Widest(count)
            | Wide(count) => input < count,
            View => true,
        }
    }
}

/// An op that is defined by simpler ones.
pub trait Composite: Rules + Comparable + Debug + Send + Sync {
    /// Records the ops that it stands for, and returns its results. This is its meaning, its
    /// fallback where it has no kernel, and its reference in tests.
    fn decompose(&self, inputs: &[Expr]) -> Vec<Expr>;

    /// Whether it has a gradient rule and axes of its own. If not, it is decomposed before it is
    /// differentiated and split, and exists only so that passes can recognise it.
    fn stays_whole(&self) -> bool;

    /// Axes along which only its parts can be cut. It is decomposed where a strategy names one.
    fn axes_of_parts(&self) -> &'static [char] {
        &[]
    }

    /// A cheaper op for when nothing reads any result but the first.
    fn for_first_result(&self) -> Option<Op> {
        None
    }
}

/// Equality between composites whose types are not known.
pub trait Comparable: Any {
    /// Whether `other` has this type and this value.
    fn equals(&self, other: &dyn Any) -> bool;
}

impl<T: Any + PartialEq> Comparable for T {
    fn equals(&self, other: &dyn Any) -> bool {
        other.downcast_ref() == Some(self)
    }
}

impl PartialEq for dyn Composite {
    fn eq(&self, other: &Self) -> bool {
        self.equals(other)
    }
}

macro_rules! ops {
    ($($name:ident),*) => {
        /// Any op.
        #[derive(Clone, Debug)]
        pub enum Op {
            $(#[doc = concat!("See [`", stringify!($name), "`].")] $name($name),)*
            /// See [`Composite`].
            Composite(Arc<dyn Composite>),
        }

        impl Op {
            /// What the op states about itself.
            pub fn rules(&self) -> &dyn Rules {
                match self {
                    $(Self::$name(op) => op,)*
                    Self::Composite(op) => &**op,
                }
            }
        }

        impl PartialEq for Op {
            fn eq(&self, other: &Self) -> bool {
                match (self, other) {
                    $((Self::$name(a), Self::$name(b)) => a == b,)*
                    (Self::Composite(a), Self::Composite(b)) => **a == **b,
                    _ => false,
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

// The last four never reach a kernel: `Gradient`, `CheckIndex` and `Share` are requests that passes
// and splitting carry out, and the runtime moves a `Transfer`'s data.
ops!(
    Source, Function, Reduce, Scan, Reshape, Broadcast, Permute, Slice, Pad, Concat, Gather,
    ScatterAdd, MatMul, Uniform, Gradient, CheckIndex, Share, Transfer
);

impl<C: Composite> From<C> for Op {
    fn from(op: C) -> Self {
        Self::Composite(Arc::new(op))
    }
}

impl Op {
    /// The op's name in errors and profiles.
    pub fn name(&self) -> &'static str {
        self.rules().name()
    }

    /// The composite that this op is, if it is one.
    pub fn composite(&self) -> Option<&dyn Composite> {
        if let Self::Composite(op) = self { Some(&**op) } else { None }
    }

    /// The composite of type `C` that this op is, if it is one.
    pub fn get<C: Composite>(&self) -> Option<&C> {
        (self.composite()? as &dyn Any).downcast_ref()
    }

    /// Whether this op is a composite of type `C`.
    pub fn is<C: Composite>(&self) -> bool {
        self.get::<C>().is_some()
    }

    /// Whether each element of the result depends only on the operands' elements at its position,
    /// after broadcasting.
    pub fn is_elementwise(&self) -> bool {
        matches!(self, Self::Function(_) | Self::Broadcast(_))
    }

    /// The op that computes one tile of this one.
    pub fn for_part(&self, part: Part) -> Self {
        self.rules().for_part(part).unwrap_or_else(|| self.clone())
    }
}

/// The gradient rule of an op that has none.
pub(crate) fn no_gradient() -> Gradients {
    Err("gradients and updates cannot be differentiated again".into())
}

pub(crate) fn require_f32(inputs: &[&TensorType]) -> Result<(), String> {
    match inputs.iter().find(|ty| ty.dtype != DType::F32) {
        Some(ty) => Err(format!("needs real numbers, not {ty}")),
        None => Ok(()),
    }
}

pub(crate) fn image_axes(ty: &TensorType) -> Result<[usize; 4], String> {
    <[usize; 4]>::try_from(&ty.shape[..])
        .map_err(|_| format!("needs images [n, h, w, c], not the shape {:?}", ty.shape))
}
