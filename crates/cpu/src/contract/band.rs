//! The A operand of a convolution: a band of the image, copied into a thread's cache with its
//! padding.
//!
//! In the copy every window lies whole, so the tile needs neither an im2col buffer nor a check
//! for borders. The copy is also where an activation is applied and where bf16 pairs are made.

use std::ops::Range;

use shardwise_graph::DType;

use super::lookahead::Patch;
use super::row_tiles::RowRun;
use crate::simd::{Element, Simd};
use crate::tensor::{Matrix, Normalizer};

/// Images in memory.
#[derive(Clone, Copy, Debug)]
pub(super) struct Images {
    pub matrix: Matrix,
    pub count: usize,
    pub channels: usize,
    /// If present, the images are read as `relu(normalize(x))`.
    pub activation: Option<Normalizer>,
}

/// How windows slide along one axis of an image.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Slide {
    /// The image's size.
    pub size: usize,
    pub kernel: usize,
    pub stride: usize,
    /// The distance between a window's taps. It is 1 unless there are several.
    pub dilation: usize,
    /// Where the first window starts: minus the padding.
    pub origin: isize,
    /// The number of windows.
    pub outputs: usize,
}

impl Slide {
    /// A window of one on each of `size` positions.
    pub fn pointwise(size: usize) -> Self {
        Self { size, kernel: 1, stride: 1, dilation: 1, origin: 0, outputs: size }
    }

    pub fn is_pointwise(&self) -> bool {
        *self == Self::pointwise(self.size)
    }

    /// The band's positions from one window to the next. A band leaves out what a strided window
    /// of one never sees.
    pub fn step(&self) -> usize {
        if self.kernel == 1 { 1 } else { self.stride }
    }

    /// The image's positions from one of the band's to the next.
    fn skip(&self) -> usize {
        if self.kernel == 1 { self.stride } else { 1 }
    }

    /// The positions from a window's first tap to its last.
    pub fn reach(&self) -> usize {
        self.kernel * self.dilation + 1 - self.dilation
    }

    /// The band's positions under this many windows.
    fn extent(&self, windows: usize) -> usize {
        (windows - 1) * self.step() + self.reach()
    }

    /// For the band under `windows`: its positions that are inside the image, and the image's
    /// position of the first of them.
    fn inside(&self, windows: Range<usize>) -> (Range<usize>, usize) {
        let first = (windows.start * self.stride) as isize + self.origin;
        let reach = |limit: isize| {
            (limit - first)
                .max(0)
                .unsigned_abs()
                .div_ceil(self.skip())
                .min(self.extent(windows.len()))
        };
        let inside = reach(0)..reach(self.size as isize);
        let position = (first + (inside.start * self.skip()) as isize).max(0).unsigned_abs();
        (inside, position)
    }
}

/// What a word of a band holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Words {
    Floats,
    /// Two neighbouring channels, for sums over channels.
    ChannelPairs,
    /// The same place in two images, for sums over pixels. The first half of the batch is paired
    /// with the second, which keeps the geometry of one image.
    ImagePairs,
}

/// The layout of a band. A band serves a range of *lines*: rows of windows, counted over all images.
#[derive(Clone, Copy, Debug)]
pub(super) struct Band {
    pub images: Images,
    pub down: Slide,
    pub across: Slide,
    pub words: Words,
    /// Words from one pixel to the next.
    pub pitch: usize,
}

impl Band {
    /// The number of images, or of pairs of them.
    pub fn layers(&self) -> usize {
        if self.words == Words::ImagePairs {
            self.images.count.div_ceil(2)
        } else {
            self.images.count
        }
    }

    pub fn lines(&self) -> usize {
        self.layers() * self.down.outputs
    }

    /// Words from one row of the band to the next.
    pub fn row_pitch(&self) -> usize {
        self.across.extent(self.across.outputs) * self.pitch
    }

    /// Words from the start of a window to its tap in row `i` and column `j`.
    #[inline(always)]
    pub fn tap_offset(&self, i: usize, j: usize) -> usize {
        i * self.down.dilation * self.row_pitch() + j * self.across.dilation * self.pitch
    }

    /// The taps in a row of the window that are neighbours in the band.
    pub fn touching_taps(&self) -> usize {
        if self.across.dilation == 1 { self.across.kernel } else { 1 }
    }

    /// The most words that a band of this many lines takes.
    pub fn size(&self, lines: usize) -> usize {
        let images = (lines.div_ceil(self.down.outputs) + 1).min(lines).min(self.layers());
        let margin = self.down.reach().saturating_sub(self.down.step());
        (lines * self.down.step() + images * margin) * self.row_pitch()
    }

