//! Max and average pools, over windows that slide or over regions that fit a given size.

use std::ops::Range;

use super::window::within_side_limit;
use super::{Interpolation, Pair, Window};
use crate::axes::{Axes, Part};
use crate::ops::{
    Backward, Composite, Gradients, Inferred, Op, Role, Rounding, Rules, image_axes, no_gradient,
    require_f32,
};
use crate::{DType, Expr, Graph, TensorType};

/// What a [`Pool`] keeps of each region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PoolKind {
    /// The largest pixel; of equal ones the first.
    Max,
    /// The average, with the [weights](Regions::weight) of its regions. Padding counts as zeros.
    Average,
}

/// The part of the input that each output pixel covers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Regions {
    /// A window that slides, whose taps touch.
    Sliding(Window),
    /// Whatever covers the input with this many regions in height and width.
    Adaptive([usize; 2]),
    /// The pixels that an interpolation blends.
    Interpolated(Interpolation),
}

impl Regions {
    /// The pixels under output `position` along `axis` (0 is height) of an input of `size`,
    /// without padding.
    pub fn span(&self, axis: usize, position: usize, size: usize) -> Range<usize> {
        match self {
            Self::Sliding(Window { kernel, stride, padding: [padding, _], .. }) => {
                let start = position * stride[axis];
                start.saturating_sub(padding[axis])..size.min(start + kernel[axis] - padding[axis])
            }
            Self::Adaptive(count) => {
                position * size / count[axis]..((position + 1) * size).div_ceil(count[axis])
            }
            Self::Interpolated(interpolation) => interpolation.sources(axis, position, size).0,
        }
    }

    /// This axis's factor of the weight that `pixel` has in the average at `position`.
    pub fn weight(&self, axis: usize, position: usize, size: usize, pixel: usize) -> f32 {
        match self {
            Self::Sliding(window) => 1.0 / window.kernel[axis] as f32,
            Self::Adaptive(_) => 1.0 / self.span(axis, position, size).len() as f32,
            Self::Interpolated(interpolation) => {
                let (span, share) = interpolation.sources(axis, position, size);
                if pixel == span.start { 1.0 - share } else { share }
            }
        }
    }
}

/// Pools images `[n, h, w, c]`. A max pool has a second result: each winner's row-major position
/// within its region's spans.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pool {
    /// What is kept.
    pub kind: PoolKind,
    /// Of which pixels.
    pub regions: Regions,
}

/// The gradient of a [`Pool`], from `dy` and, for a max pool, the winners' positions.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PoolGradient {
    /// The forward op.
    pub pool: Pool,
    /// The height and width of its input.
    pub size: [usize; 2],
}

impl Pool {
    /// Its images, and what it makes of them.
    fn words(&self) -> [&'static str; 2] {
        match self.regions {
            Regions::Sliding(_) => ["nHWc", "nhwc"],
            Regions::Adaptive(_) | Regions::Interpolated(_) => ["n..c"; 2],
        }
    }

    fn slid(&self, axes: Axes) -> Axes {
        let Regions::Sliding(window) = self.regions else { return axes };
        let padding = if self.kind == PoolKind::Max { f32::NEG_INFINITY } else { 0.0 };
        Axes { padding, ..axes.sliding(window) }
    }

    fn of_part(self, part: Part) -> Self {
        let Regions::Sliding(window) = self.regions else { return self };
        Self { regions: Regions::Sliding(part.window(window)), ..self }
    }
}

impl Rules for Pool {
    fn name(&self) -> &'static str {
        match (self.kind, self.regions) {
            (_, Regions::Interpolated(_)) => "interpolate",
            (PoolKind::Max, _) => "max pool",
            (PoolKind::Average, _) => "average pool",
        }
    }

    fn infer(&self, inputs: &[&TensorType]) -> Inferred {
        require_f32(inputs)?;
        let [n, h, w, c] = image_axes(inputs[0])?;
        let ([out_h, out_w], area) = match self.regions {
            Regions::Sliding(window @ Window { kernel, padding: [padding, _], .. }) => {
                if (0..2).any(|axis| padding[axis] > kernel[axis] / 2) {
                    return Err(format!("padding {padding:?} is over half the kernel {kernel:?}"));
                }
                (window.positions([h, w])?, kernel[0].min(h) * kernel[1].min(w))
            }
            Regions::Adaptive(count) => {
                within_side_limit(&[h, w, count[0], count[1]])?;
                (count, h * w)
            }
            Regions::Interpolated(interpolation) => {
                let size = [interpolation.length(0, h), interpolation.length(1, w)];
                within_side_limit(&[h, w, size[0], size[1]])?;
                (size, 4)
            }
        };
        let pooled = TensorType::f32([n, out_h, out_w, c]);
        let dtype = if area <= 256 { DType::U8 } else { DType::I32 };
        Ok(match self.kind {
            PoolKind::Max => vec![pooled.clone(), TensorType { dtype, ..pooled }],
            PoolKind::Average => vec![pooled],
        })
    }

    fn gradient(&self, node: &Backward) -> Gradients {
        let shape = node.inputs[0].shape();
        let inputs: Vec<_> = [node.dy()].into_iter().chain(&node.outputs[1..]).collect();
        let op = PoolGradient { pool: *self, size: [shape[1], shape[2]] };
        Ok(vec![Some(node.dy().graph.apply(op, &inputs))])
    }

    fn rounding(&self) -> Rounding {
        Rounding::Narrowest(1)
    }

    fn role(&self, _: &[&TensorType], _: &TensorType) -> Role {
        Role::Pool
    }

    fn flops(&self, _: &[&TensorType], _: &TensorType) -> u64 {
        0
    }

    fn axes(&self, _: &[&TensorType], _: &TensorType) -> Option<Axes> {
        let ([x, y], results) = (self.words(), 1 + usize::from(self.kind == PoolKind::Max));
        Some(self.slid(Axes::new([x], vec![y; results])))
    }

    fn for_part(&self, part: Part) -> Option<Op> {
        Some(self.of_part(part).into())
    }
}

