//! Arrays of images and of labels, read in place whatever their type and order.

use std::sync::Arc;

use half::f16;

use super::picture::{Canvas, Decoding, MAX_CHANNELS, MAX_PIXELS, Picture, Pixels, Size, room};
use super::source::{
    Contents, Fault, Kind, Labelled, MAX_CLASSES, Source, Traits, numbered_classes,
};
use crate::error::{Cause, fail};
use crate::storage::Bytes;

/// How one element is stored.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Element {
    U8,
    U16,
    U32,
    U64,
    I8,
    I16,
    I32,
    I64,
    F16,
    F32,
    F64,
}

impl Element {
    fn bytes(self) -> usize {
        match self {
            Self::U8 | Self::I8 => 1,
            Self::U16 | Self::I16 | Self::F16 => 2,
            Self::U32 | Self::I32 | Self::F32 => 4,
            Self::U64 | Self::I64 | Self::F64 => 8,
        }
    }

    fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::F32 | Self::F64)
    }
}

/// What a file's header says of an array.
pub(super) struct Header {
    pub shape: Vec<usize>,
    pub element: Element,
    pub big_endian: bool,
    /// Whether the first axis varies fastest.
    pub fortran_order: bool,
}

impl Header {
    pub fn data_len(&self) -> Result<usize, Cause> {
        match self.shape.iter().try_fold(self.element.bytes(), |len, &n| len.checked_mul(n)) {
            Some(len) => Ok(len),
            None => fail!("the header's shape {:?} is impossibly large", self.shape),
        }
    }
}

pub(super) struct Array {
    header: Header,
    data: Bytes,
}

impl Array {
    pub fn new(header: Header, data: Bytes) -> Result<Self, Cause> {
        let (shape, needed, found) = (&header.shape, header.data_len()?, data.len());
        if found < needed {
            fail!("truncated: the shape {shape:?} needs {needed} bytes, but there are {found}");
        } else if found > needed {
            fail!("damaged: there is more data than the {needed} bytes of the shape {shape:?}");
        } else if shape.is_empty() || needed == 0 {
            fail!("it holds no samples: the shape is {shape:?}");
        }
        Ok(Self { header, data })
    }

    /// Calls `visit` with `count` elements, `stride` apart, from element `first`.
    fn visit(&self, first: usize, stride: usize, count: usize, mut visit: impl FnMut(usize, f64)) {
        // One loop per type keeps the choice out of the loop.
        macro_rules! each {
            ($type:ty) => {{
                let (elements, _) = self.data.as_chunks();
                for (k, &bytes) in elements[first..].iter().step_by(stride).take(count).enumerate()
                {
                    let value = match self.header.big_endian {
                        true => <$type>::from_be_bytes(bytes),
                        false => <$type>::from_le_bytes(bytes),
                    };
                    visit(k, value.widen());
                }
            }};
        }
        match self.header.element {
            Element::U8 => each!(u8),
            Element::U16 => each!(u16),
            Element::U32 => each!(u32),
            Element::U64 => each!(u64),
            Element::I8 => each!(i8),
            Element::I16 => each!(i16),
            Element::I32 => each!(i32),
            Element::I64 => each!(i64),
            Element::F16 => each!(f16),
            Element::F32 => each!(f32),
            Element::F64 => each!(f64),
        }
    }

    /// The first element that `allowed` refuses, with the sample that it belongs to.
    fn find_other_than(&self, mut allowed: impl FnMut(f64) -> bool) -> Option<(usize, f64)> {
        let (len, samples) = (self.data.len() / self.header.element.bytes(), self.header.shape[0]);
        let mut found = None;
        self.visit(0, 1, len, |k, value| {
            if !allowed(value) {
                found.get_or_insert((k, value));
            }
        });
        let sample = |k| if self.header.fortran_order { k % samples } else { k / (len / samples) };
        found.map(|(k, value)| (sample(k), value))
    }

    /// The distance between neighbours along each axis, in elements.
    fn strides(&self) -> Vec<usize> {
        let shape = &self.header.shape;
        let faster =
            |axis| if self.header.fortran_order { &shape[..axis] } else { &shape[axis + 1..] };
        (0..shape.len()).map(|axis| faster(axis).iter().product()).collect()
    }

