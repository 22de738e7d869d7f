//! An array of images that have no labels, for a model to classify.

use std::ops::Range;
use std::path::Path;

use super::array::ImageArray;
use super::picture::Canvas;
use super::source::Source;
use super::transform::Transform;
use super::{Augmentation, Preprocessing, npy};
use crate::random::{Purpose, Random};
use crate::storage::Bytes;
use crate::{Error, Result};

/// The images of a `.npy` file, each as `[height, width, channels]`.
pub struct ArrayImages {
    array: ImageArray,
    unread: Range<usize>,
    image_len: usize,
    canvas: Canvas,
    transform: Transform,
    note: Option<String>,
}

impl Preprocessing {
    /// Opens a `.npy` file whose shape and type are those of an `.npz` file's `x_train`.
    pub fn load_array(&self, path: impl AsRef<Path>) -> Result<ArrayImages> {
        let path = path.as_ref();
        self.check()?;
        let open = || ImageArray::new("", npy::parse(&Bytes::open(path)?)?);
        let array = open().map_err(|cause| Error::file(path, cause))?;
        self.accepts(array.channels()).map_err(|cause| Error::file(path, cause))?;
        if let Some(range) = array.float_range() {
            self.check_floats(range).map_err(|cause| Error::file(path, cause))?;
        }
        Ok(ArrayImages {
            unread: 0..array.len(),
            image_len: self.image_len(),
            canvas: self.canvas(),
            transform: Transform::new(self, Augmentation::None).with_floats(array.float_range()),
            note: match array.float_range() {
                Some(range) => self.note_on_floats(range),
                None => self.note_on_depth().filter(|_| array.is_deep(0)),
            },
            array,
        })
    }
}

impl ArrayImages {
    /// What becomes of the images, if they are on another scale than the model knows.
    pub fn note_on_scale(&self) -> Option<&str> {
        self.note.as_deref()
    }
}

impl Iterator for ArrayImages {
    type Item = Vec<f32>;

    fn next(&mut self) -> Option<Vec<f32>> {
        let picture = self.array.picture(self.unread.next()?, &mut self.canvas);
        let (mut out, unused) =
            (vec![0.0; self.image_len], Random::new(Purpose::Augmentation, &[]));
        self.transform.apply(picture, unused, &mut out);
        Some(out)
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.unread.size_hint()
    }
}

impl ExactSizeIterator for ArrayImages {}
