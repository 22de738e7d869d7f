//! How tiles cover a convolution, and the transform of the pixels under them.

use std::ops::Range;

use super::transform::{transform_input, transform_tile};
use super::transformed::{Pairing, Transformed};
use crate::contract::band::{Images, Slide};
use crate::simd::{Bf16, Element, Simd, prefetch_near};
use crate::work::chunks;

#[derive(Clone, Copy, Debug)]
pub(in crate::contract) struct Tiles {
    pub(super) images: Images,
    pub(super) down: Slide,
    pub(super) across: Slide,
    /// The input pixels along one side of a tile.
    pub(super) side: usize,
}

/// Where a tile is: its image, and its first output pixel there.
#[derive(Clone, Copy)]
pub(super) struct Tile {
    image: usize,
    y: usize,
    x: usize,
}

/// What a sum runs over, and so what is paired.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Sum {
    OverChannels,
    OverTiles,
}

impl Tiles {
    /// The tiles of a convolution to `columns` channels, if any are faster than the direct way.
    pub fn if_faster<S: Simd>(
        images: Images,
        down: Slide,
        across: Slide,
        columns: usize,
        pairs: bool,
    ) -> Option<Self> {
        /// Past this, the transformed weights alone would take over 150 MB.
        const MOST_WEIGHTS: usize = 1 << 20;
        let suits =
            |slide: Slide| (slide.stride, slide.dilation) == (1, 1) && slide.kernel == down.kernel;
        if !(suits(down) && suits(across) && matches!(down.kernel, 3 | 5))
            || images.channels * columns > MOST_WEIGHTS
        {
            return None;
        }
        // Times are in vector multiply-adds. A transform costs about ten for each point.
        let [from, to] = [images.channels, columns].map(|channels| channels.div_ceil(S::LANES));
        let products = images.channels * to;
        let time = |tiles: &Self| {
            let (points, per_word) = (tiles.side * tiles.side, tiles.per_word());
            points
                * (tiles.count() * (products * 9 / 8 / per_word + 10 * (from + to))
                    + 10 * products / per_word)
        };
        let direct =
            images.count * down.outputs * across.outputs * down.kernel * across.kernel * products;
        let sides = if pairs && down.kernel == 3 { &[4, 6][..] } else { &[6] };
        let best =
            sides.iter().map(|&side| Self { images, down, across, side }).min_by_key(time)?;
        // Pairs halve the direct time. They also need less memory traffic, which earns them a margin.
        (time(&best) < if pairs { direct * 9 / 20 } else { direct }).then_some(best)
    }

    pub(super) fn pairs(&self) -> bool {
        self.side == 4
    }

    pub(super) fn per_word(&self) -> usize {
        1 + usize::from(self.pairs())
    }

    /// The output pixels along one side of a tile.
    #[inline(always)]
    pub(super) fn step(&self) -> usize {
        self.side + 1 - self.down.kernel
    }

    pub(super) fn count(&self) -> usize {
        self.images.count
            * self.down.outputs.div_ceil(self.step())
            * self.across.outputs.div_ceil(self.step())
    }

    pub(super) fn tile(&self, index: usize) -> Tile {
        let step = self.step();
        let (down, across) = (self.down.outputs.div_ceil(step), self.across.outputs.div_ceil(step));
        Tile {
            image: index / across / down,
            y: index / across % down * step,
            x: index % across * step,
        }
    }

    #[inline(always)]
    pub(super) fn after(&self, Tile { image, y, x }: Tile) -> Tile {
        if x + self.step() < self.across.outputs {
            Tile { image, y, x: x + self.step() }
        } else if y + self.step() < self.down.outputs {
            Tile { image, y: y + self.step(), x: 0 }
        } else {
            Tile { image: image + 1, y: 0, x: 0 }
        }
    }

    /// Each of `tiles`, with its place among them.
    #[inline(always)]
    pub(super) fn walk(&self, tiles: Range<usize>) -> impl Iterator<Item = (usize, Tile)> {
        let mut next = self.tile(tiles.start);
        (0..tiles.len()).map(move |slot| {
            let tile = next;
            next = self.after(tile);
            (slot, tile)
        })
    }

