use std::fmt;

use crate::{DType, Graph, Node, ValueId};

/// A tensor that a [`Graph`] will compute. It has a shape but no values yet, and is cheap to
/// clone.
///
/// `+`, `-`, `*`, `/` and `%` work on expressions, references to them, `f32` and `i32`, and broadcast
/// as in NumPy. Integers give integers, which wrap around at 2³¹, except that `/` gives reals. A
/// boolean counts as 1 or 0, and `&`, `|` and `!` are its logic. `a % b` is `a − ⌊a / b⌋ · b`, and so has
/// the sign of `b`, as in Python.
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

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.id.map_or(DType::F32, |id| self.graph.0.borrow().program.ty(id).dtype)
    }

    /// Its place in the program, unless it follows a mistake.
    #[doc(hidden)]
    pub fn id(&self) -> Option<ValueId> {
        self.id
    }

    /// The size of `axis`. If there is no such axis, that is recorded as a mistake of `op`.
    pub(crate) fn size(&self, op: &str, axis: usize) -> Option<usize> {
        let shape = self.shape();
        if axis >= shape.len() {
            self.graph.fail(op, format!("the shape {shape:?} has no axis {axis}"));
        }
        shape.get(axis).copied()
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
