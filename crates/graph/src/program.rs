use std::fmt;
use std::sync::Arc;

use crate::TensorType;
use crate::axes::Axes;
use crate::ops::{Op, Role, Source};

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
    /// It reads a gradient that is only asked for so far, and will take that gradient's origin.
    Pending,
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

/// Indices that a program computes, and that must lie in `0..limit`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct IndexCheck {
    /// The call that uses them.
    pub user: &'static str,
    /// The layer that it is in, or empty outside any.
    pub layer: Arc<str>,
    /// The number of valid indices.
    pub limit: usize,
}

impl IndexCheck {
    /// The output with a pair of numbers for each check: the index that is furthest out of range, and
    /// whether it is out of range at all.
    pub const OUTPUT: &str = "<index checks>";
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
    /// What the output [`IndexCheck::OUTPUT`] reports on.
    pub index_checks: Vec<IndexCheck>,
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

    /// The name of `value`, if it is a state.
    pub fn state_name(&self, value: ValueId) -> Option<&str> {
        match &self.producer(value).op {
            Op::Source(Source::State { name, .. }) => Some(name),
            _ => None,
        }
    }

    /// Whether `value` is a state.
    pub fn is_state(&self, value: ValueId) -> bool {
        self.state_name(value).is_some()
    }

    /// The name and the type of each state.
    pub fn states(&self) -> impl Iterator<Item = (&str, &TensorType)> {
        self.nodes.iter().filter_map(|node| match &node.op {
            Op::Source(Source::State { name, ty }) => Some((&name[..], ty)),
            _ => None,
        })
    }

    /// The values that outlive a run: outputs, and the next values of states.
    pub fn results(&self) -> impl Iterator<Item = ValueId> + '_ {
        let outputs = self.outputs.iter().map(|(_, value)| *value);
        outputs.chain(self.assignments.iter().map(|(_, next)| *next))
    }

    /// Whether it still has to be differentiated.
    pub fn has_gradient_requests(&self) -> bool {
        self.nodes.iter().any(|node| matches!(node.op, Op::Gradient(_)))
    }

    /// The value of `value`, if it is a constant with one element.
    pub fn number(&self, value: ValueId) -> Option<f64> {
        if let Op::Source(source) = &self.producer(value).op { source.number() } else { None }
    }

    /// The types of the operands of `node`.
    pub fn operand_types(&self, node: &Node) -> Vec<&TensorType> {
        node.inputs.iter().map(|&input| self.ty(input)).collect()
    }

    /// What kind of work `node` is.
    pub fn role(&self, node: &Node) -> Role {
        node.op.rules().role(&self.operand_types(node), self.ty(node.outputs[0]))
    }

    /// How `node` divides, if it does.
    pub fn axes(&self, node: &Node) -> Option<Axes> {
        node.op.rules().axes(&self.operand_types(node), self.ty(node.outputs[0]))
    }

    /// Multiplications and additions in `node`, counted for the direct algorithm. Only
    /// convolutions and matrix products count, those in attention and output layers included.
    pub fn flops(&self, node: &Node) -> u64 {
        node.op.rules().flops(&self.operand_types(node), self.ty(node.outputs[0]))
    }
}

impl Node {
    /// Whether differentiation made it, or it applies a gradient.
    pub fn is_backward(&self) -> bool {
        self.origin.mirror.is_some()
    }
}

impl fmt::Display for ValueId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "%{}", self.0)
    }
}

/// A line for each node, such as `%2: f32[4, 8] = add %0 %1  # fc`, and then the results.
impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for node in &self.nodes {
            let results: Vec<_> =
                node.outputs.iter().map(|&id| format!("{id}: {}", self.ty(id))).collect();
            write!(f, "{} = {}", results.join(", "), node.op.name())?;
            node.inputs.iter().try_for_each(|input| write!(f, " {input}"))?;
            match (&node.op, self.number(node.outputs[0])) {
                (_, Some(number)) => write!(f, " {number}")?,
                (Op::Source(Source::Input { name, .. } | Source::State { name, .. }), _) => {
                    write!(f, " {name:?}")?;
                }
                _ => {}
            }
            let direction = if node.is_backward() { " backward" } else { "" };
            match &*node.origin.layer {
                "" => writeln!(f)?,
                layer => writeln!(f, "  # {layer}{direction}")?,
            }
        }
        self.outputs.iter().try_for_each(|(name, id)| writeln!(f, "output {name:?} = {id}"))?;
        self.assignments.iter().try_for_each(|(state, next)| writeln!(f, "assign {state} = {next}"))
    }
}