    /// For each of `lines`: its image, its row of windows there, and its offset in their band.
    #[inline(always)]
    pub fn walk(&self, lines: Range<usize>) -> impl Iterator<Item = (usize, usize, usize)> {
        let (height, row_pitch) = (self.down.outputs, self.row_pitch());
        let (within, between) = (self.down.step() * row_pitch, self.down.reach() * row_pitch);
        let mut next = (lines.start / height, lines.start % height, 0);
        lines.map(move |_| {
            let (image, y, offset) = next;
            next = if y + 1 < height {
                (image, y + 1, offset + within)
            } else {
                (image + 1, 0, offset + between)
            };
            (image, y, offset)
        })
    }

    /// Lines of one pixel in one image run on into each other.
    #[inline(always)]
    pub fn is_one_run(&self) -> bool {
        (self.across.outputs, self.layers()) == (1, 1)
    }

    /// Words from one window of a run to the next. It is never zero, even if they are empty.
    #[inline(always)]
    pub fn spacing(&self) -> usize {
        match self.is_one_run() {
            true => self.down.step() * self.row_pitch(),
            false => self.across.step() * self.pitch,
        }
        .max(1)
    }

    /// The pixels of `lines`. The row of `[n, y, x]` is `first_row` plus its dot product with
    /// `row_steps`.
    #[inline(always)]
    pub fn row_runs(
        &self,
        lines: Range<usize>,
        first_row: usize,
        row_steps: [usize; 3],
    ) -> impl Iterator<Item = RowRun> {
        let (lines, row_step, count) = match self.is_one_run() {
            true => (lines.start..lines.start + 1, row_steps[1], lines.len()),
            false => (lines, row_steps[2], self.across.outputs),
        };
        let steps = [row_step, self.spacing()];
        self.walk(lines).map(move |(image, y, offset)| RowRun {
            first: [first_row + image * row_steps[0] + y * row_steps[1], offset],
            steps,
            count,
        })
    }

    /// What [`fill`](Self::fill) reads for `lines`: one patch, and one more for pairs of images.
    pub fn sources(&self, lines: Range<usize>, channels: Range<usize>) -> [Patch; 2] {
        let Self { images, down, across, .. } = self;
        if lines.is_empty() || down.skip() > 1 {
            return Default::default();
        }
        let pixel = |line: usize, below: usize| {
            let y = (line % down.outputs * down.stride + below).saturating_add_signed(down.origin);
            (line / down.outputs * down.size + y.min(down.size)) * across.size
        };
        let (first, end) = (pixel(lines.start, 0), pixel(lines.end - 1, down.reach()));
        let (distance, all) =
            (self.layers() * down.size * across.size, images.count * down.size * across.size);
        [first..end, first + distance..all.min(end + distance)]
            .map(|pixels| Patch::new(images.matrix, pixels, channels.clone()))
    }

    /// Copies `channels` of the pixels under `lines` to `to`, and returns where they end.
    ///
    /// # Safety
    /// The images exist, and `to` has room for [`size`](Self::size) words and one more vector.
    pub unsafe fn fill<S: Simd>(
        &self,
        s: S,
        lines: Range<usize>,
        channels: Range<usize>,
        to: *mut f32,
    ) -> *mut f32 {
        macro_rules! choose {
            ($($words:ident $supported:expr,)*) => {
                // SAFETY: this function's contract is `copy`'s, and `E` is the stored type.
                with_element!(self.images.matrix.dtype, E => unsafe {
                    match (self.words, self.images.activation.is_some()) {
                        $((Words::$words, true) if $supported => s.enable(#[inline(always)] || {
                            self.copy::<S, E, true>(s, Words::$words, lines, channels, to)
                        }),
                        (Words::$words, false) if $supported => s.enable(#[inline(always)] || {
                            self.copy::<S, E, false>(s, Words::$words, lines, channels, to)
                        }),)*
                        _ => unreachable!("this instruction set has no pairs"),
                    }
                })
            };
        }
        choose!(Floats true, ChannelPairs const { S::HAS_PAIRS && E::IN_PAIRS }, ImagePairs const { S::HAS_PAIRS && E::IN_PAIRS },)
    }

    #[inline(always)]
    unsafe fn copy<S: Simd, E: Element, const ACTIVATE: bool>(
        &self,
        s: S,
        words: Words,
        lines: Range<usize>,
        channels: Range<usize>,
        mut to: *mut f32,
    ) -> *mut f32 {
        let Self { images, down, across, pitch, .. } = *self;
        let (row_pitch, (columns, first_x)) = (self.row_pitch(), across.inside(0..across.outputs));
        // Without margins or gaps, all rows of an image are one run.
        let seamless = across.is_pointwise() && down.skip() == 1;
        let (mut image, mut y, mut left) =
            (lines.start / down.outputs, lines.start % down.outputs, lines.len());
        // SAFETY: `inside` keeps every read within the images, and the rows written are those that
        // `size` counts. Stores of whole vectors spill only into what comes next.
        unsafe {
            while left > 0 {
                let windows = y..down.outputs.min(y + left);
                let (rows, first_y) = down.inside(windows.clone());
                let has_partner =
                    words == Words::ImagePairs && image + self.layers() < images.count;
                let partner = has_partner
                    .then_some(self.layers() * down.size * across.size * images.matrix.pitch);
                let (runs, run_length) = if seamless {
                    (1, rows.len() * across.size)
                } else {
                    (rows.len(), columns.len())
                };
                // Everything before this has been written.
                let mut done = to;
                for run in 0..runs {
                    let start = to.add((rows.start + run) * row_pitch + columns.start * pitch);
                    clear(s, done, start);
                    let pixel =
                        (image * down.size + first_y + run * down.skip()) * across.size + first_x;
                    let mut from = images.matrix.at::<E>(pixel, 0).cast_const();
                    done = start;
                    for _ in 0..run_length {
                        copy_pixel::<S, E, ACTIVATE>(
                            s,
                            &images,
                            words,
                            from,
                            partner,
                            channels.clone(),
                            done,
                        );
                        (from, done) = (
                            from.wrapping_add(across.skip() * images.matrix.pitch),
                            done.add(pitch),
                        );
                    }
                }
                to = to.add(down.extent(windows.len()) * row_pitch);
                clear(s, done, to);
                (image, y, left) = (image + 1, 0, left - windows.len());
            }
        }
        to
    }
}

