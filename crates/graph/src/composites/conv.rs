//! Convolution with groups, dilation and uneven padding, and its transpose.
//!
//! All are one op in three passes. A transposed convolution is the pass that makes the input's
//! gradient, and a sequence is an image that is one pixel wide. See Dumoulin and Visin, "A guide to
//! convolution arithmetic for deep learning" (2016).

use super::{Pair, Window};
use crate::autodiff::pull_back;
use crate::axes::{Axes, Dim, Part};
use crate::ops::{
    Backward, Composite, Contraction, Gradients, Inferred, Op, Role, Rounding, Rules, image_axes,
    no_gradient, require_f32,
};
use crate::{Expr, TensorType};

/// Narrow groups are decomposed in bundles of up to this many channels, which fill a vector.
const BUNDLE_CHANNELS: usize = 16;

/// One of a convolution's three passes. Images `x` and `y` are `[n, h, w, c]`, and the weight is
/// `[kernel h, kernel w, c of x / groups, c of y]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pass {
    /// `y` from `x` and the weight.
    Forward,
    /// `dx` from `dy` and the weight: the transposed convolution.
    InputGradient {
        /// The height and width of `x`, which a stride leaves open.
        size: [usize; 2],
    },
    /// The weight's gradient from `x` and `dy`.
    WeightGradient,
}

/// A two-dimensional convolution (a cross-correlation, as in PyTorch) or one of its gradients.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Conv {
    /// The geometry of the forward pass.
    pub window: Window,
    /// The channels of `x` and of `y` are this many equal runs, and each run of `y` sees only its own
    /// of `x`.
    pub groups: usize,
    /// What is computed.
    pub pass: Pass,
}

impl Conv {
    /// The channels in one group of `x` and of `y`, from the shapes of the two operands.
    pub fn group_channels(&self, first: &[usize], second: &[usize]) -> [usize; 2] {
        let from = match self.pass {
            Pass::WeightGradient => first[3] / self.groups,
            _ => second[2],
        };
        [from, second[3] / self.groups]
    }

    /// Whether there are several channels, and each is a group of its own in both `x` and `y`.
    pub fn is_depthwise(&self, first: &[usize], second: &[usize]) -> bool {
        self.groups > 1 && self.group_channels(first, second) == [1, 1]
    }

    /// Each bundle of groups is a convolution of its own. In every pass, its share of both operands
    /// and of the result is a run of their last axis.
    fn by_bundles(&self, inputs: &[Expr], bundle: usize) -> Expr {
        let graph = inputs[0].graph();
        let parts = (0..self.groups).step_by(bundle).map(|first| {
            let groups = bundle.min(self.groups - first);
            let [a, b] = [&inputs[0], &inputs[1]].map(|operand| {
                let width = operand.channels() / self.groups;
                operand.slice(3, first * width..(first + groups) * width)
            });
            graph.apply(Self { groups, ..*self }, &[&a, &b])
        });
        graph.concat(&parts.collect::<Vec<_>>(), 3)
    }

    /// A few groups are one dense convolution whose weight is zero between different groups. So, unlike
    /// in a kernel for groups, a value that is not finite spoils its whole bundle.
    fn as_block_diagonal(&self, first: &Expr, second: &Expr) -> Expr {
        let (graph, groups, [h, w]) = (first.graph(), self.groups, self.window.kernel);
        let [from, to] = self.group_channels(&first.shape(), &second.shape());
        let (dense, columns) = (Self { groups: 1, ..*self }, groups * to);
        // Seen as `[tap, group of x, channel within it, channel of y]`, the dense weight's diagonal.
        let is_own = |at: usize| f32::from(at / columns == at % columns / to);
        let diagonal: Vec<_> = (0..groups * columns).map(is_own).collect();
        let diagonal = graph.constant([groups, 1, columns], &diagonal);
        if self.pass == Pass::WeightGradient {
            let blocks =
                graph.apply(dense, &[first, second]).reshape([h * w, groups, from, columns]);
            return blocks.where_positive(&diagonal).sum_over(&[1]).reshape([h, w, from, columns]);
        }
        let blocks = second.reshape([h * w, 1, from, columns]).where_positive(&diagonal);
        graph.apply(dense, &[first, &blocks.reshape([h, w, groups * from, columns])])
    }

