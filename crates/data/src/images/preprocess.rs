//! The description of how an image becomes a model's input.

use std::path::Path;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::Augmentation;
use super::decode::decode;
use super::picture::{Canvas, Decoding, Size};
use super::resize::Window;
use super::transform::Transform;
use crate::random::{Purpose, Random};
use crate::{Error, Result};

const VERSION: u32 = 2;

/// The filter that resizes. All but `Nearest` are antialiased, as Pillow's are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Interpolation {
    /// The nearest pixel.
    Nearest,
    /// A triangle filter.
    Bilinear,
    /// A Catmull-Rom filter.
    Bicubic,
    /// A Lanczos filter of three lobes.
    Lanczos,
}

impl FromStr for Interpolation {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            "nearest" => Ok(Self::Nearest),
            "bilinear" => Ok(Self::Bilinear),
            "bicubic" => Ok(Self::Bicubic),
            "lanczos" => Ok(Self::Lanczos),
            _ => Err(Error::Setting(format!(
                "`{text}` is no interpolation: choose nearest, bilinear, bicubic or lanczos"
            ))),
        }
    }
}

/// How an image of other proportions is fitted to a size: timm's `crop_mode`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum CropMode {
    /// It keeps its proportions and covers the size, so the ends of its longer side are lost.
    #[default]
    Center,
    /// It is stretched to the size.
    Squash,
    /// It keeps its proportions and fits inside the size. The mean colour fills the rest.
    Border,
}

impl FromStr for CropMode {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            "center" => Ok(Self::Center),
            "squash" => Ok(Self::Squash),
            "border" => Ok(Self::Border),
            _ => Err(Error::Setting(format!(
                "`{text}` is no crop mode: choose center, squash or border"
            ))),
        }
    }
}

/// How an image becomes a model's input. A run stores it, so that later images are treated alike.
///
/// The image is fitted to `size / crop_fraction`, and its centre is cut out. A byte `b`
/// then becomes `(b / 255 - mean) / std`. A deeper value `v` takes the place of
/// `b / 255` as `(v - black) / (white - black)`. Floats are used as they are, unless they are plainly
/// pixels on another scale than the model's, such as 0 to 1 for a model that was trained on bytes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Preprocessing {
    version: u32,
    /// The size of the result.
    #[serde(flatten)]
    pub size: Size,
    /// The channels of the result. Grey and RGB images are converted into each other.
    pub channels: usize,
    /// One value for each channel.
    pub mean: Vec<f32>,
    /// One value for each channel.
    pub std: Vec<f32>,
    /// The share of the resized image's side that is kept: timm's `crop_pct`.
    pub crop_fraction: f64,
    /// How the image is fitted before its centre is cut out.
    #[serde(default)]
    pub crop_mode: CropMode,
    /// The filter that resizes.
    pub interpolation: Interpolation,
    /// Black and white in images of more than 8 bits. Without it, each such image is taken to have
    /// 8, 12 or 16 bits: the fewest that hold its brightest pixel.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub deep_range: Option<[f32; 2]>,
    /// Whether the model was trained on floats that were used as they are.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub trained_on_floats: bool,
}

impl Preprocessing {
    /// Bilinear resizing with no margin cut off, for as many channels as `mean` has values.
    pub fn new(size: Size, mean: Vec<f32>, std: Vec<f32>) -> Self {
        Self {
            version: VERSION,
            size,
            channels: mean.len(),
            mean,
            std,
            crop_fraction: 1.0,
            crop_mode: CropMode::Center,
            interpolation: Interpolation::Bilinear,
            deep_range: None,
            trained_on_floats: false,
        }
    }

    /// Whether it was stored as version 1. That reduces every image file to 8 bits, and its run
    /// read its data as [`Dataset::open_as_version_1`](super::Dataset::open_as_version_1) does.
    pub fn is_version_1(&self) -> bool {
        self.version == 1
    }

    pub(super) fn upgrade(&mut self) {
        self.version = self.version.max(VERSION);
    }

