//! An output layer with its loss, which takes a block of rows at a time through the logits, their
//! loss, and both gradients.

use shardwise_graph::fused::{Fused, Stage, Support};
use shardwise_graph::ops::{MatMul, OutputLoss, Reduce, ReduceKind};
use shardwise_graph::{DType, TensorType};

use super::Lowering;
use super::composites::Lower;
use super::copies::TENSOR_CORE_LANES;
use crate::launch::{Instance, Kernel, Launch, Tensor};

/// The logits are held for this many rows for each multiprocessor: enough for fast products.
const LOGIT_ROWS: usize = 32;

impl Lower for OutputLoss {
    fn support(&self, _: &[&TensorType]) -> Option<Support> {
        (!self.inputs_first && !self.biased && self.smoothing == 0.0).then_some(Support::ALONE)
    }

    fn lower(&self, gpu: &mut Lowering, work: &Fused<Tensor>) {
        let (x, classes) = (gpu.operand(&work.inputs[0].matrix()), work.inputs[1].rows());
        let weight = gpu.padded_classes(&work.inputs[1]);
        let labels = Tensor { shape: vec![x.rows()], ..work.inputs[2].clone() };
        let row_weights = work.inputs.get(3).map(|weights| Tensor {
            shape: vec![x.rows()],
            pitch: x.rows(),
            ..gpu.dense(weights, DType::F32)
        });
        let losses = gpu.temporary(DType::F32, &[x.rows()]);
        let [dx, dweight, _] = self.gradients_among(&work.outputs);
        let dw = dweight.map(|dweight| match weight.rows() == classes {
            true => dweight.clone(),
            false => gpu.temporary(DType::F32, &weight.shape),
        });

        let blocks = x.rows().div_ceil(LOGIT_ROWS * gpu.target.multiprocessors);
        let most = x.rows().div_ceil(blocks).next_multiple_of(TENSOR_CORE_LANES).min(x.rows());
        let all_logits = gpu.pitched_temporary(x.dtype, &[most, weight.rows()], TENSOR_CORE_LANES);
        for start in (0..x.rows()).step_by(most) {
            let count = most.min(x.rows() - start);
            let (own, logits) =
                (|all: &Tensor| all.part(0, start, count), all_logits.part(0, 0, count));
            gpu.product(
                MatMul::RightTransposed,
                [&own(&x), &weight],
                1,
                &[Stage::Store(logits.clone())],
            );
            let (by_row, weights) = ([own(&labels), own(&losses)], row_weights.as_ref().map(own));
            gpu.softmax_loss(&logits, classes, by_row, weights, self.gradients.contains(&true));
            if let Some(dx) = dx {
                gpu.product(
                    MatMul::Plain,
                    [&logits, &weight],
                    1,
                    &[Stage::Store(own(&dx.matrix()))],
                );
            }
            if let Some(dw) = &dw {
                let stages = [Stage::Add(dw.clone(), None), Stage::Store(dw.clone())];
                gpu.product(
                    MatMul::LeftTransposed,
                    [&logits, &own(&x)],
                    1,
                    &stages[usize::from(start == 0)..],
                );
            }
        }
        gpu.reduce(&Reduce { kind: ReduceKind::Sum, axes: 0..1 }, &losses, &work.outputs[0]);
        if let Some((dw, dweight)) = dw.zip(dweight).filter(|_| weight.rows() > classes) {
            gpu.copy(&dw.part(0, 0, classes), dweight);
        }
    }
}

impl Lowering {
    /// The weight as an operand, with rows of zeros up to a count that tensor cores take.
    fn padded_classes(&mut self, weight: &Tensor) -> Tensor {
        let (classes, padded) = (weight.rows(), weight.rows().next_multiple_of(64));
        if self.operand_type == DType::F32 || classes == padded {
            return self.operand(weight);
        }
        let copy = self.pitched_temporary(
            self.operand_type,
            &[padded, weight.columns()],
            TENSOR_CORE_LANES,
        );
        self.copy(weight, &copy.part(0, 0, classes));
        self.fill(&copy.part(0, classes, padded - classes), 0.0);
        copy
    }

    fn softmax_loss(
        &mut self,
        logits: &Tensor,
        classes: usize,
        [labels, losses]: [Tensor; 2],
        weights: Option<Tensor>,
        gradient: bool,
    ) {
        let threads = if classes < 8192 { 64 } else { 512 };
        let padded = Tensor { shape: vec![logits.rows(), logits.pitch], ..logits.clone() };
        let weighted = weights.is_some();
        let instance = Instance::new(format!(
            "SoftmaxLoss<{}, {threads}, {gradient}, {weighted}>",
            logits.element()
        ))
        .writes_rows(&padded)
        .reads(&labels)
        .reads(weights.as_ref().unwrap_or(&labels))
        .writes(&losses)
        .integers([classes, logits.pitch]);
        let (header, grid) = ("softmax_loss.cuh", [logits.rows(), 1, 1]);
        self.push(Launch::Kernel(Kernel { header, instance, grid, threads, shared_bytes: 0 }));
    }
}