    /// The pixels under each window side by side ("im2col"), times the weight as a matrix.
    fn as_matrix_product(&self, first: &Expr, second: &Expr) -> Expr {
        let forward = Self { pass: Pass::Forward, ..*self };
        // The op is linear in each operand, so that operand's gradient is the same at any value.
        let zeros = |shape: [usize; 4]| first.graph.scalar(0.0).broadcast_to(shape);
        let Window { kernel, stride, dilation, padding } = self.window;
        match self.pass {
            Pass::Forward => {
                let margins = |side: usize| padding.map(|margins| margins[side]);
                let padded = first.pad(1, margins(0), 0.0).pad(2, margins(1), 0.0);
                let shape = padded.shape();
                let under = |x: &Expr, side: usize, tap: usize| {
                    let start = tap * dilation[side];
                    let end = shape[1 + side] + start + 1 - self.window.extent(side);
                    x.slice_by(1 + side, start..end, stride[side])
                };
                let taps = (0..kernel[0]).flat_map(|y| (0..kernel[1]).map(move |x| (y, x)));
                let taps: Vec<_> = taps.map(|(y, x)| under(&under(&padded, 0, y), 1, x)).collect();
                let patches = first.graph.concat(&taps, 3);
                patches.matmul(&second.reshape([patches.channels(), second.channels()]))
            }
            Pass::InputGradient { size: [h, w] } => {
                let x = zeros([first.shape()[0], h, w, second.shape()[2]]);
                pull_back(&forward, &[x, second.clone()], &[Some(first.clone())]).remove(0)
            }
            Pass::WeightGradient => {
                let weight = zeros([kernel[0], kernel[1], first.channels(), second.channels()]);
                pull_back(&forward, &[first.clone(), weight], &[Some(second.clone())]).remove(1)
            }
        }
    }
}

impl Rules for Conv {
    fn name(&self) -> &'static str {
        match self.pass {
            Pass::Forward => "conv",
            Pass::InputGradient { .. } => "conv input gradient",
            Pass::WeightGradient => "conv weight gradient",
        }
    }

    fn infer(&self, inputs: &[&TensorType]) -> Inferred {
        require_f32(inputs)?;
        let ([n, h, w, channels], [_, _, from, to]) =
            (image_axes(inputs[0])?, image_axes(inputs[1])?);
        let (Self { window, groups, pass }, weight) = (*self, &inputs[1].shape);
        if groups == 0 || to % groups != 0 {
            return Err(format!(
                "{groups} groups do not divide the last axis of the weight {weight:?}"
            ));
        }
        let (size, taken) = match pass {
            Pass::Forward => ([h, w], from * groups),
            Pass::InputGradient { size } => (size, to),
            Pass::WeightGradient => {
                let [kernel_h, kernel_w] = window.kernel;
                return Ok(vec![TensorType::f32([kernel_h, kernel_w, channels / groups, to])]);
            }
        };
        let images = &inputs[0].shape;
        if channels != taken {
            return Err(format!(
                "images {images:?} have {channels} channels, but the weight {weight:?} takes {taken}"
            ));
        }
        if pass != Pass::Forward {
            return Ok(vec![TensorType::f32([n, size[0], size[1], from * groups])]);
        }
        let [out_h, out_w] = window.positions(size)?;
        within_offset_limit(&window, images, to)?;
        Ok(vec![TensorType::f32([n, out_h, out_w, to])])
    }

    fn gradient(&self, node: &Backward) -> Gradients {
        let (x, weight, dy) = (&node.inputs[0], &node.inputs[1], node.dy());
        // The first two passes are each other's transpose.
        let (transposed, [fine, coarse]) = match self.pass {
            Pass::Forward => (Pass::InputGradient { size: [x.shape()[1], x.shape()[2]] }, [x, dy]),
            Pass::InputGradient { .. } => (Pass::Forward, [dy, x]),
            Pass::WeightGradient => return no_gradient(),
        };
        let pass = |pass, inputs: &[&Expr]| dy.graph.apply(Self { pass, ..*self }, inputs);
        // The input's comes first: the weight is then free to be updated with its own.
        let dx = node.input(0, || pass(transposed, &[dy, weight]));
        Ok(vec![dx, node.input(1, || pass(Pass::WeightGradient, &[fine, coarse]))])
    }

    fn rounding(&self) -> Rounding {
        match self.pass {
            Pass::WeightGradient => Rounding::WideProduct(2),
            _ => Rounding::Product(1),
        }
    }

    fn role(&self, inputs: &[&TensorType], result: &TensorType) -> Role {
        let y = match self.pass {
            Pass::Forward => result,
            Pass::InputGradient { .. } => inputs[0],
            Pass::WeightGradient => inputs[1],
        };
        let contraction =
            Contraction { rows: y.rows(), channels: [inputs[0].columns(), result.columns()] };
        let Window { kernel, stride, .. } = self.window;
        Role::Convolution { contraction, groups: self.groups, kernel, stride }
    }

    fn flops(&self, inputs: &[&TensorType], output: &TensorType) -> u64 {
        let (y, weight) = match self.pass {
            Pass::Forward => (output, inputs[1]),
            Pass::InputGradient { .. } => (inputs[0], inputs[1]),
            Pass::WeightGradient => (inputs[1], output),
        };
        (y.rows() as u64).saturating_mul(2 * weight.elements() as u64)
    }

    /// With groups, `c` counts whole groups and there is no `k`.
    fn axes(&self, inputs: &[&TensorType], _: &TensorType) -> Option<Axes> {
        let (x, weight, y) = ("nHWX", "..IY", "nhwY");
        let axes = match self.pass {
            Pass::Forward => Axes::new([x, weight], [y]),
            Pass::InputGradient { .. } => Axes::new([y, weight], [x]),
            Pass::WeightGradient => Axes::new([x, y], [weight]),
        };
        let by_group = |width| match width {
            1 => Dim::Axis('c'),
            _ => Dim::Factored { axis: 'c', repeats: 1, width },
        };
        let [from, to] = self.group_channels(&inputs[0].shape, &inputs[1].shape);
        let [of_x, of_weight, of_y] = match (self.groups, self.pass) {
            (1, Pass::InputGradient { .. }) => ['c', 'c', 'k'].map(Dim::Axis),
            (1, _) => ['k', 'k', 'c'].map(Dim::Axis),
            _ => [by_group(from), Dim::Whole, by_group(to)],
        };
        Some(axes.sliding(self.window).with('X', of_x).with('I', of_weight).with('Y', of_y))
    }

    fn for_part(&self, part: Part) -> Option<Op> {
        let pass = match self.pass {
            Pass::InputGradient { .. } => {
                Pass::InputGradient { size: [part.shape[1], part.shape[2]] }
            }
            other => other,
        };
        let groups = part.of('c').filter(|_| self.groups > 1).map_or(self.groups, |it| it.len());
        Some(Self { window: part.window(self.window), groups, pass }.into())
    }
}

