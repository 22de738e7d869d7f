//! The rules for the primitives.

use shardwise_graph::ops::{
    Concat, Gather, MatMul, Op, Pad, Reduce, ReduceKind, Scan, ScatterAdd, Slice, Source,
};
use shardwise_graph::{DType, Node, ValueId};

use super::Translator;
use super::layout::{Held, Storage, plain_order};
use super::sizes::{REST, SAME};
use crate::Attribute::{Int, Text};
use crate::size::Size;
use crate::{ElementType, Error, Result, Tensor};

impl Translator<'_> {
    /// What stands for the first result of `node`.
    pub(super) fn primitive(&self, node: &Node) -> Result<Held> {
        let (onnx, x, result) = (self.onnx, &node.inputs, node.outputs[0]);
        let plainly = |tensor| self.plainly(result, tensor);
        Ok(match &node.op {
            Op::Source(Source::Input { name, .. }) => plainly(self.input(name)?),
            Op::Source(Source::Constant { .. }) => plainly(self.constant(node)?),
            Op::Source(Source::State { name, ty }) => {
                let order = plain_order(ty.shape.len());
                match ty.dtype {
                    DType::F32 => {
                        Held { storage: Storage::Weight(name.clone(), ty.shape.clone()), order }
                    }
                    other => plainly(onnx.cast(onnx.weight(name, &ty.shape, &order), other.into())),
                }
            }
            Op::Function(function) => self.function(*function, node)?,
            Op::Reduce(reduce) => self.reduce(reduce, x[0]),
            &Op::Scan(Scan { axis, reverse }) => {
                let held = self.held(x[0]);
                let operands = [self.as_held(x[0]), onnx.scalar(held.place(axis) as i64)];
                let totals =
                    onnx.node_with("CumSum", &operands, &[("reverse", Int(reverse.into()))]);
                Held::new(totals, held.order.clone())
            }
            Op::Reshape(_) => plainly(self.reshaped(x[0], self.shape(result))?),
            Op::Broadcast(_) => {
                let order = self.common_order(x, result);
                let shape: Vec<_> = order.iter().map(|&axis| self.shape(result)[axis]).collect();
                let operands = [self.arranged(x[0], &order), self.sizes(&shape)?];
                Held::new(onnx.node("Expand", &operands), order)
            }
            Op::Permute(permute) => {
                let (Held { storage, order }, renamed) = (self.held(x[0]), permute.inverse());
                Held {
                    storage: storage.clone(),
                    order: order.iter().map(|&it| renamed[it]).collect(),
                }
            }
            Op::Slice(slice) => self.slice(slice, node)?,
            Op::Pad(pad @ Pad { step: 1, .. }) => self.pad(pad, node)?,
            &Op::Concat(Concat { axis }) => {
                let first = self.held(x[0]);
                let parts: Vec<_> = x.iter().map(|&it| self.arranged(it, &first.order)).collect();
                let axis = [("axis", Int(first.place(axis) as i64))];
                Held::new(onnx.node_with("Concat", &parts, &axis), first.order.clone())
            }
            Op::Gather(Gather { first: 0 }) => plainly(self.gather(x[0], x[1])),
            &Op::ScatterAdd(ScatterAdd { batch_axes, first: 0, .. }) => {
                plainly(self.scatter_add(batch_axes, node)?)
            }
            &Op::MatMul(form) => {
                let a = self.factor(x[0], form == MatMul::LeftTransposed);
                plainly(
                    onnx.node("MatMul", &[a, self.factor(x[1], form == MatMul::RightTransposed)]),
                )
            }
            // A runtime checks indices itself.
            Op::CheckIndex(_) => self.held(x[0]).clone(),
            Op::Composite(_) => self.composite(node)?,
            // Only training and splitting make these.
            Op::Pad(_)
            | Op::Gather(_)
            | Op::ScatterAdd(_)
            | Op::Uniform(_)
            | Op::Gradient(_)
            | Op::Share(_)
            | Op::Transfer(_) => return Err(Error::no_rule(node)),
        })
    }

    fn reduce(&self, Reduce { kind, axes }: &Reduce, x: ValueId) -> Held {
        let held = self.held(x);
        let op = match kind {
            ReduceKind::Sum => "ReduceSum",
            ReduceKind::Max => "ReduceMax",
        };
        let places: Vec<_> = axes.clone().map(|axis| held.place(axis)).collect();
        let operands = [self.as_held(x), self.onnx.integers(&places)];
        let kept = held.order.iter().filter(|axis| !axes.contains(axis));
        let order = kept.map(|&axis| if axis < axes.start { axis } else { axis - axes.len() });
        Held::new(self.onnx.node_with(op, &operands, &[("keepdims", Int(0))]), order.collect())
    }

    fn reshaped(&self, x: ValueId, to: &[Size]) -> Result<Tensor> {
        let (shape, held) = (self.shape(x), &self.held(x).order);
        // Axes of size 1 may lie anywhere, as those of a pooled image do.
        let is_in_order = held.iter().filter(|&&axis| shape[axis] != Size::fixed(1)).is_sorted();
        let order = if is_in_order { held.clone() } else { plain_order(shape.len()) };
        let from: Vec<_> = order.iter().map(|&axis| shape[axis]).collect();
        self.reshape(self.arranged(x, &order), &from, to)
    }

    fn slice(&self, &Slice { axis, step, .. }: &Slice, node: &Node) -> Result<Held> {
        let (onnx, held) = (self.onnx, self.held(node.inputs[0]));
        let bound = |pick: fn(&Slice) -> usize| {
            self.sizes(&[self.solve(node, |_, it| match &it.op {
                Op::Slice(slice) => Some(pick(slice) as i64),
                _ => None,
            })?])
        };
        let operands = [
            self.as_held(node.inputs[0]),
            bound(|it| it.range.start)?,
            bound(|it| it.range.end)?,
            onnx.integers(&[held.place(axis)]),
            onnx.integers(&[step]),
        ];
        Ok(Held::new(onnx.node("Slice", &operands), held.order.clone()))
    }

    fn pad(&self, &Pad { axis, value, .. }: &Pad, node: &Node) -> Result<Held> {
        let (onnx, x) = (self.onnx, node.inputs[0]);
        let margin = |side: usize| {
            self.solve(node, |program, it| match it.op {
                Op::Pad(Pad { size, start, .. }) => {
                    Some([start, size - start - program.ty(x).shape[axis]][side] as i64)
                }
                _ => None,
            })
        };
        let (held, margins) = (self.held(x), self.sizes(&[margin(0)?, margin(1)?])?);
        let operands =
            [self.as_held(x), margins, onnx.scalar(value), onnx.integers(&[held.place(axis)])];
        Ok(Held::new(onnx.node("Pad", &operands), held.order.clone()))
    }

    fn gather(&self, tables: ValueId, ids: ValueId) -> Tensor {
        let (onnx, batch_axes) = (self.onnx, self.shape(tables).len() - 2);
        let (tables, ids) = (self.plain(tables), self.plain(ids));
        if batch_axes == 0 {
            return onnx.node("Gather", &[tables, ids]);
        }
        let ids = onnx.node("Unsqueeze", &[ids, onnx.vector(&[-1i64])]);
        onnx.node_with("GatherND", &[tables, ids], &[("batch_dims", Int(batch_axes as i64))])
    }

    /// ONNX wants the rows in one axis, and an id for each of their elements.
    fn scatter_add(&self, batch_axes: usize, node: &Node) -> Result<Tensor> {
        let (onnx, shape) = (self.onnx, self.shape(node.outputs[0]));
        let in_one_axis = |value, columns| -> Result<_> {
            let mut to = vec![Size::fixed(SAME); batch_axes];
            to.extend([Size::fixed(REST), columns]);
            Ok(onnx.node("Reshape", &[self.plain(value), self.sizes(&to)?]))
        };
        let rows = in_one_axis(node.inputs[0], shape[batch_axes + 1])?;
        let ids = in_one_axis(node.inputs[1], Size::fixed(1))?;
        let ids = onnx.node("Expand", &[ids, onnx.node("Shape", &[rows])]);
        let zeros = onnx.node("ConstantOfShape", &[self.sizes(shape)?]);
        let attributes = [("axis", Int(batch_axes as i64)), ("reduction", Text("add"))];
        Ok(onnx.node_with("ScatterElements", &[zeros, ids, rows], &attributes))
    }

    /// An operand of a matrix product, as f32.
    fn factor(&self, value: ValueId, is_transposed: bool) -> Tensor {
        let rank = self.shape(value).len();
        let mut order = plain_order(rank);
        if is_transposed {
            order.swap(rank - 2, rank - 1);
        }
        match (self.arranged(value, &order), self.program.ty(value).dtype) {
            (tensor, DType::F32) => tensor,
            (tensor, _) => self.onnx.cast(tensor, ElementType::F32),
        }
    }
}
