//! Sums over channels: a convolution, its input's gradient, and the products `a · b` and `a · bᵀ`.
//!
//! The rows of a tile are output pixels, and its columns output channels. A task takes a block of
//! columns, whose packed weights fill about half the cache, over a band of lines.

use std::ops::Range;

use shardwise_graph::DType;
use shardwise_graph::fused::Stage;

use super::band::{Band, Images, Slide, Words};
use super::lookahead::{Lookahead, Patch, Requests};
use super::panels::Panels;
use super::row_tiles::{RowRun, for_row_tiles};
use super::tile::{Ahead, Tile, panel_width};
use super::weights::Weights;
use crate::Tensor;
use crate::epilogue::{Epilogue, TILE_ROWS, Values};
use crate::simd::Simd;

use crate::work::{Context, Scratch, Split, Task, ThreadRegion, Work, chunks, task_count};

/// `out[n, y, x] = Σ image[n, window (y, x) at (i, j)] · weights[i, j]`
#[derive(Clone, Copy, Debug)]
pub(super) struct Sweep {
    pub images: Images,
    pub down: Slide,
    pub across: Slide,
    pub weights: Weights,
    /// The result's row for `[n, y, x]` is `first_row` plus their dot product with these.
    pub row_steps: [usize; 3],
    pub first_row: usize,
}

/// The part of the sum that is packed at one time. It is the whole window, or part of one row of
/// it, so that it is a regular list of runs in the band.
struct Slab {
    down: Range<usize>,
    across: Range<usize>,
    channels: Range<usize>,
    runs: Vec<u32>,
    run_length: usize,
}

/// A sweep with its blocking.
struct Blocked {
    sweep: Sweep,
    band: Band,
    /// Whether the tile reads the images where they are.
    in_place: bool,
    lines: Split,
    columns: Split,
    slabs: Vec<Slab>,
    /// The numbers of its first task and its first group of sums.
    first_task: usize,
    first_group: usize,
}

struct Sweeps<S> {
    s: S,
    sweeps: Vec<Blocked>,
    tasks: usize,
    pairs: bool,
    panel_width: usize,
    band: ThreadRegion,
    panels: ThreadRegion,
    sums: ThreadRegion,
    epilogue: Epilogue,
    scratch: Scratch,
}

/// A kernel whose `sweeps` together make every row of a result of `columns` channels.
pub(super) fn prepare<S: Simd>(
    s: S,
    sweeps: &[Sweep],
    columns: usize,
    stages: &[Stage<Tensor>],
    pairs: bool,
    threads: usize,
) -> Box<dyn Work> {
    let panel_width = panel_width::<S>(columns);
    let (mut tasks, mut groups, mut sizes) = (0, 0, [0; 3]);
    let block = |sweep: &Sweep| {
        let mut it = Blocked::new::<S>(*sweep, columns, pairs, threads, sweeps.len());
        (it.first_task, it.first_group) = (tasks, groups);
        tasks += it.lines.parts * it.columns.parts;
        groups += it.lines.parts;
        let width = it.columns.longest().next_multiple_of(panel_width);
        let depth = it.slabs.iter().map(Slab::depth).max().unwrap_or(0);
        let rows = if it.slabs.len() > 1 { it.lines.longest() * it.band.across.outputs } else { 1 };
        let band = if it.in_place { 0 } else { it.band.size(it.lines.longest()) };
        let own = [band, depth * width, rows.next_multiple_of(TILE_ROWS) * width];
        sizes = std::array::from_fn(|i| own[i].max(sizes[i]));
        it
    };
    let sweeps = sweeps.iter().map(block).collect();
    let mut scratch = Scratch::default();
    let [band, panels, sums] = sizes.map(|words| scratch.per_thread(words));
    let epilogue = Epilogue::new(stages, columns, groups, &mut scratch);
    Box::new(Sweeps { s, sweeps, tasks, pairs, panel_width, band, panels, sums, epilogue, scratch })
}

impl Slab {
    fn depth(&self) -> usize {
        self.runs.len() * self.run_length
    }
}

