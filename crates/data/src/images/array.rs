//! Arrays of images and of labels.

use std::sync::Arc;

use super::picture::{Canvas, Decoding, MAX_CHANNELS, MAX_PIXELS, Picture, Pixels, Size, room};
use super::source::{
    Contents, Fault, Kind, Labelled, MAX_CLASSES, Source, Traits, numbered_classes,
};
use crate::error::{Cause, fail};
use crate::{Array, Element};

impl Array {
    /// Reads the array as one class number per image.
    pub(super) fn into_labels(self) -> Result<Vec<i32>, Cause> {
        let count = match self.shape[..] {
            [count] | [count, 1] => count,
            [_, _] => fail!(
                "labels have the shape {:?}, not [n] or [n, 1]; if they are one-hot, save \
                 their argmax",
                self.shape
            ),
            _ => fail!("labels have the shape {:?}, not [n] or [n, 1]", self.shape),
        };
        let is_class = |v: f64| v.fract() == 0.0 && (0.0..MAX_CLASSES as f64).contains(&v);
        if let Some((sample, value)) = self.find_other_than(is_class) {
            fail!(
                "sample {sample} has the label {value}; labels must be whole numbers from 0 to {}",
                MAX_CLASSES - 1
            );
        }
        let mut labels = Vec::with_capacity(count);
        self.visit(0, self.strides[0], count, |_, value| labels.push(value as i32));
        Ok(labels)
    }
}

/// An array whose first axis counts images.
pub(super) struct ImageArray {
    name: String,
    array: Array,
    traits: Traits,
    /// The array's axes of samples, rows, columns and channels. Grey images may lack the last.
    axes: [usize; 4],
    /// Elements between neighbouring samples, rows, columns and channels.
    strides: [usize; 4],
    float_range: Option<[f32; 2]>,
    /// Whether they are integers that do not all fit in a byte.
    is_deep: bool,
}

impl ImageArray {
    pub fn new(name: impl Into<String>, array: Array) -> Result<Self, Cause> {
        let shape = &array.shape[..];
        let (size, channels, axes) = match *shape {
            [_, h, w] => (Size::new(h, w), 1, [0, 1, 2, 3]),
            [_, c, h, w] if channels_first(c, w) => (Size::new(h, w), c, [0, 2, 3, 1]),
            [_, h, w, c] => (Size::new(h, w), c, [0, 1, 2, 3]),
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

        let element = array.element;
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
        let strides = along(axes, &array.strides);
        Ok(Self { name: name.into(), array, traits, axes, strides, float_range, is_deep })
    }

    /// Swaps rows and columns.
    pub fn transposed(mut self) -> Self {
        self.axes.swap(1, 2);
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
        self.array.shape[0]
    }

    pub fn channels(&self) -> usize {
        self.traits.channels
    }

    pub fn picture<'a>(&'a self, index: usize, canvas: &'a mut Canvas) -> Picture<'a> {
        let Traits { kind, size, channels, .. } = self.traits;
        let len = size.area() * channels;
        let is_wide = self.array.element != Element::U8;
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
        Picture { size, channels, pixels, was_float: false }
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

fn along(axes: [usize; 4], strides: &[usize]) -> [usize; 4] {
    axes.map(|axis| strides.get(axis).copied().unwrap_or(1))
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
        let strides = along(self.axes, &self.array.strides_in_a_file());
        self.array.digest().numbers(strides.map(|stride| stride as u64)).0
    }
}

/// The images and labels of one part of a data set.
pub(super) struct ArrayPart {
    images: ImageArray,
    labels: Vec<i32>,
}

impl ArrayPart {
    /// Checks arrays of images and of labels, which have these `names`.
    pub fn new(images: Array, labels: Array, [x, y]: [&str; 2]) -> Result<Self, Cause> {
        let labels = labels.into_labels().map_err(|cause| Cause(format!("{y}: {cause}")))?;
        let images = ImageArray::new(x, images).map_err(|cause| Cause(format!("{x}: {cause}")))?;
        images.with_labels(labels, y)
    }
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