impl Rules for PoolGradient {
    fn name(&self) -> &'static str {
        "pool gradient"
    }

    fn infer(&self, inputs: &[&TensorType]) -> Inferred {
        let [n, _, _, c] = image_axes(inputs[0])?;
        Ok(vec![TensorType::f32([n, self.size[0], self.size[1], c])])
    }

    fn gradient(&self, _: &Backward) -> Gradients {
        no_gradient()
    }

    fn rounding(&self) -> Rounding {
        Rounding::Narrowest(1)
    }

    fn role(&self, _: &[&TensorType], _: &TensorType) -> Role {
        Role::Pool
    }

    fn flops(&self, _: &[&TensorType], _: &TensorType) -> u64 {
        0
    }

    fn axes(&self, inputs: &[&TensorType], _: &TensorType) -> Option<Axes> {
        let [x, y] = self.pool.words();
        Some(self.pool.slid(Axes::new(vec![y; inputs.len()], [x])))
    }

    fn for_part(&self, part: Part) -> Option<Op> {
        Some(Self { pool: self.pool.of_part(part), size: [part.shape[1], part.shape[2]] }.into())
    }
}

/// Lists of several lengths as a table with a row for each, and its shape. `filling` makes up the short ones.
fn table<T: Copy>(lists: &[Vec<T>], filling: impl Fn(&[T]) -> T) -> (Vec<T>, [usize; 2]) {
    let length = lists.iter().map(Vec::len).max().unwrap_or(1);
    let filled = lists
        .iter()
        .flat_map(|list| list.iter().copied().chain(std::iter::repeat(filling(list))).take(length));
    (filled.collect(), [lists.len(), length])
}

impl Regions {
    /// `[n, regions, length]`: the row-major index of each pixel of each region. The filling repeats the first.
    fn pixels(&self, graph: &Graph, [n, h, w]: [usize; 3], out: [usize; 2]) -> Expr {
        let region = |at: usize| {
            let columns = self.span(1, at % out[1], w);
            let row = |y: usize| columns.clone().map(move |x| (y * w + x) as i32);
            self.span(0, at / out[1], h).flat_map(row).collect()
        };
        let regions: Vec<_> = (0..out[0] * out[1]).map(region).collect();
        let (pixels, shape) = table(&regions, |region| region[0]);
        graph.integer_constant(shape, &pixels).broadcast_to([n, shape[0], shape[1]])
    }

    /// For `count` regions along a side of `size`: their pixels as `[..lines, count, length]`, and the weights
    /// of those as `[count, length, 1]`. The filling has no weight.
    fn taps(&self, graph: &Graph, lines: &[usize], [size, count]: [usize; 2]) -> [Expr; 2] {
        let axis = lines.len() - 1;
        let region = |at: usize| {
            let tap = |pixel: usize| (pixel as i32, self.weight(axis, at, size, pixel));
            self.span(axis, at, size).map(tap).collect()
        };
        let regions: Vec<_> = (0..count).map(region).collect();
        let (taps, shape) = table(&regions, |region| (region[0].0, 0.0));
        let (pixels, weights): (Vec<_>, Vec<_>) = taps.into_iter().unzip();
        [
            graph.integer_constant(shape, &pixels).broadcast_to([lines, &shape].concat()),
            graph.constant([shape[0], shape[1], 1], &weights),
        ]
    }

