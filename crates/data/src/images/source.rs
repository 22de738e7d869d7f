//! What every format's reader provides.

use std::path::PathBuf;
use std::sync::Arc;

use super::picture::{Canvas, Picture, Size};
use crate::Skipped;
use crate::error::Cause;

pub(super) const MAX_CLASSES: usize = 1_000_000;

/// By which rules the parts and classes of a data set are found.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Rules {
    Current,
    /// Those of the runs whose preprocessing has version 1.
    Version1,
}

/// Why an image that was there at opening cannot be read.
pub(super) enum Fault {
    /// Its content is bad, as it will be each time.
    Damaged(Cause),
    /// Its content is out of reach, and may come back.
    Unavailable(Cause),
}

/// Numbered images that any thread can read.
pub(super) trait Source: Send + Sync {
    fn read<'a>(&'a self, index: usize, canvas: &'a mut Canvas) -> Result<Picture<'a>, Fault>;

    /// What a person would call an image.
    fn name(&self, index: usize) -> String;

    /// Where to find an image, for messages.
    fn path(&self, index: usize) -> PathBuf {
        self.name(index).into()
    }

    /// The least and the greatest pixel, if they are floats.
    fn float_range(&self) -> Option<[f32; 2]> {
        None
    }

    /// Whether an image has more than 8 bits, and is no array of floats.
    fn is_deep(&self, _index: usize) -> bool {
        false
    }

    fn medium(&self) -> Medium {
        Medium::Array
    }

    /// The most memory that decoding one takes, if they are encoded.
    fn decoding_bytes(&self) -> Option<u64> {
        None
    }

    /// Changes when the images do.
    fn digest(&self) -> u64;
}

/// Where a source's pixels come from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Medium {
    /// A file for each image, at its [`path`](Source::path).
    Files,
    Array,
    Generated,
}

/// Images, with the class of each.
pub(super) struct Labelled {
    pub source: Arc<dyn Source>,
    pub labels: Vec<i32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// Image files, whose classes are known by name.
    Files,
    /// Arrays of integers, whose classes are known by number, and in CIFAR's files by name too.
    Bytes,
    /// Arrays of floats, whose classes are known by number.
    Floats,
}

/// What the images of a data set are like.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Traits {
    pub kind: Kind,
    pub channels: usize,
    /// The size of the median image.
    pub size: Size,
    /// Whether all images have that size.
    pub uniform: bool,
}

/// A data set as its files give it. At least one part is present, and none is empty.
pub(super) struct Contents {
    pub train: Option<Labelled>,
    pub validation: Option<Labelled>,
    pub classes: Vec<String>,
    pub traits: Traits,
    pub skipped: Vec<Skipped>,
    pub notes: Vec<String>,
}

pub(super) fn numbered_classes(count: usize) -> Vec<String> {
    (0..count).map(|class| class.to_string()).collect()
}
