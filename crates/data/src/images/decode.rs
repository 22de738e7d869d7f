//! Image files into grey or RGB pixels, as a person sees them. The content decides the format.

use std::fs::File;
use std::io::{BufRead, BufReader, Cursor, Read, Seek, SeekFrom};
use std::path::Path;

use image::metadata::Orientation;
use image::{DynamicImage, GrayImage, ImageDecoder, ImageFormat, ImageReader, Limits, RgbImage};
use zune_jpeg::JpegDecoder;
use zune_jpeg::zune_core::bytestream::{ZByteReaderTrait, ZCursor};
use zune_jpeg::zune_core::colorspace::ColorSpace;
use zune_jpeg::zune_core::options::DecoderOptions;

use super::picture::{Canvas, Decoding, MAX_PIXELS, Picture, Pixels, Size, room};
use super::source::Rules;
use super::{composite, tiff};
use crate::error::{Cause, fail};
use crate::guard::unless_it_panics;
use crate::storage::check_file;

/// The most that a file, or what it decodes to, may take.
pub(super) const MAX_BYTES: u64 = 1 << 30;
const JPEG_END: &[u8] = b"\xff\xd9";

/// A file or its bytes. Decoders are generic over their reader, and large, so both come to them as this one type.
pub(super) trait ReadSeek: Read + Seek {}

impl<T: Read + Seek> ReadSeek for T {}

/// What the two ends of a file tell.
pub(super) struct Probe {
    /// Once turned upright.
    pub size: Size,
    pub grey: bool,
    /// Whether it has more than 8 bits.
    pub deep: bool,
    pub file_len: u64,
    /// The most that decoding it holds at once.
    pub decoding_bytes: u64,
}

/// Checks a file cheaply. Only one that does not end as its format should is decoded.
pub(super) fn probe(path: &Path, rules: Rules) -> Result<Probe, Cause> {
    let (file, file_len) = open(path)?;
    let mut reader = BufReader::new(file);
    let head = reader.fill_buf()?;
    let format = format_of(head, file_len)?;
    // `image` knows no BigTIFF.
    if rules == Rules::Version1 {
        image::guess_format(head)?;
    }
    let bitmap_len = length_field(head, 2);
    let mut tiff_len = 0;
    let header = guarded(|| match format {
        ImageFormat::Jpeg => Ok(jpeg_header(&mut reader)?.1),
        ImageFormat::Tiff if rules == Rules::Current => {
            let format = tiff::Format::read(&mut reader)?;
            tiff_len = format.end;
            Header::of_tiff(&format)
        }
        _ => Ok(other_header(&mut reader, format)?.1),
    })?;
    let (complete, ending): (_, &[u8]) = match format {
        ImageFormat::Jpeg => (true, JPEG_END),
        ImageFormat::Png => (true, b"IEND\xae\x42\x60\x82"),
        ImageFormat::Gif => (true, b"\0;"),
        ImageFormat::Bmp => (bitmap_len <= file_len, b""),
        ImageFormat::Pnm => ((header.len() as u64) < file_len, b""),
        ImageFormat::Tiff => (tiff_len <= file_len, b""),
        _ => (true, b""),
    };

    let mut tail = Vec::new();
    reader.seek(SeekFrom::Start(file_len.saturating_sub(ending.len() as u64)))?;
    reader.read_to_end(&mut tail)?;
    if !complete || tail != ending {
        decode(path, &mut Canvas::default())?;
    }
    Ok(Probe {
        size: header.upright_size(),
        grey: header.channels == 1,
        deep: header.deep,
        file_len,
        decoding_bytes: file_len + header.decoding_bytes(),
    })
}

pub(super) fn decode<'a>(path: &Path, canvas: &'a mut Canvas) -> Result<Picture<'a>, Cause> {
    let len = read(path, &mut canvas.file)?.len();
    decode_file(canvas, len)
}

pub(super) fn read<'a>(path: &Path, buffer: &'a mut Vec<u8>) -> Result<&'a [u8], Cause> {
    let (mut reader, file_len) = open(path)?;
    let file = room(buffer, file_len as usize);
    reader.read_exact(file)?;
    Ok(file)
}

/// Decodes the file of `len` bytes that has been read into `canvas`.
pub(super) fn decode_file(canvas: &mut Canvas, len: usize) -> Result<Picture<'_>, Cause> {
    let Canvas { decoding, bytes, floats, file } = canvas;
    let file = &mut file[..len];
    let header = match format_of(file, file.len() as u64)? {
        ImageFormat::Jpeg => guarded(|| decode_jpeg(file, bytes))?,
        ImageFormat::Tiff => guarded(|| decode_tiff(file, *decoding, bytes, floats))?,
        format => guarded(|| decode_other(file, format, *decoding, bytes, floats))?,
    };
    let pixels = match header.deep {
        true => Pixels::Deep(&floats[..header.len()]),
        false => Pixels::Bytes(&bytes[..header.len()]),
    };
    Ok(Picture {
        size: header.upright_size(),
        channels: header.channels,
        pixels,
        was_float: header.is_float,
    })
}

