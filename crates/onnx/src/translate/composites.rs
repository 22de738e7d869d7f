//! The composites that ONNX has operators for. All others are decomposed.

use shardwise_graph::ops::{
    Attention, Conv, LayerNorm, Normalize, Pass, Pool, PoolKind, Regions, Softmax, Window,
};
use shardwise_graph::{Node, Program, ValueId};

use super::Translator;
use super::layout::{Held, channels_first};
use crate::Attribute::{self, Float, Int};
use crate::{Error, Result};

/// ONNX's `[out, in, kernel h, kernel w]`, in the axes of the graph's weight.
const KERNEL_ORDER: [usize; 4] = [3, 2, 0, 1];

enum Rule {
    Attention(Attention),
    Conv(Conv),
    LayerNorm(f32),
    Normalize,
    Pool(PoolKind, Window),
    GlobalPool(PoolKind),
    Softmax(Softmax),
}

impl Rule {
    fn of(program: &Program, Node { op, inputs, .. }: &Node) -> Option<Self> {
        if let Some(&attention) = op.get::<Attention>() {
            attention.dropout.is_none().then_some(Self::Attention(attention))
        } else if let Some(&conv) = op.get::<Conv>() {
            (conv.pass != Pass::WeightGradient).then_some(Self::Conv(conv))
        } else if let Some(norm) = op.get::<LayerNorm>() {
            norm.centered.then_some(Self::LayerNorm(norm.epsilon))
        } else if let Some(&Pool { kind, regions }) = op.get() {
            match regions {
                Regions::Sliding(window) => Some(Self::Pool(kind, window)),
                Regions::Adaptive([1, 1]) => Some(Self::GlobalPool(kind)),
                // Equal regions are windows side by side.
                Regions::Adaptive(counts) => {
                    let sides = &program.ty(inputs[0]).shape[1..3];
                    let kernel = [0, 1].map(|axis| sides[axis] / counts[axis]);
                    let are_equal = (0..2).all(|axis| sides[axis].is_multiple_of(counts[axis]));
                    are_equal.then(|| Self::Pool(kind, Window::new(kernel, kernel, [0; 2])))
                }
                Regions::Interpolated(_) => None,
            }
        } else if op.is::<Normalize>() {
            Some(Self::Normalize)
        } else {
            op.get().copied().map(Self::Softmax)
        }
    }
}

/// Whether a composite is translated whole.
pub(crate) fn has_rule(program: &Program, node: &Node) -> bool {
    Rule::of(program, node).is_some()
}

fn window_attributes(window: &Window) -> Vec<(&'static str, Attribute)> {
    vec![
        ("kernel_shape", Attribute::ints(&window.kernel)),
        ("strides", Attribute::ints(&window.stride)),
        ("pads", Attribute::ints(window.padding.as_flattened())),
    ]
}

impl Translator<'_> {
    pub(super) fn composite(&self, node: &Node) -> Result<Held> {
        let (onnx, x, result) = (self.onnx, &node.inputs, node.outputs[0]);
        let on_images = |op, attributes: &[_]| {
            let order = channels_first(4);
            Held::new(onnx.node_with(op, &[self.arranged(x[0], &order)], attributes), order)
        };
        Ok(match Rule::of(self.program, node).ok_or_else(|| Error::no_rule(node))? {
            Rule::Attention(attention) => self.plainly(result, self.attention(attention, node)?),
            Rule::Conv(conv) => self.conv(conv, node, None),
            Rule::LayerNorm(epsilon) => {
                let operands: Vec<_> = x.iter().map(|&it| self.plain(it)).collect();
                let epsilon = [("epsilon", Float(epsilon))];
                self.plainly(result, onnx.node_with("LayerNormalization", &operands, &epsilon))
            }
            // A whole batch norm is one of the patterns.
            Rule::Normalize => {
                let order = &self.held(x[0]).order;
                let steps = ["Sub", "Mul", "Add"].into_iter().zip(&x[1..]);
                let apply = |y, (op, &vector)| onnx.node(op, &[y, self.arranged(vector, order)]);
                Held::new(steps.fold(self.as_held(x[0]), apply), order.clone())
            }
            Rule::Pool(PoolKind::Max, window) => on_images("MaxPool", &window_attributes(&window)),
            Rule::Pool(PoolKind::Average, window) => {
                let mut attributes = window_attributes(&window);
                attributes.push(("count_include_pad", Int(1)));
                on_images("AveragePool", &attributes)
            }
            Rule::GlobalPool(PoolKind::Max) => on_images("GlobalMaxPool", &[]),
            Rule::GlobalPool(PoolKind::Average) => on_images("GlobalAveragePool", &[]),
            Rule::Softmax(Softmax { axis, log }) => {
                let (held, op) = (self.held(x[0]), if log { "LogSoftmax" } else { "Softmax" });
                let axis = [("axis", Int(held.place(axis) as i64))];
                Held::new(onnx.node_with(op, &[self.as_held(x[0])], &axis), held.order.clone())
            }
        })
    }

    /// The convolution `node` or its transpose, with any `bias` for each channel.
    pub(super) fn conv(&self, conv: Conv, node: &Node, bias: Option<ValueId>) -> Held {
        let (Conv { window, groups, pass }, order) = (conv, channels_first(4));
        let mut operands = vec![
            self.arranged(node.inputs[0], &order),
            self.arranged(node.inputs[1], &KERNEL_ORDER),
        ];
        operands.extend(bias.map(|it| self.plain(it)));
        let mut attributes = window_attributes(&window);
        attributes.push(("dilations", Attribute::ints(&window.dilation)));
        attributes.push(("group", Int(groups as i64)));
        let mut op = "Conv";
        if let Pass::InputGradient { size } = pass {
            // The pixels behind the last window.
            let rest = [0, 1].map(|axis| {
                let padded = size[axis] + window.padding[0][axis] + window.padding[1][axis];
                (padded - window.extent(axis)) % window.stride[axis]
            });
            attributes.push(("output_padding", Attribute::ints(&rest)));
            op = "ConvTranspose";
        }
        Held::new(self.onnx.node_with(op, &operands, &attributes), order)
    }
}
