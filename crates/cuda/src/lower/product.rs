//! Matrix products, and what of an epilogue a library does itself.

use shardwise_graph::DType;
use shardwise_graph::fused::{Fused, Stage};
use shardwise_graph::ops::MatMul;

use super::Lowering;
use super::copies::TENSOR_CORE_LANES;
use crate::launch::{Launch, Memory, Product, Region, Tensor};

/// What cuBLASLt recommends for Hopper.
const MAX_WORKSPACE: usize = 32 << 20;
/// Room for each multiprocessor's tile of a sum that is split, however small the tensors are.
const PARTIAL_SUMS: usize = 128 << 10;

/// Where a library can write its result if `stages` store it as it is, and the other stages.
pub(super) fn stored_at_once(stages: &[Stage<Tensor>]) -> Option<(&Tensor, Vec<Stage<Tensor>>)> {
    let only_sums = |stage: &Stage<_>| {
        matches!(stage, Stage::Sum(_) | Stage::Moments(_) | Stage::CenteredSums { .. })
    };
    let (sums, rest) = stages.split_at(stages.iter().position(|stage| !only_sums(stage))?);
    let [Stage::Store(tensor), rest @ ..] = rest else { return None };
    // The planner may store over an operand that the sums would then read too late.
    let spoils =
        sums.iter().flat_map(Stage::operands).any(|it| it.region().overlaps(&tensor.region()));
    let lasts = matches!(tensor.memory, Memory::State(_));
    (!spoils && !lasts).then(|| (tensor, [sums, rest].concat()))
}

impl Lowering {
    pub(super) fn matmul(&mut self, form: MatMul, work: &Fused<Tensor>) {
        let count = work.inputs[1].shape.iter().rev().skip(2).product();
        self.product(form, [&work.inputs[0], &work.inputs[1]], count, &work.stages);
    }

    /// Multiplies `count` pairs of matrices, into which the operands' rows are divided.
    pub(super) fn product(
        &mut self,
        form: MatMul,
        operands: [&Tensor; 2],
        count: usize,
        stages: &[Stage<Tensor>],
    ) {
        let divided = |it: &Tensor| Tensor {
            shape: vec![count, it.rows() / count, it.columns()],
            ..it.clone()
        };
        let operands = operands.map(|operand| divided(&self.operand(operand)));
        let transposed = [form == MatMul::LeftTransposed, form == MatMul::RightTransposed];
        let rows = operands[0].shape[1 + usize::from(transposed[0])];
        let columns = operands[1].shape[2 - usize::from(transposed[1])];

        let (bias, rest) = match stages {
            [Stage::Shift(bias), rest @ ..] => (Some(bias), rest),
            rest => (None, rest),
        };
        let (addend, rest) = match rest {
            [Stage::Add(addend, None), rest @ ..] => (Some(addend), rest),
            rest => (None, rest),
        };
        let narrow = self.operand_type;
        let suits = |it: &Tensor| {
            narrow == DType::F32 || (it.is_aligned(TENSOR_CORE_LANES) && it.rows() > 1)
        };
        let direct = stored_at_once(rest).filter(|(result, _)| {
            suits(result)
                && addend.is_none_or(|addend| addend.dtype == result.dtype && suits(addend))
        });
        let (result, bias, addend, rest) = match direct {
            Some((result, rest)) => (
                divided(result),
                bias.map(|bias| self.dense(bias, result.dtype)),
                addend.map(divided),
                rest,
            ),
            None => {
                let stores_narrow =
                    |stage: &Stage<Tensor>| matches!(stage, Stage::Store(it) if it.dtype == narrow);
                let dtype = if stages.iter().any(stores_narrow) { narrow } else { DType::F32 };
                let result =
                    self.pitched_temporary(dtype, &[count, rows, columns], TENSOR_CORE_LANES);
                (result, None, None, stages.to_vec())
            }
        };
        let workspace = self.workspace([&operands[0], &operands[1], &result], MAX_WORKSPACE);
        let product =
            Product { operands, transposed, bias, addend, result: result.clone(), workspace };
        self.push(Launch::Product(Box::new(product)));
        self.epilogue(&result, &rest);
    }

    /// The workspace of a library's call on `tensors`. Which algorithm runs is not known yet, so
    /// this is a budget that they are held to.
    pub(super) fn workspace(&mut self, tensors: [&Tensor; 3], most: usize) -> Region {
        let bytes: usize = tensors.iter().map(|tensor| tensor.region().bytes).sum();
        // The libraries start at the first row.
        self.went_backwards = false;
        self.scratch((PARTIAL_SUMS * self.target.multiprocessors + 8 * bytes).min(most))
    }

    /// Multiplies two large random matrices, and returns the operations of that.
    pub fn large_product(&mut self) -> f64 {
        // 8,448 on an H100, which takes a millisecond or two in bf16.
        let side = 64 * self.target.multiprocessors;
        let [a, b, result] = [(); 3].map(|()| self.temporary(self.operand_type, &[side, side]));
        self.uniform([1, 0], None, &a);
        self.uniform([2, 0], None, &b);
        self.product(MatMul::RightTransposed, [&a, &b], 1, &[Stage::Store(result)]);
        2.0 * (side as f64).powi(3)
    }
}
