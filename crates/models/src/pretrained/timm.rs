//! timm's checkpoints: a `config.json` and a `model.safetensors`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::files::{check_weights_name, field, is_set};
use super::{CONFIG, Files, MAX_CLASSES, PretrainedError, decimal, unsupported};
use crate::{Architecture, Classifier};

/// The names of average pooling, which a family has unless its arguments name another.
const AVERAGE_POOLS: [&str; 3] = ["avg", "fast", "fastavg"];
const CROP_MODES: [&str; 3] = ["center", "squash", "border"];
/// The keys of `model_args` that are read, or that only concern fresh weights.
const KNOWN_ARGUMENTS: [&str; 5] =
    ["in_chans", "num_classes", "global_pool", "drop_rate", "zero_init_last"];
/// The keys of `model_args` for kinds of dropout that training leaves out.
const OTHER_DROPOUT: [&str; 2] = ["drop_path_rate", "drop_block_rate"];
const USUAL_CLASSES: usize = 1000;
const MAX_CHANNELS: usize = 1 << 16;

/// The names of ImageNet's 1,000 classes, in the order of a pretrained model's logits.
///
/// They are those that torchvision (BSD-3-Clause) lists for the ILSVRC 2012 classes.
pub fn imagenet_classes() -> impl Iterator<Item = &'static str> {
    include_str!("imagenet_classes.txt").lines()
}

/// The WordNet ids of the same classes, such as `n01440764`, by which ImageNet's folders are named.
///
/// They are those that timm (Apache-2.0) lists.
pub fn imagenet_synsets() -> impl Iterator<Item = &'static str> {
    include_str!("imagenet_synsets.txt").lines()
}

/// A trained classifier from Hugging Face, or from a folder of the same form.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Pretrained {
    /// The model.
    pub classifier: Classifier,
    /// The name of each class: the checkpoint's own, else ImageNet's for 1,000 classes, else
    /// their numbers. There is none if its weights have no head.
    pub class_names: Vec<String>,
    /// How it expects its images.
    pub preprocessing: Preprocessing,
    /// Its weights, for [`WeightFile::open`](shardwise_nn::WeightFile::open).
    pub weights: PathBuf,
    pub(crate) unapplied_dropout: Vec<&'static str>,
}

/// How images were prepared when a checkpoint was evaluated.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Preprocessing {
    /// The channels of an image.
    pub channels: usize,
    /// The height and width after cropping.
    pub image_size: [usize; 2],
    /// An image is scaled to `image_size / crop_fraction`, and its centre is kept.
    pub crop_fraction: f64,
    /// How it is scaled to that size, by timm's name: to cover it (`center`), to fill it exactly
    /// (`squash`), or to fit within it (`border`).
    #[serde(default = "usual_crop_mode")]
    pub crop_mode: String,
    /// The filter for scaling, by Pillow's name: `bicubic`, `bilinear` or another.
    pub interpolation: String,
    /// What is subtracted from each channel, on a scale of 0 to 1.
    pub mean: Vec<f32>,
    /// What each channel is then divided by.
    pub std: Vec<f32>,
}

fn usual_crop_mode() -> String {
    CROP_MODES[0].into()
}

impl Pretrained {
    /// Opens the folder `model` or, if there is none, the Hugging Face model with that id, of
    /// the form `timm/NAME.TAG`. What the standard cache lacks is downloaded into it.
    pub fn open(model: impl AsRef<Path>) -> Result<Self, PretrainedError> {
        super::open(model.as_ref(), Self::from_files)
    }

    /// The weights are asked for last, so that a model that will be refused is not downloaded.
    pub(crate) fn from_files(files: &Files, json: &Value) -> Result<Self, String> {
        let in_config = |cause| files.in_file(CONFIG, cause);
        let config = Config::new(json).map_err(in_config)?;
        let architecture = config.architecture().map_err(in_config)?;
        let preprocessing = config.preprocessing().map_err(in_config)?;
        let class_names = config.class_names().map_err(in_config)?;
        let dropout = config.dropout().map_err(in_config)?;
        let classes = if class_names.is_empty() { USUAL_CLASSES } else { class_names.len() };
        let classifier = Classifier { dropout, ..Classifier::new(architecture, classes) };
        let named = match files {
            Files::Hub(_) => config.weights_name().map_err(in_config)?,
            Files::Folder(_) => None,
        };
        let weights = files.weights(named.as_deref())?;
        let unapplied_dropout =
            OTHER_DROPOUT.into_iter().filter(|&key| is_set(&config.arguments[key])).collect();
        Ok(Self { classifier, class_names, preprocessing, weights, unapplied_dropout })
    }
}

