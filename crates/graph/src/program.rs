use std::sync::Arc;

use crate::TensorType;
use crate::axes::Axes;
use crate::ops::Op;

/// An index into [`Program::values`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ValueId(pub usize);

/// One tensor of a program, written by exactly one node.
#[derive(Clone, Debug)]
pub struct Value {
    /// Its shape and element type.
    pub ty: TensorType,
    /// The index of the node that produces it.
    pub node: usize,
}

/// The part of a model that a node belongs to.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Origin {
    /// The layer's name, or empty outside any.
    pub layer: Arc<str>,
    /// What the node does for the forward pass, if differentiation made it.
    pub mirror: Option<Mirror>,
}

/// The place of a node of the backward pass. It is split as the forward pass was there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mirror {
    /// It is part of the gradient of the node with this index.
    Rule(usize),
    /// It adds two gradients for this value.
    Sum(ValueId),
}

/// One application of an op.
#[derive(Clone, Debug)]
pub struct Node {
    /// What it computes.
    pub op: Op,
    /// Its operands, in the order that the op documents.
    pub inputs: Vec<ValueId>,
    /// Its results.
    pub outputs: Vec<ValueId>,
    /// Where it came from.
    pub origin: Origin,
}

/// A finished graph: pure nodes in dependency order, and what is done with their results.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Program {
    /// Every node comes after the producers of its inputs.
    pub nodes: Vec<Node>,
    /// All tensors.
    pub values: Vec<Value>,
    /// The results that a caller can read, by name.
    pub outputs: Vec<(String, ValueId)>,
    /// Pairs of a state and its next value. Every node sees the state as it was before the run.
    pub assignments: Vec<(ValueId, ValueId)>,
}

impl Program {
    /// The shape and element type of `value`.
    pub fn ty(&self, value: ValueId) -> &TensorType {
        &self.values[value.0].ty
    }

    /// The node that produces `value`.
    pub fn producer(&self, value: ValueId) -> &Node {
        &self.nodes[self.values[value.0].node]
    }

    /// The values that outlive a run: outputs, and the next values of states.
    pub fn results(&self) -> impl Iterator<Item = ValueId> + '_ {
        let outputs = self.outputs.iter().map(|(_, value)| *value);
        outputs.chain(self.assignments.iter().map(|(_, next)| *next))
    }

    /// How `node` divides, if it does.
    pub fn axes(&self, node: &Node) -> Option<Axes> {
        let inputs: Vec<_> = node.inputs.iter().map(|&input| self.ty(input)).collect();
        node.op.rules().axes(&inputs, self.ty(node.outputs[0]))
    }

    /// Multiplications and additions in `node`, counted for the direct algorithm. Only
    /// convolutions and matrix products count, those in attention and output layers included.
    pub fn flops(&self, node: &Node) -> u64 {
        let inputs: Vec<_> = node.inputs.iter().map(|&input| self.ty(input)).collect();
        node.op.rules().flops(&inputs, self.ty(node.outputs[0]))
    }
}
