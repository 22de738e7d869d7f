//! Which pixels meet which taps, worked out once.
//!
//! Down the image that is a table. Across it, outputs come in *rounds* of `period` neighbours. Those at the
//! same place in each round see the same taps on evenly spaced pixels, as in a plain convolution at a small
//! stride. So the input's gradient at stride 2 has a period of 2, and so has a dilation of 2.

use std::ops::Range;

use shardwise_graph::ops::{Conv, Pass, Window};

use crate::contract::greatest_common_divisor;

/// Some taps of each row of the kernel, for the output at one place in each round.
///
/// In round `r`, its tap `j` meets *column* `r · stride + j`, which is pixel `origin + column · step`.
pub(super) struct Run {
    pub place: usize,
    /// The rounds that have an output at this place.
    pub rounds: usize,
    /// Its places in the [order](Geometry::tap_order) of taps.
    pub taps: Range<usize>,
    pub stride: usize,
    pub origin: isize,
    pub step: usize,
    /// The columns that are within the image.
    pub inside: Range<usize>,
    /// Whether an earlier run has started the sums of this place.
    pub continues: bool,
}

/// Each pair is `[height, width]`. The input is what is read under the taps, so `dy` in the input's gradient.
pub(super) struct Geometry {
    pub kernel: [usize; 2],
    pub input: [usize; 2],
    pub output: [usize; 2],
    pub period: usize,
    /// The input's pixels from one round to the next.
    advance: usize,
    pub runs: Vec<Run>,
    /// The taps of a row of the kernel, such that those of each run are neighbours.
    pub tap_order: Vec<usize>,
    /// For each row of the output, the rows of the kernel and of the input that meet.
    under: Vec<Vec<(usize, usize)>>,
    /// The rows of the input under any one line are within this many.
    pub rows_in_reach: usize,
}

/// How windows slide along one axis.
#[derive(Clone, Copy)]
struct Axis {
    kernel: usize,
    stride: usize,
    dilation: usize,
    padding: usize,
    is_transposed: bool,
}

impl Axis {
    /// The input position under `tap` for `output`, unless a stride passes over it. It may be padding.
    fn source(&self, output: usize, tap: usize) -> Option<isize> {
        let (offset, stride) =
            ((tap * self.dilation) as isize - self.padding as isize, self.stride as isize);
        match self.is_transposed {
            false => Some(output as isize * stride + offset),
            true => {
                Some(output as isize - offset).filter(|at| at % stride == 0).map(|at| at / stride)
            }
        }
    }
}

impl Geometry {
    /// `input` and `output` are the shapes of images.
    pub fn new(conv: &Conv, input: &[usize], output: &[usize]) -> Self {
        let Window { kernel, stride, dilation, padding: [padding, _] } = conv.window;
        let is_transposed = matches!(conv.pass, Pass::InputGradient { .. });
        // A sequence is one pixel wide. Laid on its side it is the same memory, and its lines are long.
        let is_sequence = (input[2], output[2], kernel[1], padding[1]) == (1, 1, 1, 0);
        let sides = if is_sequence { [1, 0] } else { [0, 1] };
        let [down, across] = sides.map(|side| Axis {
            kernel: kernel[side],
            stride: stride[side],
            dilation: dilation[side],
            padding: padding[side],
            is_transposed,
        });
        let [input, output] = [input, output].map(|shape| sides.map(|side| shape[1 + side]));

        let rows_under = |y: usize| {
            let row =
                |tap| usize::try_from(down.source(y, tap)?).ok().filter(|&row| row < input[0]);
            (0..down.kernel).filter_map(|tap| Some((tap, row(tap)?))).collect()
        };
        let common = greatest_common_divisor(across.stride, across.dilation);
        let (stride, dilation) = (across.stride / common, across.dilation / common);
        let mut tap_order: Vec<_> = (0..across.kernel).collect();
        // The outputs in a round, the pixels between a run's taps, and its taps from round to round.
        let (period, step, taps_per_round) = if is_transposed {
            tap_order.sort_by_key(|&tap| (tap % stride, std::cmp::Reverse(tap)));
            (across.stride * dilation, dilation, 1)
        } else {
            (dilation, across.dilation, stride)
        };
        let mut geometry = Self {
            kernel: [down.kernel, across.kernel],
            input,
            output,
            period,
            advance: step * taps_per_round,
            runs: Vec::new(),
            tap_order,
            under: (0..output[0]).map(rows_under).collect(),
            rows_in_reach: input[0].min((down.kernel - 1) * down.dilation + 1),
        };
        (0..period.min(output[1])).for_each(|place| geometry.add_runs(across, place, step));
        geometry
    }

    /// Covers the taps that reach `place`, which are `step` pixels apart, with runs that have a tile.
    fn add_runs(&mut self, across: Axis, place: usize, step: usize) {
        let sources = self.tap_order.iter().map(|&tap| across.source(place, tap));
        let sources: Vec<_> = sources.enumerate().filter_map(|(at, it)| Some((at, it?))).collect();
        let (rounds, mut left) = ((self.output[1] - place).div_ceil(self.period), &sources[..]);
        loop {
            let (count, stride, step) = match (self.advance / step, left.len().min(7)) {
                (1, count) => (count, 1, step),
                (2, count @ 3..) => (count - 1 + count % 2, 2, step),
                // A lone tap shares no pixel with another, so any stride is only a longer step.
                (_, count) => (count.min(1), 1, self.advance),
            };
            let (first, origin) = left.first().copied().unwrap_or_default();
            let column = |pixel: isize| (pixel - origin).max(0).unsigned_abs().div_ceil(step);
            self.runs.push(Run {
                place,
                rounds,
                taps: first..first + count,
                stride,
                origin,
                step,
                inside: if count == 0 { 0..0 } else { column(0)..column(self.input[1] as isize) },
                continues: left.len() < sources.len(),
            });
            left = &left[count..];
            if left.is_empty() {
                return;
            }
        }
    }

    pub fn taps(&self) -> usize {
        self.kernel[0] * self.kernel[1]
    }

    /// The outputs of these rounds of a line.
    pub fn outputs(&self, rounds: Range<usize>) -> Range<usize> {
        rounds.start * self.period..self.output[1].min(rounds.end * self.period)
    }

    /// The pixels of an input row from the first to the last that these rounds read.
    pub fn sources(&self, rounds: Range<usize>) -> Range<usize> {
        let spans = self.runs.iter().filter_map(|run| {
            let first = run.inside.start.max(rounds.start * run.stride);
            let end = run.inside.end.min((rounds.end - 1) * run.stride + run.taps.len());
            let pixel = |column: usize| (column * run.step).wrapping_add_signed(run.origin);
            (first < end).then(|| pixel(first)..pixel(end - 1) + 1)
        });
        spans.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or_default()
    }

    /// About the same pixels, without those that neighbouring rounds read too.
    pub fn share(&self, rounds: Range<usize>) -> Range<usize> {
        rounds.start * self.advance..self.input[1].min(rounds.end * self.advance)
    }

    /// The rows of the kernel and of the input that meet in a line. Lines and rows count over all images.
    pub fn rows_under(&self, line: usize) -> impl Iterator<Item = (usize, usize)> {
        let first = line / self.output[0] * self.input[0];
        self.under[line % self.output[0]].iter().map(move |&(tap, row)| (tap, first + row))
    }

    /// The rows of the input that the next line is the first to read.
    pub fn rows_after(&self, line: usize) -> Range<usize> {
        let end = |line| self.rows_under(line).map(|(_, row)| row + 1).max();
        end(line).zip(end(line + 1)).map_or(0..0, |(start, end)| start..end)
    }
}
