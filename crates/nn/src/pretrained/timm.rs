//! timm's checkpoints: a `config.json` and a `model.safetensors`.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{Files, PretrainedError};
use crate::{Architecture, Classifier, zoo};

/// The architectures whose timm version has the same layers and names as the zoo's.
const SUPPORTED: &[Architecture] =
    &[Architecture::ResNet18, Architecture::ResNet50, Architecture::ResNet101];

/// The names of ImageNet's 1,000 classes, in the order of a pretrained model's logits.
///
/// They are those that torchvision (BSD-3-Clause) lists for the ILSVRC 2012 classes.
pub fn imagenet_classes() -> impl Iterator<Item = &'static str> {
    include_str!("imagenet_classes.txt").lines()
}

/// A trained classifier from Hugging Face, or from a folder of the same form.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Pretrained {
    /// The model.
    pub classifier: Classifier,
    /// The name of each class: the checkpoint's own, else ImageNet's for 1,000 classes, else
    /// their numbers.
    pub class_names: Vec<String>,
    /// How it expects its images.
    pub preprocessing: Preprocessing,
    /// Its weights, for [`WeightFile::open`](crate::WeightFile::open).
    pub weights: PathBuf,
}

/// How images were prepared when a checkpoint was evaluated.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Preprocessing {
    /// The channels of an image.
    pub channels: usize,
    /// The height and width after cropping.
    pub image_size: [usize; 2],
    /// An image is scaled until it covers `image_size / crop_fraction`, and its centre is kept.
    pub crop_fraction: f64,
    /// The filter for scaling, by Pillow's name: `bicubic`, `bilinear` or another.
    pub interpolation: String,
    /// What is subtracted from each channel, on a scale of 0 to 1.
    pub mean: Vec<f32>,
    /// What each channel is then divided by.
    pub std: Vec<f32>,
}

impl Pretrained {
    /// Opens the folder `model` or, if there is none, the Hugging Face model with that id, such
    /// as `timm/resnet18.a1_in1k`. What the standard cache lacks is downloaded into it.
    pub fn open(model: impl AsRef<Path>) -> Result<Self, PretrainedError> {
        super::open(model.as_ref(), Self::from_files)
    }

    /// The weights are asked for last, so that a model that will be refused is not downloaded.
    pub(super) fn from_files(files: &Files, json: &Value) -> Result<Self, String> {
        let in_config = |cause| files.in_config(cause);
        let config = Config::parse(json).map_err(in_config)?;
        let architecture = config.architecture().map_err(in_config)?;
        let preprocessing = config.pretrained_cfg.preprocessing().map_err(in_config)?;
        let class_names = config.class_names().map_err(in_config)?;
        let classifier = Classifier::new(architecture, class_names.len());
        Ok(Self { classifier, class_names, preprocessing, weights: files.weights()? })
    }
}

#[derive(Deserialize)]
struct Config {
    architecture: String,
    num_classes: Option<usize>,
    global_pool: Option<String>,
    label_names: Option<Vec<String>>,
    #[serde(default)]
    model_args: Map<String, Value>,
    pretrained_cfg: PretrainedCfg,
}

#[derive(Deserialize)]
struct PretrainedCfg {
    input_size: [usize; 3],
    num_classes: Option<usize>,
    crop_pct: Option<f64>,
    interpolation: Option<String>,
    mean: Vec<f32>,
    std: Vec<f32>,
}

impl Config {
    fn parse(json: &Value) -> Result<Self, String> {
        Self::deserialize(json).map_err(|error| {
            // The configs of `transformers` name their model in other ways.
            match json["architectures"][0].as_str().or(json["model_type"].as_str()) {
                Some(name) => unsupported(name),
                None => format!("it is not the config of a timm model or of GPT-2: {error}"),
            }
        })
    }

    fn architecture(&self) -> Result<Architecture, String> {
        let known = SUPPORTED.iter().find(|known| known.name() == self.architecture);
        let architecture = *known.ok_or_else(|| unsupported(&self.architecture))?;
        // These change what is computed, though they may leave every shape as it is.
        if let Some(pool) = self.global_pool.as_ref().filter(|pool| *pool != "avg") {
            return Err(format!("`global_pool` is {pool:?}, and only \"avg\" is supported"));
        }
        let harmless = ["in_chans", "num_classes", "drop_rate", "drop_path_rate"];
        match self.model_args.keys().find(|key| !harmless.contains(&key.as_str())) {
            Some(key) => Err(format!("`model_args` sets {key:?}, which is not supported")),
            None => Ok(architecture),
        }
    }

    fn class_names(self) -> Result<Vec<String>, String> {
        // Each class gets a name before any weights show that it exists.
        const MAX_CLASSES: usize = 1_000_000;
        let classes = self.num_classes.or(self.pretrained_cfg.num_classes).unwrap_or(1000);
        match self.label_names {
            _ if !(1..=MAX_CLASSES).contains(&classes) => {
                Err(format!("`num_classes` is {classes}, and must be from 1 to {MAX_CLASSES}"))
            }
            Some(names) if names.len() == classes => Ok(names),
            Some(names) => {
                Err(format!("it has {} `label_names` for {classes} classes", names.len()))
            }
            None if classes == 1000 => Ok(imagenet_classes().map(String::from).collect()),
            None => Ok((0..classes).map(|class| class.to_string()).collect()),
        }
    }
}

impl PretrainedCfg {
    fn preprocessing(&self) -> Result<Preprocessing, String> {
        let [channels, height, width] = self.input_size;
        // The defaults are timm's.
        let crop_fraction = self.crop_pct.unwrap_or(0.875);
        let interpolation = self.interpolation.clone().unwrap_or_else(|| "bicubic".into());
        let (mean, std) = (self.mean.clone(), self.std.clone());
        if self.input_size.contains(&0) {
            Err(format!("`input_size` is {:?}, and must be positive", self.input_size))
        } else if mean.len() != channels || std.len() != channels || std.iter().any(|&s| s <= 0.0) {
            Err(format!("`mean` and a positive `std` are needed for each of {channels} channels"))
        } else if !(0.1..=1.0).contains(&crop_fraction) {
            Err(format!("`crop_pct` is {crop_fraction}, and must be from 0.1 to 1"))
        } else {
            let image_size = [height, width];
            Ok(Preprocessing { channels, image_size, crop_fraction, interpolation, mean, std })
        }
    }
}

pub(super) fn unsupported(name: &str) -> String {
    let (name, supported) = (name.escape_debug(), zoo::names(SUPPORTED));
    format!(
        "the architecture `{name}` is not supported; use GPT-2, or a timm checkpoint of {supported}"
    )
}