    /// Averages images along one side (0 is height) to `count` pixels. An average is separable, and a side at a
    /// time keeps each table of pixels as short as that side.
    fn average_along(&self, x: &Expr, axis: usize, count: usize) -> Expr {
        let mut shape = x.shape();
        let (lines, size) = (&shape[..=axis], shape[axis + 1]);
        let [pixels, weights] = self.taps(&x.graph, lines, [size, count]);
        let tables = x.reshape([lines, &[size, shape[axis + 2..].iter().product()]].concat());
        let terms = (tables.gather_rows(&pixels) * &weights).where_positive(&weights);
        shape[axis + 1] = count;
        terms.sum_over(&[axis + 2]).reshape(shape)
    }

    /// The gradient of [`average_along`](Self::average_along) for a side of `size` pixels.
    fn spread_along(&self, dy: &Expr, axis: usize, size: usize) -> Expr {
        let mut shape = dy.shape();
        let (lines, count) = (&shape[..=axis], shape[axis + 1]);
        let [pixels, weights] = self.taps(&dy.graph, lines, [size, count]);
        let dy = dy.reshape([lines, &[count, 1, shape[axis + 2..].iter().product()]].concat());
        let shares = (dy * &weights).where_positive(&weights);
        shape[axis + 1] = size;
        shares.scatter_rows(&pixels, axis + 1, size).reshape(shape)
    }
}

impl Composite for Pool {
    fn decompose(&self, inputs: &[Expr]) -> Vec<Expr> {
        let (x, regions) = (&inputs[0], &self.regions);
        let [n, h, w, c] = x.shape()[..] else { unreachable!("the operand was checked") };
        let results = self.infer(&[&TensorType::f32(x.shape())]).expect("the operand was checked");
        let shape = &results[0].shape[..];
        if self.kind == PoolKind::Average {
            return vec![regions.average_along(
                &regions.average_along(x, 1, shape[2]),
                0,
                shape[1],
            )];
        }
        let pixels = regions.pixels(&x.graph, [n, h, w], [shape[1], shape[2]]);
        let covered = x.reshape([n, h * w, c]).gather_rows(&pixels);
        let pooled = [covered.max_over(&[2]), covered.argmax(2).cast(results[1].dtype)];
        pooled.iter().map(|it| it.reshape(shape)).collect()
    }

    fn stays_whole(&self) -> bool {
        true
    }
}

impl Composite for PoolGradient {
    fn decompose(&self, inputs: &[Expr]) -> Vec<Expr> {
        let (dy, regions, [h, w]) = (&inputs[0], &self.pool.regions, self.size);
        if self.pool.kind == PoolKind::Average {
            return vec![regions.spread_along(&regions.spread_along(dy, 0, h), 1, w)];
        }
        let [n, out_h, out_w, c] = dy.shape()[..] else { unreachable!("dy is images") };
        let pixels = regions.pixels(&dy.graph, [n, h, w], [out_h, out_w]);
        let by_region = |x: &Expr| x.reshape([n, out_h * out_w, 1, c]);
        let is_winner =
            by_region(&inputs[1]).equal(&dy.graph.arange(pixels.channels()).unsqueeze(1));
        let shares = is_winner.select(&by_region(dy), &dy.graph.scalar(0.0));
        vec![shares.scatter_rows(&pixels, 1, h * w).reshape([n, h, w, c])]
    }

    fn stays_whole(&self) -> bool {
        true
    }
}

/// The settings of [`Expr::max_pool2d_with`] and its kin. The defaults are PyTorch's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct PoolOptions {
    window: Window,
    ceil_mode: bool,
    counts_padding: bool,
}

impl PoolOptions {
    /// Windows of this size side by side, with no padding.
    pub fn new(kernel: impl Into<Pair>) -> Self {
        let kernel = kernel.into().into();
        Self { window: Window::new(kernel, kernel, [0; 2]), ceil_mode: false, counts_padding: true }
    }

    /// Sets the distance between windows.
    pub fn stride(mut self, stride: impl Into<Pair>) -> Self {
        self.window.stride = stride.into().into();
        self
    }

    /// Sets the margin on each side, which is at most half the kernel.
    pub fn padding(mut self, padding: impl Into<Pair>) -> Self {
        self.window.padding = [padding.into().into(); 2];
        self
    }

    /// Keeps a last window that hangs over the end of the padding, if it starts within the image.
    pub fn ceil_mode(self) -> Self {
        Self { ceil_mode: true, ..self }
    }

    /// Averages over the image's own pixels only: PyTorch's `count_include_pad=False`.
    pub fn exclude_padding(self) -> Self {
        Self { counts_padding: false, ..self }
    }

    fn along_height(self) -> Self {
        Self { window: self.window.along_height(), ..self }
    }