impl Classifier {
    /// The `config.json` with which timm loads this model's weights, if it has the same layers.
    /// `preprocessing` has the keys of `pretrained_cfg` other than the size.
    #[doc(hidden)]
    pub fn timm_config(
        &self,
        input_size @ [channels, height, width]: [usize; 3],
        mut preprocessing: Value,
        class_names: &[String],
    ) -> Option<Value> {
        let spec = self.architecture.spec();
        spec.timm_arguments?;
        let mut arguments = json!({ "in_chans": channels, "drop_rate": decimal(self.dropout) });
        if spec.recipe.has_fixed_size {
            arguments["img_size"] = [height, width].into();
        }
        preprocessing["input_size"] = input_size.into();
        preprocessing["fixed_input_size"] = spec.recipe.has_fixed_size.into();
        preprocessing["classifier"] = spec.head.into();
        Some(json!({
            "architecture": spec.name,
            "num_classes": self.classes,
            "label_names": class_names,
            "pretrained_cfg": preprocessing,
            "model_args": arguments,
        }))
    }
}

/// The parts of a `config.json`. What they leave out has timm's default.
struct Config<'a> {
    top: &'a Value,
    architecture: &'a str,
    /// `pretrained_cfg`, whose keys an older config has at its top.
    pretrained: &'a Value,
    /// `model_args`, which go to the model's constructor.
    arguments: &'a Value,
}

impl<'a> Config<'a> {
    fn new(top: &'a Value) -> Result<Self, String> {
        let Some(architecture) = field(top, "architecture")? else {
            // The configs of `transformers` name their model in other ways.
            return Err(match top["architectures"][0].as_str().or(top["model_type"].as_str()) {
                Some(name) => unsupported(name),
                None => "it is not the config of a timm model or of transformers: it has \
                         neither `architecture` nor `model_type`"
                    .into(),
            });
        };
        for key in ["pretrained_cfg", "model_args"] {
            field::<Map<_, _>>(top, key)?;
        }
        let pretrained = top.get("pretrained_cfg").unwrap_or(top);
        Ok(Self { top, architecture, pretrained, arguments: &top["model_args"] })
    }

    fn architecture(&self) -> Result<Architecture, String> {
        // A tag after the name only says how the weights were trained.
        let name = self.architecture.split('.').next();
        let known = name.and_then(|name| name.parse::<Architecture>().ok());
        let (architecture, usual) = (known.and_then(|it| Some((it, it.spec().timm_arguments?()))))
            .ok_or_else(|| unsupported(self.architecture))?;

        // These change what is computed, though they may leave every shape as it is.
        let pool = field(self.arguments, "global_pool")?.or(field(self.top, "global_pool")?);
        let own = usual["global_pool"].as_str().unwrap_or(AVERAGE_POOLS[0]);
        let is_average = |pool| AVERAGE_POOLS.contains(&pool);
        if let Some(pool) =
            pool.filter(|&pool| pool != own && !(is_average(pool) && is_average(own)))
        {
            return Err(format!("`global_pool` is {pool:?}, and only {own:?} is supported"));
        }
        if is_set(&self.pretrained["label_offset"]) {
            return Err("it sets `label_offset`, which is not supported".into());
        }
        let is_supported = |key: &str, value: &Value| {
            KNOWN_ARGUMENTS.contains(&key)
                || OTHER_DROPOUT.contains(&key)
                || (key == "img_size" && architecture.recipe().has_fixed_size)
                || usual.get(key) == Some(value)
        };
        let mut arguments = self.arguments.as_object().into_iter().flatten();
        match arguments.find(|(key, value)| !is_supported(key, value)) {
            Some((key, _)) => Err(format!("`model_args` sets {key:?}, which is not supported")),
            None => Ok(architecture),
        }
    }

    fn dropout(&self) -> Result<f32, String> {
        match field(self.arguments, "drop_rate")?.unwrap_or(0.0) {
            rate @ 0.0..1.0 => Ok(rate),
            rate => Err(format!("`drop_rate` is {rate}, and must be at least 0 and below 1")),
        }
    }