#[inline(always)]
unsafe fn clear<S: Simd>(s: S, mut from: *mut f32, end: *mut f32) {
    while from < end {
        // SAFETY: `from` is before `end`, behind which a band has a vector to spare.
        unsafe { s.store(from, s.zero(), S::LANES) };
        from = std::hint::black_box(from.wrapping_add(S::LANES));
    }
}

/// Channels past the end become zeros, which pads an odd number of them to whole pairs.
#[inline(always)]
unsafe fn copy_pixel<S: Simd, E: Element, const ACTIVATE: bool>(
    s: S,
    images: &Images,
    words: Words,
    from: *const E,
    partner: Option<usize>,
    channels: Range<usize>,
    mut to: *mut f32,
) {
    macro_rules! read {
        ($from:expr, $channel:expr, $lanes:expr) => {{
            let v = E::load(s, $from.wrapping_add($channel), $lanes);
            match &images.activation {
                Some(norm) if ACTIVATE => s.relu(norm.load(s, $channel, $lanes).apply(s, v)),
                _ => v,
            }
        }};
    }
    // One vector of words, from `$left` channels at most.
    macro_rules! convert {
        ($channel:expr, $left:expr) => {
            match (words, partner) {
                (Words::Floats, _) => read!(from, $channel, $left),
                (Words::ChannelPairs, _) if $left <= S::LANES => {
                    s.pack_pairs(read!(from, $channel, $left), s.zero())
                }
                (Words::ChannelPairs, _) => s.pack_pairs(
                    read!(from, $channel, S::LANES),
                    read!(from, $channel + S::LANES, $left - S::LANES),
                ),
                (Words::ImagePairs, None) => s.zip_pairs(read!(from, $channel, $left), s.zero()),
                (Words::ImagePairs, Some(distance)) if !ACTIVATE => {
                    E::load_zipped(s, from.add($channel), from.add(distance + $channel), $left)
                }
                (Words::ImagePairs, Some(distance)) => s.zip_pairs(
                    read!(from, $channel, $left),
                    read!(from.add(distance), $channel, $left),
                ),
            }
        };
    }
    let width = if words == Words::ChannelPairs { 2 * S::LANES } else { S::LANES };
    let as_stored =
        words == Words::ChannelPairs && size_of::<E>() == DType::BF16.size() && !ACTIVATE;
    let mut channel = channels.start;
    // SAFETY: `from` and its partner are pixels that have `channels`, no load passes their end, and
    // the band has room for them in whole vectors.
    unsafe {
        while channel + width <= channels.end {
            let v = if as_stored {
                s.load(from.add(channel).cast(), S::LANES)
            } else {
                convert!(channel, width)
            };
            s.store(to, v, S::LANES);
            (channel, to) = (channel + width, to.add(S::LANES));
        }
        if channel < channels.end {
            s.store(to, convert!(channel, channels.end - channel), S::LANES);
        }
    }
}
