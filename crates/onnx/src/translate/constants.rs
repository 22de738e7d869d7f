//! Constants, of which some depend on the batch size or the length: positions, and counts.

use shardwise_graph::ops::{Op, Source};
use shardwise_graph::{DType, Node};

use super::Translator;
use crate::{ElementType, Error, Result, Tensor};

fn bits(node: &Node) -> &[u32] {
    if let Op::Source(Source::Constant { bits, .. }) = &node.op { bits } else { &[] }
}

fn integer(bits: u32) -> i64 {
    (bits as i32).into()
}

impl Translator<'_> {
    pub(super) fn constant(&self, node: &Node) -> Result<Tensor> {
        let (value, own) = (node.outputs[0], bits(node));
        let (ty, shape) = (self.program.ty(value), self.shape(value));
        let is_real = ty.dtype != DType::I32;
        let all = || self.forward.programs().map(|it| bits(it.producer(value)));
        let fixed = |shape: &[usize], bits: &[u32]| match is_real {
            true => self
                .onnx
                .constant(shape, &Vec::from_iter(bits.iter().map(|&it| f32::from_bits(it)))),
            false => self.onnx.constant(shape, &Vec::from_iter(bits.iter().map(|&it| integer(it)))),
        };
        if all().all(|it| it == own) {
            return Ok(fixed(&ty.shape, own));
        }
        // What is left is one number again and again, or integers in even steps.
        let step = own.get(1).map_or(0, |&second| integer(second) - integer(own[0]));
        let is_even =
            |bits: &[u32]| bits.windows(2).all(|it| integer(it[1]) - integer(it[0]) == step);
        if !all().all(is_even) || (step != 0 && (is_real || shape.len() != 1)) {
            return Err(Error::not_free(node));
        }
        let first = |node: &Node| match f32::from_bits(bits(node)[0]) {
            real if is_real => (real.fract() == 0.0).then_some(real as i64),
            _ => Some(integer(bits(node)[0])),
        };
        if step != 0 {
            let end = self.solve(node, |_, it| Some(first(it)? + bits(it).len() as i64 * step))?;
            return self.range(self.solve(node, |_, it| first(it))?, end, step);
        }
        let element = if all().all(|it| it[0] == own[0]) {
            fixed(&[], &own[..1])
        } else {
            let count = self.scalar_size(self.solve(node, |_, it| first(it))?)?;
            if is_real { self.onnx.cast(count, ElementType::F32) } else { count }
        };
        Ok(match shape {
            [] => element,
            _ => self.onnx.node("Expand", &[element, self.sizes(shape)?]),
        })
    }
}