    fn classes(&self) -> Result<usize, String> {
        const KEY: &str = "num_classes";
        let classes =
            field(self.top, KEY)?.or(field(self.pretrained, KEY)?).unwrap_or(USUAL_CLASSES);
        match field::<usize>(self.arguments, KEY)? {
            _ if classes > MAX_CLASSES => {
                Err(format!("`{KEY}` is {classes}, and must be at most {MAX_CLASSES}"))
            }
            // timm would then draw a new head in place of the trained one.
            Some(other) if other != classes => {
                Err(format!("`{KEY}` is {classes}, but {other} in `model_args`; make them agree"))
            }
            _ => Ok(classes),
        }
    }

    fn class_names(&self) -> Result<Vec<String>, String> {
        let classes = self.classes()?;
        let numbers = || (0..classes).map(|class| class.to_string()).collect();
        let places = [
            (self.top, "label_names"),
            (self.pretrained, "label_names"),
            (self.pretrained, "labels"),
        ];
        let Some((part, key)) = places.into_iter().find(|&(part, key)| is_set(&part[key])) else {
            return Ok(match classes {
                USUAL_CLASSES => imagenet_classes().map(String::from).collect(),
                _ => numbers(),
            });
        };
        if !part[key].is_object() {
            let names: Vec<String> = field(part, key)?.unwrap_or_default();
            return match names.len() {
                count if count == classes => Ok(names),
                count => Err(format!("it has {count} `{key}` for {classes} classes")),
            };
        }
        // A map from indices to names may leave classes out.
        let mut names: Vec<String> = numbers();
        for (index, name) in field::<BTreeMap<&str, String>>(part, key)?.unwrap_or_default() {
            let class = index.trim().parse::<usize>().ok().filter(|&class| class < classes);
            let unknown =
                || format!("`{key}` has the key {index:?}, which is none of 0 to {}", classes - 1);
            names[class.ok_or_else(unknown)?] = name;
        }
        Ok(names)
    }

    /// As `timm.data.resolve_model_data_config` gives it, and so without the `test_` keys.
    fn preprocessing(&self) -> Result<Preprocessing, String> {
        let config = self.pretrained;
        let [channels, height, width] = field(config, "input_size")?.unwrap_or([3, 224, 224]);
        let channels = field(self.arguments, "in_chans")?.unwrap_or(channels);
        let [height, width] = match self.arguments["img_size"].as_u64() {
            Some(side) => [side as usize; 2],
            None => field(self.arguments, "img_size")?.unwrap_or([height, width]),
        };
        if !(1..=MAX_CHANNELS).contains(&channels) || height == 0 || width == 0 {
            return Err(format!(
                "`input_size` and `in_chans` give {:?}, which must be positive and have at most \
                 {MAX_CHANNELS} channels",
                [channels, height, width]
            ));
        }
        let for_each_channel = |key, usual: [f32; 3]| {
            field::<Vec<f32>>(config, key).map(|values| match values.as_deref() {
                None | Some([]) => usual.into(),
                Some(&[value]) => vec![value; channels],
                Some(values) => values.to_vec(),
            })
        };
        let mean = for_each_channel("mean", [0.485, 0.456, 0.406])?;
        let std = for_each_channel("std", [0.229, 0.224, 0.225])?;
        let crop_fraction = field(config, "crop_pct")?.unwrap_or(0.875);
        let crop_mode = field(config, "crop_mode")?.unwrap_or_else(usual_crop_mode);
        let interpolation = field(config, "interpolation")?.unwrap_or_else(|| "bicubic".into());
        if mean.len() != channels || std.len() != channels || std.iter().any(|&s| s <= 0.0) {
            Err(format!("`mean` and a positive `std` are needed for each of {channels} channels"))
        } else if !(0.1..=1.0).contains(&crop_fraction) {
            Err(format!("`crop_pct` is {crop_fraction}, and must be from 0.1 to 1"))
        } else if !CROP_MODES.contains(&&crop_mode[..]) {
            Err(format!("`crop_mode` is {crop_mode:?}, and must be one of {CROP_MODES:?}"))
        } else {
            let image_size = [height, width];
            Ok(Preprocessing {
                channels,
                image_size,
                crop_fraction,
                crop_mode,
                interpolation,
                mean,
                std,
            })
        }
    }

    /// The weights' file on the hub, if it is not the usual. timm prefers a pickle's safe twin.
    fn weights_name(&self) -> Result<Option<String>, String> {
        const KEY: &str = "hf_hub_filename";
        let name = match field::<&str>(self.pretrained, KEY)? {
            None | Some("" | "pytorch_model.bin") => return Ok(None),
            Some(name) => {
                name.strip_suffix(".bin").map_or(name.into(), |it| format!("{it}.safetensors"))
            }
        };
        check_weights_name(KEY, &name).map(|()| Some(name))
    }
}
