//! From a pixel's samples to what a person sees on white.

use tiff::tags::SampleFormat;

use super::format::{Alpha, Colours, Format};
use crate::images::scale::FLOAT_WHITE;

impl Format {
    /// RGB, or grey three times. Deep values keep their scale, and the others run to 255.
    pub(super) fn colour_of(&self, pixel: &[f32]) -> [f32; 3] {
        let full = self.full_scale();
        let white = if self.is_deep() { full } else { 255.0 };
        let (three, gain) = (|| [pixel[0], pixel[1], pixel[2]], white / full);
        let colour = match &self.colours {
            Colours::BlackIsZero => [pixel[0] * gain; 3],
            Colours::WhiteIsZero => [(full - pixel[0]) * gain; 3],
            Colours::Palette(all) => all.get(pixel[0] as usize).unwrap_or(&[0; 3]).map(f32::from),
            Colours::Rgb => three().map(|light| light * gain),
            Colours::Cmyk => {
                let left = |ink: f32| (1.0 - ink / full).clamp(0.0, 1.0);
                three().map(|ink| left(ink) * left(pixel[3]) * white)
            }
            // ITU-R 601 over the whole range, as in JPEG.
            Colours::YCbCr => {
                let (y, blue, red) = (pixel[0], pixel[1] - 128.0, pixel[2] - 128.0);
                [y + 1.402 * red, y - 0.344_136 * blue - 0.714_136 * red, y + 1.772 * blue]
            }
        };
        let Some(alpha) = self.alpha else { return colour };
        let opacity = (pixel[self.colours.samples()] / full).clamp(0.0, 1.0);
        let weight = if alpha == Alpha::Straight { opacity } else { 1.0 };
        colour.map(|value| weight * value + (1.0 - opacity) * white)
    }

    /// The sample that stands for white, for solid ink and for opaque.
    fn full_scale(&self) -> f32 {
        match self.number {
            SampleFormat::IEEEFP => FLOAT_WHITE,
            SampleFormat::Int => (i64::MAX >> (64 - self.bits)) as f32,
            _ => (u64::MAX >> (64 - self.bits)) as f32,
        }
    }
}
