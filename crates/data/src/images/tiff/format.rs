//! What the tags of a TIFF's first image say.

use image::metadata::Orientation;
use tiff::TiffError;
use tiff::decoder::{ChunkType, Decoder};
use tiff::tags::{CompressionMethod, PhotometricInterpretation, SampleFormat, Tag};

use crate::error::{Cause, fail};
use crate::images::decode::{MAX_BYTES, ReadSeek, check_size, damaged};
use crate::images::picture::Size;

const MAX_SAMPLES: usize = 8;

pub(in crate::images) struct Format {
    /// As stored.
    pub size: Size,
    pub orientation: Orientation,
    /// Where its last strip or tile ends in the file.
    pub end: u64,
    pub(super) colours: Colours,
    /// It is the sample after the colours.
    pub(super) alpha: Option<Alpha>,
    /// Those of a pixel.
    pub(super) samples: usize,
    pub(super) bits: usize,
    pub(super) number: SampleFormat,
    pub(super) is_planar: bool,
    /// That of a strip or a tile.
    pub(super) chunk: Size,
    pub(super) is_tiled: bool,
    /// Whether each stored byte has its lowest bit first, as from a fax.
    pub(super) has_reversed_bits: bool,
}

#[derive(PartialEq)]
pub(super) enum Colours {
    BlackIsZero,
    WhiteIsZero,
    Palette(Vec<[u8; 3]>),
    Rgb,
    Cmyk,
    YCbCr,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Alpha {
    Straight,
    /// The colour has been multiplied by alpha already.
    Premultiplied,
}

pub(super) fn explain(error: TiffError) -> Cause {
    match error {
        TiffError::UnsupportedError(_) | TiffError::LimitsExceeded => error.into(),
        _ => damaged(error),
    }
}

struct Tags<'a>(Decoder<&'a mut dyn ReadSeek>);

impl Tags<'_> {
    fn all(&mut self, tag: Tag) -> Result<Vec<u64>, Cause> {
        Ok(self.0.find_tag_unsigned_vec(tag).map_err(explain)?.unwrap_or_default())
    }

    fn first(&mut self, tag: Tag, usual: u16) -> Result<u16, Cause> {
        let first = self.all(tag)?.first().map_or(Ok(usual), |&it| it.try_into());
        first.map_err(|_| damaged(format!("its {tag:?} is out of range")))
    }

    fn has(&mut self, tag: Tag) -> bool {
        self.0.image_ifd().find_entry(tag).is_some()
    }

    fn is_jpeg(&mut self) -> Result<bool, Cause> {
        use CompressionMethod::*;
        match CompressionMethod::from_u16_exhaustive(self.first(Tag::Compression, 1)?) {
            ModernJPEG => Ok(true),
            None | LZW | Deflate | OldDeflate | PackBits | Fax4 | ZSTD | WebP => Ok(false),
            other => fail!(
                "its compression, number {}, is not supported; save it with LZW or Deflate",
                other.to_u16()
            ),
        }
    }

    fn colours(&mut self, samples: usize, bits: usize) -> Result<Colours, Cause> {
        use PhotometricInterpretation::*;
        let is_jpeg = self.is_jpeg()?;
        let stated = self.first(Tag::PhotometricInterpretation, 0)?;
        Ok(match PhotometricInterpretation::from_u16(stated) {
            Some(BlackIsZero) => Colours::BlackIsZero,
            Some(WhiteIsZero) => Colours::WhiteIsZero,
            Some(RGB) => Colours::Rgb,
            Some(CMYK) => Colours::Cmyk,
            Some(RGBPalette) if bits <= 16 => Colours::Palette(self.palette(1 << bits)?),
            Some(YCbCr) if samples == 1 => Colours::BlackIsZero,
            // Only JPEG's decoder enlarges colour planes.
            Some(YCbCr) if is_jpeg || self.all(Tag::ChromaSubsampling)? == [1, 1] => Colours::YCbCr,
            Some(YCbCr) => fail!("subsampled YCbCr is supported only with JPEG; save it as RGB"),
            _ => fail!("its colour space, number {stated}, is not supported; save it as RGB"),
        })
    }

    /// At most `most` colours.
    fn palette(&mut self, most: usize) -> Result<Vec<[u8; 3]>, Cause> {
        let levels = self.all(Tag::ColorMap)?;
        if levels.is_empty() || levels.len() % 3 != 0 {
            return Err(damaged(format!("its palette has {} values", levels.len())));
        }
        // They should have 16 bits, but some programs write 8.
        let shift = if levels.iter().all(|&it| it < 256) { 0 } else { 8 };
        let len = levels.len() / 3;
        let colour = |at| [0, 1, 2].map(|channel| (levels[channel * len + at] >> shift) as u8);
        Ok((0..len.min(most)).map(colour).collect())
    }

    fn alpha(&mut self, colours: &Colours, samples: usize) -> Result<Option<Alpha>, Cause> {
        let stated = self.all(Tag::ExtraSamples)?;
        Ok(match (samples.checked_sub(colours.samples()), stated.first()) {
            (None, _) => return Err(damaged(format!("{samples} samples are too few for a pixel"))),
            (Some(0), _) => None,
            // The first band of a satellite's image is not all that it shows.
            (Some(2..), _) | (_, None) if colours.samples() == 1 => {
                fail!(
                    "it has {samples} bands that are no colours; save such images in an .npz file"
                )
            }
            (_, Some(0)) => None,
            (_, Some(1)) => Some(Alpha::Premultiplied),
            _ => Some(Alpha::Straight),
        })
    }

    fn end(&mut self, is_tiled: bool) -> Result<u64, Cause> {
        let (starts, lengths) = match is_tiled {
            true => (self.all(Tag::TileOffsets)?, self.all(Tag::TileByteCounts)?),
            false => (self.all(Tag::StripOffsets)?, self.all(Tag::StripByteCounts)?),
        };
        Ok(starts.iter().zip(lengths).map(|(at, len)| at.saturating_add(len)).max().unwrap_or(0))
    }
}

