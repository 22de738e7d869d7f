use std::sync::Arc;

use crate::axes::Axes;
use crate::ops::{Backward, Gradients, Inferred, Role, Rounding, Rules};
use crate::{DType, TensorType};

/// A tensor that comes from outside the graph.
#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    /// Given to each run.
    Input {
        /// The name that the caller gives it under.
        name: String,
        /// Its shape and element type.
        ty: TensorType,
        /// For labels, the bound that each must stay below.
        classes: Option<usize>,
    },
    /// Kept by the engine between runs.
    State {
        /// Its name in the engine.
        name: String,
        /// Its shape and element type.
        ty: TensorType,
    },
    /// Fixed in the program.
    Constant {
        /// Its shape, and f32 or i32.
        ty: TensorType,
        /// The bits of its elements, in row-major order.
        bits: Arc<[u32]>,
    },
}

impl Source {
    /// The value of a constant with one element. An f64 holds either kind exactly.
    pub fn number(&self) -> Option<f64> {
        let Self::Constant { ty, bits } = self else { return None };
        let &[bits] = &bits[..] else { return None };
        Some(if ty.dtype == DType::I32 {
            (bits as i32).into()
        } else {
            f32::from_bits(bits).into()
        })
    }
}

impl Rules for Source {
    fn name(&self) -> &'static str {
        match self {
            Self::Input { .. } => "input",
            Self::State { .. } => "state",
            Self::Constant { .. } => "constant",
        }
    }

    fn infer(&self, _: &[&TensorType]) -> Inferred {
        match self {
            Self::Constant { ty, bits } if !fills(&ty.shape, bits.len()) => {
                Err(format!("{} values do not fill the shape {:?}", bits.len(), ty.shape))
            }
            Self::Input { ty, .. } | Self::State { ty, .. } | Self::Constant { ty, .. } => {
                Ok(vec![ty.clone()])
            }
        }
    }

    fn gradient(&self, _: &Backward) -> Gradients {
        Ok(Vec::new())
    }

    fn rounding(&self) -> Rounding {
        Rounding::Wide(0)
    }

    fn role(&self, _: &[&TensorType], _: &TensorType) -> Role {
        Role::Plain
    }

    fn flops(&self, _: &[&TensorType], _: &TensorType) -> u64 {
        0
    }

    fn axes(&self, _: &[&TensorType], _: &TensorType) -> Option<Axes> {
        None
    }
}

/// Whether `shape` has exactly `elements` elements, however large its sizes are.
pub(super) fn fills(shape: &[usize], elements: usize) -> bool {
    shape.iter().try_fold(1usize, |product, &size| product.checked_mul(size)) == Some(elements)
}