impl Blocked {
    /// Blocks one of `siblings` sweeps that share the threads.
    fn new<S: Simd>(
        mut sweep: Sweep,
        columns: usize,
        pairs: bool,
        threads: usize,
        siblings: usize,
    ) -> Self {
        let pixels = sweep.images.count * sweep.down.outputs * sweep.across.outputs;
        let pointwise = sweep.down.is_pointwise() && sweep.across.is_pointwise();
        let dense = sweep.row_steps == [sweep.down.size * sweep.across.size, sweep.across.size, 1];
        if pointwise && dense {
            // Each pixel becomes a line, so that blocks and tiles may end anywhere.
            (sweep.images.count, sweep.row_steps) = (1, [0, 1, 0]);
            (sweep.down, sweep.across) = (Slide::pointwise(pixels), Slide::pointwise(1));
        }
        let Sweep { images, down, across, weights, .. } = sweep;
        let per_word = 1 + usize::from(pairs);
        let words = images.channels.div_ceil(per_word);
        let stored = images.matrix.dtype == if pairs { DType::BF16 } else { DType::F32 };
        let whole_words = images.channels % per_word == 0 && images.matrix.pitch % per_word == 0;
        let in_place = pointwise && dense && stored && whole_words && images.activation.is_none();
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
        let depth = down.kernel * across.kernel * words;
        // With few rows, reading the weights takes the time, and it must be in long runs.
        let streams_weights = pixels <= 16 * TILE_ROWS && depth * columns > cache;
        let (slab_depth, block_width) = match (streams_weights, weights.transposed) {
            (true, true) => (1024, panel),
            (true, false) => (64, (columns / (2 * threads)).min(cache / 256)),
            _ if depth * panel <= cache * 5 / 8 => (depth, cache / 2 / depth.max(1)),
            _ => (cache / 4 / panel, panel),
        };
        let slabs = slabs(&band, words, per_word, slab_depth);
        let columns = Split::at_most(columns, panel, block_width);

        let cycles = pixels * (depth + 16) * columns.total.div_ceil(S::LANES);
        let wanted = task_count(cycles * siblings, threads).div_ceil(siblings * columns.parts);
        let line = band.down.step() * band.across.outputs * band.across.step() * words;
        let (most_lines, parts) = match slabs.len() {
            _ if streams_weights => (band.lines(), 1),
            // Every task packs every slab, so tasks are as long as their sums allow.
            2.. => (
                (cache / 4 / panel / across.outputs).min(8 * cache / line),
                wanted.min(threads.div_ceil(columns.parts)),
            ),
            _ if in_place => (band.lines(), wanted),
            _ => (
                (cache / 4 / line).max(8usize.div_ceil(across.outputs) * 2),
                wanted.min(pixels / (8 * TILE_ROWS)),
            ),
        };
        let parts = parts.max(band.lines().div_ceil(most_lines.max(1)));
        let whole_tiles =
            (1..=TILE_ROWS).find(|lines| lines * across.outputs % TILE_ROWS == 0).unwrap_or(1);
        let lines = Split::new(
            band.lines(),
            if band.lines() >= 4 * whole_tiles * parts { whole_tiles } else { 1 },
            parts,
        );
        Self { sweep, band, in_place, lines, columns, slabs, first_task: 0, first_group: 0 }
    }

    /// The result's rows for `lines`, and where their windows start in the band.
    #[inline(always)]
    fn row_runs(&self, lines: Range<usize>) -> impl Iterator<Item = RowRun> {
        let (Sweep { first_row, row_steps, .. }, band) = (self.sweep, &self.band);
        // Lines of one pixel in one image run on into each other.
        let (lines, steps, count) = match (band.across.outputs, band.images.count) {
            (1, 1) => {
                let steps = [row_steps[1], band.down.step() * band.row_pitch()];
                (lines.start..lines.start + 1, steps, lines.len())
            }
            (outputs, _) => (lines, [row_steps[2], band.across.step() * band.pitch], outputs),
        };
        band.walk(lines).map(move |(image, y, offset)| RowRun {
            first: [first_row + image * row_steps[0] + y * row_steps[1], offset],
            steps,
            count,
        })
    }

    /// Pixels that are read in place, one tile further on than `lines`.
    fn next_rows(&self, lines: &Range<usize>, slab: &Slab) -> Patch {
        let rows = lines.start + TILE_ROWS..lines.end + TILE_ROWS;
        match self.in_place {
            true => Patch::new(self.band.images.matrix, rows, slab.channels.clone()),
            false => Patch::default(),
        }
    }

