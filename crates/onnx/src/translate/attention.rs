//! Attention as two products round a `Softmax`. ONNX's own operator needs a newer runtime.

use shardwise_graph::Node;
use shardwise_graph::ops::Attention;

use super::Translator;
use super::sizes::SAME;
use crate::size::Size;
use crate::{Error, Result, Tensor};

/// From `[n, t, heads, width]` to `[n, heads, t, width]`, and back.
const BY_HEAD: [usize; 4] = [0, 2, 1, 3];

impl Translator<'_> {
    pub(super) fn attention(&self, op: Attention, node: &Node) -> Result<Tensor> {
        let (onnx, Attention { heads, key_heads, .. }) = (self.onnx, op);
        let sizes =
            op.sizes(&self.program.operand_types(node)).map_err(|_| Error::no_rule(node))?;
        let (width, value_width) = (sizes.width, sizes.value_width);
        let [queries, keys, values] = [0, 1, 2].map(|part| {
            if !op.packed {
                return self.plain(node.inputs[part]);
            }
            let edges = [0, heads, heads + key_heads, heads + 2 * key_heads].map(|it| it * width);
            let [start, end, axis] =
                [edges[part], edges[part + 1], 2].map(|it| onnx.integers(&[it]));
            onnx.node("Slice", &[self.plain(node.inputs[0]), start, end, axis])
        });
        let channels_as = |x, channels: &[usize]| {
            let shape = [SAME; 2].into_iter().chain(channels.iter().map(|&it| it as i64));
            onnx.node("Reshape", &[x, onnx.vector(&Vec::from_iter(shape))])
        };
        let for_each_head = |mut x, width| {
            if op.group() > 1 {
                let repeats = onnx.integers(&[op.group(), 1]);
                x = onnx.node("Expand", &[channels_as(x, &[key_heads, 1, width]), repeats]);
            }
            channels_as(x, &[heads, width])
        };
        let queries = onnx.transpose(channels_as(queries, &[heads, width]), &BY_HEAD);
        let keys = onnx.transpose(for_each_head(keys, width), &[0, 2, 3, 1]);
        let values = onnx.transpose(for_each_head(values, value_width), &BY_HEAD);

        let scores =
            onnx.node("Mul", &[onnx.node("MatMul", &[queries, keys]), onnx.scalar(op.scale)]);
        let bias = self.attention_bias(op, node)?;
        let scores = bias.map_or(scores, |bias| onnx.node("Add", &[scores, bias]));
        let mut mixed = onnx.node("MatMul", &[onnx.node("Softmax", &[scores]), values]);
        if let Some(bias) = bias.filter(|_| op.biased) {
            // A query that sees no key gets zeros, where `Softmax` gives NaN.
            let largest = onnx.node("ReduceMax", &[bias, onnx.integers(&[3])]);
            let sees = onnx.node("Greater", &[largest, onnx.scalar(f32::NEG_INFINITY)]);
            mixed = onnx.node("Where", &[sees, mixed, onnx.scalar(0f32)]);
        }
        Ok(channels_as(onnx.transpose(mixed, &BY_HEAD), &[heads * value_width]))
    }

    /// What is added to the scores: any bias, with −∞ for the keys that causality hides.
    fn attention_bias(&self, op: Attention, node: &Node) -> Result<Option<Tensor>> {
        let onnx = self.onnx;
        let bias = op.biased.then(|| self.plain(node.inputs[op.sequence_operands()]));
        if !op.causal {
            return Ok(bias);
        }
        let positions =
            |operand: usize| self.range(Size::fixed(0), self.shape(node.inputs[operand])[1], 1);
        let queries = onnx.node("Unsqueeze", &[positions(0)?, onnx.integers(&[1])]);
        let is_ahead = onnx.node("Greater", &[positions(usize::from(!op.packed))?, queries]);
        let seen = bias.unwrap_or_else(|| onnx.scalar(0f32));
        Ok(Some(onnx.node("Where", &[is_ahead, onnx.scalar(f32::NEG_INFINITY), seen])))
    }
}
