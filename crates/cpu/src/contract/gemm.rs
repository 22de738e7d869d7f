//! GEMM, the sum over channels: a convolution, its input's gradient, and the products `a · b` and `a · bᵀ`.
//!
//! The rows of a tile are output pixels, and its columns output channels. A task takes a block of
//! columns, whose packed weights fill about half the cache, over a band of lines.

use std::ops::Range;

use shardwise_graph::DType;

use super::band::{Band, Words};
use super::channel_sum::{Blocking, Gemm, Part};
use super::lookahead::{Lookahead, Patch, Requests};
use super::panels::Panels;
use super::row_tiles::for_row_tiles;
use super::slab::{Slab, slabs};
use super::tile::{Tile, group_width, panel_width};
use crate::epilogue::{TILE_ROWS, Values};
use crate::simd::{MAX_LANES, Simd};
use crate::work::{Split, balanced_parts, chunks, task_count};

/// A shallower slab would spend too much on loading and storing its sums.
const LEAST_SLAB: usize = 256;
/// Packing weights takes about as long as multiplying so many rows by them.
const PACKING_ROWS: f64 = 24.0;

/// What moves most through the caches, which decides how a GEMM is cut.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Traffic {
    /// Many rows pass by each block of packed weights.
    Pixels,
    /// Few rows, and weights that come from memory, which they must do in long runs.
    StreamedWeights,
    /// Few rows, and weights that stay in the caches between the steps of a recurrent layer, as long as each
    /// thread keeps to its own columns.
    CachedWeights,
}

/// A GEMM with its blocking.
pub(super) struct Blocked {
    gemm: Gemm,
    band: Band,
    /// Whether the tile reads the images where they are.
    in_place: bool,
    /// Whether it reads the weights where they are: with few rows, packing costs more than it saves.
    weights_in_place: bool,
    lines: Split,
    columns: Split,
    slabs: Vec<Slab>,
    panel_width: usize,
}