    /// What a thread most likely reads after slab `number` of the task at `index`: the next slab's
    /// or block's weights, or the next task's pixels.
    fn next_source(&self, index: usize, number: usize) -> Patch {
        let (lines, columns) = (index % self.lines.parts, index / self.lines.parts);
        let weights = |slab: &Slab, columns: usize| {
            let position = [slab.down.start, slab.across.start];
            self.sweep.weights.source(position, slab.channels.clone(), self.columns.part(columns))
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

/// Cuts the sum over a window into slabs of at most about `limit` words.
fn slabs(band: &Band, words: usize, per_word: usize, limit: usize) -> Vec<Slab> {
    let (height, width, channels) = (band.down.kernel, band.across.kernel, band.images.channels);
    let slab = |down: Range<usize>, across: Range<usize>, channels: Range<usize>| {
        let start = across.start * band.pitch + channels.start / per_word;
        let offset =
            |i| u32::try_from(i * band.row_pitch() + start).expect("a window is under 16 GB");
        let run_length = across.len() * channels.len().div_ceil(per_word);
        Slab { runs: down.clone().map(offset).collect(), run_length, down, across, channels }
    };
    if height * width * words <= limit {
        return vec![slab(0..height, 0..width, 0..channels)];
    }
    let mut slabs = Vec::new();
    for i in 0..height {
        for across in Split::at_most(width, 1, limit / words).iter() {
            let parts = Split::at_most(channels, 32, limit * per_word).iter();
            slabs.extend(parts.map(|channels| slab(i..i + 1, across.clone(), channels)));
        }
    }
    slabs
}

impl<S: Simd> Sweeps<S> {
    unsafe fn task(&self, task: &mut Task<'_>) {
        let it = &self.sweeps[self.sweeps.partition_point(|it| it.first_task <= task.index) - 1];
        let (Blocked { sweep, band, .. }, index) = (it, task.index - it.first_task);
        let (group, lines) =
            (it.first_group + index % it.lines.parts, it.lines.part(index % it.lines.parts));
        let columns = it.columns.part(index / it.lines.parts);
        let width = columns.len().next_multiple_of(self.panel_width);
        let (keeps_sums, block) = (it.slabs.len() > 1, task.index - index % it.lines.parts);
        // SAFETY: the caller's promise, and the regions were sized for the longest parts.
        unsafe {
            let sink = self.epilogue.sink(task, group, columns.clone());
            let pixels = match it.in_place {
                true => band.images.matrix.from(lines.start, 0).data.floats(),
                false => task.own(self.band),
            };
            if !it.in_place && it.slabs[0].depth() > 0 && task.worker.must_fill(0, group) {
                band.fill(self.s, lines.clone(), 0..band.images.channels, pixels);
            }
            let mut requests = Requests::new();
            for (number, slab) in it.slabs.iter().enumerate() {
                let is_last = number + 1 == it.slabs.len();
                let panels = Panels {
                    first: task.own(self.panels),
                    width: self.panel_width,
                    depth: slab.depth(),
                };
                if task.worker.must_fill(1, block) || keeps_sums {
                    let part = [slab.down.clone(), slab.across.clone(), slab.channels.clone()];
                    sweep.weights.pack(self.s, part, columns.clone(), self.pairs, panels);
                }
                let tiles = lines.len() * band.across.outputs / TILE_ROWS;
                let mut lookaheads = [it.next_rows(&lines, slab), it.next_source(index, number)]
                    .map(|patch| Lookahead::new([patch], tiles));
                let c_pitch = if keeps_sums { width } else { self.panel_width };
                let words = panels.depth * (width / self.panel_width);
                for_row_tiles(it.row_runs(lines.clone()), |place, rows, next| {
                    lookaheads[0].tick(&mut requests);
                    if is_last {
                        if place == 0 {
                            requests.push_epilogue(&sink, &rows.rows, columns.clone());
                        }
                        requests.push_epilogue(&sink, next, columns.clone());
                    }
                    lookaheads[1].tick(&mut requests);
                    requests.start(words);
                    let mut tile = Tile {
                        a: rows.offsets.map(|offset| pixels.add(offset).cast_const()),
                        runs: &slab.runs,
                        run_length: slab.run_length,
                        a_step: 1,
                        b: panels.first,
                        b_pitch: self.panel_width,
                        c: task.own(self.sums),
                        c_pitch,
                        accumulate: number > 0,
                        rows: rows.rows.count,
                        vectors: 0,
                        pairs: self.pairs,
                    };
                    for panel in chunks(columns.clone(), self.panel_width) {
                        let column = panel.start - columns.start;
                        (tile.b, tile.vectors) =
                            (panels.panel(column), panel.len().div_ceil(S::LANES));
                        if keeps_sums {
                            tile.c = task.own(self.sums).add(place * TILE_ROWS * width + column);
                        }
                        tile.run(self.s, Ahead::Requests(&mut requests));
                        if is_last {
                            let values = Values { first: tile.c, pitch: c_pitch };
                            sink.put(self.s, values, &rows.rows, panel);
                        }
                    }
                    requests.finish();
                });
            }
        }
    }
}

impl<S: Simd> Work for Sweeps<S> {
    fn scratch(&self) -> Scratch {
        self.scratch
    }

    unsafe fn run(&self, context: &mut Context<'_>) {
        // SAFETY: the caller's promise, and each task makes its own part of the result.
        unsafe {
            self.epilogue.start();
            context.parallel(self.tasks, |task| self.task(task));
            self.epilogue.finish(self.s, context);
        }
    }
}
