//! The weights of one ResNet.

use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;

use super::cache::Cache;
use super::{Evaluation, Shape, forward};
use crate::library::{Graph, Mode, Net, Parameter, WeightFile, write_weights};
use crate::rules::{Board, Size};
use crate::{Error, Result};

/// 19 MB, which holds what the games in flight will come back to.
const CACHE_ENTRIES: usize = 1 << 16;

/// The weights never change, so what the net has said of a board holds for as long as it lives.
pub struct Resnet {
    pub shape: Shape,
    /// In the order of [`Resnet::parameters`].
    pub tensors: Vec<Vec<f32>>,
    pub(super) cache: Cache,
}

impl Resnet {
    pub fn new(shape: Shape, tensors: Vec<Vec<f32>>) -> Arc<Self> {
        Arc::new(Self { shape, tensors, cache: Cache::new(CACHE_ENTRIES) })
    }

    /// With seeded weights that favour some moves and some positions.
    #[cfg(test)]
    pub fn untrained(shape: Shape) -> Arc<Self> {
        let mut rng = fastrand::Rng::with_seed(0);
        let mut draw = |it: &Parameter| {
            let middle = if it.shape.len() > 1 { 0.0 } else { 0.5 };
            (0..it.elements()).map(|_| middle + 0.4 * (rng.f32() - 0.5)).collect()
        };
        Self::new(shape, Self::parameters(shape).iter().map(&mut draw).collect())
    }

    pub fn read(file: &WeightFile, path: &Path) -> Result<Arc<Self>> {
        let has_block =
            |block: &usize| file.shape(&format!("blocks.{block}.conv1.weight")).is_some();
        let shape = match (file.shape("conv.weight"), file.shape("outcome.weight")) {
            (Some(&[channels, ..]), Some(_)) if (1..=Shape::MAX.channels).contains(&channels) => {
                Shape { blocks: (0..Shape::MAX.blocks).take_while(has_block).count(), channels }
            }
            _ => return Err(Error::file(path, "it is not a net of `shardwise othello train`")),
        };
        let parameters = Self::parameters(shape);
        file.check(&parameters, None)?;
        let tensors = parameters.iter().map(|it| Ok(file.read(it)?));
        Ok(Self::new(shape, tensors.collect::<Result<_>>()?))
    }

    pub fn write(&self, writer: &mut dyn Write) -> io::Result<()> {
        let parameters = Self::parameters(self.shape);
        write_weights(writer, &parameters, |name| {
            Some(&self.tensors[parameters.iter().position(|it| it.name == name)?])
        })
    }

    pub fn parameters(shape: Shape) -> Vec<Parameter> {
        Net::build(&Graph::new(), Mode::Inference, |net| forward(net, shape, Size::EIGHT, 1)).1
    }

    /// What the net has said of `board`, or of one of its images, if that is still known.
    pub fn recall(&self, board: Board) -> Option<Evaluation> {
        self.cache.recall(board)
    }
}