impl Colours {
    pub fn samples(&self) -> usize {
        match self {
            Self::BlackIsZero | Self::WhiteIsZero | Self::Palette(_) => 1,
            Self::Rgb | Self::YCbCr => 3,
            Self::Cmyk => 4,
        }
    }
}

impl Format {
    pub fn read(file: &mut dyn ReadSeek) -> Result<Self, Cause> {
        let mut tags = Tags(Decoder::new(file).map_err(explain)?);
        if tags.has(Tag::SubIfd) && tags.first(Tag::NewSubfileType, 0)? & 1 == 1 {
            fail!("its first image is only a preview, as in camera raw; export it as JPEG or PNG");
        }
        let to_size = |(width, height): (u32, u32)| Size::new(height as usize, width as usize);
        let size = to_size(tags.0.dimensions().map_err(explain)?);
        check_size(size)?;
        let is_tiled = tags.0.get_chunk_type() == ChunkType::Tile;
        let mut chunk = to_size(tags.0.chunk_dimensions());
        if !is_tiled {
            chunk.height = chunk.height.min(size.height);
        }
        check_size(chunk)?;
        let samples = tags.first(Tag::SamplesPerPixel, 1)?.into();
        let bits = tags.first(Tag::BitsPerSample, 1)?.into();
        let colours = tags.colours(samples, bits)?;
        // A viewer shows an image whose orientation makes no sense.
        let orientation = tags.first(Tag::Orientation, 1).ok().and_then(|it| it.try_into().ok());
        let orientation = orientation.and_then(Orientation::from_exif);
        let format = Self {
            size,
            orientation: orientation.unwrap_or(Orientation::NoTransforms),
            end: tags.end(is_tiled)?,
            alpha: tags.alpha(&colours, samples)?,
            colours,
            samples,
            bits,
            number: SampleFormat::from_u16_exhaustive(tags.first(Tag::SampleFormat, 1)?),
            is_planar: samples > 1 && tags.first(Tag::PlanarConfiguration, 1)? == 2,
            chunk,
            is_tiled,
            has_reversed_bits: tags.first(Tag::FillOrder, 1)? == 2 && !tags.is_jpeg()?,
        };
        format.check().map(|()| format)
    }

    fn check(&self) -> Result<(), Cause> {
        let Self { samples, bits, number, .. } = *self;
        let is_known = match (&self.colours, number) {
            (Colours::YCbCr, _) => (number, bits) == (SampleFormat::Uint, 8),
            (_, SampleFormat::Uint) => matches!(bits, 1..=16 | 32 | 64),
            (Colours::Palette(_), _) => false,
            (_, SampleFormat::Int) => matches!(bits, 8 | 16 | 32 | 64),
            (_, SampleFormat::IEEEFP) => matches!(bits, 16 | 32 | 64),
            _ => false,
        };
        if !is_known || samples > MAX_SAMPLES {
            fail!("pixels of {samples} samples of {bits} bits ({number:?}) are not supported");
        }
        match self.working_bytes() {
            bytes if bytes > 2 * MAX_BYTES || self.stored_bytes() > MAX_BYTES => {
                fail!("it decodes to {bytes} bytes, past the limit of {MAX_BYTES}")
            }
            _ => Ok(()),
        }
    }

    pub fn is_float(&self) -> bool {
        self.number == SampleFormat::IEEEFP
    }

    /// Those of the picture.
    pub fn channels(&self) -> usize {
        if matches!(self.colours, Colours::BlackIsZero | Colours::WhiteIsZero) { 1 } else { 3 }
    }

    /// Whether the picture has values that no byte holds.
    pub fn is_deep(&self) -> bool {
        !matches!(self.colours, Colours::Palette(_))
            && (self.bits > 8 || self.number != SampleFormat::Uint)
    }

    /// What decoding holds beside the file and the picture: the samples, and a row of them as floats.
    pub fn working_bytes(&self) -> u64 {
        let row = self.size.width.max(self.chunk.width) * self.samples * size_of::<f64>();
        self.stored_bytes() + row as u64
    }

    /// With the padding of tiles, which has to be decompressed too.
    fn stored_bytes(&self) -> u64 {
        let padded =
            |len: usize, step| if self.is_tiled { len.next_multiple_of(step) } else { len };
        let width = padded(self.size.width, self.chunk.width);
        let row = ((width * self.bits).div_ceil(8) * self.samples) as u64;
        row.saturating_mul(padded(self.size.height, self.chunk.height) as u64)
    }

    pub(super) fn is_stored_as_seen(&self) -> bool {
        matches!(self.colours, Colours::BlackIsZero | Colours::Rgb)
            && (self.number, self.bits, self.samples) == (SampleFormat::Uint, 8, self.channels())
            && self.orientation == Orientation::NoTransforms
            && !self.is_planar
    }
}