    /// Reads the array as one class number per image.
    pub fn into_labels(self) -> Result<Vec<i32>, Cause> {
        let count = match self.header.shape[..] {
            [count] | [count, 1] => count,
            [_, _] => fail!(
                "labels have the shape {:?}, not [n] or [n, 1]; if they are one-hot, save \
                 their argmax",
                self.header.shape
            ),
            _ => fail!("labels have the shape {:?}, not [n] or [n, 1]", self.header.shape),
        };
        let is_class = |v: f64| v.fract() == 0.0 && (0.0..MAX_CLASSES as f64).contains(&v);
        if let Some((sample, value)) = self.find_other_than(is_class) {
            fail!(
                "sample {sample} has the label {value}; labels must be whole numbers from 0 to {}",
                MAX_CLASSES - 1
            );
        }
        let mut labels = Vec::with_capacity(count);
        self.visit(0, 1, count, |_, value| labels.push(value as i32));
        Ok(labels)
    }
}

trait Widen {
    fn widen(self) -> f64;
}

macro_rules! widen_by_cast {
    ($($type:ty),*) => {$(
        impl Widen for $type {
            fn widen(self) -> f64 {
                self as f64
            }
        }
    )*};
}
widen_by_cast!(u8, u16, u32, u64, i8, i16, i32, i64, f32, f64);

impl Widen for f16 {
    fn widen(self) -> f64 {
        self.to_f64()
    }
}

/// An array whose first axis counts images.
pub(super) struct ImageArray {
    name: String,
    array: Array,
    traits: Traits,
    /// Elements between neighbouring samples, rows, columns and channels.
    strides: [usize; 4],
    float_range: Option<[f32; 2]>,
    /// Whether they are integers that do not all fit in a byte.
    is_deep: bool,
}

impl ImageArray {
    pub fn new(name: impl Into<String>, array: Array) -> Result<Self, Cause> {
        let (shape, strides) = (&array.header.shape[..], array.strides());
        let (size, channels, strides) = match (shape, &strides[..]) {
            (&[_, h, w], &[n, y, x]) => (Size::new(h, w), 1, [n, y, x, 1]),
            (&[_, c, h, w], &[n, k, y, x]) if channels_first(c, w) => {
                (Size::new(h, w), c, [n, y, x, k])
            }
            (&[_, h, w, c], &[n, y, x, k]) => (Size::new(h, w), c, [n, y, x, k]),
            _ => fail!(
                "images have the shape {shape:?}; reshape them to [n, height, width], \
                 [n, height, width, channels] or [n, channels, height, width]"
            ),
        };
        if channels > MAX_CHANNELS || (size.area() * channels) as u64 > 4 * MAX_PIXELS {
            fail!(
                "images of the shape {shape:?} are past the limits of {MAX_CHANNELS} channels \
                 and {} values each",
                4 * MAX_PIXELS
            );
        }

        let element = array.header.element;
        let (mut low, mut high) = (f32::INFINITY, f32::NEG_INFINITY);
        let mut is_deep = false;
        if element.is_float() {
            let is_finite = |value: f64| {
                (low, high) = (low.min(value as f32), high.max(value as f32));
                (value as f32).is_finite()
            };
            if let Some((sample, value)) = array.find_other_than(is_finite) {
                fail!("image {sample} has a pixel of {value:e}; pixels must be finite in f32");
            }
        } else if element != Element::U8 {
            let has_16_bits = |value: f64| {
                is_deep |= !(0.0..=255.0).contains(&value);
                (f64::from(i16::MIN)..=f64::from(u16::MAX)).contains(&value)
            };
            if let Some((sample, value)) = array.find_other_than(has_16_bits) {
                fail!(
                    "image {sample} has a pixel of {value}; integer pixels must fit in 16 bits, \
                     so scale them and save them as float32"
                );
            }
        }
        let kind = if element.is_float() { Kind::Floats } else { Kind::Bytes };
        let traits = Traits { kind, channels, size, uniform: true };
        let float_range = element.is_float().then_some([low, high]);
        Ok(Self { name: name.into(), array, traits, strides, float_range, is_deep })
    }

    /// Swaps rows and columns.
    pub fn transposed(mut self) -> Self {
        self.strides.swap(1, 2);
        self.traits.size = Size::new(self.traits.size.width, self.traits.size.height);
        self
    }

    /// Pairs the images with their labels, which `labels_name` holds.
    pub fn with_labels(self, labels: Vec<i32>, labels_name: &str) -> Result<ArrayPart, Cause> {
        let (name, count) = (&self.name, self.len());
        if count != labels.len() {
            fail!("{name} has {count} images, but {labels_name} has {} labels", labels.len());
        }
        Ok(ArrayPart { images: self, labels })
    }

