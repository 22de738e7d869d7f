//! The description of how an image becomes a model's input.

use std::path::Path;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::Augmentation;
use super::decode::decode;
use super::picture::{Canvas, Size};
use super::resize::Window;
use super::transform::Transform;
use crate::random::{Purpose, Random};
use crate::{Error, Result};

const VERSION: u32 = 1;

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

/// How an image becomes a model's input. A run stores it, so that later images are treated alike.
///
/// The image is resized to cover `size / crop_fraction`, and its centre is cut out. A byte `b`
/// then becomes `(b / 255 - mean) / std`. Floats are always used as they are.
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
    /// The filter that resizes.
    pub interpolation: Interpolation,
}

impl Preprocessing {
    /// Bilinear resizing with no margin cut off, for as many channels as `mean` has values.
    pub fn new(size: Size, mean: Vec<f32>, std: Vec<f32>) -> Self {
        let (channels, interpolation) = (mean.len(), Interpolation::Bilinear);
        Self { version: VERSION, size, channels, mean, std, crop_fraction: 1.0, interpolation }
    }

    /// The number of floats in one result.
    pub fn image_len(&self) -> usize {
        self.size.area() * self.channels
    }

    /// Reads an image file as `[height, width, channels]`.
    pub fn load(&self, path: impl AsRef<Path>) -> Result<Vec<f32>> {
        let path = path.as_ref();
        self.check()?;
        let mut canvas = Canvas::default();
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
        let problem = if *version != VERSION {
            format!("it has version {version}, and this release reads {VERSION}; upgrade shardwise")
        } else if mean.len() != *channels || std.len() != *channels {
            format!("mean {mean:?} and std {std:?} must each have {channels} values")
        } else if !mean.iter().all(|m| m.is_finite()) || !std.iter().all(|s| s.is_normal()) {
            format!("mean {mean:?} and std {std:?} must be finite, and std must not be 0")
        } else if !(0.01..=1.0).contains(crop_fraction) {
            format!("the crop fraction is {crop_fraction}, and must be from 0.01 to 1")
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
    pub(super) fn centre(&self, source: Size) -> Window {
        let [height, width] = [source.height, source.width].map(|side| side as f64);
        let kept = [self.size.height, self.size.width].map(|side| side as f64);
        let cover = kept.map(|side| (side / self.crop_fraction).floor());
        let resized = if cover[0] == cover[1] {
            [height, width].map(|side| (cover[0] * side / height.min(width)).floor())
        } else {
            let ratio = (height / cover[0]).min(width / cover[1]);
            [height, width].map(|side| (side / ratio).round_ties_even())
        };
        let span = |axis: usize, side: f64| {
            let start = ((resized[axis] - kept[axis]) / 2.0).round_ties_even();
            (start * side / resized[axis], kept[axis] * side / resized[axis])
        };
        let ((top, height), (left, width)) = (span(0, height), span(1, width));
        Window { left, top, width, height }
    }
}
