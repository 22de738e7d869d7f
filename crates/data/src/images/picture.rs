//! One image in memory, and its size.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::Error;

/// The most pixels in an image that is read: 268 million.
pub(super) const MAX_PIXELS: u64 = 1 << 28;
/// The longest side of an image that is made.
pub(super) const MAX_SIDE: usize = 16_384;
pub(super) const MAX_CHANNELS: usize = 512;

/// An image's size in pixels. As text it is `N` or `HxW`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Size {
    /// Rows.
    pub height: usize,
    /// Columns.
    pub width: usize,
}

impl Size {
    /// A size of `height` rows and `width` columns.
    pub const fn new(height: usize, width: usize) -> Self {
        Self { height, width }
    }

    /// A size with equal sides.
    pub const fn square(side: usize) -> Self {
        Self::new(side, side)
    }

    pub(super) fn area(self) -> usize {
        self.height * self.width
    }

    /// Checks that images of this size can be made.
    pub(super) fn check(self, channels: usize) -> Result<(), Error> {
        let problem = if ![self.height, self.width].iter().all(|s| (1..=MAX_SIDE).contains(s)) {
            format!("the image size {self} is out of range: each side must be 1 to {MAX_SIDE}")
        } else if !(1..=MAX_CHANNELS).contains(&channels) {
            format!("images must have 1 to {MAX_CHANNELS} channels, not {channels}")
        } else {
            return Ok(());
        };
        Err(Error::Setting(problem))
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}x{}", self.height, self.width)
    }
}

impl FromStr for Size {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let (height, width) = text.split_once(['x', 'X', '×']).unwrap_or((text, text));
        let (Ok(height), Ok(width)) = (height.trim().parse(), width.trim().parse()) else {
            let problem = format!("`{text}` is no image size: write N or HxW, as in 224 or 96x128");
            return Err(Error::Setting(problem));
        };
        let size = Self::new(height, width);
        size.check(1).map(|()| size)
    }
}

/// Rows of pixels, channels last.
#[derive(Clone, Copy)]
pub(super) enum Pixels<'a> {
    Bytes(&'a [u8]),
    /// Values of more than 8 bits, as stored. The preprocessing says which is white.
    Deep(&'a [f32]),
    Floats(&'a [f32]),
}

#[derive(Clone, Copy)]
pub(super) struct Picture<'a> {
    pub size: Size,
    pub channels: usize,
    pub pixels: Pixels<'a>,
    /// Whether deep pixels come from a file of floats, and so were multiplied by 65,535.
    pub was_float: bool,
}

/// Which pictures come as [`Pixels::Deep`].
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Decoding {
    /// Files of more than 8 bits, and arrays whose integers do not all fit in a byte.
    #[default]
    Narrow,
    /// Also the other arrays of wide integers. To a model of deep images they are dark ones.
    Wide,
    /// As version 1 of the preprocessing has it: no file does, and all alpha is straight.
    Version1,
}

/// Room for a picture, kept from one to the next.
#[derive(Default)]
pub(super) struct Canvas {
    pub decoding: Decoding,
    pub bytes: Vec<u8>,
    pub floats: Vec<f32>,
    /// The encoded file.
    pub file: Vec<u8>,
}

/// The first `len` elements of a buffer that only grows, so that reuse costs no clearing.
pub(super) fn room<T: Clone + Default>(buffer: &mut Vec<T>, len: usize) -> &mut [T] {
    if buffer.len() < len {
        buffer.resize(len, T::default());
    }
    &mut buffer[..len]
}
