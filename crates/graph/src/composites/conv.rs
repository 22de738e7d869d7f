use crate::autodiff::pull_back;
use crate::axes::{Axes, Part};
use crate::ops::{
    Backward, Composite, Contraction, Gradients, Inferred, Op, Role, Rounding, Rules, image_axes,
    no_gradient, require_f32,
};
use crate::{Expr, TensorType};

/// How a kernel slides over an image. Each pair is `[height, width]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    /// The kernel's size.
    pub kernel: [usize; 2],
    /// The distance between its positions.
    pub stride: [usize; 2],
    /// The margin added on each side.
    pub padding: [usize; 2],
}

impl Window {
    /// The number of positions on an image of size `input`.
    pub(super) fn positions(&self, input: [usize; 2]) -> Result<[usize; 2], String> {
        let Self { kernel, stride, padding } = self;
        if kernel.contains(&0) || stride.contains(&0) {
            return Err(format!("kernel {kernel:?} and stride {stride:?} must be positive"));
        }
        within_side_limit(&[input, *kernel, *stride, *padding].concat())?;
        let along = |axis: usize| {
            let padded = input[axis] + 2 * padding[axis];
            Some(padded.checked_sub(kernel[axis])? / stride[axis] + 1)
        };
        along(0).zip(along(1)).map(<[usize; 2]>::from).ok_or_else(|| {
            format!("an image of {input:?} with padding {padding:?} is smaller than the kernel {kernel:?}")
        })
    }
}

/// Kernels keep tables along an image's sides, so these have a limit of their own.
pub(super) fn within_side_limit(sizes: &[usize]) -> Result<(), String> {
    const MAX_SIDE: usize = 1 << 20;
    match sizes.iter().find(|&&size| size > MAX_SIDE) {
        Some(size) => {
            Err(format!("{size} is past the limit of {MAX_SIDE} for a side, a stride or padding"))
        }
        None => Ok(()),
    }
}

/// One of a convolution's three passes. Images `x` and `y` are `[n, h, w, c]`, and the weight is
/// `[kernel h, kernel w, c of x, c of y]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pass {
    /// `y` from `x` and the weight.
    Forward,
    /// `dx` from `dy` and the weight.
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
    /// What is computed.
    pub pass: Pass,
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
        let [kernel_h, kernel_w] = self.window.kernel;
        Ok(vec![TensorType::f32(match self.pass {
            Pass::Forward if channels != from => {
                let (x, weight) = (&inputs[0].shape, &inputs[1].shape);
                return Err(format!(
                    "images {x:?} have {channels} channels, but the weight {weight:?} takes {from}"
                ));
            }
            Pass::Forward => {
                let [out_h, out_w] = self.window.positions([h, w])?;
                // Offsets within a window are 32-bit.
                let row = (w + 2 * self.window.padding[1]).saturating_mul(from.max(to));
                if row.saturating_mul(kernel_h) > 1 << 30 {
                    return Err(format!(
                        "the rows of {:?} under one window are past 2^30 elements",
                        inputs[0].shape
                    ));
                }
                [n, out_h, out_w, to]
            }
            Pass::InputGradient { size } => [n, size[0], size[1], from],
            Pass::WeightGradient => [kernel_h, kernel_w, channels, to],
        })])
    }

    fn gradient(&self, node: &Backward) -> Gradients {
        if self.pass != Pass::Forward {
            return no_gradient();
        }
        let (x, weight, dy) = (&node.inputs[0], &node.inputs[1], node.dy());
        let pass = |pass, inputs: &[&Expr]| dy.graph.apply(Self { pass, ..*self }, inputs);
        let size = [x.shape()[1], x.shape()[2]];
        // The input's comes first: the weight is then free to be updated with its own.
        let dx = node.input(0, || pass(Pass::InputGradient { size }, &[dy, weight]));
        Ok(vec![dx, node.input(1, || pass(Pass::WeightGradient, &[x, dy]))])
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
        Role::Convolution { contraction, kernel: self.window.kernel, stride: self.window.stride }
    }

    fn flops(&self, inputs: &[&TensorType], output: &TensorType) -> u64 {
        let (y, weight) = match self.pass {
            Pass::Forward => (output, inputs[1]),
            Pass::InputGradient { .. } => (inputs[0], inputs[1]),
            Pass::WeightGradient => (inputs[1], output),
        };
        (y.rows() as u64).saturating_mul(2 * weight.elements() as u64)
    }

    fn axes(&self, _: &[&TensorType], _: &TensorType) -> Option<Axes> {
        let (x, weight, y) = ("nHWk", "..kc", "nhwc");
        let axes = match self.pass {
            Pass::Forward => Axes::new([x, weight], [y]),
            Pass::InputGradient { .. } => Axes::new([y, weight], [x]),
            Pass::WeightGradient => Axes::new([x, y], [weight]),
        };
        Some(axes.sliding(self.window))
    }

    fn for_part(&self, part: Part) -> Option<Op> {
        let pass = match self.pass {
            Pass::InputGradient { .. } => {
                Pass::InputGradient { size: [part.shape[1], part.shape[2]] }
            }
            other => other,
        };
        Some(Self { window: part.window(self.window), pass }.into())
    }
}

impl Composite for Conv {
    /// The pixels under each window side by side ("im2col"), times the weight as a matrix.
    fn decompose(&self, inputs: &[Expr]) -> Vec<Expr> {
        let (first, second) = (&inputs[0], &inputs[1]);
        let forward = Self { pass: Pass::Forward, ..*self };
        // The op is linear in each operand, so that operand's gradient is the same at any value.
        let zeros = |shape: [usize; 4]| first.graph.scalar(0.0).broadcast_to(shape);
        let Window { kernel, stride, padding } = self.window;
        vec![match self.pass {
            Pass::Forward => {
                let padded = first.pad(1, [padding[0]; 2], 0.0).pad(2, [padding[1]; 2], 0.0);
                let shape = padded.shape();
                let under = |x: &Expr, side: usize, tap: usize| {
                    let end = shape[1 + side] + tap + 1 - kernel[side];
                    x.slice_by(1 + side, tap..end, stride[side])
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
        }]
    }

    fn stays_whole(&self) -> bool {
        true
    }
}

impl Expr {
    /// Convolves these images `[n, h, w, c]` with a `weight` of shape
    /// `[kernel h, kernel w, c, output channels]`. `stride` and `padding` are `[height, width]`.
    pub fn conv2d(&self, weight: &Expr, stride: [usize; 2], padding: [usize; 2]) -> Expr {
        let shape = weight.shape();
        let [kernel_h, kernel_w, _, _] = shape[..] else {
            return self
                .graph
                .fail("conv", format!("needs a weight [h, w, in, out], not {shape:?}"));
        };
        let window = Window { kernel: [kernel_h, kernel_w], stride, padding };
        self.graph.apply_real(Conv { window, pass: Pass::Forward }, &[self, weight])
    }
}