fn open(path: &Path) -> Result<(File, u64), Cause> {
    match check_file(path)? {
        len if len > MAX_BYTES => fail!("its {len} bytes are past the limit of {MAX_BYTES}"),
        len => Ok((File::open(path)?, len)),
    }
}

fn length_field(head: &[u8], at: usize) -> u64 {
    let field = head.get(at..).and_then(|rest| rest.first_chunk());
    field.map_or(0, |&field| u32::from_le_bytes(field).into())
}

fn format_of(head: &[u8], file_len: u64) -> Result<ImageFormat, Cause> {
    use ImageFormat::{Bmp, Gif, Jpeg, Png, Pnm, Tiff, WebP};
    match image::guess_format(head) {
        // The orientation comes last in a WebP file, and the decoder would do without it.
        Ok(WebP) if length_field(head, 4) + 8 > file_len => fail!("the image is truncated"),
        Ok(format @ (Jpeg | Png | Bmp | Gif | WebP | Tiff | Pnm)) => Ok(format),
        _ if tiff::MAGIC.iter().any(|magic| head.starts_with(magic)) => Ok(Tiff),
        _ => fail!("it is not a JPEG, PNG, BMP, GIF, WebP, TIFF or PNM image"),
    }
}

/// One file that trips a decoder must not end a run.
fn guarded<T>(work: impl FnOnce() -> Result<T, Cause>) -> Result<T, Cause> {
    unless_it_panics(work).unwrap_or_else(|| Err(damaged("the decoder failed")))
}

pub(super) fn damaged(error: impl std::fmt::Display) -> Cause {
    Cause(format!("the image is truncated or damaged ({})", error.to_string().trim()))
}

fn explain(error: image::ImageError) -> Cause {
    match error {
        image::ImageError::Unsupported(_) | image::ImageError::Limits(_) => error.into(),
        _ => damaged(error),
    }
}

pub(super) fn check_size(size: Size) -> Result<(), Cause> {
    if !(1..=MAX_PIXELS).contains(&(size.height as u64 * size.width as u64)) {
        fail!("its size of {size} is outside the limit of 1 to {MAX_PIXELS} pixels");
    }
    Ok(())
}

struct Header {
    /// As stored.
    size: Size,
    channels: usize,
    deep: bool,
    is_float: bool,
    orientation: Orientation,
    /// What the decoder holds beside the result.
    working_bytes: u64,
}

impl Header {
    fn new(size: Size, grey: bool, orientation: Option<Orientation>) -> Result<Self, Cause> {
        check_size(size)?;
        let orientation = orientation.unwrap_or(Orientation::NoTransforms);
        Ok(Self {
            size,
            channels: if grey { 1 } else { 3 },
            deep: false,
            is_float: false,
            orientation,
            working_bytes: 0,
        })
    }

    fn of_tiff(format: &tiff::Format) -> Result<Self, Cause> {
        let header = Self::new(format.size, format.channels() == 1, Some(format.orientation))?;
        Ok(Self {
            deep: format.is_deep(),
            is_float: format.is_float(),
            working_bytes: format.working_bytes(),
            ..header
        })
    }

    fn len(&self) -> usize {
        self.size.area() * self.channels
    }

    fn decoding_bytes(&self) -> u64 {
        // Floats have room for alpha, and are resized a plane at a time.
        let result = if self.deep { 4 * (self.len() + 2 * self.size.area()) } else { self.len() };
        result as u64 + self.working_bytes
    }