    /// Room for the pictures that this preprocessing takes.
    pub(super) fn canvas(&self) -> Canvas {
        let decoding = match self.deep_range {
            _ if self.is_version_1() => Decoding::Version1,
            Some(_) => Decoding::Wide,
            None => Decoding::Narrow,
        };
        Canvas { decoding, ..Canvas::default() }
    }

    /// The number of floats in one result.
    pub fn image_len(&self) -> usize {
        self.size.area() * self.channels
    }

    /// Reads an image file as `[height, width, channels]`.
    pub fn load(&self, path: impl AsRef<Path>) -> Result<Vec<f32>> {
        let path = path.as_ref();
        self.check()?;
        let mut canvas = self.canvas();
        let picture = decode(path, &mut canvas).map_err(|cause| Error::file(path, cause))?;
        self.accepts(picture.channels).map_err(|cause| Error::file(path, cause))?;
        let mut out = vec![0.0; self.image_len()];
        let unused = Random::new(Purpose::Augmentation, &[]);
        Transform::new(self, Augmentation::None).apply(picture, unused, &mut out);
        Ok(out)
    }

    pub(super) fn check(&self) -> Result<()> {
        let Self { version, channels, mean, std, crop_fraction, .. } = self;
        self.size.check(*channels)?;
        let problem = if !(1..=VERSION).contains(version) {
            format!(
                "it has version {version}, and this release reads up to {VERSION}; upgrade shardwise"
            )
        } else if mean.len() != *channels || std.len() != *channels {
            format!("mean {mean:?} and std {std:?} must each have {channels} values")
        } else if !mean.iter().all(|m| m.is_finite()) || !std.iter().all(|s| s.is_normal()) {
            format!("mean {mean:?} and std {std:?} must be finite, and std must not be 0")
        } else if !(0.01..=1.0).contains(crop_fraction) {
            format!("the crop fraction is {crop_fraction}, and must be from 0.01 to 1")
        } else if let Some([black, white]) = self.deep_range
            && !(black < white && (white - black).is_normal())
        {
            format!("the deep range is {black} to {white}, and must rise")
        } else {
            return Ok(());
        };
        Err(Error::Setting(format!("the preprocessing cannot be used: {problem}")))
    }

    /// Checks that images of `channels` channels can be converted.
    pub(super) fn accepts(&self, channels: usize) -> Result<()> {
        if channels == self.channels || channels == 1 || (channels, self.channels) == (3, 1) {
            return Ok(());
        }
        Err(Error::Setting(format!(
            "the images have {channels} channels, but the model takes {}; only grey and RGB \
             images are converted",
            self.channels
        )))
    }

    /// The part of an image that resizing and then cropping would keep, with the roundings of
    /// timm and torchvision. Resizing just that window gives the same pixels for less work.
    ///
    /// The size is that of the window's pixels, which falls short only where there is a border.
    pub(super) fn centre(&self, source: Size) -> (Window, Size) {
        let sides = [source.height, source.width].map(|side| side as f64);
        let [height, width] = sides;
        let wanted = [self.size.height, self.size.width].map(|side| side as f64);
        let cover = wanted.map(|side| (side / self.crop_fraction).floor());
        let shrunk = |ratio: f64| sides.map(|side| (side / ratio).round_ties_even().max(1.0));
        let resized = match self.crop_mode {
            CropMode::Center if cover[0] == cover[1] => {
                sides.map(|side| (cover[0] * side / height.min(width)).floor())
            }
            CropMode::Center => shrunk((height / cover[0]).min(width / cover[1])),
            CropMode::Border => shrunk((height / cover[0]).max(width / cover[1])),
            CropMode::Squash => cover,
        };
        let kept = [0, 1].map(|axis| wanted[axis].min(resized[axis]));
        let span = |axis: usize, side: f64| {
            let start = ((resized[axis] - kept[axis]) / 2.0).round_ties_even();
            (start * side / resized[axis], kept[axis] * side / resized[axis])
        };
        let ((top, height), (left, width)) = (span(0, height), span(1, width));
        (Window { left, top, width, height }, Size::new(kept[0] as usize, kept[1] as usize))
    }
}
