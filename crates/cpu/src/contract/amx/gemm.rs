//! Sums over channels. The rows of a product are two strips of pixels, and its columns output
//! channels.

use super::pace::Pace;
use super::product::{Operand, Product, WIDTH};
use super::strips::{self, Pair, strips};
use super::{CACHE, GROUP};
use crate::contract::band::{Band, Words};
use crate::contract::channel_sum::{Blocking, Gemm, Part};
use crate::contract::lookahead::Patch;
use crate::contract::panels::Panels;
use crate::contract::slab::{Slab, slabs};
use crate::epilogue::Values;
use crate::simd::{MatrixUnit, SIDE, Simd};
use crate::work::{Split, chunks, task_count};

/// A slab as the steps of a product, each over `depth` words.
struct Stepped {
    slab: Slab,
    depth: usize,
    steps: Vec<[u32; 2]>,
}

/// A GEMM with its blocking.
pub(in crate::contract) struct Blocked {
    unit: MatrixUnit,
    gemm: Gemm,
    band: Band,
    lines: Split,
    columns: Split,
    slabs: Vec<Stepped>,
}

/// The most words of a run that each step can take, if all take the same.
fn step_depth(run_length: usize) -> usize {
    (1..=SIDE).rfind(|&depth| run_length.is_multiple_of(depth)).unwrap_or(1)
}

/// The words of a pixel, with the zeros that make the fewest steps of `kernel` pixels in a row.
fn padded_words(channels: usize, kernel: usize) -> usize {
    let words = channels.div_ceil(2);
    // Rows that straddle cache lines load more slowly.
    let time = |&words: &usize| {
        kernel * words / step_depth(kernel * words) * if words.is_multiple_of(SIDE) { 2 } else { 3 }
    };
    (words..=words.next_multiple_of(SIDE)).min_by_key(time).unwrap_or(words)
}

impl Stepped {
    fn new(slab: Slab) -> Self {
        let depth = step_depth(slab.run_length);
        let in_a =
            slab.runs.iter().flat_map(|&run| (run..run + slab.run_length as u32).step_by(depth));
        let steps = in_a.zip((0..).step_by(depth * WIDTH)).map(Into::into).collect();
        Self { slab, depth, steps }
    }
}

impl Blocked {
    /// Blocks one of `siblings` GEMMs that share the threads.
    pub fn new(
        mut gemm: Gemm,
        columns: usize,
        unit: MatrixUnit,
        threads: usize,
        siblings: usize,
    ) -> Self {
        gemm.flatten();
        let Gemm { images, down, across, weights, .. } = gemm;
        let words =
            padded_words(images.channels, if across.dilation == 1 { across.kernel } else { 1 });
        // An odd number of cache lines between a register's rows uses every set.
        let pitch = if across.kernel == 1 && words > 4 * SIDE { words | SIDE } else { words };
        let band = Band { images, down, across, words: Words::ChannelPairs, pitch };
        let (pixels, depth) = (band.lines() * across.outputs, down.kernel * across.kernel * words);

        // With few pixels they all stay in the cache, and the weights stream past them.
        let streams_weights = band.size(band.lines()) <= (CACHE * 3 / 8).min(depth * columns);
        let (slab_depth, block_width) = match (streams_weights, weights.transposed) {
            (true, false) if pixels <= 2 * WIDTH => {
                (64, (columns / (2 * threads)).min(CACHE / 512))
            }
            _ if depth > CACHE / 4 / WIDTH => (CACHE / 8 / GROUP, GROUP),
            (true, _) => {
                (depth, (CACHE / 8 / depth.max(1)).min(columns / (4 * threads)).max(GROUP))
            }
            _ => (depth, CACHE * 3 / 8 / depth.max(1)),
        };
        let slabs: Vec<_> = slabs(&band, words, slab_depth).into_iter().map(Stepped::new).collect();
        let columns =
            Split::at_most(columns, if block_width < GROUP { WIDTH } else { GROUP }, block_width);

        let line = (band.down.step() * band.row_pitch()).max(1);
        let cycles = pixels * (depth + 256) * columns.total / 256;
        let wanted = task_count(cycles * siblings, threads).div_ceil(siblings * columns.parts);
        let (most_lines, parts) = match slabs.len() {
            _ if streams_weights => (band.lines(), threads.div_ceil(siblings * columns.parts)),
            // Every task packs every slab, so tasks are as long as their sums allow.
            2.. => (
                (CACHE / 4 / GROUP / across.outputs).min(8 * CACHE / line),
                threads.div_ceil(columns.parts),
            ),
            _ => (
                (CACHE / 12 / line).max((2 * WIDTH).div_ceil(across.outputs)).max(2 * down.reach()),
                wanted.min(pixels / (4 * WIDTH)),
            ),
        };
        let parts = parts.max(band.lines().div_ceil(most_lines.max(1)));
        let lines =
            Split::new(band.lines(), (WIDTH / across.outputs).min(most_lines).max(1), parts);
        Self { unit, gemm, band, lines, columns, slabs }
    }