    pub fn len(&self) -> usize {
        self.array.header.shape[0]
    }

    pub fn channels(&self) -> usize {
        self.traits.channels
    }

    pub fn picture<'a>(&'a self, index: usize, canvas: &'a mut Canvas) -> Picture<'a> {
        let Traits { kind, size, channels, .. } = self.traits;
        let len = size.area() * channels;
        let is_wide = self.array.header.element != Element::U8;
        let is_deep = self.is_deep || (is_wide && canvas.decoding == Decoding::Wide);
        let pixels = if kind == Kind::Floats || is_deep {
            let out = room(&mut canvas.floats, len);
            self.gather(index, out, |value| value as f32);
            if kind == Kind::Floats { Pixels::Floats(out) } else { Pixels::Deep(out) }
        } else if !is_wide && self.is_channels_last() {
            Pixels::Bytes(&self.array.data[index * self.strides[0]..][..len])
        } else {
            let out = room(&mut canvas.bytes, len);
            self.gather(index, out, |value| value as u8);
            Pixels::Bytes(out)
        };
        Picture { size, channels, pixels }
    }

    fn is_channels_last(&self) -> bool {
        let (Traits { size, channels, .. }, [_, y, x, k]) = (self.traits, self.strides);
        (y, x, k) == (size.width * channels, channels, 1) || (channels, y, x) == (1, size.width, 1)
    }

    /// Copies an image into `out`, channels last.
    fn gather<T>(&self, index: usize, out: &mut [T], narrow: impl Fn(f64) -> T) {
        let (Traits { size, channels, .. }, [n, y, x, k]) = (self.traits, self.strides);
        if self.is_channels_last() {
            return self.array.visit(index * n, 1, out.len(), |i, value| out[i] = narrow(value));
        }
        for (row, out) in out.chunks_exact_mut(size.width * channels).enumerate() {
            for channel in 0..channels {
                self.array.visit(index * n + row * y + channel * k, x, size.width, |i, value| {
                    out[i * channels + channel] = narrow(value);
                });
            }
        }
    }

    fn describe(&self) -> String {
        let Traits { kind, channels, size, .. } = self.traits;
        let kind = if kind == Kind::Floats { "floats" } else { "integers" };
        format!("{} has {size}x{channels} {kind}", self.name)
    }
}

/// Whether the first of an image's three axes counts its channels, rather than the last.
fn channels_first(first: usize, last: usize) -> bool {
    let usual = |channels| channels == 1 || channels == 3;
    !usual(last) && (usual(first) || first < last)
}

impl Source for ImageArray {
    fn read<'a>(&'a self, index: usize, canvas: &'a mut Canvas) -> Result<Picture<'a>, Fault> {
        Ok(self.picture(index, canvas))
    }

    fn name(&self, index: usize) -> String {
        format!("{}[{index}]", self.name)
    }

    fn float_range(&self) -> Option<[f32; 2]> {
        self.float_range
    }

    fn is_deep(&self, _: usize) -> bool {
        self.is_deep
    }

    fn digest(&self) -> u64 {
        self.array.data.digest().numbers(self.strides.map(|stride| stride as u64)).0
    }
}

/// The images and labels of one part of a data set.
pub(super) struct ArrayPart {
    images: ImageArray,
    labels: Vec<i32>,
}

/// Joins the parts of a data set, of which there must be at least one.
pub(super) fn join(
    train: Option<ArrayPart>,
    validation: Option<ArrayPart>,
) -> Result<Contents, Cause> {
    let parts: Vec<_> = train.iter().chain(&validation).collect();
    let traits = parts[0].images.traits;
    if let Some(other) = parts.iter().find(|part| part.images.traits != traits) {
        let (first, other) = (parts[0].images.describe(), other.images.describe());
        fail!("the images differ between the parts: {first}, but {other}");
    }
    let largest = parts.iter().flat_map(|part| &part.labels).fold(0, |a, &b| a.max(b));
    let labelled =
        |part: ArrayPart| Labelled { source: Arc::new(part.images), labels: part.labels };
    Ok(Contents {
        train: train.map(labelled),
        validation: validation.map(labelled),
        classes: numbered_classes(largest as usize + 1),
        traits,
        skipped: Vec::new(),
        notes: Vec::new(),
    })
}
