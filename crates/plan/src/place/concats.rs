//! Which parts of a concat can be computed straight into their places.

use std::collections::HashMap;

use shardwise_graph::fused::Head;
use shardwise_graph::ops::{Concat, Op};
use shardwise_graph::{Program, TensorType, ValueId};

use crate::Step;

pub(crate) struct Concats<'a> {
    program: &'a Program,
    /// The operand of each reshape that is a step. The program would not tell: a formula may have taken a
    /// reshape in, and a repeated step has other operands than its node.
    reshaped: HashMap<ValueId, ValueId>,
}

impl<'a> Concats<'a> {
    pub fn new(program: &'a Program, steps: &[Step<ValueId>]) -> Self {
        let reshapes = steps.iter().filter(|it| matches!(it.work.head, Head::Op(Op::Reshape(_))));
        let reshaped = reshapes.map(|it| (it.work.outputs[0], it.work.inputs[0])).collect();
        Self { program, reshaped }
    }

    /// The value that can be written to the place of `part` in `whole`. In a concat by channel that is the part. In a
    /// stack, such as that of a recurrent layer's steps, it is the part before it got its first axis.
    pub fn written(&self, concat: &Concat, whole: ValueId, part: ValueId) -> Option<ValueId> {
        let (program, shape) = (self.program, &self.program.ty(part).shape);
        let written = match concat.axis {
            _ if is_by_channel(concat, program.ty(part)) => part,
            0 => *self.reshaped.get(&part).filter(|&&it| program.ty(it).shape == shape[1..])?,
            _ => return None,
        };
        let is_computed =
            !matches!(program.producer(written).op, Op::Source(_) | Op::Reshape(_) | Op::Slice(_));
        let is_like = |it: ValueId| program.ty(it).dtype == program.ty(whole).dtype;
        (is_computed && is_like(written) && is_like(part)).then_some(written)
    }
}

/// The elements from the place of `part` to that of the next, where rows are `pitch` apart.
pub(crate) fn extent(concat: &Concat, part: &TensorType, pitch: usize) -> usize {
    if is_by_channel(concat, part) { part.columns() } else { part.rows() * pitch }
}

fn is_by_channel(concat: &Concat, part: &TensorType) -> bool {
    concat.axis + 1 == part.shape.len()
}