    /// What a thread most likely reads after slab `number` of the part at this place: the next
    /// slab's or block's weights, or the next task's pixels.
    fn upcoming(&self, [lines, columns]: [usize; 2], number: usize) -> impl Iterator<Item = Patch> {
        let weights = match self.slabs.get(number + 1) {
            Some(next) => Some((&next.slab, self.columns.part(columns))),
            None => (self.lines.parts == 1)
                .then(|| (&self.slabs[0].slab, self.columns.part(columns + 1))),
        };
        let pixels = weights.is_none().then(|| {
            let next = self.lines.part((lines + 1) % self.lines.parts);
            self.band.sources(next, 0..self.band.images.channels)[0]
        });
        let weights = weights.into_iter().flat_map(move |(slab, columns)| {
            slab.positions()
                .map(move |at| self.gemm.weights.source(at, slab.channels.clone(), columns.clone()))
        });
        weights.chain(pixels)
    }
}

impl Blocking for Blocked {
    fn cuts(&self) -> [Split; 2] {
        [self.lines, self.columns]
    }

    fn scratch_words(&self) -> [usize; 3] {
        let (lines, width) = (self.lines.longest(), self.columns.longest().next_multiple_of(GROUP));
        let depth = self.slabs.iter().map(|it| it.slab.depth()).max().unwrap_or(0);
        let pairs = strips::most(&self.band, lines).div_ceil(2);
        let sums = WIDTH * if self.slabs.len() > 1 { pairs * width } else { GROUP };
        [self.band.size(lines) + SIDE * self.band.spacing(), depth * width, sums]
    }

    unsafe fn multiply<S: Simd>(&self, s: S, part: Part<'_>) {
        let Self { gemm, band, .. } = self;
        let Part { lines, columns, sink, .. } = part;
        let (keeps_sums, pixels, spacing) = (self.slabs.len() > 1, part.band, band.spacing());
        // SAFETY: the part is within the tensors, and its band, panels and sums have the sizes of
        // `scratch_words`, which leaves room for a last strip that passes the band's end.
        unsafe {
            if self.slabs[0].slab.depth() > 0 && part.new_lines {
                band.fill(s, lines.clone(), 0..band.images.channels, pixels);
            }
            let mut pace = Pace::new();
            for (number, Stepped { slab, depth, steps }) in self.slabs.iter().enumerate() {
                let sink = Some(&sink).filter(|_| number + 1 == self.slabs.len());
                let panels = Panels { first: part.panels, width: WIDTH, depth: slab.depth() };
                if part.new_columns || keeps_sums {
                    slab.pack(s, &gemm.weights, columns.clone(), true, panels);
                }
                let size = [lines.len() * band.across.outputs, columns.len()];
                pace.start(size, steps.len(), sink.is_some(), self.upcoming(part.place, number));

                let unit = self.unit.shape(*depth);
                let runs = band.row_runs(lines.clone(), gemm.first_row, gemm.row_steps);
                let mut strips = strips(runs, spacing);
                let (mut pair, mut sums) = (Pair::take(&mut strips), part.sums);
                while pair.used() != 0 {
                    let next = Pair::take(&mut strips);
                    pace.start_round(sink, next.rows(), &columns);
                    let [first, second] = &pair.0;
                    let a = Operand::new(
                        pixels,
                        [first.offset, second.offset],
                        second.used != 0,
                        spacing,
                    );
                    for group in chunks(columns.clone(), GROUP) {
                        for some in chunks(group.clone(), WIDTH) {
                            let panel = panels.panel(some.start - columns.start);
                            let b = Operand::new(panel, [0, SIDE], some.len() > SIDE, WIDTH);
                            let (c, accumulate) = (sums.add(some.start - group.start), number > 0);
                            Product { a, b, steps, keeps_a: true, c, c_pitch: GROUP, accumulate }
                                .run(&unit, || pace.tick());
                        }
                        if let Some(sink) = sink {
                            for (slot, rows) in pair.groups() {
                                pace.tick();
                                let values = Values { first: sums.add(slot * GROUP), pitch: GROUP };
                                sink.put(s, values, &rows, group.clone());
                            }
                        }
                        if keeps_sums {
                            sums = sums.add(WIDTH * GROUP);
                        }
                    }
                    pair = next;
                }
                pace.finish();
            }
        }
    }
}