impl Blocked {
    /// Blocks one of `siblings` GEMMs that share the threads.
    pub fn new<S: Simd>(
        mut gemm: Gemm,
        columns: usize,
        pairs: bool,
        threads: usize,
        siblings: usize,
    ) -> Self {
        let pixels = gemm.images.count * gemm.down.outputs * gemm.across.outputs;
        let plain = gemm.flatten();
        let Gemm { images, down, across, weights, .. } = gemm;
        let per_word = 1 + usize::from(pairs);
        let words = images.channels.div_ceil(per_word);
        let stored = images.matrix.dtype == if pairs { DType::BF16 } else { DType::F32 };
        let whole_words = images.channels % per_word == 0 && images.matrix.pitch % per_word == 0;
        let in_place = plain && stored && whole_words && images.activation.is_none();
        let pitch = match across.kernel {
            _ if in_place => images.matrix.pitch / per_word,
            // Rows a multiple of 1 KB apart would compete for the same cache sets.
            1 if words % 256 == 0 => words + 16,
            _ => words,
        };
        let band = Band {
            images,
            down,
            across,
            words: if pairs { Words::ChannelPairs } else { Words::Floats },
            pitch,
        };

        let (cache, panel) = (S::CACHE / 4, panel_width::<S>(columns));
        // Each block reads all pixels again, so it is no narrower than the widest tile of any CPU.
        let narrowest = (4 * MAX_LANES / panel * panel).min(columns.next_multiple_of(panel));
        let depth = down.kernel * across.kernel * words;
        let own_columns = columns * siblings / threads;
        let suits_threads = in_place && own_columns >= narrowest && depth * narrowest <= cache / 2;
        let traffic = match depth * columns {
            _ if pixels > 16 * TILE_ROWS => Traffic::Pixels,
            size if size > cache => Traffic::StreamedWeights,
            size if size >= cache / 8 && suits_threads => Traffic::CachedWeights,
            _ => Traffic::Pixels,
        };
        let (slab_depth, block_width) = match traffic {
            Traffic::StreamedWeights if weights.transposed => (1024, panel),
            Traffic::StreamedWeights => (64, (columns / (2 * threads)).min(cache / 256)),
            // Packing more columns at a time would push the weights out of the cache.
            Traffic::CachedWeights => {
                (depth, own_columns.min(2 * narrowest).min(cache / 2 / depth))
            }
            _ if depth * narrowest <= cache * 5 / 8 => (depth, cache / 2 / depth.max(1)),
            // A long sum over few rows. They do not stay in cache, so blocks are as wide as their sums allow.
            _ if in_place => {
                let widest = (cache / 4 / pixels.max(LEAST_SLAB)).max(narrowest);
                let blocks = columns.div_ceil(widest).next_multiple_of(2 * threads);
                let width = (columns / blocks / narrowest).max(1) * narrowest;
                (cache / 4 / width, width)
            }
            _ => (cache / 4 / narrowest, narrowest),
        };
        let weights_in_place = traffic == Traffic::CachedWeights
            && !(pairs || weights.transposed)
            && weights.matrix.dtype == DType::F32
            && columns.is_multiple_of(S::LANES);
        let slabs = slabs(&band, words, slab_depth);
        let columns = Split::at_most(columns, panel, block_width);

        let cycles = pixels * (depth + 16) * columns.total.div_ceil(S::LANES);
        let wanted = task_count(cycles * siblings, threads).div_ceil(siblings * columns.parts);
        let line = band.down.step() * band.across.outputs * band.across.step() * words;
        let (most_lines, parts) = match slabs.len() {
            _ if traffic != Traffic::Pixels => (band.lines(), 1),
            // Every task packs every slab, so tasks are as long as their sums allow.
            2.. => (
                (cache / 4 / narrowest / across.outputs).min(if in_place {
                    usize::MAX
                } else {
                    8 * cache / line
                }),
                wanted.min(threads.div_ceil(columns.parts)),
            ),
            _ if in_place => (band.lines(), wanted),
            _ => (
                // Each task copies the rows between its windows' taps too.
                (cache / 4 / line)
                    .max(8usize.div_ceil(across.outputs) * 2)
                    .max(down.reach() - down.kernel),
                wanted.min(pixels / (8 * TILE_ROWS)),
            ),
        };
        let mut parts = parts.max(band.lines().div_ceil(most_lines.max(1)));
        if slabs.len() > 1 && traffic == Traffic::Pixels {
            let (most, packing) = (pixels / (8 * TILE_ROWS), PACKING_ROWS / pixels as f64);
            parts = balanced_parts(parts..=most, siblings * columns.parts, threads, packing);
        }
        let whole_tiles =
            (1..=TILE_ROWS).find(|lines| lines * across.outputs % TILE_ROWS == 0).unwrap_or(1);
        let lines = Split::new(
            band.lines(),
            if band.lines() >= 4 * whole_tiles * parts { whole_tiles } else { 1 },
            parts,
        );
        Self { gemm, band, in_place, weights_in_place, lines, columns, slabs, panel_width: panel }
    }

    /// A slab's weights for the tile, and the distance between their rows.
    ///
    /// # Safety
    /// As for [`Blocking::multiply`].
    unsafe fn panels<S: Simd>(&self, s: S, slab: &Slab, part: &Part<'_>) -> (Panels, usize) {
        let (weights, width) = (&self.gemm.weights, self.panel_width);
        if self.weights_in_place {
            let matrix = weights.matrix.from(weights.first_row, part.columns.start);
            // They lie side by side, as panels of one row would.
            return (Panels { first: matrix.data.floats(), width, depth: 1 }, matrix.pitch);
        }
        let panels = Panels { first: part.panels, width, depth: slab.depth() };
        if part.new_columns || self.slabs.len() > 1 {
            let pairs = self.band.words == Words::ChannelPairs;
            // SAFETY: the part's columns are within the weights, and its panels hold the deepest slab.
            unsafe { slab.pack(s, weights, part.columns.clone(), pairs, panels) };
        }
        (panels, width)
    }

    /// Pixels that are read in place, one tile further on than `lines`.
    fn next_rows(&self, lines: &Range<usize>, slab: &Slab) -> Patch {
        let rows = lines.start + TILE_ROWS..lines.end + TILE_ROWS;
        match self.in_place {
            true => Patch::new(self.band.images.matrix, rows, slab.channels.clone()),
            false => Patch::default(),
        }
    }

