//! Pools and their gradients.

use shardwise_graph::TensorType;
use shardwise_graph::fused::{Fused, Stage, Support};
use shardwise_graph::ops::{Pool, PoolGradient, PoolKind, Regions, Window};

use super::Lowering;
use super::composites::Lower;
use crate::launch::{Instance, Tensor};

/// The types of the two axes.
fn axes(regions: &Regions) -> String {
    let axis = |axis: usize| match regions {
        Regions::Sliding(Window { kernel, stride, padding: [padding, _], .. }) => {
            format!("Sliding<{}, {}, {}>", kernel[axis], stride[axis], padding[axis])
        }
        Regions::Adaptive(_) => "Adaptive".into(),
        Regions::Interpolated(_) => unreachable!("an interpolation is decomposed"),
    };
    format!("{}, {}", axis(0), axis(1))
}

fn has_kernel(pool: &Pool) -> bool {
    !matches!(pool.regions, Regions::Interpolated(_))
}

fn sizes(images: &[usize], pooled: &[usize]) -> [usize; 4] {
    [images[1], pooled[1], images[2], pooled[2]]
}

impl Lower for Pool {
    fn support(&self, _: &[&TensorType]) -> Option<Support> {
        has_kernel(self).then_some(Support { epilogue: false, activation: true })
    }

    fn lower(&self, gpu: &mut Lowering, work: &Fused<Tensor>) {
        let (images, stages) = (&work.inputs[0], [Stage::Store(work.outputs[0].clone())]);
        let winners = work.outputs.get(1);
        let mut pass = gpu.pass(
            &work.shape,
            &[images].into_iter().chain(winners).collect::<Vec<_>>(),
            &stages,
        );
        // A window is several loads already.
        pass.in_flight = 1;
        let norm = gpu.norm(work.activation.as_ref());
        let activator = if work.activation.is_some() { "Activation" } else { &norm.ty };
        let common =
            format!("{}, {}, {}, {activator}", pass.lanes, images.element(), axes(&self.regions));
        let head = Instance::new(match winners {
            Some(winners) => format!("MaxPool<{common}, {}>", winners.element()),
            None => format!("AveragePool<{common}>"),
        });
        let head =
            head.reads_rows(images).integers(sizes(&images.shape, &work.shape)).holding([&norm]);
        gpu.run_pass(pass, winners.into_iter().fold(head, Instance::writes_rows), &stages);
    }
}

impl Lower for PoolGradient {
    fn support(&self, _: &[&TensorType]) -> Option<Support> {
        has_kernel(&self.pool).then_some(Support::EPILOGUE)
    }

    fn lower(&self, gpu: &mut Lowering, work: &Fused<Tensor>) {
        let (dy, winners) = (&work.inputs[0], &work.inputs[1..]);
        let mut pass = gpu.pass(&work.shape, &work.inputs.iter().collect::<Vec<_>>(), &work.stages);
        pass.in_flight = pass.in_flight.min(2);
        let common = format!("{}, {}, {}", pass.lanes, dy.element(), axes(&self.pool.regions));
        let head = Instance::new(match self.pool.kind {
            PoolKind::Max => format!("MaxPoolGradient<{common}, {}>", winners[0].element()),
            PoolKind::Average => format!("AveragePoolGradient<{common}>"),
        });
        let head = head.reads_rows(dy).integers(sizes(&work.shape, &dy.shape));
        gpu.run_pass(pass, winners.iter().fold(head, Instance::reads_rows), &work.stages);
    }
}
