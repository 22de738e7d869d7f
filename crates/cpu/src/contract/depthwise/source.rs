//! Rows of an image as whole vectors of f32.
//!
//! Where they are stored so, they are read in place. Otherwise each is converted once, into a ring of the
//! few rows that a window covers. That is also where an activation is applied.

use std::ops::Range;

use shardwise_graph::DType;

use crate::Tensor;
use crate::contract::band::{Band, Images, Slide, Words};
use crate::contract::lookahead::{Patch, Requests};
use crate::simd::Simd;
use crate::tensor::Normalizer;
use crate::work::{Scratch, Task, ThreadRegion};

pub(super) struct Source {
    images: Images,
    /// The pixels in a row.
    width: usize,
    /// The ring's rows, the most pixels in each, and the words in a pixel.
    ring_shape: [usize; 3],
    ring: ThreadRegion,
    /// Which row each place in the ring holds.
    tags: ThreadRegion,
}

/// A [`Source`] at work in one task, for some pixels of each row and some channels.
pub(super) struct Reader<'a> {
    source: &'a Source,
    pixels: Range<usize>,
    channels: Range<usize>,
    /// The ring and its tags, unless rows are read in place.
    ring: Option<(*mut f32, *mut usize)>,
}

fn is_in_place<S: Simd>(images: &Images, channels: usize) -> bool {
    images.matrix.dtype == DType::F32
        && images.activation.is_none()
        && channels.is_multiple_of(S::LANES)
}

impl Source {
    pub fn new<S: Simd>(
        tensor: &Tensor,
        activation: Option<Normalizer>,
        width: usize,
        ring_shape: [usize; 3],
        scratch: &mut Scratch,
    ) -> Self {
        let channels = tensor.ty.columns();
        let images = Images { matrix: tensor.matrix(), count: 1, channels, activation };
        let rows = if is_in_place::<S>(&images, channels) { 0 } else { ring_shape[0] };
        let ring = scratch.per_thread(rows * ring_shape[1] * ring_shape[2]);
        let tags = scratch.per_thread(rows * size_of::<usize>() / size_of::<f32>());
        Self { images, width, ring_shape, ring, tags }
    }

    /// # Safety
    /// The task has the scratch memory of `new`, and `pixels` and `channels` fit a row of the ring.
    /// `channels` are whole vectors, unless they are the last.
    pub unsafe fn reader<S: Simd>(
        &self,
        task: &Task<'_>,
        pixels: Range<usize>,
        channels: Range<usize>,
    ) -> Reader<'_> {
        let ring = (!is_in_place::<S>(&self.images, channels.len())).then(|| {
            let tags = task.own(self.tags).cast::<usize>();
            // SAFETY: if some channels need a ring, all together do, and so `new` has made room for it.
            unsafe { tags.write_bytes(u8::MAX, self.ring_shape[0]) };
            (task.own(self.ring), tags)
        });
        Reader { source: self, pixels, channels, ring }
    }
}

impl Reader<'_> {
    /// Words from one pixel of a [`row`](Self::row) to the next.
    pub fn pitch(&self) -> usize {
        self.ring.map_or(self.source.images.matrix.pitch, |_| self.source.ring_shape[2])
    }

    /// Where pixel 0 of a row is, or would be: only the reader's own pixels are there. They stay until a
    /// row is asked for that is as far away as the ring is long.
    ///
    /// # Safety
    /// The tensor is alive and has this row.
    pub unsafe fn row<S: Simd>(&self, s: S, row: usize) -> *const f32 {
        let Source { images, width, ring_shape: [rows, length, pitch], .. } = *self.source;
        let Some((ring, tags)) = self.ring else {
            return images.matrix.at(row * width, self.channels.start);
        };
        let (place, count) = (row % rows, self.pixels.len());
        let first = ring.wrapping_add(place * length * pitch);
        // SAFETY: `place` is within the ring, and whole vectors of the pixels fit one of its rows.
        unsafe {
            if tags.add(place).replace(row) != row {
                let matrix = images.matrix.from(row * width + self.pixels.start, 0);
                let (down, across) = (Slide::pointwise(count.max(1)), Slide::pointwise(1));
                let images = Images { matrix, ..images };
                let band = Band { images, down, across, words: Words::Floats, pitch };
                band.fill(s, 0..count, self.channels.clone(), first);
            }
        }
        first.wrapping_sub(self.pixels.start * pitch)
    }

    /// Asks for `pixels` of `rows` ahead of their use.
    #[inline]
    pub fn request(&self, requests: &mut Requests, rows: Range<usize>, pixels: Range<usize>) {
        for first in rows.map(|row| row * self.source.width) {
            let pixels = first + pixels.start..first + pixels.end;
            requests.push(Patch::new(self.source.images.matrix, pixels, self.channels.clone()));
        }
    }
}
