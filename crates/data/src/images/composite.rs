//! A decoded image, of any depth and with any alpha, as a person sees it on white.

use image::DynamicImage;

use super::scale::FLOAT_WHITE;
use crate::error::{Cause, fail};

/// Beyond this, a float TIFF holds marks for missing data, not light.
const MAX_FLOAT: f32 = 1e9;

/// How alpha relates to the colour beside it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Alpha {
    Straight,
    /// The colour has been multiplied by alpha already.
    Premultiplied,
}

/// Grey or RGB bytes.
pub(super) fn bytes(image: DynamicImage, alpha: Alpha) -> Vec<u8> {
    match (image.color().has_color(), image.color().has_alpha()) {
        (false, false) => image.into_luma8().into_raw(),
        (false, true) => bytes_on_white::<2>(&image.into_luma_alpha8(), alpha),
        (true, false) => image.into_rgb8().into_raw(),
        (true, true) => bytes_on_white::<4>(&image.into_rgba8(), alpha),
    }
}

/// Composites pixels of `N` channels, the last of them alpha.
fn bytes_on_white<const N: usize>(pixels: &[u8], kind: Alpha) -> Vec<u8> {
    let mut out = vec![0; pixels.len() / N * (N - 1)];
    for (out, pixel) in out.chunks_exact_mut(N - 1).zip(pixels.as_chunks::<N>().0) {
        let alpha = pixel[N - 1];
        for (out, &value) in out.iter_mut().zip(pixel) {
            *out = match kind {
                Alpha::Straight => {
                    255 - ((u16::from(255 - value) * u16::from(alpha) + 127) / 255) as u8
                }
                Alpha::Premultiplied => value.saturating_add(255 - alpha),
            };
        }
    }
    out
}

/// The grey or RGB values of an image of 16-bit integers or of floats, on the integers' scale.
pub(super) fn deep(image: &DynamicImage, alpha: Alpha, out: &mut Vec<f32>) -> Result<(), Cause> {
    out.clear();
    if let Some(integers) = image.as_flat_samples_u16() {
        out.extend(integers.samples.iter().map(|&value| f32::from(value)));
    } else if let Some(floats) = image.as_flat_samples_f32() {
        if let Some(value) = floats.samples.iter().find(|it| !(-MAX_FLOAT..MAX_FLOAT).contains(it))
        {
            fail!("it has a pixel of {value:e}; pixels must be within ±{MAX_FLOAT:e}");
        }
        out.extend(floats.samples.iter().map(|value| value * FLOAT_WHITE));
    }
    if image.color().has_alpha() {
        let colours = usize::from(image.color().channel_count()) - 1;
        let pixels = out.len() / (colours + 1);
        for pixel in 0..pixels {
            let start = pixel * (colours + 1);
            let opacity = (out[start + colours] / FLOAT_WHITE).clamp(0.0, 1.0);
            let weight = if alpha == Alpha::Straight { opacity } else { 1.0 };
            for colour in 0..colours {
                out[pixel * colours + colour] =
                    weight * out[start + colour] + (1.0 - opacity) * FLOAT_WHITE;
            }
        }
        out.truncate(pixels * colours);
    }
    Ok(())
}
