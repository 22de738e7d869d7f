//! What a learner's steps will take, before it has any weights.

use shardwise_comm::Compression;
use shardwise_nn::{Layout, Parameter};

use super::plans::Pass;
use super::{Coupling, Learner};
use crate::Result;
use crate::memory::Footprint;

impl Learner {
    /// The operations of a step on `shape`, or of one part of a step whose gradients are
    /// `accumulated`.
    pub fn step_flops(&mut self, shape: usize, accumulated: bool) -> Result<u64> {
        let pass =
            if accumulated { Pass::Gradients { shape, adds: true } } else { Pass::Step(shape) };
        Ok(self.prepare(pass)?.flops())
    }

    /// The plans that train on `batches`, each of which is the workers' shares of its parts. They
    /// are kept for the steps to come.
    pub fn training_footprint(
        &mut self,
        batches: &[Vec<Vec<usize>>],
        accumulated: bool,
        compression: Compression,
    ) -> Result<Footprint> {
        let before = self.swap_compression(compression);
        let mut footprint = Footprint::default();
        let added =
            batches.iter().try_for_each(|it| self.add_step(it, accumulated, &mut footprint));
        self.swap_compression(before);
        added.map(|()| footprint)
    }

    fn add_step(
        &mut self,
        parts: &[Vec<usize>],
        accumulated: bool,
        to: &mut Footprint,
    ) -> Result<()> {
        let mut parts: Vec<_> = parts.iter().filter(|it| it.iter().any(|&own| own > 0)).collect();
        parts.dedup();
        for (index, shares) in parts.into_iter().enumerate() {
            let shape @ 1.. = self.deal(shares) else { continue };
            if !accumulated {
                to.add(self.prepare(Pass::Step(shape))?);
                continue;
            }
            to.add(self.prepare(Pass::Gradients { shape, adds: true })?);
            if index == 0 {
                to.add(self.prepare(Pass::Gradients { shape, adds: false })?);
            }
        }
        if accumulated {
            let with_gradient = self.trainable().count();
            to.add(self.prepare(Pass::Apply { with_gradient })?);
        }
        if self.coupling() == Coupling::Weights {
            to.add(self.prepare(Pass::Average)?);
        }
        Ok(())
    }

    fn swap_compression(&mut self, compression: Compression) -> Compression {
        let swap = |it: &mut super::Teamwork| std::mem::replace(&mut it.compression, compression);
        self.teamwork.as_mut().map_or(compression, swap)
    }

    /// The most that the host holds beside the states while it draws, reads or writes one of them.
    pub fn bytes_to_read_a_tensor(&self) -> u64 {
        let elements = |it: &Parameter| match (it.layout, self.layout_of(it)) {
            // Files have its axes in another order.
            (Layout::Convolution, _) => 3 * it.elements(),
            // It is drawn whole, and then cut.
            (_, Some(_)) => 2 * it.elements(),
            _ => it.elements(),
        };
        (self.parameters.iter().map(elements).max().unwrap_or(0) * size_of::<f32>()) as u64
    }
}
