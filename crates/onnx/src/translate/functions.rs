//! The rules for elementwise functions.

use shardwise_graph::ops::Function;
use shardwise_graph::{DType, Node};

use super::Translator;
use super::layout::Held;
use crate::Attribute::Text;
use crate::{Error, Result, Tensor};

impl Translator<'_> {
    pub(super) fn function(&self, function: Function, node: &Node) -> Result<Held> {
        use Function::*;
        let (onnx, result) = (self.onnx, node.outputs[0]);
        let order = self.common_order(&node.inputs, result);
        let x: Vec<_> = node.inputs.iter().map(|&it| self.arranged(it, &order)).collect();
        let own = |op| onnx.node(op, &x);
        let tensor = match function {
            Cast(dtype) => onnx.cast(x[0], dtype.into()),
            Detach => x[0],
            Neg => own("Neg"),
            Abs => own("Abs"),
            Floor => own("Floor"),
            Exp => own("Exp"),
            Log => own("Log"),
            Sqrt => own("Sqrt"),
            Rsqrt => onnx.node("Reciprocal", &[own("Sqrt")]),
            Sin => own("Sin"),
            Cos => own("Cos"),
            Tanh => own("Tanh"),
            Sigmoid => own("Sigmoid"),
            Erf => own("Erf"),
            Relu => own("Relu"),
            Gelu => onnx.node_with("Gelu", &x, &[("approximate", Text("tanh"))]),
            Add => own("Add"),
            Sub => own("Sub"),
            Mul => own("Mul"),
            Div => own("Div"),
            FloorDiv => self.floor_div(x[0], x[1]),
            Pow => own("Pow"),
            Max => own("Max"),
            Min => own("Min"),
            Equal => own("Equal"),
            Greater => own("Greater"),
            Gate => {
                let zero = onnx.scalar(0f32);
                onnx.node("Where", &[onnx.node("Greater", &[x[1], zero]), x[0], zero])
            }
            // The two differ only in their gradients, as for an embedding's padding.
            Select if x[1] == x[2] && self.shape(node.inputs[1]) == self.shape(result) => x[1],
            Select if self.program.ty(result).dtype == DType::Bool => self.logic(x[0], x[1], x[2]),
            Select => own("Where"),
            GeluGradient => return Err(Error::no_rule(node)),
        };
        Ok(Held::new(tensor, order))
    }

    /// ONNX's `Div` of integers rounds towards zero, and its `Mod` has the divisor's sign.
    fn floor_div(&self, dividend: Tensor, divisor: Tensor) -> Tensor {
        let (onnx, zero) = (self.onnx, self.onnx.scalar(0i64));
        let is_zero = onnx.node("Equal", &[divisor, zero]);
        let divisor = onnx.node("Where", &[is_zero, onnx.scalar(1i64), divisor]);
        let multiple = onnx.node("Sub", &[dividend, onnx.node("Mod", &[dividend, divisor])]);
        onnx.node("Where", &[is_zero, zero, onnx.node("Div", &[multiple, divisor])])
    }

    /// Selects among booleans, which onnxruntime's `Where` does not take.
    fn logic(&self, condition: Tensor, yes: Tensor, no: Tensor) -> Tensor {
        let onnx = self.onnx;
        if yes == condition {
            return onnx.node("Or", &[condition, no]);
        }
        let both = onnx.node("And", &[condition, yes]);
        if no == condition {
            return both;
        }
        onnx.node("Or", &[both, onnx.node("And", &[onnx.node("Not", &[condition]), no])])
    }
}
