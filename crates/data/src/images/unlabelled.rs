//! An array of images that have no labels, for a model to classify.

use std::ops::Range;

use super::array::ImageArray;
use super::picture::Canvas;
use super::source::Source as _;
use super::transform::Transform;
use super::{Augmentation, Preprocessing, npy};
use crate::random::{Purpose, Random};
use crate::storage::Bytes;
use crate::{AsSource, Error, InMemory, Result, Source};

/// The images of an array, each as `[height, width, channels]`.
pub struct ArrayImages {
    array: ImageArray,
    unread: Range<usize>,
    image_len: usize,
    canvas: Canvas,
    transform: Transform,
    note: Option<String>,
}

impl Preprocessing {
    /// Opens a `.npy` file or [an array in memory](InMemory::UnlabelledImages), whose shape and type
    /// are those of an `.npz` file's `x_train`.
    pub fn load_array(&self, source: impl AsSource) -> Result<ArrayImages> {
        self.check()?;
        let (source, path) = (source.as_source(), source.as_source().name());
        let array = match source {
            Source::Path(path) => Bytes::open(path).and_then(|bytes| npy::parse(&bytes)),
            Source::Memory(InMemory::UnlabelledImages(array), _) => Ok(array.clone()),
            Source::Memory(other, name) => return Err(other.is_not("images without labels", name)),
        };
        let array = array.and_then(|array| ImageArray::new("", array));
        let array = array.map_err(|cause| Error::file(path, cause))?;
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
