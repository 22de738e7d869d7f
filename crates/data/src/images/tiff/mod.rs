//! TIFF files. The `tiff` crate reads their tags and decompresses their samples, but gives colours
//! to few kinds. So it is told that every file is grey, and the colours are made here.

mod colour;
mod format;
mod retag;
mod samples;

pub(super) use self::format::Format;
use self::samples::Samples;
use super::picture::room;
use crate::error::Cause;

/// Those of TIFF and BigTIFF, in both byte orders.
pub(super) const MAGIC: [&[u8]; 4] = [b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"];

impl Format {
    /// Writes the upright picture into `floats` if it [is deep](Self::is_deep), and else into
    /// `bytes`. This spoils `file`.
    pub fn decode(
        &self,
        file: &mut [u8],
        bytes: &mut Vec<u8>,
        floats: &mut Vec<f32>,
    ) -> Result<(), Cause> {
        let samples = Samples::decompress(self, file)?;
        if self.is_stored_as_seen() {
            *bytes = samples.into_bytes();
            Ok(())
        } else if self.is_deep() {
            self.paint(&samples, floats, |value| value)
        } else {
            self.paint(&samples, bytes, |value| (value + 0.5) as u8)
        }
    }

    fn paint<T: Clone + Default>(
        &self,
        samples: &Samples,
        out: &mut Vec<T>,
        narrow: impl Fn(f32) -> T,
    ) -> Result<(), Cause> {
        let channels = self.channels();
        let out = room(out, self.size.area() * channels);
        let (first, down, across) = self.upright_places();
        let mut row = vec![0.0; self.size.width * self.samples];
        for y in 0..self.size.height {
            samples.read_row(y, &mut row)?;
            for (x, pixel) in row.chunks_exact(self.samples).enumerate() {
                let place = (first + y as isize * down + x as isize * across) as usize;
                let seen = self.colour_of(pixel);
                for (out, value) in out[place * channels..][..channels].iter_mut().zip(seen) {
                    *out = narrow(value);
                }
            }
        }
        Ok(())
    }

    /// Where the first stored pixel is seen, and how far from it the next row's and the next column's.
    fn upright_places(&self) -> (isize, isize, isize) {
        use image::metadata::Orientation::*;
        let (height, width) = (self.size.height as isize, self.size.width as isize);
        let last = height * width - 1;
        match self.orientation {
            NoTransforms => (0, width, 1),
            FlipHorizontal => (width - 1, width, -1),
            Rotate180 => (last, -width, -1),
            FlipVertical => (last + 1 - width, -width, 1),
            Rotate90FlipH => (0, 1, height),
            Rotate90 => (height - 1, -1, height),
            Rotate270FlipH => (last, -1, -height),
            Rotate270 => (last + 1 - height, 1, -height),
        }
    }
}
