//! Tensors in the type and the layout that a library needs.
//!
//! A copy is made once and used until its source is overwritten. So a weight is narrowed once in a
//! step, and its backward pass finds it.

use std::collections::HashMap;

use shardwise_graph::DType;
use shardwise_graph::fused::{Fused, Head};
use shardwise_graph::ops::Op;

use super::Lowering;
use super::conv::Folding;
use crate::launch::{Memory, Region, Tensor};

/// How many steps ahead a product is looked for, which a pass can write an operand for.
const LOOKAHEAD: usize = 4;
/// Tensor cores take rows that start at multiples of this many 16-bit elements.
pub(super) const TENSOR_CORE_LANES: usize = 8;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Form {
    /// In this type, with a pitch that is a multiple of this number.
    Plain(DType, usize),
    Folded(Folding),
}

#[derive(Default)]
pub(super) struct Copies {
    /// Each source as a matrix, with its copy.
    made: HashMap<Memory, Vec<(Tensor, Form, Tensor)>>,
    /// What the next steps multiply, as matrices.
    expected: Vec<Tensor>,
}

impl Copies {
    pub fn find(&self, source: &Tensor, form: Form) -> Option<&Tensor> {
        let (made, source) = (self.made.get(&source.memory)?, key(source, form));
        made.iter().find(|it| it.0 == source && it.1 == form).map(|it| &it.2)
    }

    pub fn remember(&mut self, source: &Tensor, form: Form, copy: &Tensor) {
        self.made.entry(source.memory).or_default().push((key(source, form), form, copy.clone()));
    }

    pub fn forget(&mut self, written: &Region) {
        if let Some(made) = self.made.get_mut(&written.memory) {
            made.retain(|(source, ..)| !source.region().overlaps(written));
        }
    }

    pub fn expect(&mut self, next_steps: &[Fused<Tensor>]) {
        let products = next_steps
            .iter()
            .take(LOOKAHEAD)
            .filter(|work| matches!(work.head, Head::Op(Op::MatMul(_))));
        self.expected = products.flat_map(|work| &work.inputs).map(Tensor::matrix).collect();
    }
}

/// A reshape finds a plain copy too.
fn key(source: &Tensor, form: Form) -> Tensor {
    if let Form::Plain(..) = form { source.matrix() } else { source.clone() }
}

impl Lowering {
    /// `tensor` as an operand of a matrix product.
    pub(super) fn operand(&mut self, tensor: &Tensor) -> Tensor {
        match self.operand_type {
            // The libraries take no operands of two types. A weight is frozen in 16 bits to save
            // memory, so its copy is not kept for the backward pass.
            dtype if tensor.dtype != dtype && tensor.dtype != DType::F32 => {
                let copy = self.pitched_temporary(dtype, &tensor.shape, TENSOR_CORE_LANES);
                self.copy(tensor, &copy);
                copy
            }
            DType::F32 => tensor.clone(),
            narrow => self.converted(tensor, narrow, TENSOR_CORE_LANES),
        }
    }

    /// `tensor` in `dtype`, dense, from a multiple of 16 bytes on.
    pub(super) fn dense(&mut self, tensor: &Tensor, dtype: DType) -> Tensor {
        self.converted(tensor, dtype, 1)
    }

    /// One f32 value for each channel, at any alignment.
    pub(super) fn vector(&mut self, vector: &Tensor) -> Tensor {
        if vector.dtype == DType::F32 { vector.clone() } else { self.dense(vector, DType::F32) }
    }

    /// Where a pass that writes `tensor` should also write it as an operand, and in what form.
    pub(super) fn operand_beside(&mut self, tensor: &Tensor) -> Option<(Form, Tensor)> {
        let (dtype, lanes) = (self.operand_type, TENSOR_CORE_LANES);
        let is_narrowed = tensor.dtype == DType::F32 && dtype != DType::F32;
        let is_wanted = is_narrowed && self.copies.expected.contains(&tensor.matrix());
        is_wanted.then(|| {
            (Form::Plain(dtype, lanes), self.pitched_temporary(dtype, &tensor.shape, lanes))
        })
    }

    fn converted(&mut self, tensor: &Tensor, dtype: DType, lanes: usize) -> Tensor {
        let has_pitch = match lanes {
            1 => tensor.pitch == tensor.columns(),
            _ => tensor.pitch.is_multiple_of(lanes),
        };
        if tensor.dtype == dtype && has_pitch && tensor.offset.is_multiple_of(16) {
            return tensor.clone();
        }
        let form = Form::Plain(dtype, lanes);
        if let Some(copy) = self.copies.find(tensor, form) {
            return Tensor { shape: tensor.shape.clone(), ..copy.clone() };
        }
        let copy = self.pitched_temporary(dtype, &tensor.shape, lanes);
        self.copy(tensor, &copy);
        self.copies.remember(tensor, form, &copy);
        copy
    }
}
