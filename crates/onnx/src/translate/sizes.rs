//! Computes sizes from the shapes of the inputs, when the model runs.

use shardwise_graph::ops::{Op, Source};
use shardwise_graph::{Node, Program};

use super::Translator;
use crate::Attribute::Int;
use crate::size::Size;
use crate::{Error, Result, Tensor};

/// What `Reshape` takes for the operand's size along the same axis, and for whatever is left.
pub(super) const SAME: i64 = 0;
pub(super) const REST: i64 = -1;

impl Translator<'_> {
    /// What `measure` finds of `node` in each recording, as one size.
    pub(super) fn solve(
        &self,
        node: &Node,
        measure: impl Fn(&Program, &Node) -> Option<i64>,
    ) -> Result<Size> {
        let size = self.forward.solve(|it| measure(it, it.producer(node.outputs[0])));
        size.ok_or_else(|| Error::not_free(node))
    }

    /// `sizes` as a vector.
    pub(super) fn sizes(&self, sizes: &[Size]) -> Result<Tensor> {
        if let Some(fixed) = sizes.iter().map(|it| it.as_fixed()).collect::<Option<Vec<_>>>() {
            return Ok(self.onnx.vector(&fixed));
        }
        let parts = sizes.iter().map(|&it| self.size(it)).collect::<Result<Vec<_>>>()?;
        Ok(match parts[..] {
            [only] => only,
            _ => self.onnx.node_with("Concat", &parts, &[("axis", Int(0))]),
        })
    }

    /// `size` with no axes.
    pub(super) fn scalar_size(&self, size: Size) -> Result<Tensor> {
        Ok(match size.as_fixed() {
            Some(fixed) => self.onnx.scalar(fixed),
            None => self.onnx.node("Squeeze", &[self.size(size)?, self.onnx.integers(&[0])]),
        })
    }

    /// The integers from `start` up to `end`, at a distance of `step`.
    pub(super) fn range(&self, start: Size, end: Size, step: i64) -> Result<Tensor> {
        let limits = [self.scalar_size(start)?, self.scalar_size(end)?, self.onnx.scalar(step)];
        Ok(self.onnx.node("Range", &limits))
    }

    /// Gives `tensor`, whose shape is `from`, the shape `to`: by a constant, where one can say it.
    pub(super) fn reshape(&self, tensor: Tensor, from: &[Size], to: &[Size]) -> Result<Tensor> {
        let mut to = to.to_vec();
        for (size, _) in
            to.iter_mut().zip(from).filter(|(a, b)| **a == **b && b.as_fixed().is_none())
        {
            *size = Size::fixed(SAME);
        }
        if let Some(free) = to.iter_mut().find(|it| it.as_fixed().is_none()) {
            *free = Size::fixed(REST);
        }
        Ok(self.onnx.node("Reshape", &[tensor, self.sizes(&to)?]))
    }

    /// `size` as a vector with one element.
    fn size(&self, size: Size) -> Result<Tensor> {
        let onnx = self.onnx;
        let terms: [(i64, &[Size]); 4] = [
            (size.product, &[Size::BATCH, Size::LENGTH]),
            (size.batch, &[Size::BATCH]),
            (size.length, &[Size::LENGTH]),
            (size.constant, &[]),
        ];
        let mut sum = None;
        for (coefficient, free) in terms.into_iter().filter(|it| it.0 != 0) {
            let factors = free.iter().map(|&it| self.read_size(it)).collect::<Result<Vec<_>>>()?;
            let factors =
                factors.into_iter().chain((coefficient != 1).then(|| onnx.vector(&[coefficient])));
            let term = factors.reduce(|a, b| onnx.node("Mul", &[a, b]));
            let term = term.unwrap_or_else(|| onnx.integers(&[1]));
            sum = Some(sum.map_or(term, |sum| onnx.node("Add", &[sum, term])));
        }
        Ok(sum.unwrap_or_else(|| onnx.integers(&[0])))
    }

    /// Reads the batch size or the length off the first input that has such an axis.
    fn read_size(&self, free: Size) -> Result<Tensor> {
        let found = self.program.nodes.iter().find_map(|node| {
            let Op::Source(Source::Input { name, .. }) = &node.op else { return None };
            Some((name, self.shape(node.outputs[0]).iter().position(|&it| it == free)? as i64))
        });
        let (name, axis) =
            found.ok_or_else(|| Error::NotFree("a size that no input has".into()))?;
        let span = [("start", Int(axis)), ("end", Int(axis + 1))];
        Ok(self.onnx.node_with("Shape", &[self.input(name)?], &span))
    }

    pub(super) fn input(&self, name: &str) -> Result<Tensor> {
        let given = self.inputs.iter().find(|it| it.0 == name);
        given.map(|it| it.1).ok_or_else(|| Error::MissingInput(name.into()))
    }
}
