//! Layer norms, RMS norms and their gradients.

use shardwise_graph::fused::{Fused, Support};
use shardwise_graph::ops::{LayerNorm, LayerNormGradient};
use shardwise_graph::{DType, TensorType};

use super::composites::Lower;
use super::{Lowering, THREADS, lanes};
use crate::launch::{Instance, Tensor};

impl Lower for LayerNorm {
    fn lower(&self, gpu: &mut Lowering, work: &Fused<Tensor>) {
        let (x, y) = (&work.inputs[0], &work.outputs[0]);
        let weight = gpu.dense(&work.inputs[1], DType::F32);
        // A kernel without a bias never reads what stands in for it.
        let bias = work.inputs.get(2).map_or(weight.clone(), |bias| gpu.dense(bias, DType::F32));
        let instance = gpu.row_wise("LayerNorm", [x, y], &weight, self).reads(&bias).writes_rows(y);
        gpu.kernel("layer_norm.cuh", instance, [x.rows().div_ceil(THREADS / 32), 1]);
    }
}

impl Lower for LayerNormGradient {
    fn support(&self, _: &[&TensorType]) -> Option<Support> {
        Some(Support::EPILOGUE)
    }

    fn lower(&self, gpu: &mut Lowering, work: &Fused<Tensor>) {
        let (dy, x) = (&work.inputs[0], &work.inputs[1]);
        let weight = gpu.dense(&work.inputs[2], DType::F32);
        let figures = gpu.temporary(DType::F32, &[x.rows(), 4]);
        let instance = gpu
            .row_wise("LayerNormFigures", [x, dy], &weight, &self.0)
            .reads_rows(dy)
            .writes(&figures);
        gpu.kernel("layer_norm.cuh", instance, [x.rows().div_ceil(THREADS / 32), 1]);

        let mut pass = gpu.pass(&work.shape, &[x, dy], &work.stages);
        let head = Instance::new(format!(
            "LayerNormGradient<{}, {}, {}, {}>",
            pass.lanes,
            x.element(),
            dy.element(),
            self.0.biased
        ))
        .reads_rows(x)
        .reads_rows(dy)
        .reads(&figures)
        .reads(&weight)
        .writes(&gpu.parts_of_sums(&mut pass, &work.outputs));
        gpu.run_pass(pass, head, &work.stages);
    }
}

impl Lowering {
    /// The start of a kernel that gives a warp to each row of `x`.
    fn row_wise(
        &mut self,
        name: &str,
        [x, other]: [&Tensor; 2],
        weight: &Tensor,
        &LayerNorm { epsilon, centered, biased }: &LayerNorm,
    ) -> Instance {
        let lanes = lanes(x.columns(), &[x, other]);
        Instance::new(format!(
            "{name}<{lanes}, {}, {}, {centered}, {biased}>",
            x.element(),
            other.element()
        ))
        .reads_rows(x)
        .reads(weight)
        .integers([x.rows(), x.columns(), self.turn_around(x.elements()).into()])
        .real(epsilon)
    }
}