/// Kernels hold offsets within a window in 32 bits. `images` become ones of `channels`, or the reverse.
fn within_offset_limit(window: &Window, images: &[usize], channels: usize) -> Result<(), String> {
    let row = window.padded([images[1], images[2]])[1].saturating_mul(images[3].max(channels));
    match row.saturating_mul(window.extent(0)) > 1 << 30 {
        true => Err(format!("the rows of {images:?} under one window are past 2^30 elements")),
        false => Ok(()),
    }
}

impl Composite for Conv {
    /// Groups become dense convolutions, so a device needs a kernel for those only.
    fn decompose(&self, inputs: &[Expr]) -> Vec<Expr> {
        let (first, second) = (&inputs[0], &inputs[1]);
        let [from, to] = self.group_channels(&first.shape(), &second.shape());
        let bundle = (BUNDLE_CHANNELS / from.max(to)).max(1);
        vec![match self.groups {
            1 => self.as_matrix_product(first, second),
            groups if groups <= bundle => self.as_block_diagonal(first, second),
            _ => self.by_bundles(inputs, bundle),
        }]
    }

    fn stays_whole(&self) -> bool {
        true
    }
}

/// The settings of [`Expr::conv2d_with`] and its kin. The defaults are PyTorch's: stride 1, no padding,
/// no dilation and one group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct ConvOptions {
    /// Its kernel is left to the weight.
    window: Window,
    groups: usize,
    output_padding: [usize; 2],
}

impl Default for ConvOptions {
    fn default() -> Self {
        Self { window: Window::new([1; 2], [1; 2], [0; 2]), groups: 1, output_padding: [0; 2] }
    }
}

impl ConvOptions {
    /// Sets the distance between the kernel's positions.
    pub fn stride(mut self, stride: impl Into<Pair>) -> Self {
        self.window.stride = stride.into().into();
        self
    }

    /// Sets the margin of zeros on each side. A transposed convolution cuts it off its result.
    pub fn padding(self, padding: impl Into<Pair>) -> Self {
        let padding = padding.into();
        self.uneven_padding(padding, padding)
    }

    /// Sets the margins above and to the left, and those below and to the right.
    pub fn uneven_padding(mut self, before: impl Into<Pair>, after: impl Into<Pair>) -> Self {
        self.window.padding = [before.into().into(), after.into().into()];
        self
    }

    /// Sets the distance between the kernel's taps.
    pub fn dilation(mut self, dilation: impl Into<Pair>) -> Self {
        self.window.dilation = dilation.into().into();
        self
    }

