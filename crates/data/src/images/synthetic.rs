//! Images that are made when asked for: a coarse pattern for each class, under noise.

use std::sync::Arc;

use super::picture::{Canvas, Picture, Pixels, Size, room};
use super::source::{
    Contents, Fault, Kind, Labelled, MAX_CLASSES, Medium, Source, Traits, numbered_classes,
};
use crate::random::{Digest, Purpose, Random};
use crate::{Error, Result};

/// A pattern has this many cells along each side.
const CELLS: usize = 4;

/// The shape of a synthetic data set.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Synthetic {
    /// The size of every image.
    pub size: Size,
    /// The channels of every image.
    pub channels: usize,
    /// The number of classes. Sample `i` has the class `i % classes`.
    pub classes: usize,
    /// The number of training samples.
    pub train: usize,
    /// The number of validation samples.
    pub validation: usize,
}

impl Synthetic {
    /// 2,048 training and 256 validation samples, or two and one per class if that is more.
    pub fn new(size: Size, channels: usize, classes: usize) -> Self {
        let (train, validation) = (classes.saturating_mul(2).max(2048), classes.max(256));
        Self { size, channels, classes, train, validation }
    }

    pub(super) fn open(&self) -> Result<Contents> {
        let Self { size, channels, classes, .. } = *self;
        size.check(channels)?;
        if !(1..=MAX_CLASSES).contains(&classes) || self.train == 0 || self.validation == 0 {
            return Err(Error::Setting(format!(
                "synthetic data needs 1 to {MAX_CLASSES} classes and a sample in each part"
            )));
        }
        let part = |first, count| Labelled {
            source: Arc::new(Generator { shape: self.clone(), first }),
            labels: (0..count).map(|index| (index % classes) as i32).collect(),
        };
        Ok(Contents {
            train: Some(part(0, self.train)),
            validation: Some(part(self.train, self.validation)),
            classes: numbered_classes(classes),
            traits: Traits { kind: Kind::Bytes, channels, size, uniform: true },
            skipped: Vec::new(),
            notes: Vec::new(),
        })
    }
}

struct Generator {
    shape: Synthetic,
    /// The number of this part's first image, which keeps the parts' noise apart.
    first: usize,
}

impl Source for Generator {
    fn read<'a>(&'a self, index: usize, canvas: &'a mut Canvas) -> Result<Picture<'a>, Fault> {
        let Synthetic { size, channels, classes, .. } = self.shape;
        let (len, row_len) = (size.area() * channels, size.width * channels);
        let out = room(&mut canvas.bytes, len.next_multiple_of(8));

        // Pattern and noise each take half of a byte's range, so their sum cannot overflow.
        let mut pattern = Random::new(Purpose::Pattern, &[(index % classes) as u64]);
        let cell = |k: usize, side: usize| k * side / CELLS..(k + 1) * side / CELLS;
        for rows in (0..CELLS).map(|k| cell(k, size.height)).filter(|rows| !rows.is_empty()) {
            let top = rows.start * row_len;
            for columns in (0..CELLS).map(|k| cell(k, size.width)) {
                for channel in 0..channels {
                    let level = pattern.below(129) as u8;
                    columns.clone().for_each(|x| out[top + x * channels + channel] = level);
                }
            }
            rows.skip(1).for_each(|y| out.copy_within(top..top + row_len, y * row_len));
        }
        out[len..].fill(0);
        let mut noise = Random::new(Purpose::Noise, &[(self.first + index) as u64]);
        for word in out.as_chunks_mut().0 {
            let seven_bits_each = noise.bits() & 0x7f7f_7f7f_7f7f_7f7f;
            *word = (u64::from_le_bytes(*word) + seven_bits_each).to_le_bytes();
        }
        Ok(Picture { size, channels, pixels: Pixels::Bytes(&out[..len]), was_float: false })
    }

    fn name(&self, index: usize) -> String {
        format!("synthetic[{}]", self.first + index)
    }

    fn medium(&self) -> Medium {
        Medium::Generated
    }

    fn digest(&self) -> u64 {
        let Synthetic { size, channels, classes, .. } = self.shape;
        let shape = [size.height, size.width, channels, classes, self.first];
        Digest::default().numbers(shape.map(|n| n as u64)).0
    }
}