    /// The window on `images`, with more padding at the end where ceil mode needs it.
    fn window_on(&self, images: &[usize]) -> Window {
        let mut window = self.window;
        // The op reports what is wrong with the images or the window.
        let (&[_, h, w, _], true) = (images, self.ceil_mode && window.validate().is_ok()) else {
            return window;
        };
        for (axis, padded) in self.window.padded([h, w]).into_iter().enumerate() {
            let (kernel, stride) = (window.kernel[axis], window.stride[axis]);
            let Some(room) = (padded + stride - 1).checked_sub(kernel) else { continue };
            let last_start = room / stride * stride;
            if last_start < padded - window.padding[1][axis] {
                window.padding[1][axis] += (last_start + kernel).saturating_sub(padded);
            }
        }
        window
    }

    /// For each of `outputs` windows along a side of `size`, the kernel's length over the part of it that
    /// counts in an average.
    fn corrections(&self, axis: usize, size: usize, outputs: usize) -> Vec<f32> {
        let Window { kernel, stride, padding: [padding, _], .. } = self.window;
        let (kernel, margin) = (kernel[axis], padding[axis]);
        let counted =
            if self.counts_padding { 0..size + 2 * margin } else { margin..margin + size };
        let length = |start: usize| counted.end.min(start + kernel) - counted.start.max(start);
        (0..outputs).map(|at| kernel as f32 / length(at * stride[axis]) as f32).collect()
    }
}

impl Expr {
    /// The largest pixel of each window of these images. Each pair is `[height, width]`.
    pub fn max_pool2d(&self, kernel: [usize; 2], stride: [usize; 2], padding: [usize; 2]) -> Expr {
        self.max_pool2d_with(PoolOptions::new(kernel).stride(stride).padding(padding))
    }

    /// The average of each window of these images. Padding counts as zeros.
    pub fn avg_pool2d(&self, kernel: [usize; 2], stride: [usize; 2], padding: [usize; 2]) -> Expr {
        self.avg_pool2d_with(PoolOptions::new(kernel).stride(stride).padding(padding))
    }

    /// [`max_pool2d`](Self::max_pool2d) with any settings.
    pub fn max_pool2d_with(&self, options: PoolOptions) -> Expr {
        self.pool(PoolKind::Max, Regions::Sliding(options.window_on(&self.shape())))
    }

    /// [`avg_pool2d`](Self::avg_pool2d) with any settings.
    pub fn avg_pool2d_with(&self, options: PoolOptions) -> Expr {
        let shape = self.shape();
        let pooled = self.pool(PoolKind::Average, Regions::Sliding(options.window_on(&shape)));
        let [_, h, w, _] = pooled.shape()[..] else { return pooled };
        // The op divides by the whole kernel, since a worker cannot tell padding from its neighbour's
        // pixels. Windows at the border are put right afterwards.
        [(0, [h, 1, 1]), (1, [1, w, 1])].into_iter().fold(pooled, |pooled, (axis, along)| {
            let factors = options.corrections(axis, shape[1 + axis], along[axis]);
            match factors.iter().all(|&factor| factor == 1.0) {
                true => pooled,
                false => pooled * self.graph.constant(along, &factors),
            }
        })
    }

    /// Averages these images down (or up) to `size`, whatever size they have.
    pub fn adaptive_avg_pool2d(&self, size: [usize; 2]) -> Expr {
        self.pool(PoolKind::Average, Regions::Adaptive(size))
    }

    /// Max-pools these images to `size`, whatever size they have.
    pub fn adaptive_max_pool2d(&self, size: [usize; 2]) -> Expr {
        self.pool(PoolKind::Max, Regions::Adaptive(size))
    }

    /// The largest value in each window of these sequences `[n, t, c]`.
    pub fn max_pool1d(&self, options: PoolOptions) -> Expr {
        self.as_images("max_pool1d", |images| images.max_pool2d_with(options.along_height()))
    }

    /// The average of each window of these sequences `[n, t, c]`.
    pub fn avg_pool1d(&self, options: PoolOptions) -> Expr {
        self.as_images("avg_pool1d", |images| images.avg_pool2d_with(options.along_height()))
    }

    /// Averages these sequences down (or up) to `length`, whatever length they have.
    pub fn adaptive_avg_pool1d(&self, length: usize) -> Expr {
        self.as_images("adaptive_avg_pool1d", |images| images.adaptive_avg_pool2d([length, 1]))
    }

    /// Max-pools these sequences to `length`, whatever length they have.
    pub fn adaptive_max_pool1d(&self, length: usize) -> Expr {
        self.as_images("adaptive_max_pool1d", |images| images.adaptive_max_pool2d([length, 1]))
    }

    pub(super) fn pool(&self, kind: PoolKind, regions: Regions) -> Expr {
        match self.shape()[..] {
            [_, h, w, _] if regions == Regions::Adaptive([h, w]) => self.clone(),
            _ => self.graph.apply_real(Pool { kind, regions }, &[self]),
        }
    }
}