    /// Divides the input's and the output's channels into this many groups, of which each sees only
    /// its own. With a group for each channel, the convolution is depthwise.
    pub fn groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }

    /// Adds this many pixels at the end of a transposed convolution's result. It must be less than the
    /// stride or the dilation.
    pub fn output_padding(self, pixels: impl Into<Pair>) -> Self {
        Self { output_padding: pixels.into().into(), ..self }
    }

    /// The window for a weight of this shape.
    fn window(&self, weight: &[usize]) -> Result<Window, String> {
        let &[h, w, _, _] = weight else {
            return Err(format!("needs a weight [h, w, in, out], not {weight:?}"));
        };
        let window = Window { kernel: [h, w], ..self.window };
        window.validate().map(|()| window)
    }
}

impl Expr {
    /// Convolves these images `[n, h, w, c]` with a `weight` of shape
    /// `[kernel h, kernel w, c, output channels]`. `stride` and `padding` are `[height, width]`.
    pub fn conv2d(&self, weight: &Expr, stride: [usize; 2], padding: [usize; 2]) -> Expr {
        self.conv2d_with(weight, ConvOptions::default().stride(stride).padding(padding))
    }

    /// [`conv2d`](Self::conv2d) with any settings. The weight is
    /// `[kernel h, kernel w, c / groups, output channels]`.
    pub fn conv2d_with(&self, weight: &Expr, options: ConvOptions) -> Expr {
        match options.window(&weight.shape()) {
            Ok(_) if options.output_padding != [0; 2] => {
                self.graph.fail("conv", "only a transposed convolution takes output padding")
            }
            Ok(window) => {
                let conv = Conv { window, groups: options.groups, pass: Pass::Forward };
                self.graph.apply_real(conv, &[self, weight])
            }
            Err(cause) => self.graph.fail("conv", cause),
        }
    }

    /// The transpose of [`conv2d_with`](Self::conv2d_with): each pixel adds its multiple of the kernel
    /// to the result. The weight is `[kernel h, kernel w, output channels / groups, c]`. A side of `s`
    /// pixels becomes `(s − 1) · stride + (kernel − 1) · dilation + 1`, less the padding and plus the
    /// output padding.
    pub fn conv_transpose2d(&self, weight: &Expr, options: ConvOptions) -> Expr {
        let transposed = self.transposed(weight, options);
        transposed.unwrap_or_else(|cause| self.graph.fail("conv_transpose", cause))
    }

    /// Convolves these sequences `[n, t, c]` with a `weight` `[kernel, c / groups, output channels]`.
    pub fn conv1d(&self, weight: &Expr, options: ConvOptions) -> Expr {
        self.convolve_sequences("conv1d", weight, options, Self::conv2d_with)
    }

    /// The transpose of [`conv1d`](Self::conv1d), with a `weight` `[kernel, output channels / groups, c]`.
    pub fn conv_transpose1d(&self, weight: &Expr, options: ConvOptions) -> Expr {
        self.convolve_sequences("conv_transpose1d", weight, options, Self::conv_transpose2d)
    }

    fn convolve_sequences(
        &self,
        op: &str,
        weight: &Expr,
        mut options: ConvOptions,
        convolve: fn(&Expr, &Expr, ConvOptions) -> Expr,
    ) -> Expr {
        if weight.shape().len() != 3 {
            return self.graph.fail(op, format!("needs a weight of three axes, not {weight:?}"));
        }
        (options.window, options.output_padding[1]) = (options.window.along_height(), 0);
        self.as_images(op, |images| convolve(images, &weight.unsqueeze(1), options))
    }

    fn transposed(&self, weight: &Expr, options: ConvOptions) -> Result<Expr, String> {
        let (window, extra) = (options.window(&weight.shape())?, options.output_padding);
        let Window { stride, dilation, padding, .. } = window;
        let [n, h, w, channels] = image_axes(&TensorType::f32(self.shape()))?;
        super::window::within_side_limit(&[h, w])?;
        let (mut x, mut size) = (self.clone(), [h, w]);
        for axis in 0..2 {
            if extra[axis] >= stride[axis].max(dilation[axis]) {
                return Err(format!(
                    "output padding {extra:?} must be less than the stride {stride:?} or the \
                     dilation {dilation:?}"
                ));
            }
            let full = (size[axis] - 1) * stride[axis] + window.extent(axis) + extra[axis];
            size[axis] = full.saturating_sub(padding[0][axis] + padding[1][axis]);
            // The result has room for more windows, and its gradient would have a pixel for each.
            x = x.pad(1 + axis, [0, extra[axis] / stride[axis]], 0.0);
        }
        if size.contains(&0) {
            return Err(format!("padding {padding:?} leaves nothing of images {:?}", self.shape()));
        }
        window.positions(size)?;
        let outputs = weight.shape()[2].saturating_mul(options.groups);
        within_offset_limit(&window, &[n, size[0], size[1], outputs], channels)?;
        let conv = Conv { window, groups: options.groups, pass: Pass::InputGradient { size } };
        Ok(self.graph.apply_real(conv, &[&x, weight]))
    }
}
