//! Convolutions of 3 × 3 and 5 × 5 at stride 1 with a quarter or a third of the products, in all
//! three passes. The products are f32 in either precision.
//!
//! The output is cut into *squares*. Transformed squares lie in scratch memory as
//! `[square][point][channel]`, and the usual tile multiplies them point by point.

pub(super) mod outer;
pub(super) mod sweep;
mod transform;

use std::ops::Range;

use self::transform::{POINTS, SIDE, spread, transform_square};
use super::band::{Images, Slide};
use super::lookahead::Patch;
use crate::simd::{Element, MAX_LANES, Simd};
use crate::work::chunks;

/// The squares that cover a convolution's output.
#[derive(Clone, Copy, Debug)]
pub(super) struct Squares {
    images: Images,
    down: Slide,
    across: Slide,
}

/// Where a square is: its image, and its first output pixel there.
#[derive(Clone, Copy)]
struct Square {
    image: usize,
    y: usize,
    x: usize,
}

/// Room for transformed squares of some channels.
#[derive(Clone, Copy)]
struct Transformed {
    first: *mut f32,
    /// Words from point to point, and from square to square.
    point: usize,
    square: usize,
}

impl Transformed {
    fn new(first: *mut f32, channels: usize) -> Self {
        Self { first, point: channels.next_multiple_of(MAX_LANES), square: Self::words(channels) }
    }

    /// An odd number of cache lines, so that one point of many squares uses every cache set.
    fn words(channels: usize) -> usize {
        POINTS * channels.next_multiple_of(MAX_LANES) + MAX_LANES
    }

    #[inline(always)]
    fn at(&self, square: usize, point: usize, channel: usize) -> *mut f32 {
        self.first.wrapping_add(square * self.square + point * self.point + channel)
    }
}

impl Squares {
    /// The squares of a convolution to `columns` channels, if they are the faster way.
    pub fn if_faster<S: Simd>(
        images: Images,
        down: Slide,
        across: Slide,
        columns: usize,
        pairs: bool,
    ) -> Option<Self> {
        /// Past this, the transformed weights alone would take over 150 MB.
        const MOST_WEIGHTS: usize = 1 << 20;
        let suits = |slide: Slide| slide.stride == 1 && slide.kernel == down.kernel;
        if !(suits(down) && suits(across) && matches!(down.kernel, 3 | 5))
            || images.channels * columns > MOST_WEIGHTS
        {
            return None;
        }
        // Times are in vector multiply-adds. The constants are measured costs of the transforms.
        let squares = Self { images, down, across };
        let [from, to] = [images.channels, columns].map(|channels| channels.div_ceil(S::LANES));
        let products = images.channels * to;
        let winograd =
            squares.count() * (products * POINTS * 9 / 8 + 350 * (from + to)) + 350 * products;
        let pixels = images.count * down.outputs * across.outputs;
        let direct = pixels * down.kernel * across.kernel * products;
        // Pairs halve the direct time. They also need less memory traffic, which earns them a margin.
        (winograd < if pairs { direct * 2 / 5 } else { direct }).then_some(squares)
    }

    /// The output pixels along one side of a square.
    fn side(&self) -> usize {
        SIDE + 1 - self.down.kernel
    }

    fn count(&self) -> usize {
        self.images.count
            * self.down.outputs.div_ceil(self.side())
            * self.across.outputs.div_ceil(self.side())
    }

    #[inline(always)]
    fn square(&self, index: usize) -> Square {
        let side = self.side();
        let (down, across) = (self.down.outputs.div_ceil(side), self.across.outputs.div_ceil(side));
        Square {
            image: index / across / down,
            y: index / across % down * side,
            x: index % across * side,
        }
    }

    /// The first output pixel of `square` among all, and how many of its rows and columns exist.
    #[inline(always)]
    fn outputs(&self, Square { image, y, x }: Square) -> (usize, usize, usize) {
        let (height, width) = (self.down.outputs, self.across.outputs);
        ((image * height + y) * width + x, self.side().min(height - y), self.side().min(width - x))
    }

    /// One row of the pixels that a square adds to those of its left neighbour, if it exists.
    #[inline(always)]
    fn input_row(&self, square: Square, row: usize, channels: Range<usize>) -> Patch {
        let Self { images, down, across } = self;
        let y = (square.y + row).wrapping_add_signed(down.origin);
        if y >= down.size || square.image >= images.count {
            return Patch::default();
        }
        let line = (square.image * down.size + y) * across.size;
        let end = across.size.min((square.x + SIDE).saturating_add_signed(across.origin));
        let start = if square.x == 0 { 0 } else { end.saturating_sub(self.side()) };
        Patch::new(images.matrix, line + start..line + end, channels)
    }

    /// Transforms `channels` of the pixels under `squares`.
    ///
    /// # Safety
    /// The images exist, and `to` has room.
    unsafe fn transform_inputs<S: Simd>(
        &self,
        s: S,
        squares: Range<usize>,
        channels: Range<usize>,
        to: Transformed,
    ) {
        // SAFETY: the caller's promise.
        with_element!(self.images.matrix.dtype, E => unsafe {
            match self.images.activation {
                Some(_) => s.enable(#[inline(always)] || self.inputs::<S, E, true>(s, squares, channels, to)),
                None => s.enable(#[inline(always)] || self.inputs::<S, E, false>(s, squares, channels, to)),
            }
        });
    }

    #[inline(always)]
    unsafe fn inputs<S: Simd, E: Element, const ACTIVATE: bool>(
        &self,
        s: S,
        squares: Range<usize>,
        channels: Range<usize>,
        to: Transformed,
    ) {
        let Self { images, down, across } = *self;
        let (pixel_pitch, row_pitch) = (images.matrix.pitch, across.size * images.matrix.pitch);
        for (slot, index) in squares.enumerate() {
            let square = self.square(index);
            // Positions in the padding wrap around, and so compare as outside.
            let (top, left) = (
                square.y.wrapping_add_signed(down.origin),
                square.x.wrapping_add_signed(across.origin),
            );
            let inside = |first: usize, size: usize| {
                (0..SIDE).fold(0u32, |bits, i| bits | u32::from(first.wrapping_add(i) < size) << i)
            };
            let (rows, columns) = (inside(top, down.size), inside(left, across.size));
            let corner = (images.matrix.at::<E>(square.image * down.size * across.size, 0))
                .wrapping_add(
                    top.wrapping_mul(row_pitch).wrapping_add(left.wrapping_mul(pixel_pitch)),
                );
            for vector in chunks(channels.clone(), S::LANES) {
                let (from, lanes) = (corner.wrapping_add(vector.start), vector.end - vector.start);
                let first = to.at(slot, 0, vector.start - channels.start);
                // SAFETY: only pixels inside the image are read.
                unsafe {
                    let norm = match &images.activation {
                        Some(norm) if ACTIVATE => Some(norm.load(s, vector.start, lanes)),
                        _ => None,
                    };
                    transform_square!(s, SIDE => SIDE, spread,
                        |y, x| if rows & 1 << y != 0 && columns & 1 << x != 0 {
                            let v = E::load(s, from.wrapping_add(y * row_pitch + x * pixel_pitch), lanes);
                            match &norm {
                                Some(norm) => s.relu(norm.apply(s, v)),
                                None => v,
                            }
                        } else {
                            s.zero()
                        },
                        |i, j, v| s.store(first.add((i * SIDE + j) * to.point), v, S::LANES));
                }
            }
        }
    }
}
