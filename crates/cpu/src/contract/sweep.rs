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
use super::row_tiles::for_row_tiles;
use super::slab::{Slab, slabs};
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

impl Sweep {
    /// If it is a plain matrix product, makes each pixel a line, so that blocks and tiles may end
    /// anywhere. Returns whether it is one.
    pub fn flatten(&mut self) -> bool {
        let Self { images, down, across, .. } = *self;
        let dense = self.row_steps == [down.size * across.size, across.size, 1];
        let plain = dense && down.is_pointwise() && across.is_pointwise();
        if plain {
            (self.images.count, self.row_steps) = (1, [0, 1, 0]);
            self.down = Slide::pointwise(images.count * down.size * across.size);
            self.across = Slide::pointwise(1);
        }
        plain
    }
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
        let plain = sweep.flatten();
        let Sweep { images, down, across, weights, .. } = sweep;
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
        let depth = down.kernel * across.kernel * words;
        // With few rows, reading the weights takes the time, and it must be in long runs.
        let streams_weights = pixels <= 16 * TILE_ROWS && depth * columns > cache;
        let (slab_depth, block_width) = match (streams_weights, weights.transposed) {
            (true, true) => (1024, panel),
            (true, false) => (64, (columns / (2 * threads)).min(cache / 256)),
            _ if depth * panel <= cache * 5 / 8 => (depth, cache / 2 / depth.max(1)),
            _ => (cache / 4 / panel, panel),
        };
        let slabs = slabs(&band, words, slab_depth);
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
                    slab.pack(self.s, &sweep.weights, columns.clone(), self.pairs, panels);
                }
                let tiles = lines.len() * band.across.outputs / TILE_ROWS;
                let mut lookaheads = [it.next_rows(&lines, slab), it.next_source(index, number)]
                    .map(|patch| Lookahead::new([patch], tiles));
                let c_pitch = if keeps_sums { width } else { self.panel_width };
                let words = panels.depth * (width / self.panel_width);
                let runs = band.row_runs(lines.clone(), sweep.first_row, sweep.row_steps);
                for_row_tiles(runs, |place, rows, next| {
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
