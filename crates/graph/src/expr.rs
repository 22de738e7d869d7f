use std::fmt;

use crate::{DType, Graph, Node, ValueId};

/// A tensor that a [`Graph`] will compute. It has a shape but no values yet, and is cheap to
/// clone.
///
/// `+`, `-`, `*` and `/` work on expressions, references to them and `f32`, and broadcast as in
/// NumPy.
#[derive(Clone)]
pub struct Expr {
    pub(crate) graph: Graph,
    /// `None` after a mistake, which the graph remembers.
    pub(crate) id: Option<ValueId>,
}

impl Expr {
    /// The graph that this expression belongs to.
    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// The sizes of the axes. Empty for a scalar, and after a mistake.
    pub fn shape(&self) -> Vec<usize> {
        self.id.map_or_else(Vec::new, |id| self.graph.0.borrow().program.ty(id).shape.clone())
    }

    /// The size of the last axis: the channels of an image, or the features of a row.
    pub fn channels(&self) -> usize {
        self.shape().last().copied().unwrap_or(1)
    }

    /// The number of elements.
    pub fn elements(&self) -> usize {
        self.shape().iter().product()
    }

    pub(crate) fn is_real(&self) -> bool {
        self.id.is_none_or(|id| self.graph.0.borrow().program.ty(id).dtype == DType::F32)
    }

    /// Notes that an op reads this expression's operands in its place.
    pub(crate) fn bypass(&self) {
        self.graph.0.borrow_mut().bypassed.extend(self.id);
    }

    pub(crate) fn producer(&self) -> Option<Node> {
        self.id.map(|id| self.graph.0.borrow().program.producer(id).clone())
    }
}

impl fmt::Debug for Expr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.producer() {
            Some(node) => write!(f, "{}{:?}", node.op.name(), self.shape()),
            None => f.write_str("<mistake>"),
        }
    }
}
