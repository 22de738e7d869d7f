//! Where a data set lies: in files, or in the caller's memory.

use std::path::Path;

use crate::tables::Frame;
use crate::{Array, Error};

/// A data set in memory. It is read in place, and clones share it.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[expect(
    clippy::large_enum_variant,
    reason = "a job has one or two, and a box is one more to write"
)]
pub enum InMemory {
    /// Images and their labels, with the shapes and types that an `.npz` file may have.
    Images {
        /// The images, and a class number for each.
        train: (Array, Array),
        /// The same for a validation part of its own.
        validation: Option<(Array, Array)>,
    },
    /// Images to classify.
    UnlabelledImages(Array),
    /// The rows of a table.
    Table(Frame),
    /// One axis of integers, which are a text's tokens.
    Tokens(Array),
}

impl InMemory {
    /// What messages call it.
    pub const NAME: &str = "the data in memory";

    /// The error for one that is called `name`, and is not what a model takes.
    pub(crate) fn is_not(&self, wanted: &str, name: &str) -> Error {
        let held = match self {
            Self::Images { .. } => "labelled images",
            Self::UnlabelledImages(_) => "images without labels",
            Self::Table(_) => "a table",
            Self::Tokens(_) => "tokens",
        };
        Error::file(name, format!("it holds {held}, and the model takes {wanted}"))
    }
}

/// What a data set is read from.
#[derive(Clone, Copy, Debug)]
pub enum Source<'a> {
    /// A file or a folder.
    Path(&'a Path),
    /// The data, and what messages call it.
    Memory(&'a InMemory, &'a str),
}

impl<'a> Source<'a> {
    /// The path, or what stands in its place in messages.
    pub fn name(self) -> &'a Path {
        match self {
            Self::Path(path) => path,
            Self::Memory(_, name) => Path::new(name),
        }
    }
}

/// A path, or data [in memory](InMemory).
pub trait AsSource {
    /// Says which.
    fn as_source(&self) -> Source<'_>;
}

impl<P: AsRef<Path>> AsSource for P {
    fn as_source(&self) -> Source<'_> {
        Source::Path(self.as_ref())
    }
}

impl AsSource for &InMemory {
    fn as_source(&self) -> Source<'_> {
        Source::Memory(self, InMemory::NAME)
    }
}

impl AsSource for Source<'_> {
    fn as_source(&self) -> Source<'_> {
        *self
    }
}
