//! A language model's embeddings, layer norms and loss.

use shardwise_graph::DType;
use shardwise_graph::fused::{Fused, Stage};
use shardwise_graph::ops::{MatMul, Reduce, ReduceKind};

use super::copies::TENSOR_CORE_LANES;
use super::{Lowering, THREADS, lanes};
use crate::launch::{Instance, Kernel, Launch, Tensor};

/// The rows of a table that a block of `LookupGradient` owns.
const OWNED_ROWS: usize = 32;
/// The logits are held for this many rows for each multiprocessor: enough for fast products.
const LOGIT_ROWS: usize = 32;

impl Lowering {
    pub(super) fn lookup(&mut self, first: usize, work: &Fused<Tensor>) {
        let (table, stages) = (&work.inputs[0], [Stage::Store(work.outputs[0].clone())]);
        let pass = self.pass(&work.shape, &[table], &stages);
        let head = Instance::new(format!("Lookup<{}, {}>", pass.lanes, table.element()));
        self.run_pass(
            pass,
            head.reads_rows(table).reads(&work.inputs[1]).integers([first, table.rows()]),
            &stages,
        );
    }

    pub(super) fn lookup_gradient(&mut self, first: usize, work: &Fused<Tensor>) {
        let dy = &work.inputs[0];
        let (table, stages) = match &work.stages[..] {
            [Stage::Store(table)] => (table.clone(), None),
            stages => (self.temporary(DType::F32, &work.shape), Some(stages)),
        };
        let instance = Instance::new(format!("LookupGradient<{}>", dy.element()))
            .reads_rows(dy)
            .reads(&work.inputs[1])
            .writes_rows(&table)
            .integers([dy.rows(), table.rows(), table.columns(), first]);
        let grid = [
            table.rows().div_ceil(OWNED_ROWS).next_power_of_two(),
            table.columns().div_ceil(THREADS),
        ];
        self.kernel("lookup_gradient.cuh", instance, grid);
        if let Some(stages) = stages {
            self.epilogue(&table, stages);
        }
    }

    pub(super) fn layer_norm(&mut self, epsilon: f32, work: &Fused<Tensor>) {
        let (x, y) = (&work.inputs[0], &work.outputs[0]);
        let [weight, bias] = [1, 2].map(|input| self.dense(&work.inputs[input], DType::F32));
        let instance =
            self.row_wise("LayerNorm", [x, y], &weight, epsilon).reads(&bias).writes_rows(y);
        self.kernel("layer_norm.cuh", instance, [x.rows().div_ceil(THREADS / 32), 1]);
    }

    pub(super) fn layer_norm_gradient(&mut self, epsilon: f32, work: &Fused<Tensor>) {
        let (dy, x) = (&work.inputs[0], &work.inputs[1]);
        let weight = self.dense(&work.inputs[2], DType::F32);
        let figures = self.temporary(DType::F32, &[x.rows(), 4]);
        let instance = self
            .row_wise("LayerNormFigures", [x, dy], &weight, epsilon)
            .reads_rows(dy)
            .writes(&figures);
        self.kernel("layer_norm.cuh", instance, [x.rows().div_ceil(THREADS / 32), 1]);

        let mut pass = self.pass(&work.shape, &[x, dy], &work.stages);
        let head = Instance::new(format!(
            "LayerNormGradient<{}, {}, {}>",
            pass.lanes,
            x.element(),
            dy.element()
        ))
        .reads_rows(x)
        .reads_rows(dy)
        .reads(&figures)
        .reads(&weight)
        .writes(&self.parts_of_sums(&mut pass, &work.outputs));
        self.run_pass(pass, head, &work.stages);
    }

    /// The start of a kernel that gives a warp to each row of `x`.
    fn row_wise(
        &mut self,
        name: &str,
        [x, other]: [&Tensor; 2],
        weight: &Tensor,
        epsilon: f32,
    ) -> Instance {
        let lanes = lanes(x.columns(), &[x, other]);
        Instance::new(format!("{name}<{lanes}, {}, {}>", x.element(), other.element()))
            .reads_rows(x)
            .reads(weight)
            .integers([x.rows(), x.columns(), self.turn_around(x.elements()).into()])
            .real(epsilon)
    }

    /// Takes a block of rows at a time through the logits, their loss, and both gradients.
    pub(super) fn output_loss(&mut self, work: &Fused<Tensor>) {
        let (x, classes) = (self.operand(&work.inputs[0].matrix()), work.inputs[1].rows());
        let weight = self.padded_classes(&work.inputs[1]);
        let labels = Tensor { shape: vec![x.rows()], ..work.inputs[2].clone() };
        let losses = self.temporary(DType::F32, &[x.rows()]);
        let gradients = work.outputs.get(1).map(|dx| match weight.rows() == classes {
            true => (dx.matrix(), work.outputs[2].clone()),
            false => (dx.matrix(), self.temporary(DType::F32, &weight.shape)),
        });

        let blocks = x.rows().div_ceil(LOGIT_ROWS * self.target.multiprocessors);
        let most = x.rows().div_ceil(blocks).next_multiple_of(TENSOR_CORE_LANES).min(x.rows());
        let all_logits = self.pitched_temporary(x.dtype, &[most, weight.rows()], TENSOR_CORE_LANES);
        for start in (0..x.rows()).step_by(most) {
            let count = most.min(x.rows() - start);
            let (own, logits) =
                (|all: &Tensor| all.part(0, start, count), all_logits.part(0, 0, count));
            self.product(
                MatMul::RightTransposed,
                [&own(&x), &weight],
                1,
                &[Stage::Store(logits.clone())],
            );
            self.softmax_loss(&logits, classes, [own(&labels), own(&losses)], gradients.is_some());
            if let Some((dx, dw)) = &gradients {
                self.product(MatMul::Plain, [&logits, &weight], 1, &[Stage::Store(own(dx))]);
                let stages = [Stage::Add(dw.clone(), None), Stage::Store(dw.clone())];
                self.product(
                    MatMul::LeftTransposed,
                    [&logits, &own(&x)],
                    1,
                    &stages[usize::from(start == 0)..],
                );
            }
        }
        self.reduce(&Reduce { kind: ReduceKind::Sum, axes: 0..1 }, &losses, &work.outputs[0]);
        if let Some((_, dw)) = gradients.filter(|_| weight.rows() > classes) {
            self.copy(&dw.part(0, 0, classes), &work.outputs[2]);
        }
    }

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
        gradient: bool,
    ) {
        let threads = if classes < 8192 { 64 } else { 512 };
        let padded = Tensor { shape: vec![logits.rows(), logits.pitch], ..logits.clone() };
        let instance =
            Instance::new(format!("SoftmaxLoss<{}, {threads}, {gradient}>", logits.element()))
                .writes_rows(&padded)
                .reads(&labels)
                .writes(&losses)
                .integers([classes, logits.pitch]);
        let (header, grid) = ("softmax_loss.cuh", [logits.rows(), 1, 1]);
        self.push(Launch::Kernel(Kernel { header, instance, grid, threads, shared_bytes: 0 }));
    }
}
