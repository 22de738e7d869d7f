//! A net of either kind, and its file.

use std::fmt;
use std::fs;
use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::library::{Folder, Parameter, WeightFile};
use crate::nnue::Nnue;
use crate::resnet::{Resnet, Shape};
use crate::rules::Size;
use crate::{Error, Result};

/// A kind of net, which comes with its own search.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Architecture {
    /// A small net of patterns, under an alpha-beta search.
    Nnue,
    /// A convolutional net with a policy, under a Monte Carlo tree search.
    #[serde(untagged)]
    Resnet(Shape),
}

impl Architecture {
    pub(crate) fn parameters(self) -> Vec<Parameter> {
        match self {
            Self::Nnue => Nnue::parameters(),
            Self::Resnet(shape) => Resnet::parameters(shape),
        }
    }
}

impl fmt::Display for Architecture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Nnue => f.write_str("NNUE"),
            Self::Resnet(it) => {
                write!(f, "ResNet, {} blocks of {} channels", it.blocks, it.channels)
            }
        }
    }
}

#[derive(Clone)]
pub enum Model {
    Nnue(Arc<Nnue>),
    Resnet(Arc<Resnet>),
}

impl Model {
    /// The name of a net in its run's folder.
    pub const FILE: &str = "model.safetensors";

    /// `tensors` are in the order of [`Architecture::parameters`].
    pub fn new(architecture: Architecture, tensors: Vec<Vec<f32>>) -> Self {
        match architecture {
            Architecture::Nnue => Self::Nnue(Nnue::rounded(tensors)),
            Architecture::Resnet(shape) => Self::Resnet(Resnet::new(shape, tensors)),
        }
    }

    pub fn architecture(&self) -> Architecture {
        match self {
            Self::Nnue(_) => Architecture::Nnue,
            Self::Resnet(net) => Architecture::Resnet(net.shape),
        }
    }

    /// Reads a run's best net, or a weight file.
    pub fn open(path: &Path) -> Result<Self> {
        if path.is_dir() {
            Folder::verify_model(path)?;
            return Self::open(&path.join(Self::FILE));
        }
        // It is only mapped, so a file that is no net is refused before it is read.
        let file = WeightFile::open(path)?;
        if !Nnue::is_in(&file) {
            return Resnet::read(&file, path).map(Self::Resnet);
        }
        Self::parse(&fs::read(path).map_err(|cause| Error::file(path, cause))?, path)
    }

    /// Reads what [`write`](Self::write) gave. Messages call it `path`.
    pub fn parse(bytes: &[u8], path: &Path) -> Result<Self> {
        let file = WeightFile::from_bytes(path, bytes)?;
        match Nnue::is_in(&file) {
            true => Nnue::parse(bytes, path).map(Self::Nnue),
            false => Resnet::read(&file, path).map(Self::Resnet),
        }
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.write(&mut bytes).expect("memory takes any write");
        bytes
    }

    pub fn write(&self, writer: &mut dyn Write) -> io::Result<()> {
        match self {
            Self::Nnue(net) => net.write(writer),
            Self::Resnet(net) => net.write(writer),
        }
    }
}

/// What a final lead is worth, from -1 to 1, if it is known to within about `spread` discs. The share
/// of the lead itself gives a search something to go by once a game is decided.
pub fn utility(lead: f32, spread: f32, size: Size) -> f32 {
    let outcome = if lead == 0.0 { 0.0 } else { (lead / spread).tanh() };
    0.75 * outcome + 0.25 * (4.0 * lead / size.area() as f32).tanh()
}
