//! Carries out a preprocessing and an augmentation on one picture after another.

use super::picture::{Picture, Pixels, Size, room};
use super::resize::Resizer;
use super::scale::{extremes, range_of_picture, union};
use super::{Augmentation, Preprocessing};
use crate::random::Random;

pub(super) struct Transform {
    preprocessing: Preprocessing,
    augmentation: Augmentation,
    /// Black and white, if floats are to be normalised.
    float_range: Option<[f32; 2]>,
    resizers: [Resizer; 2],
    converted: Vec<u8>,
    /// One pixel of the byte nearest to the mean, which is timm's border.
    border: Vec<f32>,
    // These three are as long as a row, so that loops over them vectorise for any channel count.
    scale: Vec<f32>,
    offset: Vec<f32>,
    zeros: Vec<f32>,
}

impl Transform {
    /// `preprocessing` must have passed its check.
    pub fn new(preprocessing: &Preprocessing, augmentation: Augmentation) -> Self {
        let Preprocessing { size, mean, std, .. } = preprocessing;
        let scale: Vec<_> = std.iter().map(|std| 1.0 / (255.0 * std)).collect();
        let offset: Vec<_> = mean.iter().zip(std).map(|(mean, std)| -mean / std).collect();
        let border =
            |(mean, std): (&f32, &f32)| ((255.0 * mean).round_ties_even() / 255.0 - mean) / std;
        Self {
            preprocessing: preprocessing.clone(),
            augmentation,
            float_range: None,
            resizers: Default::default(),
            converted: Vec::new(),
            border: mean.iter().zip(std).map(border).collect(),
            scale: scale.repeat(size.width),
            offset: offset.repeat(size.width),
            zeros: vec![0.0; size.width * mean.len()],
        }
    }

    /// Tells it the extremes of all pictures to come, if they are floats.
    pub fn with_floats(self, extremes: Option<[f32; 2]>) -> Self {
        let float_range = extremes.and_then(|it| self.preprocessing.range_of_floats(it));
        Self { float_range, ..self }
    }

    /// Writes the model's input for a picture whose channels the preprocessing accepts.
    pub fn apply(&mut self, picture: Picture<'_>, mut random: Random, out: &mut [f32]) {
        let Preprocessing { size, channels, interpolation, .. } = self.preprocessing;
        let range = match picture.pixels {
            Pixels::Bytes(_) => None,
            Pixels::Deep(values) => {
                let own = extremes(values);
                let range =
                    range_of_picture(values, own, picture.was_float, self.preprocessing.deep_range);
                self.resizers.iter_mut().for_each(|it| it.bounds = Some(union(range, own)));
                Some(range)
            }
            Pixels::Floats(_) => self.float_range,
        };
        let picture = match self.augmentation.crop(picture.size, size, &mut random) {
            Some(window) => self.resizers[0].resize(picture, window, size, interpolation),
            None => {
                let (window, size) = self.preprocessing.centre(picture.size);
                Resizer::resize_like_pillow(
                    &mut self.resizers,
                    picture,
                    window,
                    size,
                    interpolation,
                )
            }
        };

        let row = picture.size.width * channels;
        let (whole, len) = (out, picture.size.height * row);
        let out = &mut whole[..len];
        let black = match picture.pixels {
            Pixels::Bytes(mut bytes) => {
                if picture.channels != channels {
                    let converted = room(&mut self.converted, len);
                    convert(bytes, channels, converted, luma_of_bytes);
                    bytes = converted;
                }
                for (out, bytes) in out.chunks_exact_mut(row).zip(bytes.chunks_exact(row)) {
                    let coefficients = self.scale.iter().zip(&self.offset);
                    for ((out, &byte), (scale, offset)) in
                        out.iter_mut().zip(bytes).zip(coefficients)
                    {
                        *out = f32::from(byte) * scale + offset;
                    }
                }
                &self.offset
            }
            Pixels::Deep(floats) | Pixels::Floats(floats) => {
                if picture.channels == channels {
                    out.copy_from_slice(floats);
                } else {
                    convert(floats, channels, out, |[r, g, b]| 0.299 * r + 0.587 * g + 0.114 * b);
                }
                if let Some([black, white]) = range {
                    let to_byte = 255.0 / (white - black);
                    for out in out.chunks_exact_mut(row) {
                        for ((out, scale), offset) in
                            out.iter_mut().zip(&self.scale).zip(&self.offset)
                        {
                            *out = (*out - black) * to_byte * scale + offset;
                        }
                    }
                    &self.offset
                } else {
                    &self.zeros
                }
            }
        };
        if picture.size != size {
            surround(whole, picture.size, size, &self.border);
        }
        self.augmentation.displace(whole, size, black, &mut random);
    }
}

/// Moves the picture at the start of `image` to its centre, and puts the pixel `border` around it.
fn surround(image: &mut [f32], inner: Size, outer: Size, border: &[f32]) {
    let channels = border.len();
    let (top, left) = ((outer.height - inner.height) / 2, (outer.width - inner.width) / 2);
    let fill = |gap: &mut [f32]| {
        gap.chunks_exact_mut(channels).for_each(|pixel| pixel.copy_from_slice(border));
    };
    let (row, mut end) = (inner.width * channels, image.len());
    for y in (0..inner.height).rev() {
        let start = ((top + y) * outer.width + left) * channels;
        image.copy_within(y * row..(y + 1) * row, start);
        fill(&mut image[start + row..end]);
        end = start;
    }
    fill(&mut image[..end]);
}

/// Turns RGB into one channel, or grey into several.
fn convert<T: Copy>(source: &[T], channels: usize, out: &mut [T], luma: impl Fn([T; 3]) -> T) {
    match channels {
        1 => out.iter_mut().zip(source.as_chunks().0).for_each(|(out, &rgb)| *out = luma(rgb)),
        3 => out.as_chunks_mut().0.iter_mut().zip(source).for_each(|(out, &v)| *out = [v; 3]),
        _ => out.chunks_exact_mut(channels).zip(source).for_each(|(out, &v)| out.fill(v)),
    }
}

/// ITU-R 601 luma in 16-bit fixed point, which is what Pillow computes.
fn luma_of_bytes(rgb: [u8; 3]) -> u8 {
    let [r, g, b] = rgb.map(u32::from);
    ((19_595 * r + 38_470 * g + 7_471 * b + 0x8000) >> 16) as u8
}
