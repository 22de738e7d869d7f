//! Small pictures of samples, for reports.

use image::codecs::png::PngEncoder;
use image::{ExtendedColorType, ImageEncoder};

use super::picture::{Canvas, Pixels, Size};
use super::resize::{Resizer, Window};
use super::scale::extremes;
use super::{Dataset, Interpolation};
use crate::{Error, Result, Split};

impl Dataset {
    /// A PNG of a whole sample, shrunk if need be so that no side exceeds `max_side`.
    ///
    /// Floats and deep images are stretched from black to white. Of two channels the first is shown, and of more
    /// than three the first three.
    ///
    /// # Panics
    /// If the part has no such sample.
    pub fn thumbnail(&self, split: Split, index: usize, max_side: usize) -> Result<Vec<u8>> {
        let mut canvas = Canvas::default();
        let picture = self.read(split, index, &mut canvas)?;
        let picture = picture.map_err(|skipped| Error::file(skipped.path, skipped.reason))?;

        let Size { height, width } = picture.size;
        let longest = height.max(width);
        let shrink = |side: usize| ((side * max_side.min(longest) + longest / 2) / longest).max(1);
        let size = Size::new(shrink(height), shrink(width));
        let mut resizer = Resizer::default();
        let small =
            resizer.resize(picture, Window::whole(picture.size), size, Interpolation::Bilinear);

        let bytes = match small.pixels {
            Pixels::Bytes(bytes) => bytes.to_vec(),
            Pixels::Deep(floats) | Pixels::Floats(floats) => {
                let [low, high] = extremes(floats);
                floats.iter().map(|v| (255.0 * (v - low) / (high - low)).round() as u8).collect()
            }
        };
        let (shown, colour) = match small.channels {
            1 | 2 => (1, ExtendedColorType::L8),
            _ => (3, ExtendedColorType::Rgb8),
        };
        let pixels = bytes.chunks_exact(small.channels).flat_map(|pixel| &pixel[..shown]);
        let bytes: Vec<u8> = pixels.copied().collect();
        let mut png = Vec::new();
        PngEncoder::new(&mut png)
            .write_image(&bytes, size.width as u32, size.height as u32, colour)
            .map_err(|error| Error::file(self.sample_name(split, index), error))?;
        Ok(png)
    }
}