    /// The first output pixel of `tile` among all, and how many of its rows and columns exist.
    #[inline(always)]
    pub(super) fn outputs(&self, Tile { image, y, x }: Tile) -> (usize, usize, usize) {
        let (height, width) = (self.down.outputs, self.across.outputs);
        ((image * height + y) * width + x, self.step().min(height - y), self.step().min(width - x))
    }

    /// Calls `visit` for a few runs of pixels, which together are the outputs of `tiles`.
    pub(super) fn output_runs(&self, tiles: Range<usize>, visit: impl FnMut(Range<usize>)) {
        let size = [self.down.outputs, self.across.outputs];
        self.runs(tiles, size, [0; 2], self.step(), visit);
    }

    /// The same for their inputs.
    pub(super) fn input_runs(&self, tiles: Range<usize>, visit: impl FnMut(Range<usize>)) {
        let Self { down, across, side, .. } = *self;
        self.runs(tiles, [down.size, across.size], [down.origin, across.origin], side, visit);
    }

    /// For images of this `size`, where the first tile lies at `origin` and each has this `side`.
    fn runs(
        &self,
        tiles: Range<usize>,
        size: [usize; 2],
        origin: [isize; 2],
        side: usize,
        mut visit: impl FnMut(Range<usize>),
    ) {
        let (end, across) =
            (tiles.end.min(self.count()), self.across.outputs.div_ceil(self.step()));
        let clip = |axis: usize, at: usize| size[axis].min(at.saturating_add_signed(origin[axis]));
        // The rest of a row of tiles, whole rows, and the start of one.
        let head = end.min(tiles.start.next_multiple_of(across));
        let tail = head.max(end - end % across);
        for part in [tiles.start..head, head..tail, tail..end] {
            if part.is_empty() {
                continue;
            }
            let (first, last) = (self.tile(part.start), self.tile(part.end - 1));
            let top = first.image * size[0] + clip(0, first.y);
            let bottom = last.image * size[0] + clip(0, last.y + side);
            let (left, right) = (clip(1, first.x), clip(1, last.x + side));
            if right - left == size[1] {
                visit(top * size[1]..bottom * size[1]);
            } else {
                (top..bottom).for_each(|line| visit(line * size[1] + left..line * size[1] + right));
            }
        }
    }

    /// How far to the right a transform of this many `channels` prefetches. A tile's pixels lie
    /// in too many short runs for the hardware to foresee.
    #[inline(always)]
    pub(super) fn pixels_ahead(&self, channels: usize) -> usize {
        self.step() * if channels > 64 { 1 } else { 2 }
    }