    /// What a thread most likely reads after slab `number` of the part at this place: the next
    /// slab's or block's weights, or the next task's pixels.
    fn next_source(&self, [lines, columns]: [usize; 2], number: usize) -> Patch {
        let weights = |slab: &Slab, columns: usize| {
            let position = [slab.down.start, slab.across.start];
            self.gemm.weights.source(position, slab.channels.clone(), self.columns.part(columns))
        };
        match self.slabs.get(number + 1) {
            Some(slab) => weights(slab, columns),
            None if lines + 1 == self.lines.parts && (lines == 0 || self.in_place) => {
                weights(&self.slabs[0], columns + 1)
            }
            None if self.in_place || self.slabs[0].depth() == 0 => Patch::default(),
            None => self.band.sources(self.lines.part(lines + 1), 0..self.band.images.channels)[0],
        }
    }
}

impl Blocking for Blocked {
    fn cuts(&self) -> [Split; 2] {
        [self.lines, self.columns]
    }

    fn scratch_words(&self) -> [usize; 3] {
        let (lines, width) =
            (self.lines.longest(), self.columns.longest().next_multiple_of(self.panel_width));
        let depth = self.slabs.iter().map(Slab::depth).max().unwrap_or(0);
        let rows = if self.slabs.len() > 1 { lines * self.band.across.outputs } else { 1 };
        let band = if self.in_place { 0 } else { self.band.size(lines) };
        let panels = if self.weights_in_place { 0 } else { depth * width };
        [band, panels, rows.next_multiple_of(TILE_ROWS) * width]
    }

    unsafe fn multiply<S: Simd>(&self, s: S, part: Part<'_>) {
        let Self { gemm, band, .. } = self;
        let Part { lines, columns, sink, .. } = &part;
        let width = columns.len().next_multiple_of(self.panel_width);
        let (keeps_sums, pairs) = (self.slabs.len() > 1, band.words == Words::ChannelPairs);
        // SAFETY: the part is within the tensors, and its band, panels and sums have the sizes of
        // `scratch_words`, which counts the longest part and the deepest slab.
        unsafe {
            let pixels = match self.in_place {
                true => band.images.matrix.from(lines.start, 0).data.floats(),
                false => part.band,
            };
            if !self.in_place && self.slabs[0].depth() > 0 && part.new_lines {
                band.fill(s, lines.clone(), 0..band.images.channels, pixels);
            }
            let mut requests = Requests::new();
            for (number, slab) in self.slabs.iter().enumerate() {
                let is_last = number + 1 == self.slabs.len();
                let (panels, b_pitch) = self.panels(s, slab, &part);
                let tiles = lines.len() * band.across.outputs / TILE_ROWS;
                let mut lookaheads =
                    [self.next_rows(lines, slab), self.next_source(part.place, number)]
                        .map(|patch| Lookahead::new([patch], tiles));
                let group_width = group_width(self.panel_width);
                let c_pitch = if keeps_sums { width } else { group_width.min(width) };
                let words = slab.depth() * (width / self.panel_width);
                let runs = band.row_runs(lines.clone(), gemm.first_row, gemm.row_steps);
                for_row_tiles(runs, |place, rows, next| {
                    lookaheads[0].tick(&mut requests);
                    if is_last {
                        if place == 0 {
                            requests.push_epilogue(sink, &rows.rows, columns.clone());
                        }
                        requests.push_epilogue(sink, next, columns.clone());
                    }
                    lookaheads[1].tick(&mut requests);
                    requests.start(words);
                    let mut tile = Tile {
                        a: rows.offsets.map(|offset| pixels.add(offset).cast_const()),
                        runs: &slab.runs,
                        run_length: slab.run_length,
                        a_step: 1,
                        b: panels.first,
                        b_pitch,
                        c: part.sums,
                        c_pitch,
                        accumulate: number > 0,
                        rows: rows.rows.count,
                        vectors: 0,
                        pairs,
                    };
                    for group in chunks(columns.clone(), group_width) {
                        let column = group.start - columns.start;
                        tile.b = panels.panel(column);
                        if keeps_sums {
                            tile.c = part.sums.add(place * TILE_ROWS * width + column);
                        }
                        tile.run_across(s, panels, group.len(), &mut requests);
                        if is_last {
                            let values = Values { first: tile.c, pitch: c_pitch };
                            sink.put(s, values, &rows.rows, group);
                        }
                    }
                    requests.finish();
                });
            }
        }
    }
}
