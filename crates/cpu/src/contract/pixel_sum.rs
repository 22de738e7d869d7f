//! A sum over pixels, apart from its products: how it is cut, and what each part reads.

use std::ops::Range;

use super::band::{Band, Images, Slide, Words};
use super::blocks::{Block, Blocks, Cuts};
use super::lookahead::Patch;
use crate::simd::MAX_LANES;
use crate::tensor::Matrix;
use crate::work::{Split, Task, job_time};

/// `out[i, j] = Σ image[n, window (y, x) at (i, j)]ᵀ · gradient[n, y, x]`, for each of `batches`
/// sets of images that follow each other in memory.
#[derive(Clone, Copy, Debug)]
pub(super) struct WeightGradient {
    pub images: Images,
    pub down: Slide,
    pub across: Slide,
    pub gradient: Matrix,
    pub columns: usize,
    pub batches: usize,
}

/// What the cuts depend on in a micro-kernel.
pub(super) struct Costs {
    /// The cache, in words.
    pub cache: usize,
    /// The rows and columns of one product.
    pub rows: usize,
    pub panel: usize,
    /// The channels that are best kept together, in a result that streams out and otherwise.
    pub channel_units: [usize; 2],
    /// The most columns of a result that streams out.
    pub widest: usize,
    /// The time to pack a word and to add one from another task, in multiplications of words.
    pub packing: usize,
    pub sharing: usize,
}

/// A [`WeightGradient`] as its tasks read it.
pub(super) struct PixelSum {
    pub gradient: Matrix,
    pub band: Band,
    /// The lines that are packed at one time.
    pub slab_lines: usize,
}

impl PixelSum {
    pub fn new(
        mut problem: WeightGradient,
        pairs: bool,
        costs: &Costs,
        threads: usize,
    ) -> (Self, Cuts) {
        if problem.down.is_pointwise() && problem.across.is_pointwise() {
            // Each pixel becomes a line. Pairs need two images, or else an image for each pixel.
            let pixels = problem.images.count * problem.down.size * problem.across.size;
            problem.images.count = if !pairs {
                1
            } else if pixels.is_multiple_of(2) {
                2
            } else {
                pixels
            };
            (problem.down, problem.across) =
                (Slide::pointwise(pixels / problem.images.count), Slide::pointwise(1));
        }
        let words = if pairs { Words::ImagePairs } else { Words::Floats };
        let mut band = Band {
            images: problem.images,
            down: problem.down,
            across: problem.across,
            words,
            pitch: 0,
        };
        let (cuts, slab_lines) = choose_cuts(&problem, band.lines(), costs, threads);
        // A product walks from pixel to pixel. An odd number of cache lines between them uses
        // every set.
        band.pitch = match cuts.channels.longest() {
            few @ ..MAX_LANES => few,
            many => (many.div_ceil(MAX_LANES) | 1) * MAX_LANES,
        };
        (Self { gradient: problem.gradient, band, slab_lines }, cuts)
    }

    /// The slabs of `lines`.
    pub fn slabs(&self, lines: &Range<usize>) -> impl Iterator<Item = Range<usize>> + use<> {
        let first = lines.start;
        let slabs = Split::at_most(lines.len(), 1, self.slab_lines).iter();
        slabs.map(move |slab| first + slab.start..first + slab.end)
    }

    /// The gradient's rows for `lines`, and for pairs those of their partners.
    pub fn gradient_rows(&self, block: &Block, lines: Range<usize>) -> [Range<usize>; 2] {
        let Band { images, down, across, .. } = &self.band;
        let image = down.outputs * across.outputs;
        let (base, distance) = (block.batch * images.count * image, self.band.layers() * image);
        let (first, end) = (base + lines.start * across.outputs, base + lines.end * across.outputs);
        [first..end, first + distance..(end + distance).min(base + images.count * image)]
    }

    pub fn band_of(&self, block: &Block) -> Band {
        let (mut band, image) = (self.band, self.band.down.size * self.band.across.size);
        band.images.matrix = band.images.matrix.from(block.batch * band.images.count * image, 0);
        band
    }

