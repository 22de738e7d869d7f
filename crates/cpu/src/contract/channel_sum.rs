//! A sum over channels, apart from its products: what it reads, and how it is dealt out as tasks.

use std::ops::Range;

use shardwise_graph::fused::Stage;

use super::band::{Images, Slide};
use super::weights::Weights;
use crate::Tensor;
use crate::epilogue::{Epilogue, Sink};
use crate::simd::Simd;
use crate::work::{Context, Scratch, Split, Task, ThreadRegion, Work};

/// `out[n, y, x] = Σ image[n, window (y, x) at (i, j)] · weights[i, j]`
#[derive(Clone, Copy, Debug)]
pub(super) struct Gemm {
    pub images: Images,
    pub down: Slide,
    pub across: Slide,
    pub weights: Weights,
    /// The result's row for `[n, y, x]` is `first_row` plus their dot product with these.
    pub row_steps: [usize; 3],
    pub first_row: usize,
}

impl Gemm {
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

/// A GEMM that is cut into blocks for one micro-kernel.
pub(super) trait Blocking: Send + Sync + 'static {
    /// How its lines and its columns are cut. A task takes one part of each.
    fn cuts(&self) -> [Split; 2];

    /// The sizes of a [`Part`]'s `band`, `panels` and `sums`.
    fn scratch_words(&self) -> [usize; 3];

    /// # Safety
    /// As for [`Work::run`].
    unsafe fn multiply<S: Simd>(&self, s: S, part: Part<'_>);
}

/// What one task makes of a GEMM, and the memory that it has for that.
pub(super) struct Part<'a> {
    /// The numbers of its `lines` and its `columns` in their cuts.
    pub place: [usize; 2],
    pub lines: Range<usize>,
    pub columns: Range<usize>,
    pub sink: Sink<'a>,
    pub band: *mut f32,
    pub panels: *mut f32,
    pub sums: *mut f32,
    /// Whether the thread's last task had other lines, and other columns.
    pub new_lines: bool,
    pub new_columns: bool,
}

/// A GEMM with the numbers of its first task and its first group of sums.
struct Numbered<B> {
    blocked: B,
    first_task: usize,
    first_group: usize,
}

struct Gemms<S, B> {
    s: S,
    gemms: Vec<Numbered<B>>,
    tasks: usize,
    regions: [ThreadRegion; 3],
    epilogue: Epilogue,
    scratch: Scratch,
}

/// A kernel whose `gemms` together make every row of a result of `columns` channels.
pub(super) fn prepare<S: Simd, B: Blocking>(
    s: S,
    gemms: impl Iterator<Item = B>,
    columns: usize,
    stages: &[Stage<Tensor>],
) -> Box<dyn Work> {
    let (mut tasks, mut groups, mut sizes) = (0, 0, [0; 3]);
    let number = |blocked: B| {
        let ([lines, columns], own) = (blocked.cuts(), blocked.scratch_words());
        let it = Numbered { blocked, first_task: tasks, first_group: groups };
        (tasks, groups) = (tasks + lines.parts * columns.parts, groups + lines.parts);
        sizes = std::array::from_fn(|i| own[i].max(sizes[i]));
        it
    };
    let gemms = gemms.map(number).collect();
    let mut scratch = Scratch::default();
    let regions = sizes.map(|words| scratch.per_thread(words));
    let epilogue = Epilogue::new(stages, columns, groups, &mut scratch);
    Box::new(Gemms { s, gemms, tasks, regions, epilogue, scratch })
}

impl<S: Simd, B: Blocking> Gemms<S, B> {
    unsafe fn task(&self, task: &mut Task<'_>) {
        let it = &self.gemms[self.gemms.partition_point(|it| it.first_task <= task.index) - 1];
        let ([lines, columns], index) = (it.blocked.cuts(), task.index - it.first_task);
        let place = [index % lines.parts, index / lines.parts];
        let (group, columns) = (it.first_group + place[0], columns.part(place[1]));
        let [band, panels, sums] = self.regions.map(|region| task.own(region));
        // SAFETY: the regions were sized for the largest parts, and no other task has these columns
        // of this group.
        unsafe {
            let part = Part {
                place,
                lines: lines.part(place[0]),
                sink: self.epilogue.sink(task, group, columns.clone()),
                columns,
                band,
                panels,
                sums,
                new_lines: task.worker.must_fill(0, group),
                new_columns: task.worker.must_fill(1, task.index - place[0]),
            };
            it.blocked.multiply(self.s, part);
        }
    }
}

impl<S: Simd, B: Blocking> Work for Gemms<S, B> {
    fn scratch(&self) -> Scratch {
        self.scratch
    }

    unsafe fn run(&self, context: &mut Context<'_>) {
        // SAFETY: the tensors are alive during `Work::run`, and each task makes its own part of the result.
        unsafe {
            self.epilogue.start();
            context.parallel(self.tasks, |task| self.task(task));
            self.epilogue.finish(self.s, context);
        }
    }
}
