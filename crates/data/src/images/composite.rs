//! A decoded image, of any depth and with any alpha, as a person sees it on white.

use image::DynamicImage;

const DEEP_WHITE: f32 = u16::MAX as f32;

/// Grey or RGB bytes.
pub(super) fn bytes(image: DynamicImage) -> Vec<u8> {
    match (image.color().has_color(), image.color().has_alpha()) {
        (false, false) => image.into_luma8().into_raw(),
        (false, true) => bytes_on_white::<2>(&image.into_luma_alpha8()),
        (true, false) => image.into_rgb8().into_raw(),
        (true, true) => bytes_on_white::<4>(&image.into_rgba8()),
    }
}

/// Composites pixels of `N` channels, the last of them alpha.
fn bytes_on_white<const N: usize>(pixels: &[u8]) -> Vec<u8> {
    let mut out = vec![0; pixels.len() / N * (N - 1)];
    for (out, pixel) in out.chunks_exact_mut(N - 1).zip(pixels.as_chunks::<N>().0) {
        let alpha = pixel[N - 1];
        for (out, &value) in out.iter_mut().zip(pixel) {
            *out = 255 - ((u16::from(255 - value) * u16::from(alpha) + 127) / 255) as u8;
        }
    }
    out
}

/// The grey or RGB values of an image of 16-bit integers.
pub(super) fn deep(image: &DynamicImage, out: &mut Vec<f32>) {
    let integers = image.as_flat_samples_u16().expect("only TIFF has other deep pixels");
    out.clear();
    out.extend(integers.samples.iter().map(|&value| f32::from(value)));
    if image.color().has_alpha() {
        let colours = usize::from(image.color().channel_count()) - 1;
        let pixels = out.len() / (colours + 1);
        for pixel in 0..pixels {
            let start = pixel * (colours + 1);
            let opacity = out[start + colours] / DEEP_WHITE;
            for colour in 0..colours {
                out[pixel * colours + colour] =
                    opacity * out[start + colour] + (1.0 - opacity) * DEEP_WHITE;
            }
        }
        out.truncate(pixels * colours);
    }
}
