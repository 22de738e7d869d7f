use std::sync::Arc;

use super::{Inferred, Op, Rules};
use crate::{Expr, TensorType};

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
        /// Its shape.
        shape: Vec<usize>,
    },
    /// Fixed in the program.
    Constant {
        /// Its shape.
        shape: Vec<usize>,
        /// Its values in row-major order.
        values: Arc<[f32]>,
    },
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
        Ok(vec![match self {
            Self::Input { ty, .. } => ty.clone(),
            Self::Constant { shape, values } if !fills(shape, values.len()) => {
                return Err(format!("{} values do not fill the shape {shape:?}", values.len()));
            }
            Self::State { shape, .. } | Self::Constant { shape, .. } => TensorType::f32(&shape[..]),
        }])
    }
}

/// Whether `shape` has exactly `elements` elements, however large its sizes are.
pub(super) fn fills(shape: &[usize], elements: usize) -> bool {
    shape.iter().try_fold(1usize, |product, &size| product.checked_mul(size)) == Some(elements)
}

impl Expr {
    /// Has each run check that the input behind these labels stays in `0..limit`.
    pub(crate) fn limit_to_classes(&self, limit: usize) {
        let Some(mut id) = self.id else { return };
        let program = &mut self.graph.0.borrow_mut().program;
        while let Op::Reshape(_) = program.producer(id).op {
            id = program.producer(id).inputs[0];
        }
        let node = program.values[id.0].node;
        if let Op::Source(Source::Input { classes, .. }) = &mut program.nodes[node].op {
            *classes = Some(classes.map_or(limit, |known| known.min(limit)));
        }
    }
}
