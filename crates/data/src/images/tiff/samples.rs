//! The numbers that a TIFF stores, whatever they mean.

use std::io::Cursor;

use half::f16;
use tiff::decoder::{Decoder, Limits};
use tiff::tags::{PhotometricInterpretation, SampleFormat, Tag};

use super::format::{Format, explain};
use super::retag::retag;
use crate::error::{Cause, fail};
use crate::images::decode::damaged;
use crate::images::scale::FLOAT_WHITE;

/// Beyond this, floats are marks for missing data, not light.
const MAX_FLOAT: f32 = 1e9;

pub(super) struct Samples<'a> {
    format: &'a Format,
    /// Planes of rows, in this machine's byte order.
    bytes: Vec<u8>,
    planes: usize,
    row_len: usize,
}

impl<'a> Samples<'a> {
    pub fn decompress(format: &'a Format, file: &mut [u8]) -> Result<Self, Cause> {
        let Format { size, chunk, samples, bits, is_planar, is_tiled, .. } = *format;
        // The decoder crops the last tiles of only the first plane.
        let height =
            size.height.next_multiple_of(if is_planar && is_tiled { chunk.height } else { 1 });
        // It has no samples of 9 to 15 bits, so those pass for as many pixels of one bit.
        let stretch = if (9..16).contains(&bits) { bits } else { 1 };
        let changes = [
            (
                Tag::PhotometricInterpretation,
                PhotometricInterpretation::BlackIsZero.to_u16().into(),
            ),
            (Tag::BitsPerSample, bits / stretch),
            (Tag::ImageWidth, size.width * stretch),
            (Tag::TileWidth, chunk.width * stretch),
            (Tag::ImageLength, height),
            (Tag::RowsPerStrip, chunk.height),
        ];
        let changes = changes.map(|(tag, value)| (tag, value.try_into().unwrap_or(0)));
        retag(file, &changes).ok_or_else(|| damaged("its tags are cut short"))?;
        let decoder = Decoder::new(Cursor::new(file)).map_err(explain)?;
        // The format has been checked against our own.
        let mut decoder = decoder.with_limits(Limits::unlimited());
        if format.has_reversed_bits {
            decoder.inner().get_mut().iter_mut().for_each(|byte| *byte = byte.reverse_bits());
        }

        let planes = if is_planar { samples } else { 1 };
        let row_len = (size.width * samples / planes * bits).div_ceil(8);
        let len = planes * height * row_len;
        if decoder.image_buffer_layout().map_err(explain)?.complete_len != len {
            return Err(damaged("its tags contradict each other"));
        }
        let mut bytes = vec![0; len];
        decoder.read_image_bytes(&mut bytes).map_err(explain)?;
        Ok(Self { format, bytes, planes, row_len })
    }

    pub fn into_bytes(self) -> Vec<u8> {
        self.bytes
    }

    /// The samples of each pixel in turn. Floats come on the scale of 16-bit integers.
    pub fn read_row(&self, y: usize, out: &mut [f32]) -> Result<(), Cause> {
        use SampleFormat::{IEEEFP, Int, Uint};
        let Format { number, bits, .. } = *self.format;
        for (first, plane) in self.bytes.chunks_exact(self.bytes.len() / self.planes).enumerate() {
            let row = &plane[y * self.row_len..][..self.row_len];
            let out = out[first..].iter_mut().step_by(self.planes);
            match (number, bits) {
                (Uint, 8) => widen(row, out, |it| u8::from_ne_bytes(it).into()),
                (Uint, 16) => widen(row, out, |it| u16::from_ne_bytes(it).into()),
                (Uint, 32) => widen(row, out, |it| u32::from_ne_bytes(it) as f32),
                (Uint, 64) => widen(row, out, |it| u64::from_ne_bytes(it) as f32),
                (Int, 8) => widen(row, out, |it| i8::from_ne_bytes(it).into()),
                (Int, 16) => widen(row, out, |it| i16::from_ne_bytes(it).into()),
                (Int, 32) => widen(row, out, |it| i32::from_ne_bytes(it) as f32),
                (Int, 64) => widen(row, out, |it| i64::from_ne_bytes(it) as f32),
                (IEEEFP, 16) => widen(row, out, |it| f16::from_ne_bytes(it).into()),
                (IEEEFP, 32) => widen(row, out, f32::from_ne_bytes),
                (IEEEFP, 64) => widen(row, out, |it| f64::from_ne_bytes(it) as f32),
                _ => unpack(row, bits, out),
            }
        }
        if number == IEEEFP {
            if let Some(value) = out.iter().find(|it| !(-MAX_FLOAT..MAX_FLOAT).contains(*it)) {
                fail!("it has a pixel of {value:e}; pixels must be within ±{MAX_FLOAT:e}");
            }
            out.iter_mut().for_each(|value| *value *= FLOAT_WHITE);
        }
        Ok(())
    }
}

fn widen<'a, const N: usize>(
    row: &[u8],
    out: impl Iterator<Item = &'a mut f32>,
    value: impl Fn([u8; N]) -> f32,
) {
    out.zip(row.as_chunks().0).for_each(|(out, &bytes)| *out = value(bytes));
}

/// Samples that fill no whole bytes have their highest bit first.
fn unpack<'a>(row: &[u8], bits: usize, out: impl Iterator<Item = &'a mut f32>) {
    let (mut bytes, mut held, mut count) = (row.iter(), 0u32, 0);
    for out in out {
        while count < bits {
            held = held << 8 | u32::from(*bytes.next().expect("a row holds its samples"));
            count += 8;
        }
        count -= bits;
        *out = (held >> count & ((1 << bits) - 1)) as f32;
    }
}
