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

/// The pixels of every region as tables with a row for each region, which are filled up to one length.
struct Cover {
    /// `[n, regions, length]`: each pixel's row-major index. The filling repeats the first.
    pixels: Expr,
    /// `[regions, length, 1]`: each pixel's weight in the average, which is 0 for the filling.
    weights: Expr,
}

impl Cover {
    fn new(graph: &Graph, regions: &Regions, [n, h, w]: [usize; 3], out: [usize; 2]) -> Self {
        let spans = |at: usize| [regions.span(0, at / out[1], h), regions.span(1, at % out[1], w)];
        let spans: Vec<_> = (0..out[0] * out[1]).map(spans).collect();
        let length = spans.iter().map(|[ys, xs]| ys.len() * xs.len()).max().unwrap_or(1);
        let (mut pixels, mut weights) = (Vec::new(), Vec::new());
        for (at, [ys, xs]) in spans.iter().cloned().enumerate() {
            let (first, end) = (ys.start * w + xs.start, pixels.len() + length);
            for (y, x) in ys.flat_map(|y| xs.clone().map(move |x| (y, x))) {
                pixels.push((y * w + x) as i32);
                weights.push(
                    regions.weight(0, at / out[1], h, y) * regions.weight(1, at % out[1], w, x),
                );
            }
            pixels.resize(end, first as i32);
            weights.resize(end, 0.0);
        }
        let shape = [spans.len(), length];
        Self {
            pixels: graph.integer_constant(shape, &pixels).broadcast_to([n, shape[0], length]),
            weights: graph.constant([shape[0], length, 1], &weights),
        }
    }
}

impl Composite for Pool {
    fn decompose(&self, inputs: &[Expr]) -> Vec<Expr> {
        let x = &inputs[0];
        let [n, h, w, c] = x.shape()[..] else { unreachable!("the operand was checked") };
        let results = self.infer(&[&TensorType::f32(x.shape())]).expect("the operand was checked");
        let shape = &results[0].shape[..];
        let cover = Cover::new(&x.graph, &self.regions, [n, h, w], [shape[1], shape[2]]);
        let covered = x.reshape([n, h * w, c]).gather_rows(&cover.pixels);
        let pooled = match self.kind {
            PoolKind::Max => vec![covered.max_over(&[2]), covered.argmax(2).cast(results[1].dtype)],
            PoolKind::Average => {
                vec![(covered * &cover.weights).where_positive(&cover.weights).sum_over(&[2])]
            }
        };
        pooled.iter().map(|it| it.reshape(shape)).collect()
    }

    fn stays_whole(&self) -> bool {
        true
    }
}

impl Composite for PoolGradient {
    fn decompose(&self, inputs: &[Expr]) -> Vec<Expr> {
        let (graph, [h, w]) = (inputs[0].graph(), self.size);
        let [n, out_h, out_w, c] = inputs[0].shape()[..] else { unreachable!("dy is images") };
        let cover = Cover::new(graph, &self.pool.regions, [n, h, w], [out_h, out_w]);
        let by_region = |x: &Expr| x.reshape([n, out_h * out_w, 1, c]);
        let dy = by_region(&inputs[0]);
        let shares = match self.pool.kind {
            PoolKind::Max => {
                let positions = graph.arange(cover.pixels.channels()).unsqueeze(1);
                by_region(&inputs[1]).equal(&positions).select(&dy, &graph.scalar(0.0))
            }
            PoolKind::Average => (dy * &cover.weights).where_positive(&cover.weights),
        };
        vec![shares.scatter_rows(&cover.pixels, 1, h * w).reshape([n, h, w, c])]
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