    fn upright_size(&self) -> Size {
        use Orientation::{Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
        match self.orientation {
            Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH => {
                Size::new(self.size.width, self.size.height)
            }
            _ => self.size,
        }
    }

    fn turn_upright(&self, bytes: &mut Vec<u8>) {
        if self.orientation == Orientation::NoTransforms {
            return;
        }
        let (width, height) = (self.size.width as u32, self.size.height as u32);
        bytes.truncate(self.len());
        let stored = std::mem::take(bytes);
        let image = match self.channels {
            1 => GrayImage::from_raw(width, height, stored).map(DynamicImage::from),
            _ => RgbImage::from_raw(width, height, stored).map(DynamicImage::from),
        };
        let mut image = image.expect("the buffer was filled for this size");
        image.apply_orientation(self.orientation);
        *bytes = image.into_bytes();
    }
}

/// JPEG goes straight to the decoder: `image` would copy the file and parse its header thrice.
fn jpeg_header<R: ZByteReaderTrait>(reader: R) -> Result<(JpegDecoder<R>, Header), Cause> {
    let options = DecoderOptions::default().set_max_width(usize::MAX).set_max_height(usize::MAX);
    let mut decoder = JpegDecoder::new_with_options(reader, options.set_strict_mode(false));
    decoder.decode_headers().map_err(damaged)?;
    let (width, height) = decoder.dimensions().unwrap_or_default();
    let grey = decoder.input_colorspace() == Some(ColorSpace::Luma);
    let orientation = decoder.exif().and_then(|exif| Orientation::from_exif_chunk(exif));
    let mut header = Header::new(Size::new(height, width), grey, orientation)?;
    // A progressive file is kept whole as 16-bit coefficients, and turning an image copies it.
    let progressive = decoder.info().filter(|info| info.sof.is_progressive());
    let coefficients = progressive.map_or(0, |it| 2 * usize::from(it.components) * width * height);
    let copy = if header.orientation == Orientation::NoTransforms { 0 } else { header.len() };
    header.working_bytes = (coefficients + copy) as u64;
    Ok((decoder, header))
}

fn decode_jpeg(file: &[u8], out: &mut Vec<u8>) -> Result<Header, Cause> {
    let (mut decoder, header) = jpeg_header(ZCursor::new(file))?;
    // Viewers forgive small flaws, and so do we, but a lenient decoder would also paint the rest
    // of a truncated file grey. An end marker before the scan is only a thumbnail's.
    let scan = decoder.inner_reader().position().map_err(|_| damaged("it has no scan"))?;
    if memchr::memmem::rfind(file.get(scan as usize..).unwrap_or_default(), JPEG_END).is_none() {
        fail!("the image is truncated (it has no end marker)");
    }
    let colours = if header.channels == 1 { ColorSpace::Luma } else { ColorSpace::RGB };
    decoder.set_options(decoder.options().jpeg_set_out_colorspace(colours));
    decoder.decode_into(room(out, header.len())).map_err(damaged)?;
    header.turn_upright(out);
    Ok(header)
}

fn other_header(
    source: &mut dyn ReadSeek,
    format: ImageFormat,
) -> Result<(impl ImageDecoder, Header), Cause> {
    let mut limits = Limits::default();
    limits.max_alloc = Some(2 * MAX_BYTES);
    let mut reader = ImageReader::with_format(BufReader::new(source), format);
    reader.limits(limits);
    let mut decoder = reader.into_decoder().map_err(explain)?;
    let (width, height) = decoder.dimensions();
    let size = Size::new(height as usize, width as usize);
    let colours = decoder.color_type();
    let mut header = Header::new(size, !colours.has_color(), decoder.orientation().ok())?;
    header.deep = colours.bytes_per_pixel() > colours.channel_count();
    // The image, and a copy to turn or convert it. These two decode to four channels first.
    let is_widened = matches!(format, ImageFormat::WebP | ImageFormat::Gif);
    let widened = if is_widened { 4 * size.area() as u64 } else { 0 };
    header.working_bytes = decoder.total_bytes().saturating_mul(2).saturating_add(widened);
    if decoder.total_bytes() > MAX_BYTES {
        fail!("it decodes to {} bytes, past the limit of {MAX_BYTES}", decoder.total_bytes());
    }
    Ok((decoder, header))
}

fn decode_other(
    file: &[u8],
    format: ImageFormat,
    decoding: Decoding,
    bytes: &mut Vec<u8>,
    floats: &mut Vec<f32>,
) -> Result<Header, Cause> {
    let mut source = Cursor::new(file);
    let (decoder, mut header) = other_header(&mut source, format)?;
    let mut image = DynamicImage::from_decoder(decoder).map_err(explain)?;
    image.apply_orientation(header.orientation);
    header.deep &= decoding != Decoding::Version1;
    match header.deep {
        true => composite::deep(&image, floats),
        false => *bytes = composite::bytes(image),
    }
    Ok(header)
}

fn decode_tiff(
    file: &mut [u8],
    decoding: Decoding,
    bytes: &mut Vec<u8>,
    floats: &mut Vec<f32>,
) -> Result<Header, Cause> {
    // Those that version 1 could read must give the pixels that its runs know.
    if decoding == Decoding::Version1
        && let Ok(header) = decode_other(file, ImageFormat::Tiff, decoding, bytes, floats)
    {
        return Ok(header);
    }
    let format = tiff::Format::read(&mut Cursor::new(&*file))?;
    format.decode(file, bytes, floats)?;
    Header::of_tiff(&format)
}
