//! Convolutions: as matrix products where the kernel is one pixel, and else through cuDNN.

use std::ops::Range;

use shardwise_graph::fused::{Fused, Stage, Support};
use shardwise_graph::ops::{Conv, MatMul, Pass, Window};
use shardwise_graph::{DType, TensorType};

use super::Lowering;
use super::composites::Lower;
use super::copies::{Form, TENSOR_CORE_LANES};
use super::product::stored_at_once;
use crate::launch::{Convolution, Instance, Launch, Tensor};

/// Enough for a weight's gradient that is summed in many parts.
const MAX_WORKSPACE: usize = 128 << 20;

/// How neighbouring pixels are laid side by side as channels. Each pair is `[height, width]`.
///
/// Tensor cores are slow on images of few channels. Folded, the same sums are a convolution with
/// more channels, a smaller kernel and a stride of 1.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Folding {
    /// The pixels in one folded pixel.
    span: [usize; 2],
    /// The pixels from one folded pixel to the next.
    step: [usize; 2],
    /// The zeros before the first pixel.
    margin: [usize; 2],
    /// The folded height and width.
    size: [usize; 2],
    /// The folded channels, with zeros at their end.
    channels: usize,
    /// Whether the tensor is a weight, whose last axis tells its images apart.
    is_weight: bool,
}

/// A convolution's shapes, as cuDNN is given them.
struct Folded {
    window: Window,
    /// None if the images stay as they are.
    images: Option<Folding>,
    filter: Folding,
}

/// Zeros that are stored around images. Few of cuDNN's engines take uneven padding, so it is given
/// only what opposite sides have in common.
struct Margins {
    /// The shape of the images with their margins.
    shape: Vec<usize>,
    /// Where the images lie in that.
    inside: Vec<Range<usize>>,
}

impl Lower for Conv {
    fn support(&self, _: &[&TensorType]) -> Option<Support> {
        Some(Support::EPILOGUE)
    }

    fn lower(&self, gpu: &mut Lowering, work: &Fused<Tensor>) {
        let Self { window, groups, pass } = *self;
        let (first, second) = (&work.inputs[0], &work.inputs[1]);
        if groups == 1 && window == Window::new([1; 2], [1; 2], [0; 2]) {
            let form = match pass {
                Pass::Forward => MatMul::Plain,
                Pass::InputGradient { .. } => MatMul::RightTransposed,
                Pass::WeightGradient => MatMul::LeftTransposed,
            };
            return gpu.product(form, [first, second], 1, &work.stages);
        }
        let dtype = gpu.operand_type;
        let (x_shape, y_shape) = match pass {
            Pass::Forward => (&first.shape, &work.shape),
            Pass::InputGradient { .. } => (&work.shape, &first.shape),
            Pass::WeightGradient => (&first.shape, &second.shape),
        };
        let is_plain = groups == 1 && window.dilation == [1; 2];
        let is_thin = is_plain && dtype != DType::F32 && x_shape[3] < TENSOR_CORE_LANES;
        let folded = match pass {
            Pass::Forward | Pass::WeightGradient if is_thin => {
                Folded::thin(window, x_shape[3], y_shape)
            }
            _ => Folded::plain(window, x_shape[3] / groups),
        };
        let ((window, margins), filter) =
            (Margins::split_off(folded.window, x_shape), folded.filter);
        let first = match (folded.images, &margins, pass) {
            (Some(folding), ..) => gpu.folded(first, folding),
            (None, Some(margins), Pass::Forward | Pass::WeightGradient) => {
                gpu.with_margins(first, margins)
            }
            _ => gpu.dense(first, dtype),
        };

        if pass == Pass::WeightGradient {
            let y = gpu.dense(second, dtype);
            let gradient = gpu
                .temporary(dtype, &[y.columns(), filter.size[0], filter.size[1], filter.channels]);
            gpu.convolution(pass, window, [first, gradient.clone(), y]);
            return gpu.unfold(&gradient, filter, work);
        }
        let filter = gpu.folded(second, filter);
        let suits = |it: &Tensor| {
            it.dtype == dtype && it.pitch == it.columns() && it.offset.is_multiple_of(16)
        };
        let (result, rest) = match stored_at_once(&work.stages).filter(|(result, _)| suits(result))
        {
            Some((result, rest)) => (result.clone(), rest),
            None => (gpu.temporary(dtype, &work.shape), work.stages.clone()),
        };
        if pass == Pass::Forward {
            gpu.convolution(pass, window, [first, filter, result.clone()]);
        } else if let Some(Margins { shape, inside }) = &margins {
            let whole = gpu.temporary(dtype, shape);
            gpu.convolution(pass, window, [whole.clone(), filter, first]);
            gpu.pack(&whole, inside, &result);
        } else {
            gpu.convolution(pass, window, [result.clone(), filter, first]);
        }
        gpu.epilogue(&result, &rest);
    }
}