    /// What a thread most likely reads next, when its task has the lines `left`. Unless it
    /// `keeps_sums`, it packs the gradient once for all blocks of the same columns.
    pub fn upcoming(
        &self,
        blocks: &Blocks,
        task: &Task<'_>,
        block: &Block,
        left: Range<usize>,
        keeps_sums: bool,
    ) -> [Patch; 4] {
        match left.is_empty() {
            false => self.sources(block, left, true),
            true => blocks.after(task).map_or_else(Default::default, |(next, lines)| {
                self.sources(&next, lines, keeps_sums || next.columns != block.columns)
            }),
        }
    }

    /// What the first slab of `lines` reads: its pixels and, if it `packs` them, its gradients.
    fn sources(&self, block: &Block, lines: Range<usize>, packs: bool) -> [Patch; 4] {
        let lines = lines.start..lines.end.min(lines.start + self.slab_lines);
        let [pixels, partners] = self.band_of(block).sources(lines.clone(), block.channels.clone());
        let gradients = self.gradient_rows(block, lines).map(|rows| match packs {
            true => Patch::new(self.gradient, rows, block.columns.clone()),
            false => Patch::default(),
        });
        [pixels, partners, gradients[0], gradients[1]]
    }
}

/// Large blocks pack each pixel fewer times, and small ones balance the threads without sharing.
/// This picks the best by a rough count of cycles, with the lines to pack at one time.
fn choose_cuts(
    problem: &WeightGradient,
    lines: usize,
    costs: &Costs,
    threads: usize,
) -> (Cuts, usize) {
    let (&Costs { cache, panel, channel_units: [streaming_unit, unit], .. }, batches) =
        (costs, problem.batches);
    let (line, taps) = (problem.across.outputs, problem.down.kernel * problem.across.kernel);
    // A result too large for the cache leaves best in an even stream, not after a block's last slab.
    let streams_out = taps == 1 && problem.images.channels * problem.columns > cache;
    let pixels = lines * line;
    if pixels <= if streams_out { cache / 256 } else { 64 } {
        // All pixels fit at once, so no sums are kept. Long rows suit the memory that takes them.
        // The columns stay packed in up to half the cache, while a few channels at a time pass by.
        let columns =
            Split::at_most(problem.columns, panel, (cache / 4 / pixels).clamp(128, costs.widest));
        let most_channels = (cache / 10 / pixels).clamp(48, 384);
        let parts = (8 * threads)
            .div_ceil(batches * columns.parts)
            .max(problem.images.channels.div_ceil(most_channels));
        let channels = Split::new(problem.images.channels, streaming_unit, parts);
        return (Cuts { batches, taps, channels, columns, shares: Split::new(lines, 1, 1) }, lines);
    }
    let mut candidates = Vec::new();
    for width in [64, 128, 192, 256, 384, 512] {
        let columns = Split::at_most(problem.columns, panel, width);
        let fewest =
            Split::at_most(problem.images.channels, unit, cache / 3 / taps / columns.longest())
                .parts;
        for parts in [fewest, fewest + 1, 2 * fewest, 4 * fewest] {
            let channels = Split::new(problem.images.channels, unit, parts);
            let blocks = batches * channels.parts * columns.parts;
            let shares = [0, 1, 2, 4, 8]
                .map(|per_thread| Split::new(lines, 1, (per_thread * threads).div_ceil(blocks)));
            candidates.extend(shares.map(|shares| Cuts {
                batches,
                taps,
                channels,
                columns,
                shares,
            }));
        }
    }
    let packed_per_pixel = |cuts: &Cuts| {
        problem.down.step() * problem.across.step() * cuts.channels.longest()
            + cuts.columns.longest()
    };
    let time = |cuts: &Cuts| {
        let block =
            (taps * cuts.channels.longest()).next_multiple_of(costs.rows) * cuts.columns.longest();
        let sharing = if cuts.shares.parts > 1 { costs.sharing * block } else { 0 };
        let task = cuts.shares.longest() * line * (block + costs.packing * packed_per_pixel(cuts))
            + sharing;
        (task as f64 * job_time(cuts.blocks() * cuts.shares.parts, threads)) as usize
    };
    let cuts = candidates.into_iter().min_by_key(time).expect("there are candidates");
    (cuts, ((cache / 4 / packed_per_pixel(&cuts)).clamp(48, 384) / line).clamp(1, lines))
}
