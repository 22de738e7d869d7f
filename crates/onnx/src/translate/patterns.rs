//! Several ops of a graph that are one in ONNX. What was made of the inner ones is then dropped.

use std::f32::consts::FRAC_1_SQRT_2;

use shardwise_graph::ValueId;
use shardwise_graph::ops::Function::{Add, Erf, Greater, Mul, Relu, Rsqrt, Select};
use shardwise_graph::ops::{Conv, Normalize};
use shardwise_passes::pattern::{Match, Pattern, op, value, when};

use super::Translator;
use super::layout::{Held, channels_first};
use crate::Attribute::{self, Float};

/// A pattern, and what stands for a value that it matches, if that suits.
pub(super) struct Fusion(Pattern, fn(&Translator, &Match) -> Option<Held>);

pub(super) fn all() -> Vec<Fusion> {
    let (x, number) = (|| value("x"), |it: f32| Pattern::Number(it.into()));
    let relu6 = |x: Pattern| {
        let is_full = op(Greater, [x.clone(), number(6f32.next_down())]);
        op(Select, [is_full, number(6.0), op(Relu, [x])])
    };
    let erf = op(Erf, [op(Mul, [x(), number(FRAC_1_SQRT_2)])]);
    let gelu = op(Mul, [op(Mul, [x(), number(0.5)]), op(Add, [number(1.0), erf])]);
    let hardsigmoid = op(Mul, [relu6(op(Add, [x(), number(3.0)])), number(1.0 / 6.0)]);
    let deviation = op(Rsqrt, [op(Add, [value("variance"), value("epsilon")])]);
    let scale = op(Mul, [value("weight"), deviation]);
    vec![
        Fusion(op(Add, [when(|op| op.is::<Conv>(), []), value("bias")]), conv_with_bias),
        Fusion(op(Normalize, [x(), value("mean"), scale, value("bias")]), batch_norm),
        Fusion(gelu, |it, found| activation(it, found, "Gelu", &[], &[])),
        Fusion(relu6(x()), |it, found| activation(it, found, "Clip", &[0.0, 6.0], &[])),
        Fusion(hardsigmoid, |it, found| {
            let line = [("alpha", Float(1.0 / 6.0)), ("beta", Float(0.5))];
            activation(it, found, "HardSigmoid", &[], &line)
        }),
    ]
}

impl Translator<'_> {
    /// What stands for `value`, if one of the `fusions` applies to it.
    pub(super) fn fuse(&self, fusions: &[Fusion], value: ValueId) -> Option<Held> {
        fusions.iter().find_map(|Fusion(pattern, replace)| {
            // A count may equal a pattern's number at one size.
            let fits = self.forward.programs().all(|it| !pattern.matches(it, value).is_empty());
            let ways = if fits { pattern.matches(self.program, value) } else { Vec::new() };
            ways.iter().find_map(|found| replace(self, found))
        })
    }

    /// Whether `vector` has one element for each channel of `x`.
    fn is_per_channel(&self, vector: ValueId, x: ValueId) -> bool {
        matches!(self.shape(x), [_, .., channels] if self.shape(vector) == [*channels])
    }
}

fn conv_with_bias(translator: &Translator, found: &Match) -> Option<Held> {
    let (node, bias) = (&translator.program.nodes[found.nodes[1]], found.value("bias"));
    let conv = *node.op.get()?;
    translator
        .is_per_channel(bias, node.outputs[0])
        .then(|| translator.conv(conv, node, Some(bias)))
}

fn batch_norm(translator: &Translator, found: &Match) -> Option<Held> {
    let (x, epsilon) = (found.value("x"), found.value("epsilon"));
    let number = translator.program.number(epsilon)?;
    let vectors = ["weight", "bias", "mean", "variance"].map(|name| found.value(name));
    let suits = vectors.iter().all(|&it| translator.is_per_channel(it, x))
        && translator.forward.programs().all(|it| it.number(epsilon) == Some(number));
    suits.then(|| {
        let order = channels_first(translator.shape(x).len());
        let mut operands = vec![translator.arranged(x, &order)];
        operands.extend(vectors.map(|it| translator.plain(it)));
        let epsilon = [("epsilon", Float(number as f32))];
        Held::new(translator.onnx.node_with("BatchNormalization", &operands, &epsilon), order)
    })
}

/// The operator `op` on the pattern's `x` and any `numbers`.
fn activation(
    translator: &Translator,
    found: &Match,
    op: &str,
    numbers: &[f32],
    attributes: &[(&str, Attribute)],
) -> Option<Held> {
    let (onnx, x) = (translator.onnx, found.value("x"));
    let result = translator.program.nodes[found.nodes[0]].outputs[0];
    (translator.shape(x) == translator.shape(result)).then(|| {
        let mut operands = vec![translator.as_held(x)];
        operands.extend(numbers.iter().map(|&it| onnx.scalar(it)));
        Held::new(onnx.node_with(op, &operands, attributes), translator.held(x).order.clone())
    })
}