impl Lowering {
    fn convolution(&mut self, pass: Pass, window: Window, [x, filter, y]: [Tensor; 3]) {
        // Without tensor cores, or with odd channels, cuDNN first copies the tensors.
        let is_ready =
            |it: &Tensor| it.dtype != DType::F32 && it.columns().is_multiple_of(TENSOR_CORE_LANES);
        let copied = if is_ready(&x) && is_ready(&y) {
            0
        } else {
            2 * (x.region().bytes + y.region().bytes)
        };
        let workspace = self.workspace([&x, &filter, &y], MAX_WORKSPACE + copied);
        self.push(Launch::Convolution(Box::new(Convolution {
            pass,
            window,
            x,
            filter,
            y,
            workspace,
        })));
    }

    /// `images` within their margins, in the operands' type.
    fn with_margins(&mut self, images: &Tensor, margins: &Margins) -> Tensor {
        let whole = self.temporary(self.operand_type, &margins.shape);
        self.fill(&whole, 0.0);
        self.unpack(images, &whole, &margins.inside, None);
        whole
    }

    /// Images folded, or a weight as a folded filter, in the operands' type.
    fn folded(&mut self, tensor: &Tensor, folding: Folding) -> Tensor {
        if let Some(copy) = self.copies.find(tensor, Form::Folded(folding)) {
            return copy.clone();
        }
        let Folding { span, step, margin, size, channels, is_weight } = folding;
        let order = if is_weight { [3, 0, 1, 2] } else { [0, 1, 2, 3] };
        let (shape, strides) =
            (order.map(|axis| tensor.shape[axis]), order.map(|axis| tensor.strides()[axis]));
        let copy = self.temporary(self.operand_type, &[shape[0], size[0], size[1], channels]);
        let stages = [Stage::Store(copy.clone())];
        let mut pass = self.pass(&copy.shape, &[], &stages);
        // Each lane is a load of its own.
        pass.in_flight = pass.in_flight.min(2);
        let axis =
            |at: usize| [size[at], span[at], step[at], margin[at], shape[1 + at], strides[1 + at]];
        let head = Instance::new(format!("Fold<{}, {}>", pass.lanes, tensor.element()))
            .reads(tensor)
            .integers([strides[0], shape[3], strides[3]])
            .integers([axis(0), axis(1)].concat());
        self.run_pass(pass, head, &stages);
        self.copies.remember(tensor, Form::Folded(folding), &copy);
        copy
    }

    /// Takes a filter's gradient through the stages of `work`, as the weight's.
    fn unfold(&mut self, gradient: &Tensor, folding: Folding, work: &Fused<Tensor>) {
        let mut pass = self.pass(&work.shape, &[], &work.stages);
        pass.in_flight = pass.in_flight.min(2);
        let head = Instance::new(format!("Unfold<{}, {}>", pass.lanes, gradient.element()))
            .reads(gradient)
            .integers([
                gradient.strides()[0],
                folding.size[1],
                folding.channels,
                work.shape[1],
                work.shape[2],
            ])
            .integers(folding.span);
        self.run_pass(pass, head, &work.stages);
    }
}

impl Margins {
    /// `window` with even padding, and any margins that this leaves for images of the shape `images`.
    fn split_off(window: Window, images: &[usize]) -> (Window, Option<Self>) {
        let [before, after] = window.padding;
        let even = [0, 1].map(|side| before[side].min(after[side]));
        let [starts, ends] = window.padding.map(|it| [0, it[0] - even[0], it[1] - even[1], 0]);
        let inside: Vec<_> =
            images.iter().zip(starts).map(|(size, start)| start..start + size).collect();
        let shape = inside.iter().zip(ends).map(|(range, end)| range.end + end).collect();
        (
            Window { padding: [even; 2], ..window },
            (before != after).then_some(Self { shape, inside }),
        )
    }
}

impl Folded {
    fn plain(window: Window, channels: usize) -> Self {
        let (span, step, margin) = ([1; 2], [1; 2], [0; 2]);
        let filter = Folding { span, step, margin, size: window.kernel, channels, is_weight: true };
        Self { window, images: None, filter }
    }

    fn thin(window: Window, channels: usize, y: &[usize]) -> Self {
        let Window { kernel, stride, padding: [padding, _], .. } = window;
        // The kernel's whole width is folded: more channels repay the pixels that are copied twice.
        let span = [stride[0].min(kernel[0]), kernel[1]];
        let kernel = [0, 1].map(|axis| kernel[axis].div_ceil(span[axis]));
        let channels = (span[0] * span[1] * channels).next_multiple_of(TENSOR_CORE_LANES);
        let filter =
            Folding { span, step: span, margin: [0; 2], size: kernel, channels, is_weight: true };
        let size = [0, 1].map(|axis| y[1 + axis] + kernel[axis] - 1);
        let images = Folding { step: stride, margin: padding, size, is_weight: false, ..filter };
        Self { window: Window::new(kernel, [1; 2], [0; 2]), images: Some(images), filter }
    }
}
