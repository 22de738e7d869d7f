//! The weights of one net.

use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;

use super::cache::Cache;
use super::{Evaluation, Shape, forward};
use crate::library::{Folder, Graph, Mode, Net, Parameter, WeightFile, write_weights};
use crate::rules::{Board, Size};
use crate::{Error, Result};

/// 19 MB, which holds what the games in flight will come back to.
const CACHE_ENTRIES: usize = 1 << 16;

/// The weights never change, so what the net has said of a board holds for as long as it lives.
pub struct Model {
    pub shape: Shape,
    /// In the order of [`Model::parameters`].
    pub tensors: Vec<Vec<f32>>,
    pub(super) cache: Cache,
}

impl Model {
    /// The name of a net in its run's folder.
    pub const FILE: &str = "model.safetensors";

    pub fn new(shape: Shape, tensors: Vec<Vec<f32>>) -> Arc<Self> {
        Arc::new(Self { shape, tensors, cache: Cache::new(CACHE_ENTRIES) })
    }

    pub fn embedded() -> Result<Arc<Self>> {
        let name = Path::new("the embedded net");
        let file = WeightFile::from_bytes(name, include_bytes!("../../assets/default.safetensors"));
        Self::read(&file?, name)
    }

    /// Reads a run's best net, or a weight file.
    pub fn open(path: &Path) -> Result<Arc<Self>> {
        if path.is_dir() {
            Folder::verify_model(path)?;
            return Self::open(&path.join(Self::FILE));
        }
        Self::read(&WeightFile::open(path)?, path)
    }

    fn read(file: &WeightFile, path: &Path) -> Result<Arc<Self>> {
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
