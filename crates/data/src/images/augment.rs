//! Random changes to training images.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::picture::Size;
use super::resize::Window;
use crate::random::Random;
use crate::{Error, Result};

/// The least share of an image's area that a random crop keeps. ImageNet's usual 0.08 needs a
/// hundred epochs to pay off.
const MIN_CROP_AREA: f64 = 0.35;
const MAX_CROP_STRETCH: f64 = 4.0 / 3.0;
/// A shift moves an image by up to its side divided by this.
const SHIFT_DIVISOR: usize = 12;

/// How training images are varied. As text: `none`, `flip`, `shift`, `shift-flip`, `crop-flip`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Augmentation {
    /// Images stay as they are.
    #[default]
    None,
    /// Half of the images are mirrored left to right.
    Flip,
    /// Images move by up to a twelfth of each side, and black fills the gap.
    Shift,
    /// Both of those.
    ShiftFlip,
    /// A random part of the image is resized, and half are mirrored. For photos.
    CropFlip,
}

impl Augmentation {
    /// Every augmentation.
    pub const ALL: &[Self] =
        &[Self::None, Self::Flip, Self::Shift, Self::ShiftFlip, Self::CropFlip];

    /// The name that parses to this augmentation.
    pub fn name(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Flip => "flip",
            Self::Shift => "shift",
            Self::ShiftFlip => "shift-flip",
            Self::CropFlip => "crop-flip",
        }
    }

    /// The part of an image to use in place of its centre, if this augmentation crops.
    pub(super) fn crop(self, source: Size, target: Size, random: &mut Random) -> Option<Window> {
        (self == Self::CropFlip).then(|| {
            let whole = Window::whole(source);
            let area = source.area() as f64 * random.between(MIN_CROP_AREA, 1.0);
            // Only exactly rounded operations: `exp` and `ln` differ between systems.
            let stretch = random.between(1.0, MAX_CROP_STRETCH);
            let stretch = if random.coin() { stretch } else { stretch.recip() };
            let aspect = stretch * target.width as f64 / target.height as f64;
            let (width, height) = ((area * aspect).sqrt(), (area / aspect).sqrt());
            let fit = (whole.width / width).min(whole.height / height).min(1.0);
            let (width, height) =
                ((width * fit).min(whole.width), (height * fit).min(whole.height));
            let left = random.between(0.0, whole.width - width);
            Window { left, top: random.between(0.0, whole.height - height), width, height }
        })
    }

    /// Mirrors and shifts a finished image. `black` is a row of what fills a gap.
    pub(super) fn displace(
        self,
        image: &mut [f32],
        size: Size,
        black: &[f32],
        random: &mut Random,
    ) {
        let channels = black.len() / size.width;
        if matches!(self, Self::Flip | Self::ShiftFlip | Self::CropFlip) && random.coin() {
            image.chunks_exact_mut(black.len()).for_each(|row| mirror(row, channels));
        }
        if matches!(self, Self::Shift | Self::ShiftFlip) {
            let mut offset = |side: usize| {
                let most = (side / SHIFT_DIVISOR).max(1).min(side - 1);
                random.below(2 * most + 1) as isize - most as isize
            };
            let (down, right) = (offset(size.height), offset(size.width));
            shift(image, down * black.len() as isize, black);
            for row in image.chunks_exact_mut(black.len()) {
                shift(row, right * channels as isize, black);
            }
        }
    }
}

fn mirror(row: &mut [f32], channels: usize) {
    match channels {
        1 => row.reverse(),
        3 => row.as_chunks_mut::<3>().0.reverse(),
        _ => {
            row.reverse();
            row.chunks_exact_mut(channels).for_each(<[f32]>::reverse);
        }
    }
}

/// Moves values by `offset`, and fills the gap with repeats of `fill`.
fn shift(values: &mut [f32], offset: isize, fill: &[f32]) {
    let (gap, kept) = (offset.unsigned_abs(), values.len() - offset.unsigned_abs());
    let gap = if offset > 0 {
        values.copy_within(..kept, gap);
        &mut values[..gap]
    } else {
        values.copy_within(gap.., 0);
        &mut values[kept..]
    };
    gap.chunks_mut(fill.len()).for_each(|part| part.copy_from_slice(&fill[..part.len()]));
}

impl fmt::Display for Augmentation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for Augmentation {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::ALL.iter().copied().find(|known| known.name() == text).ok_or_else(|| {
            let names: Vec<_> = Self::ALL.iter().map(|known| known.name()).collect();
            Error::Setting(format!("`{text}` is no augmentation: choose {}", names.join(", ")))
        })
    }
}