    /// Transforms `channels` of the pixels under `tiles`.
    ///
    /// # Safety
    /// The images exist, and `to` has room.
    pub(super) unsafe fn transform_inputs<S: Simd, const SIDE: usize>(
        &self,
        s: S,
        tiles: Range<usize>,
        channels: Range<usize>,
        sum: Sum,
        to: Transformed,
    ) {
        // SAFETY: this function's contract is that of `inputs`, and `E` is the stored type.
        with_element!(self.images.matrix.dtype, E => unsafe {
            match self.images.activation {
                Some(_) => s.enable(#[inline(always)] || self.inputs::<S, E, SIDE, true>(s, tiles, channels, sum, to)),
                None => s.enable(#[inline(always)] || self.inputs::<S, E, SIDE, false>(s, tiles, channels, sum, to)),
            }
        });
    }

    #[inline(always)]
    unsafe fn inputs<S: Simd, E: Element, const SIDE: usize, const ACTIVATE: bool>(
        &self,
        s: S,
        tiles: Range<usize>,
        channels: Range<usize>,
        sum: Sum,
        to: Transformed,
    ) {
        let Self { images, down, across, .. } = *self;
        let (pixel_pitch, row_pitch) = (images.matrix.pitch, across.size * images.matrix.pitch);
        let ahead = self.pixels_ahead(channels.len()) * pixel_pitch;
        let (count, narrow) = (tiles.len(), SIDE == 4 && sum == Sum::OverChannels);
        for (slot, tile) in self.walk(tiles) {
            let (row, pairing) = Pairing::of(slot, count, SIDE == 4 && !narrow);
            // Positions in the padding wrap around, and so compare as outside.
            let (top, left) = (
                tile.y.wrapping_add_signed(down.origin),
                tile.x.wrapping_add_signed(across.origin),
            );
            let offset = top.wrapping_mul(row_pitch).wrapping_add(left.wrapping_mul(pixel_pitch));
            let corner =
                images.matrix.at::<E>(tile.image * down.size * across.size, 0).wrapping_add(offset);
            for vector in chunks(channels.clone(), S::LANES) {
                let (from, lanes) = (corner.wrapping_add(vector.start), vector.end - vector.start);
                let first = to.at(row, 0, (vector.start - channels.start) >> usize::from(narrow));
                // SAFETY: only pixels inside the image are read.
                unsafe {
                    let norm = match &images.activation {
                        Some(norm) if ACTIVATE => Some(norm.load(s, vector.start, lanes)),
                        _ => None,
                    };
                    transform_tile!(s, SIDE => SIDE, transform_input::<S, SIDE>,
                    |y, x| if top.wrapping_add(y) < down.size && left.wrapping_add(x) < across.size {
                        let pixel = from.wrapping_add(y * row_pitch + x * pixel_pitch);
                        // The first two columns are shared with the tile before.
                        if x >= 2 {
                            prefetch_near(pixel.wrapping_add(ahead).cast());
                        }
                        let v = E::load(s, pixel, lanes);
                        match &norm {
                            Some(norm) => s.relu(norm.apply(s, v)),
                            None => v,
                        }
                    } else {
                        s.zero()
                    },
                    |i, j, v| match first.add((i * SIDE + j) * to.point) {
                        place if const { SIDE == 6 } => s.store(place, v, S::LANES),
                        place if narrow => Bf16::store(s, place.cast(), v, S::LANES),
                        place => pairing.store(s, place, v),
                    });
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use shardwise_graph::DType;

    use super::*;
    use crate::Address;
    use crate::simd::StandIn;
    use crate::tensor::Matrix;

    /// Only prefetches follow the runs, so no result would show a wrong one.
    #[test]
    fn the_runs_are_the_pixels_of_their_tiles() {
        let matrix = Matrix { data: Address::default(), pitch: 1, dtype: DType::F32 };
        let images = Images { matrix, count: 2, channels: 1, activation: None };
        let slide =
            |size| Slide { size, kernel: 3, stride: 1, dilation: 1, origin: -1, outputs: size };
        let all = Tiles { images, down: slide(6), across: slide(11), side: 6 };
        let ranges = (0..all.count()).flat_map(|start| (start..20).map(move |end| start..end));
        for tiles in ranges {
            let pixels = |before: usize, after: usize| {
                let covers =
                    |at: usize, first: usize| (first..first + after).contains(&(at + before));
                let existing = || all.walk(tiles.start..tiles.end.min(all.count()));
                let under = |pixel: &usize| {
                    existing().any(|(_, Tile { image, y, x })| {
                        image == pixel / 66 && covers(pixel / 11 % 6, y) && covers(pixel % 11, x)
                    })
                };
                (0..132).filter(under).collect::<BTreeSet<_>>()
            };
            let [mut outputs, mut inputs] = [BTreeSet::new(), BTreeSet::new()];
            all.output_runs(tiles.clone(), |run| outputs.extend(run));
            all.input_runs(tiles.clone(), |run| inputs.extend(run));
            assert_eq!([outputs, inputs], [pixels(0, 4), pixels(1, 6)], "{tiles:?}");
        }
    }

    /// The op tests have these shapes, and would pass just as well without ever meeting a scheme.
    #[test]
    fn each_scheme_is_chosen_for_some_tested_shape() {
        let side = |[count, size, channels, columns, kernel]: [usize; 5], pairs: bool| {
            let matrix = Matrix { data: Address::default(), pitch: channels, dtype: DType::F32 };
            let images = Images { matrix, count, channels, activation: None };
            let slide = Slide {
                size,
                kernel,
                stride: 1,
                dilation: 1,
                origin: -(kernel as isize / 2),
                outputs: size,
            };
            Tiles::if_faster::<StandIn>(images, slide, slide, columns, pairs).map(|it| it.side)
        };
        assert_eq!(side([2, 14, 64, 64, 3], false), Some(6));
        assert_eq!(side([1, 13, 48, 64, 5], false), Some(6));
        assert_eq!(side([3, 10, 131, 129, 3], true), Some(4));
        assert_eq!(side([5, 13, 97, 112, 3], true), Some(4));
        assert_eq!(side([2, 14, 3, 64, 3], false), None);
    }
}
